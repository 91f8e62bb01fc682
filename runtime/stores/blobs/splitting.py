"""Decides which pieces of an event or a mark are worth keeping once. Readers do not depend on these rules.

Large data is split whole, at places that depend only on the bytes around them (content-defined chunking). So a value
gives the same pieces wherever it stands, but for those at its ends. A long JSON string is unescaped first, so that rows
give the same pieces as a prompt that quotes them.

Other data stays in its row, since a blob costs more than it saves unless it is used again and again. Only the start of
a long string is taken out, once the session has repeated it enough. That is what an instruction looks like.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import NamedTuple
from zlib import crc32

import msgspec

LARGE_BYTES = 64 << 10
"""Data is large above this size. A smaller string becomes a blob once its copies add up to it."""
MIN_BYTES = 1 << 10
"""Nothing shorter becomes a blob."""

_LONG_STRING_BYTES = 16 << 10
_MAX_PIECE_BYTES = 32 << 10
_COUNTED_PREFIXES = 8192
_BLOCK_BYTES = 2 << 10
_MULTIPLIER = 0x9E3779B97F4A7C15
_OVERLAP = 16
_ESCAPES = ((b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\r", b"\\r"), (b"\t", b"\\t"))


class Piece(NamedTuple):
    """Stands for `escaped(data, escapes)`."""

    data: bytes
    escapes: int


def escaped(data: bytes, times: int) -> bytes:
    """The data as it stands in a JSON string, within this many of them. This is part of the format."""
    for _ in range(times):
        for character, escape in _ESCAPES:
            data = data.replace(character, escape)
    return data


def may_split(events: Iterable[bytes]) -> bool:
    return max(map(len, events)) >= MIN_BYTES


class Splitter:
    """Counts the strings that it has seen lately, in bounded memory. What it forgets only takes more space."""

    def __init__(self) -> None:
        self._counter: Callable[[int], Iterator[int]] = lru_cache(_COUNTED_PREFIXES)(lambda checksum: count(1))

    def split(self, session: str, data: bytes) -> list[bytes | Piece] | None:
        """The data in order, as bytes to keep in its row and pieces to keep once, or None if all stays in the row."""
        if len(data) > LARGE_BYTES:
            return list(_split_large(data, 0))
        parts: list[bytes | Piece] = []
        done = 0
        for start, end in _long_strings(data, MIN_BYTES):
            if (end := self._end_of_repeated(session, data, start, end)) > start:
                parts += data[done:start], Piece(data[start:end], 0)
                done = end
        return [*parts, data[done:]] if parts else None

    def _end_of_repeated(self, session: str, data: bytes, start: int, end: int) -> int:
        """Count the string, and its prefixes in steps of `MIN_BYTES`. Gives the end of the longest that is due."""
        checksum, repeated = crc32(session.encode()), start
        for at in range(start, end, MIN_BYTES):
            stop = min(at + MIN_BYTES, end)
            checksum = crc32(data[at:stop], checksum)
            if next(self._counter(checksum)) * (stop - start) > LARGE_BYTES:
                repeated = stop
        return repeated


def _split_large(data: bytes, escapes: int) -> Iterator[bytes | Piece]:
    done = 0
    for start, end in _long_strings(data, _LONG_STRING_BYTES):
        yield from _pieces(data, done, start, escapes)
        text = _unescaped(data[start:end])
        yield from _pieces(data, start, end, escapes) if text is None else _split_large(text, escapes + 1)
        done = end
    yield from _pieces(data, done, len(data), escapes)


def _long_strings(data: bytes, least: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of at least this many bytes in which every quote is escaped."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    start = 0
    while start + least <= len(data):
        if (end := data.rfind(b'"', start, start + least)) < 0:
            if (end := data.find(b'"', start + least)) < 0:
                end = len(data)
            yield start, end
        start = end + 1


def _unescaped(string: bytes) -> bytes | None:
    """The text of a string that has escapes, if escaping it gives exactly these bytes again."""
    if b"\\" not in string:
        return None
    try:
        text = msgspec.json.decode(b'"%b"' % string, type=str).encode()
    except (msgspec.DecodeError, UnicodeError):
        return None
    return text if escaped(text, 1) == string else None


def _pieces(data: bytes, start: int, end: int, escapes: int) -> Iterator[bytes | Piece]:
    while end - start >= MIN_BYTES:
        cut = _next_cut(data, start + MIN_BYTES, min(start + _MAX_PIECE_BYTES, end))
        yield Piece(data[start:cut], escapes)
        start = cut
    yield escaped(data[start:end], escapes)


def _next_cut(data: bytes, first: int, last: int) -> int:
    """The first place between these that passes two tests, as one in 8,192 does.

    The first is a rolling hash of 8 bytes, which one multiplication gives for a whole block. The second looks at
    `MIN_BYTES`, so that what all the rows of a table have in common does not decide.
    """
    hashes = b""
    for block in range(first, last, _BLOCK_BYTES):
        window = data[block - _OVERLAP : min(block + _BLOCK_BYTES, last)]
        product = int.from_bytes(window, "little") * _MULTIPLIER
        hashes = product.to_bytes(len(window) + 8, "little")[_OVERLAP:-8]
        at = hashes.find(0)
        while at >= 0:
            if crc32(data[block + at - MIN_BYTES : block + at]) % 32 == 0:
                return block + at
            at = hashes.find(0, at + _OVERLAP)
    if last - first < _MAX_PIECE_BYTES - MIN_BYTES:
        return last
    # Text that repeats itself may have no such place. Cutting it at its least hash gives few distinct pieces.
    return last - len(hashes) + hashes.index(min(hashes))
