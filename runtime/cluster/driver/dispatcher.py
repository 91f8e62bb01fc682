"""The actor that owns a system's workers. It connects on first use, and gives each assignment to the least loaded."""

import asyncio
from contextlib import suppress

from ....actors.errors import SystemClosed
from ....actors.kernel.actor import Ref, Service, Stop, logger, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.kernel.tasks import TaskSet
from ....actors.log.failure import Failure
from ....actors.message import Frozen
from ....topology.values import Json
from ..messages import Packet, StartActivation, StartFailed
from ..options import Cluster
from . import connection
from .channel import CLOSE_SECONDS, Channel

CONNECT_SECONDS = 60.0


class Assign(Frozen, frozen=True):
    proxy: Ref
    start: StartActivation
    bundle: bytes
    task: Json


class Unassign(Frozen, frozen=True):
    assignment: str


class WorkerDied(Frozen, frozen=True):
    """To a proxy. No more packets come from its assignment."""

    cause: str


class Dispatcher(Service):
    def __init__(self, kernel: Kernel, parent: Ref, cluster: Cluster, threads: int) -> None:
        super().__init__(kernel, parent)
        self._cluster = cluster
        self._threads = threads
        self._connection: Future[int] | None = None
        self._worker_count = 0
        """Zero until it has connected."""
        self._connecting = False
        self._waiting: dict[str, Assign] = {}
        """The assignments that wait for the connection."""
        self._channels: dict[int, Channel] = {}
        self._assigned: dict[str, Channel] = {}
        self._tasks = TaskSet(SystemClosed, lambda: None)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Packet(assignment) if assignment in self._assigned:
                self._assigned[assignment].send(message)
            case Packet(assignment, Stop()) if assignment in self._waiting:
                _fail(self._waiting.pop(assignment).proxy, assignment, "it was stopped")
            case Assign() if self._worker_count:
                self._assign(message)
            case Assign(_, start):
                self._waiting[start.assignment] = message
                if not self._connecting:
                    self._connecting = True
                    self._tasks.start(self, self._connect(), Future())
            case Unassign(assignment) if assignment in self._assigned:
                del self._assigned.pop(assignment).proxies[assignment]
            case Stop():
                self._tasks.cancel()
                self._tasks.start(self, self._close(), Future())

    def clean_up(self) -> None:
        """Release what `_close` has not, which after a failure is everything. This waits for nothing."""
        self._tasks.cancel()
        self._fail_waiting("the dispatcher has stopped")
        for assignment, channel in self._assigned.items():
            _fail(channel.proxies[assignment], assignment, "the dispatcher has stopped")
        for channel in self._channels.values():
            channel.kill()
        if (connecting := self._connection) is not None:
            connecting.on_done(lambda: connecting.error or connection.disconnect())

    def _assign(self, message: Assign) -> None:
        if len(self._channels) < self._worker_count:
            for index in set(range(self._worker_count)) - self._channels.keys():
                self._channels[index] = Channel()
                self._tasks.start(self, self._serve(index), Future())
        channel = min(self._channels.values(), key=lambda each: len(each.proxies))
        self._assigned[message.start.assignment] = channel
        channel.assign(message.proxy, message.start, message.bundle, message.task)

    def _fail_waiting(self, why: str) -> None:
        for assignment in list(self._waiting):
            _fail(self._waiting.pop(assignment).proxy, assignment, why)

    async def _connect(self) -> None:
        if self._connection is None or self._connection.error:
            self._connection = connection.connect(self._cluster)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                self._worker_count = await self._connection
        except Exception as error:
            self._fail_waiting(f"cannot reach the cluster at {self._cluster.address}: {_brief(error)}")
        self._connecting = False
        for assignment in list(self._waiting):
            self._assign(self._waiting.pop(assignment))

    async def _serve(self, index: int) -> None:
        channel = self._channels[index]
        try:
            await channel.serve(self._cluster, index, self._threads)
        except Exception as error:
            cause = _brief(error)
            logger.warning("a worker is gone, with %d placed agents: %s", len(channel.proxies), cause)
            del self._channels[index]
            for assignment, proxy in channel.proxies.items():
                del self._assigned[assignment]
                if channel.started:
                    tell(proxy, WorkerDied(cause))
                else:
                    _fail(proxy, assignment, f"a worker could not start: {cause}")
            await channel.kill()  # It may be alive, and only unreachable.

    async def _close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * CLOSE_SECONDS):
                await asyncio.gather(*(channel.close() for channel in self._channels.values()))
            self._channels = {}
        if self._connection is not None and self._connection.done and not self._connection.error:
            self._connection = None
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.disconnect(), CLOSE_SECONDS)
        self.stop()


def _fail(proxy: Ref, assignment: str, why: str) -> None:
    tell(proxy, Packet(assignment, StartFailed(Failure("ClusterUnavailable", why))))


def _brief(error: Exception) -> str:
    text = " ".join(Failure.of(error).cause.split())
    return text if len(text) <= 600 else f"{text[:200]} [...] {text[-400:]}"
