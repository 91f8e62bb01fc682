"""A loop with a virtual clock, and a scheduler whose every choice comes from a seed."""

import asyncio
import random
import selectors
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import pykka

from ...actors.kernel.actor import Ref, start_without_thread
from ...actors.kernel.dispatcher import Delivery, Mailbox, Scheduler
from ...actors.kernel.future import Future
from ...actors.kernel.lockstep import LockstepPool
from ...actors.kernel.pool import Pool

T = TypeVar("T")

EPOCH = 1_700_000_000.0
SPIN_TURNS = 1000
"""A loop that stays busy for this many turns is polling, so the virtual clock advances as a real clock would."""
MAX_SILENT_TURNS = 300_000
"""A run that logs nothing for this many turns of the loop is taken to hang."""
SOCKET_SECONDS = 30.0
OUTSIDE_SECONDS = 5.0
"""How long, in real seconds, an idle loop waits for a thread or a subprocess of the user's to wake it."""
_PACKAGE = __name__.partition(".")[0]
_SCALES = (0, 0, 1e-4, 1e-2, 1.0)


class _Clock(selectors.DefaultSelector):
    """A selector that advances virtual time instead of sleeping. It resolves `stuck` if the run can never go on."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.silent_turns = self._busy_turns = 0
        self.stuck: Future[str] = Future()
        self.futures: weakref.WeakSet[asyncio.Future[Any]] = weakref.WeakSet()
        self._awaited: tuple[Callable[[], bool], Future[str | None]] | None = None

    def note_progress(self) -> None:
        """A loop that is busy with real work is not polling."""
        self.silent_turns = self._busy_turns = 0

    async def until_idle(self, condition: Callable[[], bool]) -> str | None:
        """Wait until the condition holds while nothing is ready to run. If the loop gets stuck first, gives why."""
        over: Future[str | None] = Future()
        stuck, self._awaited = self.stuck, (condition, over)
        stuck.on_done(lambda: over.resolve(stuck.get()))
        try:
            return await over
        finally:
            self._awaited, self.stuck = None, Future()
            self.note_progress()

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout != 0 and self._awaited and self._awaited[0]():
            self._awaited[1].resolve(None)
            return []
        self.silent_turns += 1
        if self.silent_turns > MAX_SILENT_TURNS:
            self.stuck.resolve("it keeps polling, and logs nothing")
        self._busy_turns = self._busy_turns + 1 if timeout == 0 else 0
        if len(self.get_map()) > 1 and timeout != 0:  # The user's code has a real socket open.
            began = time.monotonic()
            ready = super().select(SOCKET_SECONDS if timeout is None else timeout)
            self.now += time.monotonic() - began
            if ready or timeout is not None:
                return ready
        if timeout is None:
            # The runtime waits only on tellask's futures, so a pending asyncio future must be the user's.
            awaits = not self.stuck.done and any(not future.done() for future in self.futures)
            if awaits and (ready := super().select(OUTSIDE_SECONDS if _users_threads_live() else 0)):
                return ready
            if self.stuck.done:
                raise RuntimeError("the simulation cannot even be closed")
            self.stuck.resolve(
                "nothing is left that could move. If it awaits a thread or a subprocess, which gets "
                f"{OUTSIDE_SECONDS:g} s of real time at most, do that inside ctx.step"
            )
        self.now += timeout or (self._busy_turns // SPIN_TURNS) * 1e-3
        return super().select(0) if len(self.get_map()) > 1 else []


def _users_threads_live() -> bool:
    ours = (threading.current_thread(), threading.main_thread())
    return any(
        each not in ours and not each.name.startswith(("tellask-", "StoreActor")) for each in threading.enumerate()
    )


def _sets_users_deadline(frame: FrameType | None) -> bool:
    """Whether `frame` is setting a timeout for the user's code, as `wait_for` does. Sleeps do not count."""
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith("asyncio."):
        if frame.f_code is asyncio.sleep.__code__:
            return False
        if module == "asyncio.events":  # The caller runs as its own task, as `wait_for` does under `gather`.
            return True
        frame = frame.f_back
    return frame is not None and module.partition(".")[0] != _PACKAGE


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop on virtual time. Simultaneous timers fire in seeded order, and `to_thread` runs in lockstep."""

    def __init__(self, rng: random.Random, *, instant: bool, epoch: float = EPOCH) -> None:
        self.clock = _Clock()
        super().__init__(self.clock)
        self.rng = rng
        self.epoch = epoch
        self.pool: Pool | None = None
        self.has_deadlines = False
        """Whether the user's code has set a timeout of its own. Such timeouts leave no event in the log."""
        self.on_deadline: Callable[[], None] = lambda: None
        self._instant = instant
        self.set_debug(False)

    def time(self) -> float:
        return self.clock.now

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        if _sets_users_deadline(sys._getframe(1)):
            callback = self._watched(callback)
        return super().call_at(when + self.rng.random() * 1e-6, callback, *args, context=context)

    def deadline(self, seconds: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self.call_later(seconds, self._watched(callback))

    def _watched(self, callback: Callable[..., None]) -> Callable[..., None]:
        def expire(*args: object) -> None:
            self.on_deadline()
            callback(*args)

        self.has_deadlines = True
        return expire

    def create_future(self) -> "asyncio.Future[Any]":
        future = super().create_future()
        self.clock.futures.add(future)
        return future

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        assert self.pool is not None
        return self.create_task(self.pool.run(partial(func, *args)))

    def latency(self, scale: float = 1) -> float:
        """A random delay in seconds: often 0 and sometimes very long, since races hide at both extremes."""
        return 0 if self._instant else self.rng.choice(_SCALES) * self.rng.expovariate(1) * scale

    def soon(self, callback: Callable[[], None], scale: float) -> None:
        if seconds := self.latency(scale):
            self.call_later(seconds, callback)
        else:
            self.call_soon(callback)


class _Shuffled(list[T]):
    """A queue whose `popleft` takes a random item."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def popleft(self) -> T:
        index = int(self._rng.random() * len(self))
        self[index], self[-1] = self[-1], self[index]
        return self.pop()


class _ShuffledRunQueue:
    """A run queue that picks a random mailbox next, but keeps the order of messages within each mailbox."""

    def __init__(self, rng: random.Random) -> None:
        self._ready: _Shuffled[Mailbox] = _Shuffled(rng)
        self._boxes: dict[Mailbox, deque[Delivery]] = {}

    def __len__(self) -> int:
        return len(self._ready)

    def append(self, delivery: Delivery) -> None:
        self._ready.append(delivery[0])
        self._boxes.setdefault(delivery[0], deque()).append(delivery)

    def appendleft(self, delivery: Delivery) -> None:
        self._ready.append(delivery[0])
        self._boxes.setdefault(delivery[0], deque()).appendleft(delivery)

    def popleft(self) -> Delivery:
        mailbox = self._ready.popleft()
        delivery = self._boxes[mailbox].popleft()
        if not self._boxes[mailbox]:
            del self._boxes[mailbox]
        return delivery


class SeededScheduler(Scheduler):
    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self.random = loop.rng
        self.run_queue = _ShuffledRunQueue(loop.rng)
        self.woken = _Shuffled(loop.rng)
        self.now = lambda: round(loop.epoch + loop.time(), 6)

    def pool(self, size: int) -> Pool:
        loop = self._loop
        on_stuck = partial(
            loop.clock.stuck.resolve, "a plain function is blocked on something that is not a tellask future"
        )
        loop.pool = LockstepPool(size, loop, partial(loop.soon, scale=0.01), on_stuck, loop.deadline)
        return loop.pool

    def start_blocking(self, actor: type[pykka.ThreadingActor], *args: Any, **kwargs: Any) -> Ref:
        waiting: deque[Callable[[], None]] = deque()

        def work() -> None:
            while waiting:
                waiting[0]()
                waiting.popleft()

        def defer(handle: Callable[[], None]) -> None:
            waiting.append(handle)
            if len(waiting) == 1:
                self._loop.soon(work, 0.05)

        return start_without_thread(actor(*args, **kwargs), defer)
