"""The time of day, and timers for it. Deadlines that are logged use this clock. Backoff and the like use the loop's."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

# Linux's monotonic clock stands still while the machine is suspended, which is time that has really passed.
_elapsed = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic


class Timer(Protocol):
    def cancel(self) -> None: ...


class SteadyClock:
    """The time of day, except that it ignores any step of the machine's clock between `hold` and `release`.

    Running times and deadlines are differences of its readings, so it is held while a session is active. It is not
    held for good, since a step is usually a correction, which cron lines and other processes need it to follow.
    """

    def __init__(self) -> None:
        self._offset: float | None = None

    def now(self) -> float:
        offset = self._offset
        return time.time() if offset is None else offset + _elapsed()

    def hold(self) -> float:
        """Gives the seconds by which the machine's clock has been stepped, if this one was held already."""
        offset = max(time.time() - _elapsed() for _ in range(3))  # A thread switch can spoil one pair of readings.
        if self._offset is None:
            self._offset = offset
        return offset - self._offset

    def release(self) -> None:
        self._offset = None


class _ManualTimer:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class ManualClock:
    """A clock that moves only when it is told to. Any thread may use it."""

    def __init__(self, start: float) -> None:
        self._now = start
        self._lock = threading.Lock()
        self._timers: list[tuple[float, int, _ManualTimer]] = []
        self._serials = itertools.count()

    def now(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], None]) -> Timer:
        timer = _ManualTimer(callback)
        with self._lock:
            if when > self._now:
                heapq.heappush(self._timers, (when, next(self._serials), timer))
                return timer
        callback()
        return timer

    def next_time(self) -> float | None:
        with self._lock:
            return min((when for when, _, timer in self._timers if timer.callback), default=None)

    def step(self, until: float) -> bool:
        """Move to the first timer and fire all that are due then. With none by `until`, move there and give False."""
        with self._lock:
            timers, due = self._timers, list[_ManualTimer]()
            while timers and timers[0][2].callback is None:
                heapq.heappop(timers)
            self._now = max(self._now, min(until, timers[0][0]) if timers else until)
            while timers and timers[0][0] <= self._now:
                due.append(heapq.heappop(timers)[2])
        for timer in due:
            if callback := timer.callback:
                callback()
        return bool(due)
