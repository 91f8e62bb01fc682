"""The command that brings a store to the current format."""

from contextlib import closing

from ....actors.ports.store import MailboxStore
from ...stores import open_store, without_secrets
from ...stores.formats import FORMAT
from ...system import default_store


def migrate_store(where: str | None) -> str:
    """Migrate a store that exists, unless that is done already, and give the line to print."""
    where = default_store() if where is None else where
    with closing(open_store(where, create=False)) as store:
        assert isinstance(store, MailboxStore)
        store.require_mailboxes()
    return f"the store {without_secrets(where)} has format {FORMAT}"
