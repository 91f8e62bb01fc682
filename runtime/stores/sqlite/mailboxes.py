"""The mailboxes of the SQLite store. Each query packs its result into one JSON value, with text and data in hex."""

import sqlite3
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from msgspec.json import Decoder

from ....actors.ports.mailbox import Applied, Due, MailboxInfo, Request, Row, RowKind
from ..checksums import checked_row
from ..operations import Operation, applied, of_requests
from ..pages import EXPIRED_AT_ONCE, PEEK_BYTES, PEEK_SIGNALS, due_page, least_address
from ..refusals import check_requests
from .database import Database, error_code, transaction
from .locks import SessionLocks
from .statements import Values, insert, statements

T = TypeVar("T")

_PackedRow: TypeAlias = tuple[int, str, int, RowKind, int, str | None, int, str]
_PackedInfo: TypeAlias = tuple[int, str, str, int, int, int, int | None]
_decode_rows = Decoder(list[_PackedRow]).decode
_decode_infos = Decoder(list[_PackedInfo]).decode
_decode_due = Decoder(list[tuple[int, str]]).decode
_decode_outcomes = Decoder(list[tuple[int, int, int, int]]).decode

_FLOAT, _INTEGER = struct.Struct("d"), struct.Struct("q")
_NO_DATA = bytearray()
_FORGET_OUTCOMES = ("forget outcomes", *[0] * 11, _NO_DATA)

_OUTCOMES = "SELECT json_group_array(json_array(edit, outcome, position, removed)) FROM outcomes"
_PACK_ROWS = """json_group_array(json_array(
    {index}, hex(topology), position, kind, r.due, CASE WHEN name IS NOT NULL THEN hex(name) END, checksum, hex(data)
))"""
_PACK_INFOS = "json_group_array(json_array({index}, hex(address), hex(topology), messages, failed, blocked, due))"
_GROUP = f"""
    SELECT position FROM (
        SELECT position, sum(size) OVER (ORDER BY due, position ROWS UNBOUNDED PRECEDING) - size AS before FROM (
            SELECT position, due, length(data) AS size FROM mailbox_rows
            WHERE address = column2 AND {{}} ORDER BY due, position LIMIT {{}}
        )
    ) WHERE before < {PEEK_BYTES}
"""
# ?1 is the time and ?2 the limit, since a LIMIT cannot come from a row.
_PEEK = f"""
    WITH given AS (SELECT ?1, ?2)
    SELECT {_PACK_ROWS.format(index="column1")}
    FROM (VALUES {{}}) CROSS JOIN mailboxes AS m ON m.address = column2 CROSS JOIN mailbox_rows AS r ON position IN (
        {_GROUP.format("kind = 'signal' AND due <= ?1", PEEK_SIGNALS)}
        UNION ALL {_GROUP.format("kind = 'message' AND due = 0 AND ?1 >= 0", "?2")}
        UNION ALL {_GROUP.format("kind = 'message' AND due > 0 AND due <= ?1", "?2")}
    ) WHERE typeof(column2) = 'text'
"""
_OF_ADDRESS = f"""
    SELECT {_PACK_ROWS.format(index=0)} FROM mailboxes AS m CROSS JOIN mailbox_rows AS r ON position IN ({{}})
    WHERE m.address = :address
"""
_FIND = _OF_ADDRESS.format("SELECT position FROM mailbox_rows WHERE address = :address AND name = :name")
# Two searches, since SQLite would seek by `due` alone for (due, position) > (:due, :position).
_ROWS = _OF_ADDRESS.format("""
    SELECT position FROM (
        SELECT due, position FROM mailbox_rows
        WHERE address = :address AND kind = :kind AND due = :due AND position > :position
        UNION ALL SELECT due, position FROM mailbox_rows WHERE address = :address AND kind = :kind AND due > :due
        ORDER BY due, position LIMIT :limit
    )
""")
_DUE = """
    SELECT json_group_array(json_array(due, hex(address))), (
        SELECT min(due) FROM mailboxes WHERE topology = :topology AND due > :now
    ) FROM (
        SELECT due, address FROM mailboxes
        WHERE topology = :topology AND (due, address) > (:due, :address) AND due <= :now
        ORDER BY due, address LIMIT :limit + 1
    )
"""
_MAILBOX = f"""
    SELECT {_PACK_INFOS.format(index="column1")} FROM (VALUES {{}}) CROSS JOIN mailboxes ON address = column2
    WHERE typeof(column2) = 'text'
"""
_MAILBOXES = f"""
    SELECT {_PACK_INFOS.format(index=0)} FROM (
        SELECT * FROM mailboxes WHERE address >= :least AND address < :prefix || x'ff' ORDER BY address LIMIT :limit
    )
"""
_EXPIRE_RECEIPTS = f"""
    DELETE FROM receipts
    WHERE (address, id) IN (SELECT address, id FROM receipts WHERE until <= ? LIMIT {EXPIRED_AT_ONCE})
"""
_EXPIRE_ROWS = f"""
    DELETE FROM mailbox_rows WHERE position IN (
        SELECT position FROM mailboxes AS m CROSS JOIN mailbox_rows AS r ON r.address = m.address
        WHERE topology = '' AND m.due < ?1 AND kind IN ('message', 'signal') AND r.due < ?1 LIMIT {EXPIRED_AT_ONCE}
    )
"""


