"""How a store cuts a batch's events into rows."""

from collections.abc import Iterator, Sequence

# A reader loads whole chunks, so these bound what a small page costs. A larger event has a chunk of its own.
_CHUNK_EVENTS = 256
_CHUNK_BYTES = 64 << 10


def chunks(events: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
    """The number of events in each chunk, and those events joined by newlines."""
    if len(events) == 1 or (len(events) <= _CHUNK_EVENTS and sum(map(len, events)) <= _CHUNK_BYTES):
        yield len(events), b"\n".join(events)
    else:
        middle = len(events) // 2
        yield from chunks(events[:middle])
        yield from chunks(events[middle:])
