"""The session that a copy keeps in its target until it has verified that. No caller can name it: it has a tab."""

from contextlib import suppress

from ....actors.errors import StoreCorrupt
from ....actors.ports.store import SharedStore

MARKER = "\tunfinished copy"


def is_unfinished(store: SharedStore) -> bool:
    # A damaged store must still open, so that it can be checked and its other sessions read.
    with suppress(StoreCorrupt):
        return MARKER in store.ends([MARKER])
    return False
