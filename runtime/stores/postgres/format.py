"""Which format a PostgreSQL store has, and its migration."""

from collections.abc import Callable
from typing import TypeVar

from psycopg import errors

from ..formats import FORMAT
from ..refusals import Corrupt, Unusable
from .database import Database
from .schema import MIGRATE

T = TypeVar("T")

# Other processes' statements queue behind a migration that waits for a table, so it gives way, and tries again. The
# last wait is longer than the second after which autovacuum gives way in its turn.
_LOCK_WAITS_MS = (100, 200, 400, 800, 1600)
_NOT_ALLOWED = "this role may not migrate it; run `tellask migrate` as the role that owns its tables"
_IN_USE = "another connection, such as a backup, keeps its tables in use; run `tellask migrate` once that has ended"


class Format:
    """Shared by a store's connections. Call its methods within `Database.using`."""

    def __init__(self) -> None:
        self.version: int = FORMAT

    def refresh(self, database: Database) -> int:
        """Read the format, on a connection that is open."""
        ((found,),) = database.run_script("SELECT max(version) FROM tellask_format")
        if found is None:
            raise Corrupt("the table tellask_format is empty")
        if found > FORMAT:
            raise Unusable(f"it has format {found}, and this tellask reads up to format {FORMAT}; upgrade tellask")
        if found < 1:
            raise Corrupt(f"there is no format {found}")
        self.version = int(found)
        return self.version

    def run(self, database: Database, statement: Callable[[int], T]) -> T:
        """Run a statement that is written for a format, and again if another process has migrated the store."""
        version = self.version
        try:
            return statement(version)
        except errors.UndefinedColumn:
            if self.refresh(database) == version:
                raise
        return statement(self.version)

    def migrate(self, database: Database) -> str | None:
        """Migrate the store, or say why it stays as it is."""
        if not database.is_open():
            database.open()
        for wait in _LOCK_WAITS_MS:
            if self.refresh(database) == FORMAT:
                return None
            try:
                database.run_script(f"SET LOCAL lock_timeout = {wait}; {MIGRATE}")
            except errors.InsufficientPrivilege:
                return _NOT_ALLOWED
            except (errors.LockNotAvailable, errors.DeadlockDetected, errors.QueryCanceled):
                pass
        return None if self.refresh(database) == FORMAT else _IN_USE
