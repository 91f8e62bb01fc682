"""The dispatcher's line to one worker. One call is outstanding each way, so order holds and batches form unaided."""

import asyncio
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import Activation, RunContext
from ....actors.kernel.actor import Ref, tell
from ....actors.kernel.future import Future
from ....actors.log.state import Workspace
from ..messages import Keep, Letter, Open
from ..options import Cluster
from . import connection

SLOTS = 64
START_SECONDS = 600.0
"""As long as Ray gives a runtime environment to install."""
CLOSE_SECONDS = 5.0
PING_SECONDS = 1.0


class Channel:
    def __init__(self) -> None:
        self.envoys: dict[str, Ref] = {}
        """By seat. A letter from any other seat is late, and is dropped."""
        self.started = False
        self._worker: Any = None
        self._batch: list[Keep | Open | Letter] = []
        self._filled: Future[None] = Future()
        self._kept: OrderedDict[Hashable, tuple[int, object]] = OrderedDict()
        """Each slot with its value, which is held so that its `id` is not used again."""

    def open(self, seat: str, envoy: Ref, parcel: bytes, run: RunContext, me: Activation) -> None:
        self.envoys[seat] = envoy
        slots = (
            self._keep(parcel, parcel),
            self._keep(id(run.task), run.task),
            # Flat, since a chain of contributions can be deeper than pickle goes.
            self._keep(id(me.state), me.state, lambda state: Workspace(state, {}).encoded()),
            self._keep(id(me.exchanges), me.exchanges),
        )
        self.send(Open(seat, run.session_id, run.id, run.number, replace(me, state=None, exchanges=()), *slots))

    def send(self, item: Keep | Open | Letter) -> None:
        self._batch.append(item)
        self._filled.resolve()

    async def serve(self, cluster: Cluster, index: int, threads: int) -> None:
        """Start the worker and carry letters. This ends only with an error, or by being cancelled."""
        async with asyncio.timeout(START_SECONDS):
            self._worker = await connection.hire(cluster, index)
            await connection.call(self._worker.open, threads)
        self.started = True
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._push())
                group.create_task(self._pull())
                group.create_task(self._watch(cluster.lease))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def close(self) -> None:
        """Let the worker end its MCP servers, and then end it."""
        if self.started:
            with suppress(Exception):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await connection.call(self._worker.close)
        await self.kill()

    async def kill(self) -> None:
        if self._worker is not None:
            await connection.kill(self._worker)

    async def _push(self) -> None:
        while True:
            await self._filled
            batch, self._batch, self._filled = tuple(self._batch), [], Future()
            await connection.call(self._worker.push, pickle.dumps(batch))

    async def _pull(self) -> None:
        while True:
            for letter in pickle.loads(await connection.call(self._worker.pull)):
                if envoy := self.envoys.get(letter.seat):
                    tell(envoy, letter)

    async def _watch(self, lease: float) -> None:
        while True:
            answer, silent_seconds = connection.ping(self._worker), 0.0
            await asyncio.sleep(PING_SECONDS)
            # Counted in naps, since a clock would blame the worker for the time that this process was held up.
            while not answer.done():
                if (silent_seconds := silent_seconds + PING_SECONDS) > lease:
                    raise TimeoutError(f"it answered no ping for its lease of {lease:g} seconds")
                await asyncio.sleep(PING_SECONDS)

    def _keep(self, key: Hashable, value: object, form: Callable[[Any], object] = lambda value: value) -> int:
        if key in self._kept:
            self._kept.move_to_end(key)
        else:
            slot = len(self._kept) if len(self._kept) < SLOTS else self._kept.popitem(last=False)[1][0]
            self._kept[key] = (slot, value)
            self.send(Keep(slot, form(value)))
        return self._kept[key][0]
