"""The results that a function has not been given yet, in the order of the log. Pure: it has no loop and no clock."""

import heapq
from collections.abc import Hashable, Iterable
from typing import Any

from msgspec import Struct

from ....kernel.future import Future


class _Wait(Struct):
    """A `ctx.wait`: it ends when `needed` more of these effects have, or when its timer has."""

    pending: set[int]
    needed: int
    timer: int | None


class Results:
    """An effect is outstanding from `expect` until it is delivered. For that it needs a place in the log, and a value.

    Effects go by their ordinals, and each `ctx.wait` by a negative number.
    """

    def __init__(self) -> None:
        self.outstanding: dict[int, Future[Any]] = {}
        self.recorded: set[int] = set()
        """The outstanding effects whose results were in the log when the function began."""
        self.last_seq = self.previous_seq = self.latest_seq = 0
        """Those of the last two results that were delivered, and the highest that has been seen."""
        self.blocked: set[Hashable] = set()
        """The tasks and threads that wait for an answer which they have not been given."""
        self._heap: list[tuple[int, int]] = []
        self._values: dict[int, Any] = {}
        self._waits: dict[int, tuple[_Wait, Future[Any]]] = {}
        self._waiters: dict[int, set[Hashable]] = {}

    @property
    def wanted(self) -> bool:
        """Whether any code waits for a result, or has asked to hear of one."""
        return bool(self._waiters)

    def expect(self, ordinal: int, reply: Future[Any]) -> None:
        self.outstanding[ordinal] = reply

    def expect_wait(self, id: int, reply: Future[Any], ordinals: Iterable[int], count: int, timer: int | None) -> None:
        given = set(ordinals)
        pending = given & self.outstanding.keys()
        if (needed := count - len(given - pending)) > 0 and (timer is None or timer in self.outstanding):
            self._waits[id] = _Wait(pending, needed, timer), reply
        else:
            reply.resolve()

    def place(self, ordinal: int, seq: int) -> None:
        self.latest_seq = max(self.latest_seq, seq)
        heapq.heappush(self._heap, (seq, ordinal))

    def fill(self, ordinal: int, value: object) -> None:
        if ordinal in self.outstanding:
            self._values[ordinal] = value

    def add_waiter(self, id: int, waiter: Hashable) -> None:
        if id in self.outstanding or id in self._waits:
            self._waiters.setdefault(id, set()).add(waiter)
            self.blocked.add(waiter)

    def remove_waiter(self, id: int, waiter: Hashable) -> None:
        if waiters := self._waiters.get(id):
            waiters.discard(waiter)
            self.blocked.discard(waiter)
            if not waiters:
                del self._waiters[id]

    def waiters(self, id: int) -> set[Hashable]:
        return self._waiters.get(id, set())

    def failed(self) -> dict[int, Any]:
        """The failures that have not been delivered."""
        return {ordinal: value for ordinal, value in self._values.items() if getattr(value, "error", None)}

    def first(self) -> tuple[int, int] | None:
        """The seq and the ordinal of the result that comes next, whether or not it has its value yet."""
        while self._heap and self._heap[0][1] not in self.outstanding:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def value(self, ordinal: int) -> Any:
        return self._values.get(ordinal)

    def is_first_wanted(self) -> bool:
        return self._heap[0][1] in self._waiters

    def next_wanted(self) -> int | None:
        """The seq of the earliest recorded result, after the first, that some code waits for."""
        later = (seq for seq, ordinal in self._heap[1:] if ordinal in self._waiters and ordinal in self.recorded)
        return min(later, default=None)

    def deliver(self) -> tuple[set[Hashable], Any]:
        """Deliver the first result. Gives the waiters that this wakes, and the value."""
        seq, ordinal = heapq.heappop(self._heap)
        self.previous_seq, self.last_seq, value = self.last_seq, seq, self._values[ordinal]
        return self.end(ordinal, value), value

    def end(self, ordinal: int, value: object) -> set[Hashable]:
        """Answer an effect now, with a value or an exception. Gives the waiters that this wakes."""
        if (reply := self.outstanding.pop(ordinal, None)) is None:
            return set()
        self._values.pop(ordinal, None)
        self.recorded.discard(ordinal)
        woken = self._waiters.pop(ordinal, set())
        reply.fail(value) if isinstance(value, BaseException) else reply.resolve(value)
        for id, (wait, waiting) in list(self._waits.items()) if self._waits else ():
            wait.needed -= ordinal in wait.pending
            if (not wait.needed or ordinal == wait.timer) and id in self._waits:
                del self._waits[id]
                woken |= self._waiters.pop(id, set())
                waiting.resolve()
        self.blocked -= woken
        return woken

    def fail_all(self, error: Exception) -> None:
        replies = [*(reply for _, reply in self._waits.values()), *self.outstanding.values()]
        self._waits, self.outstanding, self._waiters, self._values = {}, {}, {}, {}
        self.blocked.clear()
        for reply in replies:
            reply.fail(error)
