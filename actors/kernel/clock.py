"""The time of day, and timers for it. Deadlines that are logged use this clock. Backoff and the like use the loop's."""

import heapq
import itertools
import threading
from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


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
