"""The checker's rules for the queue of one streaming map. Of a finished item it keeps at most one bit."""

from collections import OrderedDict
from typing import NamedTuple

from ....actors.log.events import Event, ItemFinished, ItemRetried, ItemsDelivered, ItemsRead
from ....topology.values import Json, same

ITEM_EVENTS = (ItemsRead, ItemFinished, ItemRetried, ItemsDelivered)


class _Queued(NamedTuple):
    place: int
    since: int
    input: Json
    retried: bool = False
    is_unreadable: bool = False


class StreamChecker:
    def __init__(self) -> None:
        self._read = self._queued = self._delivered = 0
        self._exhausted = False
        self._unfinished: OrderedDict[int, _Queued] = OrderedDict()
        """By index, in the order of the queue."""
        self._failed = bytearray()
        """A bit for each index: whether the item has run and failed, and is not queued again."""

    @property
    def is_done(self) -> bool:
        return self._exhausted and self._delivered == self._queued

    def is_queued(self, index: int) -> bool:
        return index in self._unfinished and not self._unfinished[index].is_unreadable

    def check(self, event: Event) -> str | None:
        """The rule that the event breaks."""
        match event:
            case ItemsRead():
                return self._read_items(event)
            case ItemFinished():
                return self._finish(event)
            case ItemRetried():
                return self._retry(event)
            case ItemsDelivered():
                return self._deliver(event)
        return None

    def _read_items(self, event: ItemsRead) -> str | None:
        expected, was_exhausted = self._read, self._exhausted
        for index, item in enumerate(event.items, event.first):
            self._queue(index, _Queued(self._queued, event.seq, item.input_json, False, item.error is not None))
        self._read, self._exhausted = event.first + len(event.items), event.last
        if was_exhausted:
            return "items are read after the source has ended"
        if event.first != expected:
            return f"items are skipped or read twice: item {expected} should come next"
        return None if event.items or event.last else "it reads no item, though the source has not ended"

    def _finish(self, event: ItemFinished) -> str | None:
        if (item := self._unfinished.pop(event.index, None)) is None:
            return f"item {event.index} finishes, but is not queued"
        if event.error and event.child:
            byte, bit = divmod(event.index, 8)
            self._failed += bytes(max(0, byte + 1 - len(self._failed)))
            self._failed[byte] |= 1 << bit
        if (item.since, item.retried) != (event.since, event.retried) or not same(item.input, event.input_json):
            return f"item {event.index} is not the one that event {item.since} has queued"
        if item.is_unreadable == bool(event.child) or (item.is_unreadable and not event.error):
            return "an item runs if it could be read, and otherwise fails without running"
        return None

    def _retry(self, event: ItemRetried) -> str | None:
        byte, bit = divmod(event.index, 8)
        self._queue(event.index, _Queued(self._queued, event.seq, event.input_json, retried=True))
        if not (0 <= byte < len(self._failed) and self._failed[byte] & 1 << bit):
            return f"item {event.index} is retried, but its last result is not a failure, or it is queued already"
        self._failed[byte] ^= 1 << bit
        return None

    def _deliver(self, event: ItemsDelivered) -> str | None:
        self._delivered += event.count
        finished = next((item.place for item in self._unfinished.values()), self._queued)
        if event.count < 1:
            return "it delivers nothing"
        return "it delivers the result of an item that has not finished" if self._delivered > finished else None

    def _queue(self, index: int, item: _Queued) -> None:
        self._unfinished[index] = item
        self._queued += 1
