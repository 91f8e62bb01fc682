"""How a database store cuts a batch's events into rows."""

from collections.abc import Sequence

# A reader loads whole chunks, so these bound what a small page costs. A larger event has a chunk of its own.
_CHUNK_EVENTS = 256
_CHUNK_BYTES = 64 << 10


def chunks(events: Sequence[bytes]) -> list[tuple[int, bytes]]:
    """The number of events in each chunk, and those events joined by newlines."""
    if len(events) == 1:
        return [(1, events[0])]
    if len(events) <= _CHUNK_EVENTS and sum(map(len, events)) <= _CHUNK_BYTES:
        return [(len(events), b"\n".join(events))]
    size = min(_CHUNK_EVENTS // 2, (len(events) + 1) // 2)
    return [chunk for start in range(0, len(events), size) for chunk in chunks(events[start : start + size])]
