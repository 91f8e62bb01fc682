"""The dispatcher's connection to one worker.

Only one call is in flight in each direction. That keeps the order, and what queues up meanwhile is the next batch.
"""

import asyncio
import pickle
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ....actors.kernel.actor import Ref, tell
from ....actors.kernel.future import Future, answered
from ....actors.log.conversation import Exchanges
from ....actors.log.state import Workspace
from ....topology.values import Json
from ..messages import CacheEntry, Packet, StartActivation
from ..options import Cluster
from . import connection

CACHE_ENTRIES = 64
START_SECONDS = 600.0
"""As long as Ray gives a runtime environment to install."""
CLOSE_SECONDS = 5.0
PING_SECONDS = 1.0


class Channel:
    def __init__(self) -> None:
        self.proxies: dict[str, Ref] = {}
        """By assignment. A packet of any other assignment is late, and is dropped."""
        self.started = False
        self._worker: Any = None
        self._batch: list[StartActivation | Packet] = []
        self._has_batch: Future[None] = Future()
        self._cached: OrderedDict[Hashable, tuple[int, object]] = OrderedDict()
        """What the worker's cache holds, least recently used first. Each value is kept so its `id` is not reused."""

    def assign(self, proxy: Ref, start: StartActivation, bundle: bytes, task: Json) -> None:
        self.proxies[start.assignment], me = proxy, start.me
        cached = (
            self._cache(bundle, bundle),
            self._cache(id(task), task),
            # The state is flattened, since a chain of contributions can be too deep for pickle.
            self._cache(id(me.state), me.state, lambda state: tuple(Workspace(state, {}).encoded().items())),
            self._cache(id(me.exchanges), me.exchanges, Exchanges.flattened),
        )
        self.send(replace(start, me=replace(me, state=None, exchanges=None), cached=cached))

    def send(self, item: StartActivation | Packet) -> None:
        self._batch.append(item)
        self._has_batch.resolve()

    async def serve(self, cluster: Cluster, index: int, threads: int) -> None:
        """Start the worker and exchange packets. This ends only with an error, or by being cancelled."""
        async with asyncio.timeout(START_SECONDS):
            self._worker = await connection.start_worker(cluster, index)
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
        """Let the worker stop its MCP servers, and then kill it."""
        if self.started:
            with suppress(Exception):
                await asyncio.wait_for(connection.call(self._worker.close), CLOSE_SECONDS)
        await self.kill()

    def kill(self) -> Future[None]:
        return answered(None) if self._worker is None else connection.kill(self._worker)

    async def _push(self) -> None:
        while True:
            await self._has_batch
            batch, self._batch, self._has_batch = tuple(self._batch), [], Future()
            await connection.call(self._worker.push, pickle.dumps(batch))

    async def _pull(self) -> None:
        while True:
            for packet in pickle.loads(await connection.call(self._worker.pull)):
                if proxy := self.proxies.get(packet.assignment):
                    tell(proxy, packet)

    async def _watch(self, lease: float) -> None:
        ping = self._worker.ping.options(concurrency_group=connection.PING_GROUP)
        while True:
            pong, silent_seconds = connection.call(ping).future(), 0.0
            await asyncio.sleep(PING_SECONDS)
            # Count sleeps, since a clock would blame the worker for any time that this process was itself stalled.
            while not pong.done():
                if (silent_seconds := silent_seconds + PING_SECONDS) > lease:
                    raise TimeoutError(f"it answered no ping for its lease of {lease:g} seconds")
                await asyncio.sleep(PING_SECONDS)

    def _cache(self, key: Hashable, value: Any, encode: Callable[[Any], Any] | None = None) -> CacheEntry:
        if key in self._cached:
            self._cached.move_to_end(key)
            return self._cached[key][0], None
        entry = len(self._cached) if len(self._cached) < CACHE_ENTRIES else self._cached.popitem(last=False)[1][0]
        self._cached[key] = entry, value
        return entry, encode(value) if encode else value
