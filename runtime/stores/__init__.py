"""The stores that come with tellask, and the choice between them."""

import os
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ...actors.errors import StoreError
from ...actors.ports.store import Store
from ..extras import extra
from .copying.marker import is_unfinished
from .memory.store import MemoryStore
from .postgres.address import SCHEMES, Address

if TYPE_CHECKING:
    from .postgres.store import PostgresStore
    from .sqlite.store import SqliteStore

__all__ = ["MemoryStore", "open_store", "without_secrets"]

# Matches a URL's scheme. One slash is enough, since `Path` folds two into one. A single letter is a Windows drive.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.:_-]+):/")
_KEYWORDS = re.compile(r"(^|[\s;])(host|hostaddr|port|dbname|user|(ssl)?password|passfile|service|sslmode)\s*=", re.I)
_CHOICES = '"memory", the path of a SQLite file or a postgresql:// URL'


def open_store(where: str | os.PathLike[str], *, create: bool = True) -> Store:
    """Open the string `"memory"`, a `postgresql://` URL or a SQLite file. What is missing is made only if `create`."""
    if where in ("memory", ":memory:"):
        return MemoryStore()
    with ExitStack() as unless_whole:
        store = open_database(path := os.fspath(where), create=create)
        unless_whole.callback(store.close)
        if is_unfinished(store):
            raise unfinished_copy(path)
        unless_whole.pop_all()
    return store


def open_database(path: str, *, create: bool) -> "SqliteStore | PostgresStore":
    """This also opens the target of a copy that has not finished."""
    if path.startswith(SCHEMES):
        with extra("postgres", "a postgresql:// store"):
            from .postgres.store import PostgresStore

        return PostgresStore(path, create=create)
    if url := _URL.match(path):
        # The error quotes only the scheme: the rest of the URL may hold a password.
        if url[1].lower().startswith("postgres"):
            raise StoreError("the URL of a PostgreSQL store must be a string that starts with exactly postgresql://")
        raise StoreError(f"{url[1]}:// stores are not supported; use {_CHOICES}")
    if _KEYWORDS.search(path):
        raise StoreError("a PostgreSQL store is named by a postgresql:// URL, not by keywords and values")
    if not path:
        raise StoreError(f"the name of the store is empty; use {_CHOICES}")

    from .sqlite.store import SqliteStore

    return SqliteStore(path, create=create)


def unfinished_copy(where: str) -> StoreError:
    cause = "`tellask copy` has not finished writing it; wait for that command, or run it again"
    return StoreError(f"cannot open the store {without_secrets(where)}: {cause}")


def without_secrets(where: str) -> str:
    """A store's path or URL without any password, for messages."""
    return Address(where).shown if where.startswith(SCHEMES) else where
