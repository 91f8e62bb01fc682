"""A pool for simulations: real threads, of which only one runs at a time, and only while the loop stands still."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .future import Future, block, this_thread
from .pool import Pool, Slot

STUCK_SECONDS = 30.0
"""The real time that a function gets to return or to wait on a future. After that it counts as blocked for ever."""

_real_sleep = time.sleep
_simulated = threading.local()


class _SimulationOver(BaseException):
    """Unwinds a thread that is still waiting when its simulation ends."""


class _Sleep(Future[None]):
    """A future that is never answered. Waiting for it with a timeout is a sleep, not a missed deadline."""


class _Handshake:
    def __init__(self) -> None:
        self.go, self.back = threading.Semaphore(0), threading.Semaphore(0)


class LockstepPool(Pool):
    """`later` decides when a thread gets its next turn. `on_stuck` hears of one that never gives the turn back.

    `deadline` sets the timer of a `.get(timeout=)`.
    """

    def __init__(
        self,
        size: int,
        loop: asyncio.AbstractEventLoop,
        later: Callable[[Callable[[], None]], None],
        on_stuck: Callable[[], None],
        deadline: Callable[[float, Callable[[], None]], asyncio.TimerHandle],
    ) -> None:
        super().__init__(size)
        self._loop = loop
        self._later = later
        self._on_stuck = on_stuck
        self._deadline = deadline
        self._handshakes: dict[Slot, _Handshake] = {}

    def close(self) -> None:
        super().close()
        for slot in list(self._handshakes):
            self._give_turn(slot)

    def _launch(self, slot: Slot) -> None:
        handshake = self._handshakes[slot] = _Handshake()

        def work() -> None:
            handshake.go.acquire()
            _simulated.active = True
            answer = self._call(slot)
            self._suspend(slot)
            answer()
            self._handshakes.pop(slot, None)
            handshake.back.release()

        threading.Thread(target=work, name="tellask-simulated", daemon=True).start()
        self._later(lambda: self._give_turn(slot))

    def _give_turn(self, slot: Slot) -> None:
        if handshake := self._handshakes.get(slot):
            handshake.go.release()
            if not handshake.back.acquire(timeout=STUCK_SECONDS):
                del self._handshakes[slot]
                self._on_stuck()

    def _wait(self, slot: Slot, future: Future[Any], timeout: float | None) -> None:
        handshake = self._handshakes.get(slot)
        if handshake is None:
            return block(future, timeout)
        if not self._closed:
            self._suspend(slot)
            over: Future[None] = Future()
            call_later: Callable[..., asyncio.TimerHandle] = (
                self._loop.call_later if isinstance(future, _Sleep) else self._deadline
            )
            timer = None if timeout is None else call_later(timeout, over.resolve)
            over.on_done(lambda: self._resume(slot).on_done(lambda: self._later(lambda: self._give_turn(slot))))
            Future.on_done(future, over.resolve)
            handshake.back.release()
            handshake.go.acquire()
            if timer:
                timer.cancel()
        if self._closed:
            raise _SimulationOver
        return None


@contextlib.contextmanager
def virtual_sleep() -> Iterator[None]:
    """Inside this block, `time.sleep` uses the virtual clock on simulated threads, and is unchanged on others."""

    def sleep(seconds: float) -> None:
        if getattr(_simulated, "active", False):
            this_thread.wait(_Sleep(), seconds)
        else:
            _real_sleep(seconds)

    before, time.sleep = time.sleep, sleep  # type: ignore[assignment]
    try:
        yield
    finally:
        time.sleep = before
