"""Looks after a SQLite store's write-ahead log: when it is checkpointed, and that it still has its name.

Before version 3.51.3, SQLite can lose commits if one connection starts a checkpoint just as another starts the log
afresh (its "WAL-reset bug"). Its automatic checkpoints do not exclude writers, so they are off. Ours hold the write
lock, which rules that race out on any version.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ..refusals import Unusable

CHECKPOINT_BYTES = 4 << 20
"""The file is cut to this size whenever the log starts afresh, so a larger file means a longer log."""
EMPTY_SECONDS = 1.0
"""How long emptying the log waits for other connections. All writers wait meanwhile."""

_GONE = "it, or its -wal file, was deleted, moved or replaced while it was in use"


class WriteAheadLog:
    def __init__(self, path: Path, connection: sqlite3.Connection, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connection = connection
        self._connect = connect
        self._paths = os.fsencode(path), os.fsencode(f"{path}-wal")
        # The query makes the -wal file, which then stays for as long as this connection does.
        connection.executescript(
            f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {CHECKPOINT_BYTES}; SELECT * FROM epochs"
        )
        self._inodes = tuple(os.stat(each).st_ino for each in self._paths)
        self._checkpointed_bytes = 0
        """The size of the file at the last checkpoint, for as long as the log has not started afresh since."""
        self._empty_seconds = EMPTY_SECONDS

    def after_write(self) -> None:
        """Raise if the write went to a file that nobody can open any more, and checkpoint if that is due."""
        try:
            main, wal = os.stat(self._paths[0]), os.stat(self._paths[1])
        except FileNotFoundError:
            raise Unusable(_GONE) from None
        if (main.st_ino, wal.st_ino) != self._inodes:
            raise Unusable(_GONE)
        if wal.st_size < self._checkpointed_bytes:
            self._checkpointed_bytes = 0
        # A reader can keep the log from starting afresh. It then has to grow a good deal before the next try.
        if wal.st_size > max(CHECKPOINT_BYTES, self._checkpointed_bytes + CHECKPOINT_BYTES // 16):
            self._checkpointed_bytes = wal.st_size
            # The write has been committed, so a failure here must not fail it.
            with suppress(sqlite3.Error), closing(self._connect()) as writer:
                writer.execute("BEGIN IMMEDIATE")
                self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def empty(self) -> bool:
        """Checkpoint, cut the file to nothing, and say whether that worked. This kind takes the write lock itself."""
        (usual,) = self._connection.execute("PRAGMA busy_timeout").fetchone()
        self._connection.execute(f"PRAGMA busy_timeout = {self._empty_seconds * 1000:.0f}")
        try:
            (is_busy, *_) = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            self._connection.execute(f"PRAGMA busy_timeout = {usual}")
        # Beside a long backup, many deletions in a row must not each wait that long.
        self._empty_seconds = EMPTY_SECONDS / 20 if is_busy else EMPTY_SECONDS
        return not is_busy
