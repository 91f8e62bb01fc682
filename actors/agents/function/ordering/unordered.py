"""Replays the part of a log that release 0.1.0 wrote, which gave a function each result as it came and logged no wakes.

Such a log still says a good deal. A function cannot have seen a result that was logged after its next effect, and the
events' times show whether a timer of its own can have fired first. Where that leaves two readings, the replay fails.
"""

from collections.abc import Hashable
from typing import Literal

from ....log.folds.branch import Unordered

COMMIT_SECONDS = 0.05
"""Results that were logged this close together may have been committed, and so delivered, together."""

Sensitivity = Literal["nothing", "ends", "order", "batch"]
"""What waiting code can tell of its results: which task ended first, who won a race, or which came together."""


class UnorderedLog:
    """Follows the replay on the log's clock. It serves until the function has started the last of those effects."""

    def __init__(self, record: Unordered, now: float) -> None:
        self._starts = dict(record.starts)
        self._times = dict(record.times)
        self._calls = set(record.call_ends)
        self._last = max(self._starts, default=-1)
        self._log_time, self._loop_time = 0.0, now
        self._deadlines: dict[Hashable, float] = {}

    def covers(self, effects: int) -> bool:
        return effects <= self._last

    def reached(self, seq: int, now: float) -> None:
        """The function has got the result, or started the effect, with this seq."""
        if self._times.get(seq, 0) > self._log_time:
            self._log_time, self._loop_time = self._times[seq], now

    def started(self, ordinal: int, now: float) -> None:
        self.reached(self._starts.get(ordinal, 0), now)

    def came_later(self, seq: int, effects: int) -> float | None:
        """If the function went on without this result, about how many seconds it waited before it did."""
        start = self._next_start(effects)
        return max(0, self._times[start] - self._log_time) if seq > start else None

    def may_have_timed_out(self, seq: int, effects: int, deadlines: list[float], now: float) -> bool:
        """Whether one of the function's own timers can have fired before it got this result."""
        for deadline in deadlines:
            due = self._deadlines.setdefault(deadline, self._log_time + deadline - now)
            if min(self._times[seq] + COMMIT_SECONDS, self._times[self._next_start(effects)] + 0.002) >= due:
                return True
        return False

    def may_have_come_with(self, seq: int, next_seq: int, effects: int, sees: Sensitivity, now: float) -> bool:
        """Whether the function can have got the next result along with this one, or before it."""
        if next_seq > self._next_start(effects):
            return False
        if sees != "batch" and (seq not in self._calls or next_seq in self._calls):
            return False  # Only the result of a call took longer to arrive than others.
        waiting_since = self._log_time + now - self._loop_time
        return self._times[next_seq] - max(self._times[seq], waiting_since) < COMMIT_SECONDS

    def _next_start(self, effects: int) -> int:
        return next(self._starts[n] for n in range(effects, self._last + 1) if n in self._starts)
