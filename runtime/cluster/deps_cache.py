"""The actor that follows each recipe for `deps` once in its process, and keeps what came of it."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

from ...actors.errors import SystemClosed
from ...actors.kernel.actor import Ref, Service, Stop
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.kernel.tasks import TaskSet
from ...actors.log.failure import Failed, Failure
from ...actors.message import Foreign, Frozen
from ...topology.functions.signatures import is_async


class Fetch(Frozen, frozen=True):
    """Answered with what `factory(*args)` gave for an equal `key`, or with `Failed`. A failure is not kept."""

    key: Foreign
    factory: Foreign
    args: tuple[Foreign, ...]


class DepsCache(Service):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._made: list[tuple[object, Future[Any]]] = []
        """Not a dict, since a recipe's arguments need not be hashable."""
        self._tasks = TaskSet(SystemClosed, lambda: None)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Fetch():
                self._find(message).pipe(self.defer())
            case Stop():
                self._tasks.cancel()
                self._made = []
                self.terminate()

    def _find(self, order: Fetch) -> Future[Any]:
        self._made = [entry for entry in self._made if entry[1].error is None]
        for key, made in self._made:
            with suppress(Exception):  # Arrays, for one, have no plain equality.
                if key == order.key:
                    return made
        made = Future()
        self._made.append((order.key, made))
        self._tasks.start(self, self._make(order), made)
        return made

    async def _make(self, order: Fetch) -> object:
        call = partial(order.factory, *order.args)
        try:
            deps = call() if is_async(order.factory) else await self.kernel.pool.run(call)
            return await deps if inspect.isawaitable(deps) else deps
        except (Exception, SystemExit) as error:
            cause = Failure.of(error)
            message = f"the factory of deps failed: {cause.cause}"
            raise Failed(Failure("DepsUnavailable", message, traceback=cause.traceback)) from None
