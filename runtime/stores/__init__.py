"""The stores that come with tellask, and the choice between them."""

import os
import re

from ...actors.errors import StoreError
from ...actors.store import Store
from .memory import MemoryStore

__all__ = ["MemoryStore", "open_store"]

# One slash is enough, since a Path folds two into one. A single letter is a Windows drive.
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.:_-]+):/")


def open_store(where: str | os.PathLike[str], *, create: bool = True) -> Store:
    """Open the string `"memory"`, or a SQLite file. A missing file is made, with its folders, only if `create`."""
    if where in ("memory", ":memory:"):
        return MemoryStore()
    path = os.fspath(where)
    if url := _URL.match(path):
        # Only the scheme is repeated: the rest may hold a password.
        raise StoreError(f'{url[1]}:// stores are not supported; use "memory" or the path of a SQLite file')
    if not path:
        raise StoreError('the name of the store is empty; use "memory" or the path of a SQLite file')

    from .sqlite import SqliteStore

    return SqliteStore(path, create=create)
