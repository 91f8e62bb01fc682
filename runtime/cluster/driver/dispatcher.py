"""The actor that owns a system's workers. It connects on first use, and gives each seat to the least loaded."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from ....actors.agents.activation import Activation, RunContext
from ....actors.errors import SystemClosed
from ....actors.kernel.actor import Ref, Service, Stop, logger, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.kernel.tasks import TaskSet
from ....actors.log.failure import Failure
from ....actors.message import Frozen
from ..messages import Letter, Stranded
from ..options import Cluster
from . import connection
from .channel import CLOSE_SECONDS, Channel

CONNECT_SECONDS = 60.0


class Place(Frozen, frozen=True):
    seat: str
    envoy: Ref
    parcel: bytes
    run: RunContext
    me: Activation


class Leave(Frozen, frozen=True):
    seat: str


class Lost(Frozen, frozen=True):
    """To an envoy: its worker has died, and nothing more comes from that seat."""

    cause: str


class Dispatcher(Service):
    def __init__(self, kernel: Kernel, parent: Ref, cluster: Cluster, threads: int) -> None:
        super().__init__(kernel, parent)
        self._cluster = cluster
        self._threads = threads
        self._connection: Future[int] | None = None
        self._size = 0
        self._early: dict[str, Place] | None = None
        """The seats that wait for the connection, while an errand does."""
        self._channels: dict[int, Channel] = {}
        self._seats: dict[str, Channel] = {}
        self._tasks = TaskSet(SystemClosed, lambda: None)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Letter(seat) if seat in self._seats:
                self._seats[seat].send(message)
            case Letter(seat) if self._early and seat in self._early:
                # Only a Stop can come before the seat has a worker.
                self._strand(self._early.pop(seat).envoy, seat, "it was stopped")
            case Place() if self._size:
                self._place(message)
            case Place(seat):
                if self._early is None:
                    self._early = {}
                    self._run(self._connect())
                self._early[seat] = message
            case Leave(seat) if seat in self._seats:
                del self._seats.pop(seat).envoys[seat]
            case Stop():
                self._tasks.cancel()
                self._tasks.start(self, self._close(), self.defer())

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.start(self, work, Future())

    def _place(self, order: Place) -> None:
        if len(self._channels) < self._size:
            for index in set(range(self._size)) - self._channels.keys():
                self._channels[index] = Channel()
                self._run(self._serve(index))
        channel = self._seats[order.seat] = min(self._channels.values(), key=lambda each: len(each.envoys))
        channel.open(order.seat, order.envoy, order.parcel, order.run, order.me)

    async def _connect(self) -> None:
        if self._connection is None or self._connection.error:
            self._connection = connection.connect(self._cluster)
        cause = ""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                self._size = await self._connection
        except Exception as error:
            cause = _brief(error)
        early, self._early = self._early or {}, None
        for order in early.values():
            if cause:
                self._strand(order.envoy, order.seat, f"cannot reach the cluster at {self._cluster.address}: {cause}")
            else:
                self._place(order)

    async def _serve(self, index: int) -> None:
        channel = self._channels[index]
        try:
            await channel.serve(self._cluster, index, self._threads)
        except Exception as error:
            cause = _brief(error)
            logger.warning("a worker is gone, with %d placed agents: %s", len(channel.envoys), cause)
            del self._channels[index]
            for seat, envoy in channel.envoys.items():
                del self._seats[seat]
                if channel.started:
                    tell(envoy, Lost(cause))
                else:
                    self._strand(envoy, seat, f"a worker could not start: {cause}")
            await channel.kill()  # It may only be cut off.

    def _strand(self, envoy: Ref, seat: str, why: str) -> None:
        tell(envoy, Letter(seat, Stranded(Failure("ClusterUnavailable", why))))

    async def _close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * CLOSE_SECONDS):
                await asyncio.gather(*(channel.close() for channel in self._channels.values()))
        if (made := self._connection) is not None and not made.done:
            made.on_done(lambda: made.error or connection.disconnect())
        elif made is not None and made.error is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await connection.disconnect()
        self.terminate()


def _brief(error: Exception) -> str:
    text = " ".join(Failure.of(error).cause.split())
    return text if len(text) <= 600 else f"{text[:200]} [...] {text[-400:]}"
