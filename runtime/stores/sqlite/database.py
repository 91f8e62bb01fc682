"""The connection to a SQLite store. It opens lazily, closes before a fork, and turns failures into `StoreError`.

The database file is opened only through SQLite. Closing any other descriptor of that file would drop the POSIX locks of
every connection in the process.
"""

import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError

from ....actors.errors import StoreCorrupt, StoreError
from ....actors.kernel.actor import logger
from ....actors.kernel.forks import ForkGuard
from ..formats import FORMAT
from ..refusals import Corrupt, Unusable
from .deflating import add_functions
from .schema import APPLICATION_ID, FORMAT_1, MIGRATION
from .views import VIEWS
from .wal import WriteAheadLog

T = TypeVar("T")

BUSY_SECONDS = 30.0
# On macOS only `fullfsync` flushes the drive's cache. `secure_delete` overwrites what is deleted or replaced.
_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY"

_MISSING = "it does not exist"
_FOREIGN = "it is another program's SQLite database, not a tellask store"
_CAUSES = {
    sqlite3.SQLITE_BUSY: "another connection has kept it locked for too long",
    sqlite3.SQLITE_CANTOPEN: "it, or its -wal or -shm file, cannot be opened",
    sqlite3.SQLITE_CORRUPT: "it is corrupt",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk failed or is full, or a quota or file size limit was reached",
    sqlite3.SQLITE_NOTADB: "it is not a SQLite database",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_TOOBIG: "a value is too large for SQLite",
}
# These errors leave the connection open. On a full disk it can still read, and a new one might not even open.
_TRANSIENT = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_DAMAGE = (Corrupt, DecodeError, UnicodeDecodeError)


