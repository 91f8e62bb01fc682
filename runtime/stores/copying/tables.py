"""Reads and writes the records of a SQL store, in pages. A subclass has what differs between the databases."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

from ....actors.errors import StoreCorrupt
from ....actors.ports.store import MailboxStore, SharedStore, SizedStore
from ..checksums import of_mark
from ..formats import ASLEEP, FORMAT, in_format
from ..listing import Dialect
from .marker import MARKER
from .records import IN_FORMAT_1, MAILBOX_TABLES, SESSIONS, Column, SessionRecord, Table, Totals, Version

PAGE_ROWS = 500
PAGE_BYTES = 2 << 20
"""A page ends with the row or the event that takes it past this."""
IN_USE_SECONDS = 1.0
"""How long others get to close a store, as a command that only looks, or a process that was just killed, soon does."""

_SHORT_BYTES = 1024
_WRITTEN = f"last_seq > 0 AND name <> '{MARKER}'"
_UNFINISHED = f"status IN ('running', 'interrupted', 'waiting', 'paused', '{ASLEEP}')"
_OF_LOGS = (
    f"SELECT count(*) AS sessions, sum(last_seq - <trimmed>) AS events FROM sessions WHERE {_WRITTEN}",
    "SELECT count(*) AS n FROM marks",
    f"SELECT count(*) AS n FROM sessions WHERE {_UNFINISHED}",
)
_OF_WRITERS = "SELECT max(<epoch>) AS epoch, sum(last_seq) AS seqs, sum(<trimmed>) AS cut FROM sessions"
_OF_MAILBOXES = (
    "SELECT count(*) AS n FROM mailboxes",
    """SELECT count(*) FILTER (WHERE kind = 'message' AND due = 0) AS messages,
        count(*) FILTER (WHERE kind = 'message' AND due > 0) AS timers,
        count(*) FILTER (WHERE kind = 'failed') AS failed FROM mailbox_rows""",
    "SELECT count(*) AS n FROM receipts",
)
_OF_EDITS = (
    "SELECT count(*) AS n, max(position) AS latest FROM mailbox_rows",
    "SELECT count(*) AS n FROM mailboxes WHERE blocked",
    "SELECT count(*) AS n FROM sessions WHERE unindexed",
)
_TYPES = {"integer": int, "real": float, "time": float, "boolean": bool, "bytes": bytes}


class SqlStore(SharedStore, MailboxStore, SizedStore, Protocol):
    def find_damage(self) -> list[str]: ...


class Tables(ABC):
    dialect: ClassVar[Dialect]
    latest_position: ClassVar[str]
    """SQL for a number that no position which the store has given is above."""
    new_session: ClassVar[dict[str, str]] = {}
    """SQL for the columns of `sessions` that are in no record, and have no default."""

    def __init__(self, store: SqlStore, name: str) -> None:
        self.store = store
        self.name = name
        """With no password."""

    @property
    @abstractmethod
    def format(self) -> int: ...

    @abstractmethod
    def identity(self) -> object:
        """The same under each of the store's names."""

    @abstractmethod
    def is_open_elsewhere(self) -> bool:
        """Whether another store object has it open, in any process, for `IN_USE_SECONDS`."""

    @abstractmethod
    def skip_positions(self, through: int) -> None:
        """Give no position up to this one from now on."""

    @abstractmethod
    def _select(self, statement: str, **values: object) -> Sequence[Sequence[Any]]: ...

    @abstractmethod
    def _write(self, statement: str) -> None: ...

    @abstractmethod
    def _insert(self, statement: str, columns: Sequence[Column], records: Sequence[Sequence[Any]]) -> None:
        """Run an INSERT ... SELECT, in which each `{}` stands for the next column, on all records in one commit."""

    @abstractmethod
    def _decode(self, type: str, stored: Any) -> object: ...

    def version(self) -> Version:
        """It is one statement, and so comes from one snapshot."""
        totals, counters = [*_OF_LOGS], [_OF_WRITERS]
        if has_mailboxes := self.format == FORMAT:
            totals += _OF_MAILBOXES
            counters += (*_OF_EDITS, f"SELECT {self.latest_position} AS latest")
        parts = ", ".join(f"({query}) AS part{n}" for n, query in enumerate(totals + counters))
        (row,) = self._select(in_format(f"SELECT * FROM {parts}", self.format))
        numbers = [int(number or 0) for number in row]
        count = len(Totals._fields) - (0 if has_mailboxes else len(Totals._field_defaults))
        return Version(Totals(*numbers[:count]), tuple(numbers[count:]))

    def last_position(self) -> int:
        return int(self._select(f"SELECT {self.latest_position}")[0][0] or 0) if self.format == FORMAT else 0

    def sessions(self) -> Iterator[list[SessionRecord]]:
        """Pages of the sessions that have events, in the order of their names."""
        return ([SessionRecord(*record) for record in page] for page in self.pages(SESSIONS, _WRITTEN))

    def sessions_among(self, page: Sequence[SessionRecord]) -> dict[str, SessionRecord]:
        """This store's sessions that have the names of those."""
        names = {f"name{n}": self._encode_text(record.name) for n, record in enumerate(page)}
        where = f"{_WRITTEN} AND name IN ({', '.join(map(self.dialect.parameter.format, names))})"
        return {record[0]: SessionRecord(*record) for record in self._records(SESSIONS, where, names)}

    def marks(self, session: str) -> Iterator[tuple[str, bytes]]:
        """A short value that matches its checksum is stored as it is. Only the store knows how it keeps any other."""
        name, least = map(self.dialect.parameter.format, ("name", "least"))
        column = "checksum" if self.format == FORMAT else "NULL"
        statement = f"""
            SELECT key, CASE WHEN length(value) <= {_SHORT_BYTES} THEN value END, {column} FROM marks
            WHERE session = (SELECT id FROM sessions WHERE name = {name}) AND key >= {least}
            ORDER BY key LIMIT {PAGE_ROWS}
        """
        key = ""
        while True:
            rows = self._select(statement, name=self._encode_text(session), least=self._encode_text(key))
            for stored, value, checksum in rows:
                key = self._value("marks", Column("key", "text"), stored)
                if not isinstance(value, bytes) or checksum not in (None, of_mark(session, key, value)):
                    value = self.store.mark(session, key)
                if value is not None:
                    yield key, value
            if len(rows) < PAGE_ROWS:
                return
            key += "\0"  # The very next string.

    def pages(self, table: Table, where: str = "true") -> Iterator[list[tuple[Any, ...]]]:
        """The keys and sizes are read first, so that a page can be bounded in bytes."""
        following: tuple[str, dict[str, object]] = ("true", {})
        while self.format >= table.since_format:
            listing = f"SELECT {table.size}, {table.key} FROM {table.name} WHERE {where} AND {following[0]}"
            if not (listed := self._select(f"{listing} ORDER BY {table.key} LIMIT {PAGE_ROWS}", **following[1])):
                return
            size = 0
            for at, (row_size, *key) in enumerate(listed, 1):
                if (size := size + (row_size or 0)) >= PAGE_BYTES or at == len(listed):
                    through = self._compared(table, "<=", "last", key)
                    yield self._records(
                        table, f"{where} AND {following[0]} AND {through[0]}", following[1] | through[1]
                    )
                    following, size = self._compared(table, ">", "after", key), 0

    def insert(self, table: Table, records: Sequence[Sequence[Any]]) -> None:
        values = {column.name: "{}" for column in table.columns}
        values |= self.new_session if table is SESSIONS else {}
        statement = f"INSERT INTO {table.name} ({', '.join(values)}) SELECT {', '.join(values.values())}"
        if records:
            self._insert(statement, table.columns, records)

    def clear_all_but_logs(self) -> None:
        self._write("DELETE FROM sessions WHERE last_seq = 0")
        for table in reversed(MAILBOX_TABLES):
            self._write(f"DELETE FROM {table.name}")

    def _encode_text(self, text: str) -> object:
        return text

    def _compared(self, table: Table, sign: str, name: str, key: Sequence[object]) -> tuple[str, dict[str, object]]:
        values = {f"{name}{n}": value for n, value in enumerate(key)}
        return f"({table.key}) {sign} ({', '.join(map(self.dialect.parameter.format, values))})", values

    def _records(self, table: Table, where: str, values: dict[str, object]) -> list[tuple[Any, ...]]:
        special = IN_FORMAT_1 if self.format == 1 else {}
        selected = ", ".join(f"{special.get(column.name, column.name)} AS _{column.name}" for column in table.columns)
        rows = self._select(f"SELECT {selected} FROM {table.name} WHERE {where} ORDER BY {table.key}", **values)
        return [tuple(self._value(table.name, *pair) for pair in zip(table.columns, row, strict=True)) for row in rows]

    def _value(self, table: str, column: Column, stored: object) -> Any:
        if stored is None and column.is_optional:
            return None
        if type(value := self._decode(column.type, stored)) is not _TYPES.get(column.type, str):
            cause = f"a value in {table}.{column.name} has the wrong form"
            raise StoreCorrupt(f"cannot read the store {self.name}: it is corrupt: {cause}")
        return value
