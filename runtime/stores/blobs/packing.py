"""How the SQLite and PostgreSQL stores keep a chunk or a mark that refers to blobs; part of the format.

Such a row is *packed*: it has a `full_size`, and its data is a MessagePack array of bytes and references. Any other row
is taken as it is, so no user's data can pass for a reference.

A blob has a *use* for the session's events, and one for each mark that refers to it. Each records the last seq that
was committed with it, and triggers delete a blob with its last use. A commit sends all the blobs that it refers to, and
the database keeps the new ones, so a writer need not know what is stored.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple, TypeAlias, TypeVar

import msgspec

from ....actors.ports.listing import SORTED
from ....actors.ports.store import Batch
from ..checksums import check_chunk, checked_mark, of_chunk, of_mark
from ..chunks import StoredChunk, chunks
from ..refusals import Corrupt
from .splitting import LARGE_BYTES, Piece, Splitter, escaped, may_split

T = TypeVar("T")

EVENTS, MARK = "events", "mark "
"""The `holder` of a use: the first, or the second and then the mark's key."""

Fetch: TypeAlias = Callable[[Sequence[bytes]], Iterable[bytes]]
"""Gives those of a session's blobs that are stored under these digests, in any order."""
SizedChunk: TypeAlias = tuple[int, int, bytes, int | None, int | None]
"""A `StoredChunk`, and its `full_size` if it is packed."""

_DIGEST_BYTES = 20
_HASHED_AT_ONCE = 2047  # For more, `hashlib` releases the GIL.
_decode = msgspec.msgpack.Decoder(list[bytes | tuple[bytes, int]]).decode


class MissingBlob(Corrupt):
    """It may only have been freed since the row that refers to it was read."""


class Rows(NamedTuple):
    """What a batch adds to the tables. A `full_size` of 0 stands for none."""

    chunks: list[tuple[int, int, bytes, int, int]]
    """The first seq, last seq, data, checksum and full size of each."""
    marks: list[tuple[str, bytes, int, int]]
    """The key, data, checksum and full size of each."""
    uses: dict[tuple[str, bytes], tuple[int, bytes]]
    """By holder and digest, the last seq and the blob."""


def digest_of(blob: bytes) -> bytes:
    digest, view = sha256(), memoryview(blob)
    for start in range(0, len(blob), _HASHED_AT_ONCE):
        digest.update(view[start : start + _HASHED_AT_ONCE])
    return digest.digest()[:_DIGEST_BYTES]


def rows_of(batch: Batch, splitter: Splitter | None) -> Rows:
    """With no splitter, nothing is packed."""
    session, rows, last = batch.session, Rows([], [], {}), 0
    has_long_event = may_split(batch.events)
    for first, last, data in chunks(batch.events, batch.first_seq):
        size = 0
        if has_long_event and splitter and (parts := splitter.split(session, data)):
            size, data = len(data), _pack(parts, EVENTS, last, rows)
        rows.chunks.append((first, last, data, of_chunk(session, first, last, data) + size, size))
    for key, data in dict(batch.marks).items() if batch.marks else ():
        size = 0
        # The database compares the values of sorted marks.
        is_large = len(data) > LARGE_BYTES and not key.startswith(SORTED)
        if splitter and is_large and (parts := splitter.split(session, data)):
            size, data = len(data), _pack(parts, MARK + key, last, rows)
        rows.marks.append((key, data, of_mark(session, key, data) + size, size))
    return rows


def unpacked_chunks(session: str, stored: Iterable[SizedChunk], fetch: Fetch) -> list[StoredChunk]:
    """The chunks in full. Those that were packed have been checked, and come with no checksum."""
    chunks: list[StoredChunk] = []
    packed = {}
    for first, last, data, checksum, size in stored:
        if size is not None:
            check_chunk(session, first, last, data, checksum, size)
            packed[len(chunks)] = f"events {first} to {last} of session {session!r}", data
        chunks.append((first, last, data, checksum))
    for at, lines in zip(packed, _unpack(list(packed.values()), fetch), strict=True):
        chunks[at] = *chunks[at][:2], lines, None
    return chunks


def unpacked_mark(session: str, key: str, data: bytes, checksum: int | None, size: int | None, fetch: Fetch) -> bytes:
    checked_mark(session, key, data, checksum, size)
    return data if size is None else _unpack([(f"the mark {key!r} of session {session!r}", data)], fetch)[0]


def references(packed: bytes) -> list[tuple[bytes, int]]:
    """The digest and the number of escapes of each piece that a packed row refers to."""
    return [part for part in _parts(packed) if isinstance(part, tuple)]


def rereading(read: Callable[[], T]) -> T:
    """Read rows and then their blobs. A writer may free those in between, so a blob is lost only if missed twice."""
    missed = None
    while True:
        try:
            return read()
        except MissingBlob as error:
            if error.cause == missed:
                raise
            missed = error.cause


def _pack(parts: Iterable[bytes | Piece], holder: str, seq: int, rows: Rows) -> bytes:
    packed: list[bytes | tuple[bytes, int]] = []
    for part in parts:
        if isinstance(part, Piece):
            rows.uses[holder, (digest := digest_of(part.data))] = seq, part.data
            packed.append((digest, part.escapes))
        elif part:
            packed.append(part)
    return msgspec.msgpack.encode(packed)


def _unpack(packed: Sequence[tuple[str, bytes]], fetch: Fetch) -> list[bytes]:
    """Each row comes with the words that name it. Blobs are found by their true digest, which checks them."""
    needed = {reference: name for name, data in packed for reference in references(data)}
    digests = sorted({digest for digest, _ in needed})
    blobs = {digest_of(blob): blob for blob in fetch(digests)} if digests else {}
    pieces = {}
    for (digest, escapes), name in needed.items():
        if digest not in blobs:
            raise MissingBlob(f"the stored value {digest.hex()}, which is part of {name}, is lost or damaged")
        pieces[digest, escapes] = escaped(blobs[digest], escapes)
    return [b"".join(pieces[part] if isinstance(part, tuple) else part for part in _parts(data)) for _, data in packed]


def _parts(packed: bytes) -> list[bytes | tuple[bytes, int]]:
    try:
        return _decode(packed)
    except msgspec.DecodeError:
        raise Corrupt("a row that refers to stored values cannot be read") from None
