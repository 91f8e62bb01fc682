"""Copies and compares sessions. Events pass only through `Store.read` and `Store.commit`, however they are kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import TypeAlias

import msgspec

from ....actors.errors import StoreCorrupt
from ....actors.ports.store import Batch, Lease
from . import tables
from .records import SESSIONS, SessionRecord
from .tables import Tables

Advance: TypeAlias = Callable[[int], None]
"""Is told how many more events are done."""
Mark: TypeAlias = tuple[str, bytes]

_PAGE_EVENTS = 4096


class _Numbered(msgspec.Struct, gc=False):
    seq: int


_decode_seq = msgspec.json.Decoder(_Numbered).decode


def copy_sessions(source: Tables, target: Tables, records: Sequence[SessionRecord], advance: Advance) -> None:
    """Copy sessions that the target lacks. Each row starts as the source's, with no event in its log yet."""
    target.insert(SESSIONS, [record._replace(last_seq=record.trimmed) for record in records])
    names = [record.name for record in records]
    group: dict[str, Batch] = {}
    size = 0

    def commit() -> None:
        for refusal in filter(None, target.store.commit(list(group.values()))):
            raise refusal
        advance(sum(len(batch.events) for batch in group.values()))
        group.clear()

    for record, lease in zip(records, acquire(target, names), strict=True):
        for batch in _batches(source, record, lease):
            if record.name in group or size >= tables.PAGE_BYTES:
                commit()
                size = 0
            group[record.name] = batch
            size += sum(map(len, batch.events)) + sum(len(value) for _, value in batch.marks)
    commit()
    target.store.release(*names)


def differing(source: Tables, target: Tables, advance: Advance) -> Iterator[str]:
    """The names of the target's sessions that the source does not have with the same record, events and marks."""
    for page in target.sessions():
        originals = source.sessions_among(page)
        for record in page:
            if record != originals.get(record.name) or not _same_log(source, target, record, advance):
                yield record.name


def acquire(target: Tables, names: Sequence[str]) -> list[Lease]:
    leases = []
    for answer in target.store.acquire(names):
        if not isinstance(answer, Lease):
            raise answer
        leases.append(answer)
    return leases


def same(originals: Iterable[object], copies: Iterable[object]) -> bool:
    return all(original == copy for original, copy in zip_longest(originals, copies))


def _batches(source: Tables, record: SessionRecord, lease: Lease) -> Iterator[Batch]:
    """Marks are committed only with events. So each page of them but the last goes with a single event."""
    mark_pages = _mark_pages(source, record.name)
    following = next(mark_pages, ())
    for first, events in _pages(source, record):
        _check_events(source, record.name, first, events)
        at = 0
        while at < len(events):
            is_last = first + at == record.last_seq
            marks = (*following, *chain.from_iterable(mark_pages if is_last else ()))
            following = next(mark_pages, ())
            part = tuple(events[at : at + 1 if following else None])
            yield Batch(
                session=record.name,
                epoch=lease.epoch,
                first_seq=first + at,
                events=part,
                time=record.updated,
                marks=marks,
            )
            at += len(part)


def _same_log(source: Tables, target: Tables, record: SessionRecord, advance: Advance) -> bool:
    for first, events in _pages(source, record):
        if target.store.read(record.name, first - 1, len(events)) != events:
            return False
        advance(len(events))
    return same(source.marks(record.name), target.marks(record.name))


def _mark_pages(source: Tables, session: str) -> Iterator[Sequence[Mark]]:
    page: list[Mark] = []
    size = 0
    for key, value in source.marks(session):
        page.append((key, value))
        if (size := size + len(value)) >= tables.PAGE_BYTES or len(page) >= tables.PAGE_ROWS:
            yield page
            page, size = [], 0
    if page:
        yield page


def _pages(source: Tables, record: SessionRecord) -> Iterator[tuple[int, Sequence[bytes]]]:
    """Each page of the log, with its first seq."""
    seq, store = record.trimmed, source.store
    while seq < record.last_seq:
        limit = store.fitting(record.name, seq, min(record.last_seq - seq, _PAGE_EVENTS), tables.PAGE_BYTES)
        if not (events := store.read(record.name, seq, limit)):
            raise _damaged(source, record.name, seq + 1)
        yield seq + 1, events
        seq += len(events)


def _check_events(source: Tables, session: str, first: int, events: Sequence[bytes]) -> None:
    """What format 1 wrote has no checksum, and its copy gets one. So this is the last chance to notice its damage."""
    for seq, event in enumerate(events, first):
        try:
            if _decode_seq(event).seq != seq:
                raise _damaged(source, session, seq)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise _damaged(source, session, seq) from None


def _damaged(source: Tables, session: str, seq: int) -> StoreCorrupt:
    cause = f"event {seq} of session {session!r} is missing or cannot be read"
    return StoreCorrupt(f"cannot read the store {source.name}: it is corrupt: {cause}")
