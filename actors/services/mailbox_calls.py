"""The requests to the store actor that only a `MailboxStore` can answer. Each gives what its method does."""

from ..errors import StoreError
from ..message import Frozen
from ..ports.mailbox import Request, Row, RowKind
from ..ports.store import MailboxStore


class MailboxCall(Frozen, frozen=True):
    def call(self, store: MailboxStore) -> object:
        raise NotImplementedError


class EditAll(MailboxCall, frozen=True):
    requests: tuple[Request, ...]

    def call(self, store: MailboxStore) -> object:
        return tuple(store.edit(self.requests))


class PeekAll(MailboxCall, frozen=True):
    wanted: tuple[tuple[str, int], ...]
    now: float

    def call(self, store: MailboxStore) -> tuple[tuple[Row, ...] | str, ...]:
        """One damaged row fails the whole call, and must hold up only its own mailbox. That gets the error's text."""
        try:
            return tuple(map(tuple, store.peek(self.wanted, self.now)))
        except StoreError as error:
            if len(self.wanted) == 1:
                return (str(error),)
        store.mailbox([self.wanted[0][0]])  # If the store is down, this fails too, and saves a call for each.
        return tuple(rows for each in self.wanted for rows in PeekAll((each,), self.now).call(store))


class GetMailboxes(MailboxCall, frozen=True):
    addresses: tuple[str, ...]

    def call(self, store: MailboxStore) -> object:
        return tuple(store.mailbox(self.addresses))


class FindDue(MailboxCall, frozen=True):
    topology: str
    now: float
    after: tuple[float, str] | None
    limit: int

    def call(self, store: MailboxStore) -> object:
        return store.due(self.topology, self.now, self.after, self.limit)


class FindRow(MailboxCall, frozen=True):
    address: str
    name: str

    def call(self, store: MailboxStore) -> object:
        return store.find(self.address, self.name)


class ListRows(MailboxCall, frozen=True):
    address: str
    kind: RowKind
    after: tuple[float, int] | None
    limit: int

    def call(self, store: MailboxStore) -> object:
        return tuple(store.rows(self.address, self.kind, self.after, self.limit))


class ListMailboxes(MailboxCall, frozen=True):
    prefix: str
    after: str
    limit: int

    def call(self, store: MailboxStore) -> object:
        return tuple(store.mailboxes(self.prefix, self.after, self.limit))


class Expire(MailboxCall, frozen=True):
    now: float
    unclaimed_before: float

    def call(self, store: MailboxStore) -> object:
        return store.expire(self.now, self.unclaimed_before)


class TrimLog(MailboxCall, frozen=True):
    session: str
    epoch: int
    through: int
    marks: tuple[str, ...]

    def call(self, store: MailboxStore) -> None:
        store.trim(self.session, self.epoch, self.through, self.marks)


class RequireMailboxes(MailboxCall, frozen=True):
    def call(self, store: MailboxStore) -> None:
        store.require_mailboxes()
