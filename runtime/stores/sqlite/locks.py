"""The SQLite store's single-writer locks: each session locks one byte of a lock file.

The operating system frees these locks when their process ends, and a forked child does not inherit them. But they
belong to the whole process: two stores in one process do not conflict, and closing any descriptor of the file drops all
its locks. So `_files` records which store holds each lock, and keeps one descriptor open while any is held.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from ....actors.errors import StoreError
from ....actors.kernel.forks import ForkGuard

# `_lock` and `_probe` raise BlockingIOError or PermissionError if another process holds the byte.
if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _unlock(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def _probe(descriptor: int, offset: int) -> None:
        # Windows locks are mandatory: a locked byte cannot be read.
        os.lseek(descriptor, offset, os.SEEK_SET)
        os.read(descriptor, 1)

    def _copy_permissions(descriptor: int, database: Path) -> None:
        """Nothing to do: on Windows a new file inherits its folder's permissions."""

else:
    import fcntl

    def _lock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def _unlock(descriptor: int, offset: int) -> None:
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)

    def _probe(descriptor: int, offset: int) -> None:
        os.lseek(descriptor, offset, os.SEEK_SET)
        os.lockf(descriptor, os.F_TEST, 1)

    def _copy_permissions(descriptor: int, database: Path) -> None:
        """Give a new lock file the database's mode and owner, if permitted, so that the same users can write both."""
        with suppress(OSError):
            like = database.stat()
            os.fchmod(descriptor, like.st_mode & 0o666)
            os.fchown(descriptor, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)


def _offset(session: str) -> int:
    """The byte that locks a session; part of the format. 40 bits, as some file systems cannot seek further."""
    return int.from_bytes(blake2b(session.encode(errors="surrogatepass"), digest_size=5).digest(), "big")


class _LockFile:
    """An open lock file. Sessions whose offsets collide share their byte, which is locked while either is held."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.holders: dict[int, dict[str, SessionLocks]] = {}

    def take(self, session: str, owner: "SessionLocks") -> bool:
        offset = _offset(session)
        if offset not in self.holders:
            try:
                _lock(self.descriptor, offset)
            except (BlockingIOError, PermissionError):
                return False
        holders = self.holders.setdefault(offset, {})
        if session in holders:
            return False
        holders[session] = owner
        return True

    def release(self, session: str, owner: "SessionLocks") -> None:
        offset = _offset(session)
        holders = self.holders.get(offset, {})
        if holders.get(session) is owner:
            del holders[session]
            if not holders:
                del self.holders[offset]
                _unlock(self.descriptor, offset)

    def is_held(self, session: str, ignoring: "SessionLocks | None") -> bool:
        offset = _offset(session)
        if offset in self.holders:
            return self.holders[offset].get(session, ignoring) is not ignoring
        try:
            _probe(self.descriptor, offset)
        except (BlockingIOError, PermissionError):
            return True
        return False


# The open lock files, keyed by device and inode. A key by path would go stale if the file were removed and recreated.
_files: dict[tuple[int, int], _LockFile] = {}


def _forget_files() -> None:
    while _files:
        os.close(_files.popitem()[1].descriptor)


_guard = ForkGuard(in_child=_forget_files)


class SessionLocks:
    """One store's locks on the sessions of a database. Nothing here waits for a lock or writes to the file."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._path = Path(f"{database}-lock")

    def take(self, sessions: Sequence[str]) -> list[bool]:
        """Try to lock each session, and return which were locked. If this raises, it has taken no lock."""
        with self._table():
            file = self._find() or self._open_for_locking()
            taken: list[bool] = []
            try:
                for session in sessions:
                    taken.append(file.take(session, self))
            except BaseException:
                self.release([session for session, ours in zip(sessions, taken, strict=False) if ours])
                raise
            return taken

    def release(self, sessions: Sequence[str]) -> None:
        """Release the sessions' locks. Sessions that this store has not locked are ignored."""
        with self._table():
            for file in _files.values():
                for session in sessions:
                    file.release(session, self)

    def release_all(self) -> None:
        with self._table():
            self.release([session for file in _files.values() for held in file.holders.values() for session in held])

    def free(self, sessions: Sequence[str]) -> set[str]:
        """The sessions that nobody has locked. This only tests the locks, so it cannot make a writer fail."""
        return set(sessions) - self._held(sessions, ignoring=None)

    def held_by_others(self, sessions: Sequence[str]) -> set[str]:
        """The sessions that another store has locked, in this process or in another."""
        return self._held(sessions, ignoring=self)

    def _held(self, sessions: Sequence[str], ignoring: "SessionLocks | None") -> set[str]:
        with self._table():
            try:
                file = self._find() or _register(os.open(self._path, os.O_RDONLY))
            except FileNotFoundError:
                return set()
            return {session for session in sessions if file.is_held(session, ignoring)}

    @contextmanager
    def _table(self) -> Iterator[None]:
        with _guard:
            try:
                yield
            except OSError as error:
                raise StoreError(f"cannot use the store's lock file {self._path}: {error.strerror}") from error
            finally:
                for identity in [identity for identity, file in _files.items() if not file.holders]:
                    os.close(_files.pop(identity).descriptor)

    def _find(self) -> _LockFile | None:
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return None
        return _files.get((found.st_dev, found.st_ino))

    def _open_for_locking(self) -> _LockFile:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            descriptor = os.open(self._path, os.O_RDWR)
        else:
            _copy_permissions(descriptor, self._database)
        return _register(descriptor)


def _register(descriptor: int) -> _LockFile:
    opened = os.fstat(descriptor)
    return _files.setdefault((opened.st_dev, opened.st_ino), _LockFile(descriptor))
