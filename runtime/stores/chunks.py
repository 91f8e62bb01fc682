"""Splits events into chunks, and back. The SQLite and PostgreSQL stores keep one chunk in each row."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .checksums import check_chunk, of_chunk
from .refusals import Corrupt

StoredChunk: TypeAlias = tuple[int, int, bytes, int | None]
"""A chunk's first seq, last seq and lines, and its checksum unless it was written in format 1."""

MAX_SEQ = 2**63 - 1
# A reader loads whole chunks, so these limits bound the cost of a small read. A larger event gets its own chunk.
_CHUNK_EVENTS = 256
_CHUNK_BYTES = 64 << 10


def chunks(events: Sequence[bytes], first_seq: int) -> list[tuple[int, int, bytes]]:
    """The rows for consecutive events: each row's first seq, its last seq, and its events joined by newlines."""
    if len(events) == 1:
        return [(first_seq, first_seq, events[0])]
    if len(events) <= _CHUNK_EVENTS and sum(map(len, events)) <= _CHUNK_BYTES:
        return [(first_seq, first_seq + len(events) - 1, b"\n".join(events))]
    size = min(_CHUNK_EVENTS // 2, (len(events) + 1) // 2)
    return [row for at in range(0, len(events), size) for row in chunks(events[at : at + size], first_seq + at)]


def events_of(session: str, stored: Iterable[StoredChunk], after: int, end: int, last_seq: int) -> list[bytes]:
    """The events above `after` and up to `end`, of a log that ends at `last_seq`. The chunks are in order."""
    events: list[bytes] = []
    seq, end = after, min(end, last_seq)
    for first, last, lines, checksum in stored:
        check_chunk(session, first, last, lines, checksum)
        if last > last_seq:
            raise Corrupt(f"session {session!r} has an event {last}, though it is recorded to end at {last_seq}")
        split = lines.split(b"\n")
        if first > seq + 1 or (events and first <= seq) or len(split) != last - first + 1:
            raise _lost(session, seq, last)
        events += split[seq + 1 - first :]
        seq = last
    if seq < end:
        raise _lost(session, seq, end)
    return events[: max(end - after, 0)]


def rest_of(session: str, stored: StoredChunk, through: int) -> StoredChunk:
    """What is left of a chunk once its events up to `through` are removed."""
    last = stored[1]
    lines = b"\n".join(events_of(session, [stored], through, last, last))
    return through + 1, last, lines, of_chunk(session, through + 1, last, lines)


def _lost(session: str, after: int, last: int) -> Corrupt:
    return Corrupt(f"session {session!r} has lost events between {after + 1} and {last}")
