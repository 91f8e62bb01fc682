"""The checks and errors that all stores share, so that they reject the same things with the same messages."""

from collections.abc import Sequence
from itertools import repeat
from operator import contains

from ...actors.errors import SessionBusy, StoreError
from ...actors.ports.store import Batch, Lease

_NEWLINES = repeat(ord("\n"))


class Unusable(Exception):
    """A failure that the database's driver does not report itself. The caller turns it into a `StoreError`."""


def locked(session: str) -> SessionBusy:
    return SessionBusy(f"session {session!r} is in use by another writer")


def replaced(session: str) -> SessionBusy:
    return SessionBusy(f"session {session!r} was taken over by another writer, or deleted")


def refusal(batch: Batch, latest: Lease | None) -> SessionBusy | None:
    """The error for a batch whose epoch or first seq does not continue `latest`, or None if it may be appended."""
    if latest is None or latest.epoch != batch.epoch:
        return replaced(batch.session)
    if batch.first_seq != latest.last_seq + 1:
        return SessionBusy(
            f"session {batch.session!r} ends at event {latest.last_seq}, so an append cannot start at {batch.first_seq}"
        )
    return None


def check_form(batches: Sequence[Batch]) -> None:
    """Raise for an empty batch, a newline in an event or a repeated session. Each would corrupt later seqs."""
    for batch in batches:
        if not batch.events or any(map(contains, batch.events, _NEWLINES)):
            raise StoreError(f"a batch for session {batch.session!r} must hold one or more events, each on one line")
    if len(batches) > 1 and len({batch.session for batch in batches}) < len(batches):
        raise StoreError("a commit must hold at most one batch for each session")
