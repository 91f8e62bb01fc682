"""A pool for simulations: real threads, of which only one runs at a time, and only while the loop stands still."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .future import Future, block, this_thread
from .pool import Place, Pool

PATIENCE_SECONDS = 30.0
"""Real time for a function to return or to wait on a future. One that takes longer is blocked on something unseen."""

_real_sleep = time.sleep
_simulated = threading.local()


class _Dismissed(BaseException):
    """Unwinds a thread that is still waiting when its simulation ends."""


class _Sleep(Future[None]):
    """Nobody answers it, so a wait for it ends as it was meant to when its time is up."""


class _Baton:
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
        self._batons: dict[Place, _Baton] = {}

    def close(self) -> None:
        super().close()
        for place in list(self._batons):
            self._give_turn(place)

    def _launch(self, place: Place) -> None:
        baton = self._batons[place] = _Baton()

        def work() -> None:
            baton.go.acquire()
            _simulated.active = True
            answer = self._call(place)
            self._step_aside(place)
            answer()
            self._batons.pop(place, None)
            baton.back.release()

        threading.Thread(target=work, name="tellask-simulated", daemon=True).start()
        self._later(lambda: self._give_turn(place))

    def _give_turn(self, place: Place) -> None:
        if baton := self._batons.get(place):
            baton.go.release()
            if not baton.back.acquire(timeout=PATIENCE_SECONDS):
                del self._batons[place]
                self._on_stuck()

    def _wait(self, place: Place, future: Future[Any], timeout: float | None) -> None:
        baton = self._batons.get(place)
        if baton is None:
            return block(future, timeout)
        if not self._closed:
            self._step_aside(place)
            over: Future[None] = Future()
            call_later: Callable[..., asyncio.TimerHandle] = (
                self._loop.call_later if isinstance(future, _Sleep) else self._deadline
            )
            timer = None if timeout is None else call_later(timeout, over.set)
            over.on_done(lambda: self._step_back(place).on_done(lambda: self._later(lambda: self._give_turn(place))))
            future.on_done(over.set)
            baton.back.release()
            baton.go.acquire()
            if timer:
                timer.cancel()
        if self._closed:
            raise _Dismissed
        return None


@contextlib.contextmanager
def virtual_sleep() -> Iterator[None]:
    """Meanwhile `time.sleep` follows the simulation's clock on its threads. On every other thread it is as it was."""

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
