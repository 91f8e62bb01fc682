"""A worker's root actor. It starts an outpost for each seat, and gathers their letters until the driver takes them."""

import asyncio
import pickle
from typing import Any

from msgspec.structs import replace

from ...actors.errors import SystemClosed
from ...actors.failure import Failed, Failure
from ...actors.kernel.actor import Ended, LoopActor, Ref, ask, tell
from ...actors.kernel.core import Kernel
from ...actors.kernel.errands import Errands
from ...actors.kernel.future import Future
from ...actors.message import Frozen
from ...actors.scene import Launch
from ...actors.session.messages import Dismiss
from ...actors.state import Snapshot
from ..models.binding import ModelBinder
from .importer import Importer
from .messages import Keep, Letter, Open
from .outpost import Outpost
from .pantry import Fetch, Pantry
from .parcel import Parcel, unpack


class Deliver(Frozen, frozen=True):
    batch: tuple[Keep | Open | Letter, ...]


class Take(Frozen, frozen=True):
    """Answered with the letters for the driver, once there is one."""


class Host(LoopActor):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, None)
        self._binder = ModelBinder({}, kernel)
        self._pantry: Ref = Pantry.start(kernel)
        self._importer = Importer()
        self._errands = Errands(SystemClosed, lambda: None)
        self._slots: dict[int, Any] = {}
        self._launches: dict[int, Future[Launch]] = {}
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
                self.defer().set(tuple(self._letters))
                self._letters = []
            case Take():
                self._taker = self.defer()
            case Deliver(batch):
                for item in batch:
                    self._deliver(item)
            case Ended(child):
                del self._outposts[self._seats.pop(child)]
            case Dismiss():
                self._errands.start(self, self._binder.close(), self.defer())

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
                ref = Outpost.start(self.kernel, self.actor_ref, item, self._launch(item.parcel), slots[item.task], me)
                self._outposts[seat], self._seats[ref] = ref, seat

    def _launch(self, slot: int) -> Future[Launch]:
        launch = self._launches.get(slot)
        if launch is None or launch.error:
            launch = self._launches[slot] = Future()
            self._errands.start(self, self._load(pickle.loads(self._slots[slot])), launch)
        return launch

    async def _load(self, parcel: Parcel) -> Launch:
        try:
            self._importer.add(parcel.sources)
            # Not in the pool, which agents may fill. An import can be slow, or can run a loop of its own.
            launch = await asyncio.to_thread(unpack, parcel, self._binder)
            if parcel.recipe is None:
                return launch
            factory, args = await asyncio.to_thread(pickle.loads, parcel.recipe)
        except (Exception, SystemExit) as error:
            cause = Failure.of(error)
            message = f"a worker could not load the code: {cause.cause}"
            raise Failed(Failure("CodeUnavailable", message, traceback=cause.traceback)) from None
        return replace(launch, deps=await ask(self._pantry, Fetch(parcel.recipe, factory, args)))