class SqliteMailboxes:
    """The methods of `MailboxStore` that do not touch a log."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._locks = SessionLocks(database.path)

    def require_mailboxes(self) -> None:
        if not self._database.is_migrated():
            with self._database.writing():
                pass

    def edit(self, requests: Sequence[Request]) -> list[Applied]:
        if not requests:
            return []
        check_requests(requests)
        with self._database.writing() as connection:
            return apply_requests(connection, requests)

    def peek(self, wanted: Sequence[tuple[str, int]], now: float) -> list[list[Row]]:
        by_limit = defaultdict(list)
        for index, (address, limit) in enumerate(wanted):
            by_limit[limit].append((index, address))

        def query(connection: sqlite3.Connection) -> list[list[Row]]:
            found: list[list[Row]] = [[] for _ in wanted]
            for limit, addresses in by_limit.items():
                for packed in _peek(connection, addresses, bits_of(now), limit):
                    found[packed[0]].append(_row(wanted[packed[0]][0], packed))
            return [sorted(rows, key=lambda row: (row.kind != "signal", row.due, row.position)) for rows in found]

        return self._read(query, [[] for _ in wanted])

    def due(self, topology: str, now: float, after: tuple[float, str] | None, limit: int) -> Due:
        due, address = (bits_of(after[0]), after[1]) if after else (-1, "")
        values = {"topology": topology, "now": bits_of(now), "due": due, "address": address, "limit": limit}

        def query(connection: sqlite3.Connection) -> tuple[list[tuple[float, str]], float | None]:
            packed, upcoming = connection.execute(_DUE, values).fetchone()
            found = sorted((time_of(due), _text(address)) for due, address in _decode_due(packed))
            return found, None if upcoming is None else time_of(upcoming)

        found, upcoming = self._database.read(query) if self._database.is_migrated() else ([], None)
        locked = self._locks.held_by_others([address for _, address in found]) if found else ()
        return due_page(found, locked, after, limit, upcoming)

    def find(self, address: str, name: str) -> Row | None:
        return next(iter(self._rows(_FIND, address, name=name)), None)

    def rows(self, address: str, kind: RowKind, after: tuple[float, int] | None, limit: int) -> list[Row]:
        due, position = after or (0, 0)
        try:
            return self._rows(_ROWS, address, kind=kind, due=bits_of(due), position=position, limit=limit)
        except _TooLarge:
            page = self.rows(address, kind, after, limit // 2)
            return page and page + self.rows(address, kind, (page[-1].due, page[-1].position), limit - len(page))

    def mailbox(self, addresses: Sequence[str]) -> list[MailboxInfo | None]:
        def query(connection: sqlite3.Connection) -> dict[int, MailboxInfo]:
            return {
                packed[0]: _info(packed)
                for statement in statements(connection, _MAILBOX, list(enumerate(addresses)))
                for packed in _decode_infos(connection.execute(*statement).fetchone()[0])
            }

        found: dict[int, MailboxInfo] = self._read(query, {})
        return [found.get(index) for index in range(len(addresses))]

    def mailboxes(self, prefix: str, after: str, limit: int) -> list[MailboxInfo]:
        def query(connection: sqlite3.Connection) -> list[MailboxInfo]:
            values = {"least": least_address(prefix, after), "prefix": prefix, "limit": limit}
            infos = map(_info, _decode_infos(connection.execute(_MAILBOXES, values).fetchone()[0]))
            return sorted(infos, key=lambda info: info.address)

        return self._read(query, [])

    def expire(self, now: float, unclaimed_before: float) -> bool:
        if not self._database.is_migrated():
            return False
        with self._database.writing() as connection, transaction(connection):
            receipts = connection.execute(_EXPIRE_RECEIPTS, (bits_of(now),)).rowcount
            rows = connection.execute(_EXPIRE_ROWS, (bits_of(unclaimed_before),)).rowcount
        return EXPIRED_AT_ONCE in (receipts, rows)

    def _read(self, query: Callable[[sqlite3.Connection], T], in_format_1: T) -> T:
        return self._database.read(query) if self._database.is_migrated() else in_format_1

    def _rows(self, statement: str, address: str, **values: Any) -> list[Row]:
        def query(connection: sqlite3.Connection) -> list[Row]:
            try:
                (packed,) = connection.execute(statement, {"address": address, **values}).fetchone()
            except sqlite3.DataError as error:
                if error_code(error) == sqlite3.SQLITE_TOOBIG and values.get("limit", 1) > 1:
                    raise _TooLarge from error
                raise
            return sorted((_row(address, row) for row in _decode_rows(packed)), key=lambda row: (row.due, row.position))

        return self._read(query, [])


class _TooLarge(Exception):
    """A page of rows does not fit into one of SQLite's values."""


