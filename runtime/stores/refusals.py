"""The checks and errors that all stores share, so that they reject the same things with the same messages."""

import math
from collections.abc import Sequence
from itertools import repeat
from operator import contains

from ...actors.errors import SessionBusy, StoreError
from ...actors.ports.mailbox import Edit, Request
from ...actors.ports.store import Batch, Lease

_NEWLINES = repeat(ord("\n"))


class Unusable(Exception):
    """A failure that the database's driver does not report itself. The caller turns it into a `StoreError`."""


class Corrupt(Unusable):
    def __init__(self, cause: str) -> None:
        super().__init__(f"it is corrupt: {cause}")
        self.cause = cause


def locked(session: str) -> SessionBusy:
    return SessionBusy(f"session {session!r} is in use by another writer")


def replaced(session: str) -> SessionBusy:
    return SessionBusy(f"session {session!r} was taken over by another writer, or deleted")


def row_gone(session: str) -> SessionBusy:
    return SessionBusy(f"a mailbox row that session {session!r} was to take is gone")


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
        if batch.mailbox is not None:
            _check_edit(batch.mailbox)
    if len(batches) > 1 and len({batch.session for batch in batches}) < len(batches):
        raise StoreError("a commit must hold at most one batch for each session")


def check_requests(requests: Sequence[Request]) -> None:
    for request in requests:
        _check_edit(request.edit)
        if len(request.edit.put) != 1 and (request.receipt or request.if_absent or request.max_messages is not None):
            raise StoreError("a request with a receipt, if_absent or max_messages must put exactly one row")
        if request.receipt:
            _check_text(request.receipt[0])
        if request.receipt and not 0 <= request.receipt[1] < math.inf:
            raise StoreError(
                f"the receipt {request.receipt[0]!r} must end at a finite time, not at {request.receipt[1]}"
            )


def check_trim(session: str, epoch: int, through: int, latest: Lease | None) -> None:
    if latest is None or latest.epoch != epoch:
        raise replaced(session)
    if through >= latest.last_seq:
        raise StoreError(f"session {session!r} must keep its last event, {latest.last_seq}; cannot trim to {through}")


def _check_edit(edit: Edit) -> None:
    for row in edit.put:
        _check_text(row.address, row.topology, row.name or "")
        if not 0 <= row.due < math.inf:
            raise StoreError(f"a row for {row.address!r} must be due at 0 or a finite time after it, not at {row.due}")
    if edit.block and not edit.block[1]:
        raise StoreError(f"the mailbox {edit.block[0]!r} needs a topology to be blocked or unblocked")
    for texts in edit.remove:
        _check_text(*texts)


def _check_text(*texts: str) -> None:
    for text in texts:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise StoreError(f"{text!r} is not valid Unicode") from None
