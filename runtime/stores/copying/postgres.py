"""The records of a PostgreSQL store. Writing them takes no more than the grants that serving does."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..listing import POSTGRES
from ..postgres.database import Row
from ..postgres.store import PostgresStore
from . import tables
from .records import Column

_TYPES = {"integer": "bigint", "real": "float8", "time": "float8", "boolean": "boolean", "word": "text"}
_IDENTITY = """
    SELECT extract(epoch FROM pg_postmaster_start_time()), current_database()::text, 'sessions'::regclass::bigint
"""
_POSITIONS_AT_ONCE = 1_000_000
# Setting the sequence would need a grant of its own.
_SKIP = f"""
    SELECT max(next_position())
    FROM generate_series(1, least(%(through)s::bigint - next_position(), {_POSITIONS_AT_ONCE}))
"""


class PostgresTables(tables.Tables):
    dialect = POSTGRES
    # A role that may not read the sequence gets null for it.
    latest_position = """greatest(
        (SELECT last_value FROM pg_sequences WHERE schemaname = current_schema() AND sequencename = 'positions'),
        (SELECT max(position) FROM mailbox_rows), (SELECT max(position) FROM receipts)
    )"""

    def __init__(self, store: PostgresStore, name: str) -> None:
        super().__init__(store, name)
        self._client = store._client

    @property
    def format(self) -> int:
        self._client.is_migrated()
        return self._client.format.version

    def identity(self) -> object:
        return self._select(_IDENTITY)

    def is_open_elsewhere(self) -> bool:
        return self._client.database.is_open_elsewhere(tables.IN_USE_SECONDS)

    def skip_positions(self, through: int) -> None:
        while through and self._client.write(_SKIP, through=str(through)) != [(None,)]:
            pass

    def _select(self, statement: str, **values: object) -> list[Row]:
        return self._client.read(statement, **values)

    def _write(self, statement: str) -> None:
        self._client.write(statement)

    def _insert(self, statement: str, columns: Sequence[Column], records: Sequence[Sequence[Any]]) -> None:
        arrays = {
            f"_{column.name}": [
                value.encode() if column.type == "text" and value is not None else value for value in of
            ]
            for column, *of in zip(columns, *records, strict=True)
        }
        typed = ", ".join(f"%(_{column.name})s::{_TYPES.get(column.type, 'bytea')}[]" for column in columns)
        given = f"unnest({typed}) AS given ({', '.join(arrays)})"
        self._client.write(f"{statement.format(*arrays)} FROM {given}", **arrays)

    def _encode_text(self, text: str) -> object:
        return text.encode()

    def _decode(self, type: str, stored: Any) -> object:
        if type == "text" and stored is not None:
            with suppress(UnicodeDecodeError):
                return stored.decode()
        return stored
