"""Splits a batch's events into chunks. The SQLite and PostgreSQL stores keep one chunk in each row."""

from collections.abc import Sequence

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
