"""Runs a PostgreSQL store's statements in the format that it has, and migrates it before the first write."""

from collections.abc import Callable, Mapping

import psycopg

from ..formats import FORMAT, in_format
from .address import Address
from .database import Database, Row
from .format import Format
from .schema import prepare


class Client:
    def __init__(self, address: Address, *, create: bool) -> None:
        self.database = Database(address, "store", {})
        self.format = Format()
        self._tried_to_migrate = False
        with self.database.using("open"):
            prepare(self.database, address.schema, create=create)
            self.format.refresh(self.database)

    def read(self, statement: str, **values: object) -> list[Row]:
        with self.database.using("read"):
            try:
                return self._run(statement, values)
            except psycopg.OperationalError:
                if self.database.connection is None or not self.database.connection.broken:
                    raise
            self.database.close()
            return self._run(statement, values)

    def write(self, statement: str | Callable[[int], str], **values: object) -> list[Row]:
        """Run a write with no retry, since a statement whose response was lost may have been committed."""
        self.before_writing()
        with self.database.using("write to"):
            return self._run(statement, values)

    def before_writing(self) -> None:
        """Try once to migrate. If that is not possible, writes go on in format 1."""
        if not self._tried_to_migrate:
            self.migrate()

    def migrate(self) -> str | None:
        """Migrate the store if it has format 1. Returns why it still has that format, or None."""
        if self.format.version == FORMAT:
            return None
        with self.database.using("migrate"):
            obstacle = self.format.migrate(self.database)
        self._tried_to_migrate = True
        return obstacle and f"it has format 1, which has no mailboxes, and {obstacle}"

    def is_migrated(self) -> bool:
        if self.format.version != FORMAT:
            self.read("SELECT <epoch> FROM sessions WHERE false")
        return self.format.version == FORMAT

    def _run(self, statement: str | Callable[[int], str], values: Mapping[str, object]) -> list[Row]:
        def run(version: int) -> list[Row]:
            text = statement if isinstance(statement, str) else statement(version)
            return self.database.run(in_format(text, version), values)

        return self.format.run(self.database, run)
