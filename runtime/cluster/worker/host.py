"""A worker's root actor. It starts an outpost for each seat, and gathers their letters until the driver takes them."""

import asyncio
import pickle
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import RunConfig
from ....actors.errors import SystemClosed
from ....actors.kernel.actor import LoopActor, Ref, Started, Stop, Terminated, ask, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.kernel.tasks import TaskSet
from ....actors.log.failure import Failed, Failure
from ....actors.log.state import Snapshot
from ....actors.message import Frozen
from ...resources import Resources
from ..bundle import RunBundle, unpack
from ..deps_cache import DepsCache, Fetch
from ..messages import Keep, Letter, Open
from .endpoint import WorkerEndpoint
from .importer import Importer


class Deliver(Frozen, frozen=True):
    batch: tuple[Keep | Open | Letter, ...]


class Take(Frozen, frozen=True):
    """Answered with the letters for the driver, once there is one."""


class Host(LoopActor):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, None)
        self._binder = Resources(kernel, self.actor_ref, {})
        self._pantry: Ref = DepsCache.start(kernel, self.actor_ref)
        self._importer = Importer()
        self._tasks = TaskSet(SystemClosed, lambda: None)
        self._services: set[Ref] = set()
        self._stopped: Future[None] = Future()
        self._slots: dict[int, Any] = {}
        self._launches: dict[int, Future[RunConfig]] = {}
        self._outposts: dict[str, Ref] = {}
        self._seats: dict[Ref, str] = {}
        self._letters: list[Letter] = []
        self._taker: Future[tuple[Letter, ...]] | None = None

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Letter():
                self._letters.append(message)
                if self._taker:  # Behind the mail that is waiting, so that its letters join this batch.
                    tell(self.actor_ref, Take(), self._taker)
                    self._taker = None
            case Take() if self._letters:
                self.defer().resolve(tuple(self._letters))
                self._letters = []
            case Take():
                self._taker = self.defer()
            case Deliver(batch):
                for item in batch:
                    self._deliver(item)
            case Started(child):
                self._services.add(child)
            case Terminated(child) if child in self._services:
                self._services.remove(child)
                if not self._services:
                    self._stopped.resolve()
            case Terminated(child):
                del self._outposts[self._seats.pop(child)]
            case Stop():
                self._stopped.pipe(self.defer())
                for child in self._services:
                    tell(child, message)

    def _deliver(self, item: Keep | Open | Letter) -> None:
        match item:
            case Letter(seat) if seat in self._outposts:
                tell(self._outposts[seat], item)
            case Keep(slot, value):
                self._slots[slot] = value
                self._launches.pop(slot, None)
            case Open(seat):
                slots = self._slots
                me = replace(item.me, state=Snapshot.of(slots[item.state]), exchanges=slots[item.exchanges])
                ref = WorkerEndpoint.start(
                    self.kernel, self.actor_ref, item, self._launch(item.parcel), slots[item.task], me
                )
                self._outposts[seat], self._seats[ref] = ref, seat

    def _launch(self, slot: int) -> Future[RunConfig]:
        config = self._launches.get(slot)
        if config is None or config.error:
            config = self._launches[slot] = Future()
            self._tasks.start(self, self._load(pickle.loads(self._slots[slot])), config)
        return config

    async def _load(self, parcel: RunBundle) -> RunConfig:
        try:
            self._importer.add(parcel.sources)
            # Not in the pool, which agents may fill. An import can be slow, or can run a loop of its own.
            config = await asyncio.to_thread(unpack, parcel, self._binder)
            if parcel.recipe is None:
                return config
            factory, args = await asyncio.to_thread(pickle.loads, parcel.recipe)
        except (Exception, SystemExit) as error:
            cause = Failure.of(error)
            message = f"a worker could not load the code: {cause.cause}"
            raise Failed(Failure("CodeUnavailable", message, traceback=cause.traceback)) from None
        return replace(config, deps=await ask(self._pantry, Fetch(parcel.recipe, factory, args)))
