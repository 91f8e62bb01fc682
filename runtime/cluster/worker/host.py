"""A worker's root actor. It starts an endpoint for each assignment, and buffers packets until the driver polls."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import RunConfig
from ....actors.errors import SystemClosed
from ....actors.kernel.actor import LoopActor, Ref, Started, Stop, Terminated, ask, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.kernel.tasks import TaskSet
from ....actors.log.failure import Failure
from ....actors.log.state import Snapshot
from ....actors.message import Frozen
from ....topology.views import SharedJson
from ...resources import Resources
from ..bundle import RunBundle, unpack
from ..deps_cache import DepsCache, GetDeps, with_cause
from ..messages import Finished, Packet, StartActivation, StartFailed
from .endpoint import WorkerEndpoint
from .importer import Importer

_PREPARE: tuple[Callable[[Any], Any], ...] = (bytes, SharedJson, lambda state: Snapshot.of(dict(state)), lambda it: it)
"""For each of `StartActivation.cached`. It is done once, so that the activations share their views."""


class Deliver(Frozen, frozen=True):
    batch: tuple[StartActivation | Packet, ...]


class Poll(Frozen, frozen=True):
    """Answered with the packets for the driver, once there is at least one."""


class _Loaded(Frozen, frozen=True):
    assignment: str


class Host(LoopActor):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, None)
        self._resources = Resources(kernel, self.actor_ref, {})
        self._deps_cache: Ref = DepsCache.start(kernel, self.actor_ref)
        self._importer = Importer()
        self._tasks = TaskSet(SystemClosed, lambda: None)
        self._services: set[Ref] = set()
        self._stopped: Future[None] = Future()
        self._cache: dict[int, Any] = {}
        self._configs: dict[int, Future[RunConfig]] = {}
        """By the cache entry of their bundle."""
        self._loading: dict[str, tuple[StartActivation, SharedJson, Future[RunConfig]]] = {}
        self._endpoints: dict[str, Ref] = {}
        self._outbox: list[Packet] = []
        self._poll: Future[tuple[Packet, ...]] | None = None

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Packet(assignment, body):
                if isinstance(body, Finished):
                    del self._endpoints[assignment]
                self._send(message)
            case Poll() if self._outbox:
                self.defer().resolve(tuple(self._outbox))
                self._outbox = []
            case Poll():
                self._poll = self.defer()
            case Deliver(batch):
                for item in batch:
                    self._deliver(item)
            case _Loaded(assignment) if assignment in self._loading:
                start, task, config = self._loading.pop(assignment)
                if config.error:
                    self._send(Packet(assignment, StartFailed(Failure.of(config.error))))
                else:
                    endpoint = WorkerEndpoint.start(self.kernel, self.actor_ref, start, task, config.get())
                    self._endpoints[assignment] = endpoint
            case Started(child):
                self._services.add(child)
            case Terminated(child) if child in self._services:
                self._services.remove(child)
                if not self._services:
                    self._stopped.resolve()
            case Stop():
                self._stopped.pipe(self.defer())
                for child in self._services:
                    tell(child, message)

    def clean_up(self) -> None:
        if self._poll:  # The driver then treats this worker as dead.
            self._poll.fail(SystemClosed())

    def _send(self, packet: Packet) -> None:
        self._outbox.append(packet)
        if self._poll:  # Queue the poll again, so that the packets already in the mailbox join this batch.
            tell(self.actor_ref, Poll(), self._poll)
            self._poll = None

    def _deliver(self, item: StartActivation | Packet) -> None:
        match item:
            case Packet(assignment) if assignment in self._endpoints:
                tell(self._endpoints[assignment], item)
            case Packet(assignment, Stop()) if self._loading.pop(assignment, None):
                self._send(Packet(assignment, Finished(None)))
            case StartActivation(assignment):
                for (entry, value), prepare in zip(item.cached, _PREPARE, strict=True):
                    if value is not None:
                        self._cache[entry] = prepare(value)
                        self._configs.pop(entry, None)
                # Read the entries now, since later items may overwrite them.
                bundle, task, state, exchanges = (self._cache[entry] for entry, _ in item.cached)
                me = replace(item.me, state=state, exchanges=exchanges)
                config = self._configs.get(bundle_entry := item.cached[0][0])
                if config is None or config.error:
                    config = self._configs[bundle_entry] = Future()
                    self._tasks.start(self, self._load(pickle.loads(bundle)), config)
                self._loading[assignment] = replace(item, me=me), task, config
                self.tell_when_done(config, _Loaded(assignment))

    async def _load(self, bundle: RunBundle) -> RunConfig:
        try:
            self._importer.add(bundle.sources)
            # On a thread, since an import can be slow or run a loop of its own. Not the pool's, which agents may fill.
            config = await asyncio.to_thread(unpack, bundle, self._resources)
            if bundle.recipe is None:
                return config
            recipe = await asyncio.to_thread(pickle.loads, bundle.recipe)
        except (Exception, SystemExit) as error:
            raise with_cause(Failure("CodeUnavailable", "a worker could not load the code"), error) from None
        return replace(config, deps=await ask(self._deps_cache, GetDeps(recipe, bundle.recipe)))
