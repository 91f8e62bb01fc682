"""What the fold keeps of a streaming map.

Items are queued as they are read or retried, and their results are delivered in that order. An item that has not
finished is held whole. One that has is only the seq of its `item_finished`, so results that wait behind a slow item
stay in the log.
"""

from array import array
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct, field

from ....topology.values import NULL, Json
from ...message import Frozen
from ..events import ItemFinished, ItemRetried, ItemsDelivered, ItemsRead, SourcePosition
from ..failure import Failure
from ..state import Write

if TYPE_CHECKING:  # The class takes a parameter only from Python 3.12.
    Seqs: TypeAlias = array[int]
else:
    Seqs = array


class QueuedItem(Frozen, frozen=True, omit_defaults=True, gc=False):
    """An item that has not finished. `since` is the seq of the event that queued it."""

    index: int
    input: Json
    since: int
    error: Failure | None = None
    retried: bool = False


class StreamHistory(Frozen, frozen=True):
    """What a streaming map needs in order to go on."""

    opened: int = 0
    read: int = 0
    position: SourcePosition = SourcePosition()
    exhausted: bool = False
    unfinished: tuple[QueuedItem, ...] = ()
    started: int = 0
    """How many of those have started."""
    queued: int = 0
    delivered: int = 0
    failures: int = 0
    to_retry: bytes = b""
    """An array of seqs."""
    cursor: Json = NULL
    totals: tuple[Write, ...] = ()
    writes: tuple[Write, ...] = ()
    isolate: bool = False


class Stream(Struct):
    opened: int
    """The seq of its first event, which tells it from an earlier stream at the same branch."""
    read: int = 0
    position: SourcePosition = SourcePosition()
    total: int | None = None
    isolate: bool = False
    exhausted: bool = False
    unfinished: dict[int, tuple[int, QueuedItem]] = {}
    """By index, each with its place in the queue."""
    delivered: int = 0
    results: Seqs = field(default_factory=partial(array, "q"))
    """For each undelivered item, the seq of its result: 0 if it has none, negative if it can be retried."""
    failed: Seqs = field(default_factory=partial(array, "q"))
    """The seqs of the delivered failures that can be retried."""
    to_retry: Seqs = field(default_factory=partial(array, "q"))
    failures: int = 0
    """Without those that are to be retried."""
    worked_at: int = 0
    cursor: Json = NULL
    totals: dict[str, Write] = {}
    writes: list[Write] = []

    @property
    def queued(self) -> int:
        return self.delivered + len(self.results)

    @property
    def can_retry(self) -> bool:
        return bool(self.failed) or min(self.results, default=0) < 0

    def add(self, event: ItemsRead) -> None:
        for index, item in enumerate(event.items, event.first):
            self._queue(QueuedItem(index, item.input_json, event.seq, item.error))
        self.read += len(event.items)
        self.position, self.total, self.exhausted = event.position, event.total, event.last
        self.isolate = event.isolate

    def retry(self, event: ItemRetried) -> None:
        self.to_retry.pop()
        self._queue(QueuedItem(event.index, event.input_json, event.seq, retried=True))

    def finish(self, event: ItemFinished) -> None:
        place, _ = self.unfinished.pop(event.index)
        self.results[place - self.delivered] = -event.seq if event.error and event.child else event.seq
        self.failures += event.error is not None
        self.worked_at = event.seq

    def deliver(self, event: ItemsDelivered) -> None:
        self.failed.extend(-seq for seq in self.results[: event.count] if seq < 0)
        del self.results[: event.count]
        self.delivered += event.count
        self.cursor = event.cursor_json
        self.totals.update((write.key, write) for write in event.totals)
        self.writes += event.writes

    def deliverable(self, limit: int) -> tuple[int, ...]:
        """The seqs of the next results, up to the first item that has not finished."""
        return tuple(map(abs, takewhile(bool, islice(self.results, limit))))

    def void_failures(self) -> bool:
        """Mark the failed items for a retry. `to_retry` is taken from its end. True if there was any."""
        for offset, seq in enumerate(self.results):
            if seq < 0:
                self.failed.append(-seq)
                self.results[offset] = -seq
        count, self.failed, voided = len(self.failed), array("q"), self.failed
        voided.reverse()
        self.to_retry = voided + self.to_retry
        self.failures -= count
        return count > 0

    def all_writes(self) -> tuple[Write, ...]:
        return *self.writes, *self.totals.values()

    def history(self, started: int) -> StreamHistory:
        return StreamHistory(
            self.opened,
            self.read,
            self.position,
            self.exhausted,
            tuple(item for _, item in self.unfinished.values()),
            started,
            self.queued,
            self.delivered,
            self.failures,
            self.to_retry.tobytes(),
            self.cursor,
            tuple(self.totals.values()),
            tuple(self.writes),
            self.isolate,
        )

    def _queue(self, item: QueuedItem) -> None:
        self.unfinished[item.index] = self.queued, item
        self.results.append(0)
