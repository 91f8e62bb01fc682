"""The requests to the store actor that only a `MailboxStore` can answer. Each gives what its method does."""

from ..message import Frozen
from ..ports.mailbox import Request, RowKind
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

    def call(self, store: MailboxStore) -> object:
        return tuple(map(tuple, store.peek(self.wanted, self.now)))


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
