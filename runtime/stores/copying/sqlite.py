"""The records of a SQLite store."""

import sqlite3
from collections.abc import Sequence
from typing import Any, ClassVar

from ..listing import SQLITE
from ..sqlite.database import transaction
from ..sqlite.mailboxes import bits_of, time_of
from ..sqlite.store import SqliteStore
from . import tables
from .records import Column


class SqliteTables(tables.Tables):
    dialect = SQLITE
    latest_position = "(SELECT latest FROM positions)"
    new_session: ClassVar[dict[str, str]] = {"lease_epoch": "0"}

    def __init__(self, store: SqliteStore, name: str) -> None:
        super().__init__(store, name)
        self._database = store._database

    @property
    def format(self) -> int:
        self._database.is_migrated()
        return self._database.format

    def identity(self) -> object:
        found = self._database.path.stat()
        return found.st_dev, found.st_ino

    def is_open_elsewhere(self) -> bool:
        return self._database.is_open_elsewhere(tables.IN_USE_SECONDS)

    def skip_positions(self, through: int) -> None:
        self._write(f"UPDATE positions SET latest = max(latest, {through})")

    def _select(self, statement: str, **values: object) -> list[sqlite3.Row]:
        return self._database.read(lambda connection: connection.execute(statement, values).fetchall())

    def _write(self, statement: str) -> None:
        with self._database.writing() as connection:
            connection.execute(statement)

    def _insert(self, statement: str, columns: Sequence[Column], records: Sequence[Sequence[Any]]) -> None:
        rows = (list(map(_encoded, columns, record)) for record in records)
        with self._database.writing() as connection, transaction(connection):
            connection.executemany(statement.replace("{}", "?"), rows)

    def _decode(self, type: str, stored: Any) -> object:
        if type in ("time", "boolean") and isinstance(stored, int):
            return time_of(stored) if type == "time" else bool(stored)
        return stored


def _encoded(column: Column, value: Any) -> object:
    return bits_of(value) if column.type == "time" and value is not None else value
