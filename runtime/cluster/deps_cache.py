"""The actor that calls each distinct factory of `deps` once in its process, and keeps the result."""

import inspect
from collections.abc import Callable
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


class GetDeps(Frozen, frozen=True):
    """Answered with what the factory gave for an equal recipe, or with `Failed`. A failure is not cached."""

    recipe: Foreign
    """The user's factory, and a tuple of its arguments."""
    pickled: bytes | None = None
    """A worker compares these bytes, since each unpickling can give a new function."""


class DepsCache(Service):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._entries: list[tuple[object, Future[Any]]] = []
        """Not a dict, since a recipe's arguments need not be hashable."""
        self._tasks = TaskSet(SystemClosed, lambda: None)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case GetDeps(recipe, pickled):
                self._get(pickled or recipe, *recipe).pipe(self.defer())
            case Stop():
                self.terminate()

    def clean_up(self) -> None:
        self._tasks.cancel()
        while self._entries:  # Answer now, since a factory may ignore its cancellation.
            self._entries.pop()[1].fail(SystemClosed())

    def _get(self, key: object, factory: Callable[..., object], args: tuple[object, ...]) -> Future[Any]:
        self._entries = [entry for entry in self._entries if entry[1].error is None]
        for known, deps in self._entries:
            with suppress(Exception):  # Comparing can raise, as it does for arrays.
                if known == key:
                    return deps
        deps = Future()
        self._entries.append((key, deps))
        self._tasks.start(self, self._make(factory, args), deps)
        return deps

    async def _make(self, factory: Callable[..., object], args: tuple[object, ...]) -> object:
        try:
            deps = factory(*args) if is_async(factory) else await self.kernel.pool.run(partial(factory, *args))
            return await deps if inspect.isawaitable(deps) else deps
        except (Exception, SystemExit) as error:
            raise with_cause(Failure("DepsUnavailable", "the factory of deps failed"), error) from None


def with_cause(failure: Failure, error: BaseException) -> Failed:
    cause = Failure.of(error)
    return Failed(Failure(failure.type, f"{failure.message}: {cause.cause}", traceback=cause.traceback))