def apply_requests(connection: sqlite3.Connection, requests: Sequence[Request]) -> list[Applied]:
    insert(connection, "operations", [_FORGET_OUTCOMES, *operation_rows(of_requests(requests))])
    answers = [applied()] * len(requests)
    for edit, outcome, position, removed in _decode_outcomes(connection.execute(_OUTCOMES).fetchone()[0]):
        answers[edit - 1] = applied(outcome, position, removed)
    return answers


def operation_rows(operations: Iterable[Operation]) -> list[Values]:
    """The rows to insert into the `operations` view."""
    return [
        (
            *(action, edit, address, 0 if name is None else name, number, bits_of(time) if time else 0),
            *(topology, kind, 0, 0, 0, 0, bytearray(data) if data else _NO_DATA),
        )
        for action, edit, address, name, number, time, topology, kind, data in operations
    ]


def _peek(connection: sqlite3.Connection, addresses: Sequence[Values], now: int, limit: int) -> list[_PackedRow]:
    try:
        return [
            packed
            for sql, values in statements(connection, _PEEK, addresses)
            for packed in _decode_rows(connection.execute(sql, [now, limit, *values]).fetchone()[0])
        ]
    except sqlite3.DataError as error:
        if error_code(error) != sqlite3.SQLITE_TOOBIG or len(addresses) == 1:
            raise
    half = len(addresses) // 2
    return _peek(connection, addresses[:half], now, limit) + _peek(connection, addresses[half:], now, limit)


def _row(address: str, packed: _PackedRow) -> Row:
    _, topology, position, kind, due, name, checksum, data = packed
    row = Row(
        address=address,
        topology=_text(topology),
        kind=kind,
        data=bytes.fromhex(data),
        due=time_of(due),
        name=None if name is None else _text(name),
        position=position,
    )
    return checked_row(row, checksum)


def _info(packed: _PackedInfo) -> MailboxInfo:
    _, address, topology, messages, failed, blocked, due = packed
    return MailboxInfo(
        address=_text(address),
        topology=_text(topology),
        messages=messages,
        failed=failed,
        blocked=bool(blocked),
        due=None if due is None else time_of(due),
    )


def _text(hexadecimal: str) -> str:
    return bytes.fromhex(hexadecimal).decode()


def bits_of(time: float) -> int:
    """A time as it is stored: its IEEE 754 bits, which sort as times from 0 on do. JSON would round a REAL."""
    return int(_INTEGER.unpack(_FLOAT.pack(time + 0.0))[0])


def time_of(bits: int) -> float:
    return float(_FLOAT.unpack(_INTEGER.pack(bits))[0])
