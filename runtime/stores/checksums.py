"""The checksums of stored rows; part of the format. Each covers a row's data and the place where the row belongs."""

from collections.abc import Iterable
from zlib import crc32

from ...actors.ports.mailbox import Row
from .refusals import Corrupt

# `crc32` releases the GIL for more than this, and getting it back can take as long as summing several megabytes.
_PIECE_BYTES = 5 << 10
_PIECEWISE_BYTES = 4 << 20


def of_chunk(session: str, first_seq: int, last_seq: int, lines: bytes) -> int:
    """A packed row adds its `full_size` to this, as a packed mark does to its own."""
    return _crc(f"events {first_seq} {last_seq} {session}", lines)


def of_mark(session: str, key: str, value: bytes) -> int:
    return _crc(f"mark {len(key)} {key} {session}", value)


def of_row(row: Row) -> int:
    """The database adds the row's position to this, since it is the database that chooses the position."""
    name = "-" if row.name is None else f"{len(row.name)} {row.name}"
    return _crc(f"{row.kind} {abs(float(row.due)).hex()} {name} {row.address}", row.data)


def of_receipt(address: str, id: str, until: float) -> int:
    """The database adds the position that the receipt stands for."""
    return _crc(f"receipt {float(until).hex()} {len(id)} {id} {address}", b"")


def sealed_mail(address: str, data: bytes) -> bytes:
    """The data with its checksum in front."""
    return _crc(f"mail {address}", data).to_bytes(4) + data


def intact_mail(stored: Iterable[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
    """The data of sealed mail. What is damaged is left out, since a sender posts again until it has an answer."""
    return [(address, data[4:]) for address, data in stored if data == sealed_mail(address, data[4:])]


def checked_mark(session: str, key: str, value: bytes, checksum: int | None, full_size: int | None = None) -> bytes:
    if checksum is not None and checksum != of_mark(session, key, value) + (full_size or 0):
        raise Corrupt(f"the mark {key!r} of session {session!r} does not match its checksum")
    return value


def check_chunk(session: str, first: int, last: int, lines: bytes, checksum: int | None, full_size: int = 0) -> None:
    if checksum is not None and checksum != of_chunk(session, first, last, lines) + full_size:
        raise Corrupt(f"events {first} to {last} of session {session!r} do not match their checksum")


def checked_row(row: Row, checksum: int) -> Row:
    if row.due < 0 or checksum != of_row(row) + row.position:
        raise Corrupt(f"row {row.position} of the mailbox {row.address!r} does not match its checksum")
    return row


def _crc(place: str, data: bytes) -> int:
    crc = crc32(place.encode())
    if not _PIECE_BYTES < len(data) <= _PIECEWISE_BYTES:
        return crc32(data, crc)
    view = memoryview(data)
    for start in range(0, len(data), _PIECE_BYTES):
        crc = crc32(view[start : start + _PIECE_BYTES], crc)
    return crc