class Database:
    """Runs work on a connection that it opens when needed. Every failure becomes a `StoreError`."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool) -> None:
        self._name = os.fspath(path)
        self._connection: sqlite3.Connection | None = None
        self._log: WriteAheadLog | None = None
        """Set once the connection is ready to write."""
        self.format = FORMAT
        # Close before a fork. Otherwise SQLite in the child would believe that it holds the parent's file locks.
        self._guard = ForkGuard(before=self.close)
        if "\0" in self._name:
            raise StoreError(f"cannot open the store {self._name!r}: a path cannot hold a null character")
        with self._calling("open"):
            self.path = Path(os.path.realpath(os.path.expanduser(path)))
            self._wal = Path(f"{self.path}-wal")
            if create:
                self._create_if_missing()
            self._read(lambda _: None)

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """The result of `query`, which may be run more than once. It must be written for the current `format`."""
        with self._calling("read"):
            return self._read(query)

    def is_migrated(self) -> bool:
        if self.format != FORMAT:
            self.read(self._check_format)
        return self.format == FORMAT

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection to the migrated store. It is in autocommit mode, and has the views of views.py."""
        with self._calling("write to"):
            if self._connection is None and (cause := self._why_read_only()):
                raise Unusable(cause)
            connection = self._connect()
            if self._log is None:
                # A restored backup may be in another journal mode.
                _switch_to_wal(connection)
                self._migrate(connection)
                connection.executescript(VIEWS)
                self._log = WriteAheadLog(self.path, connection, partial(self._open, "mode=rw"))
            yield connection
            self._log.after_write()

    def erase_deleted(self) -> None:
        """Remove the earlier copies of pages from the -wal file, or warn if another connection still reads them."""
        with self._calling("write to"):
            if self._log and not self._log.empty():
                logger.warning(
                    "what was deleted from the store %s is still in its files, since another connection keeps reading "
                    "or writing; it goes with the next deletion, or when the last connection closes",
                    self._name,
                )

    def is_open_elsewhere(self, seconds: float) -> bool:
        """Whether another connection stays open for this long. A user who may only read cannot tell, and gets False."""
        self.close()
        with self._calling("read"):
            if self._why_read_only():
                return False
            # In WAL mode every connection keeps a shared lock on the file, and this one asks for an exclusive lock.
            with closing(self._open("mode=rw")) as connection:
                connection.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
                try:
                    connection.executescript("PRAGMA locking_mode = EXCLUSIVE; SELECT * FROM epochs")
                except sqlite3.OperationalError as error:
                    if error_code(error) != sqlite3.SQLITE_BUSY:
                        raise
                    return True
            return False

    def close(self) -> None:
        with self._guard:
            connection, self._connection, self._log = self._connection, None, None
            if connection is not None:
                connection.close()

    @contextmanager
    def _calling(self, verb: str) -> Iterator[None]:
        with self._guard:
            try:
                yield
            except (sqlite3.Error, OSError, UnicodeError, DecodeError, Unusable) as error:
                if verb == "open" or error_code(error) not in _TRANSIENT:
                    self.close()
                kind = StoreCorrupt if _is_damage(error, verb) else StoreError
                raise kind(f"cannot {verb} the store {self._name}: {_cause(error)}") from error

    def _create_if_missing(self) -> None:
        if self._size():
            # A journal file may be left from an interrupted creation. Rolling it back then leaves an empty database.
            if not Path(f"{self.path}-journal").exists() or self._why_read_only():
                return
            self._identify()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if cause := self._why_read_only():
            raise Unusable(cause)
        with closing(self._open("mode=rwc")) as connection:
            # Create the tables before switching to WAL, so that `_identify` finds the application id in the main file.
            with transaction(connection):
                if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    for statement in FORMAT_1 + MIGRATION:
                        connection.execute(statement)
            self._check_format(connection)
            _switch_to_wal(connection)

    def _migrate(self, connection: sqlite3.Connection) -> None:
        if self.format != FORMAT:
            with transaction(connection):
                # Another process may have been first.
                if self._check_format(connection) != FORMAT:
                    for statement in MIGRATION:
                        connection.execute(statement)
            self.format = FORMAT

    def _check_format(self, connection: sqlite3.Connection) -> int:
        self.format = _format_of(connection)
        return self.format

    def _query(self, connection: sqlite3.Connection, query: Callable[[sqlite3.Connection], T]) -> T:
        """Run the query, and again if it failed because another process has migrated the store."""
        known = self.format
        try:
            return query(connection)
        except sqlite3.OperationalError as error:
            if error_code(error) != sqlite3.SQLITE_ERROR or self._check_format(connection) == known:
                raise
        return query(connection)

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        if self._connection is not None or not self._why_read_only():
            return self._query(self._connect(), query)
        # A read-only user must not create the -wal and -shm files, since the owner could not write to them. With no
        # -wal file the main file is the whole store, so read it without locks, and retry if it changed meanwhile.
        while True:
            before = self._fingerprint()
            shared = before[0]
            try:
                self._identify()
                with closing(self._open("mode=ro" if shared else "immutable=1")) as connection:
                    self._check_format(connection)
                    result = self._query(connection, query)
                if shared or self._fingerprint() == before:
                    return result
            except (sqlite3.Error, DecodeError, Unusable):
                if self._fingerprint() == before:
                    raise

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._identify()
            connection = self._open("mode=rw")
            try:
                self._check_format(connection)
                connection.executescript(_SETTINGS)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _open(self, options: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?{options}",
            uri=True,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        add_functions(connection)
        return connection

    def _identify(self) -> None:
        """Reject another program's database by its header. A normal connection might modify it, to recover it."""
        if not self._size():
            raise Unusable("it is an empty file" if self.path.exists() else _MISSING)
        # This read takes no lock and may see a half-done write, so ignore errors: a real connection checks again.
        with suppress(sqlite3.Error), closing(self._open("immutable=1")) as connection:
            if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise Unusable(_FOREIGN)

    def _size(self) -> int:
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return 0
        if stat.S_ISDIR(found.st_mode):
            raise Unusable("it is a folder, not a SQLite file")
        # SQLite takes a file of one byte for an empty one, and would overwrite it.
        if not stat.S_ISREG(found.st_mode) or found.st_size == 1:
            raise Unusable(_CAUSES[sqlite3.SQLITE_NOTADB])
        return found.st_size

    def _why_read_only(self) -> str | None:
        for path, cause in (self.path, "it is read-only"), (self.path.parent, "its folder is read-only"):
            if path.exists() and not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
                return cause
        return None

    def _fingerprint(self) -> tuple[bool, int, int]:
        """Whether a -wal file exists, and the main file's mtime and size. Used to detect a concurrent writer."""
        found = self.path.stat()
        return self._wal.exists(), found.st_mtime_ns, found.st_size


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """A transaction that takes the write lock at once. After a read, SQLite would fail rather than wait for it."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def error_code(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error from elsewhere."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_damage(error: Exception, verb: str) -> bool:
    """A query of ours that SQLite can prepare and not evaluate has met a value that we would not have written."""
    code = error_code(error)
    has_odd_value = code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_MISMATCH) and "no such" not in str(error)
    return isinstance(error, _DAMAGE) or code == sqlite3.SQLITE_CORRUPT or (verb == "read" and has_odd_value)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return _MISSING if isinstance(error, FileNotFoundError) else f"{error.strerror}: {error.filename}"
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object!r} is not valid Unicode"
    if isinstance(error, DecodeError | UnicodeDecodeError):
        return f"it is corrupt: a stored value has the wrong form ({error})"
    return _CAUSES.get(error_code(error)) or " ".join(str(error).split())


def _format_of(connection: sqlite3.Connection) -> int:
    application, version = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    if application != APPLICATION_ID:
        raise Unusable(_FOREIGN)
    if version > FORMAT:
        raise Unusable(f"it has format {version}, newer than the format {FORMAT} that is known here; upgrade tellask")
    if version < 1:
        raise Corrupt(f"there is no format {version}")
    return int(version)


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """Switch to WAL mode, with retries: this upgrades a read lock, so SQLite may fail as busy without waiting."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            (mode,) = connection.execute("PRAGMA journal_mode = WAL").fetchone()
        except sqlite3.OperationalError as error:
            if error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)
        else:
            if mode != "wal":
                raise Unusable("its file system does not support SQLite's write-ahead log")
            return
