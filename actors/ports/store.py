"""The Store protocol: durable, append-only logs with one writer each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from ..errors import SessionBusy
from ..message import Frozen
from .mailbox import Applied, Due, Edit, MailboxInfo, Request, Row, RowKind

Status: TypeAlias = Literal["idle", "running", "waiting", "paused", "interrupted", "completed", "failed", "cancelled"]
"""The status of a run, or of a session's last run. A session that has had no run is `idle`."""


class Lease(Frozen, frozen=True):
    """The right to append to a session, whose log so far ends at `last_seq`."""

    epoch: int
    last_seq: int


class Batch(Frozen, frozen=True, kw_only=True, gc=False):
    """One or more events for one session, committed whole or not at all. Each is a line of JSON, with no newline.

    `status` and `topology` replace the session's own unless they are None. `marks` are small values derived from
    the log, such as a checkpoint; each replaces the session's earlier mark of that key.
    Only a `MailboxStore` is given `mailbox` and `asleep`.
    """

    session: str
    epoch: int
    first_seq: int
    events: tuple[bytes, ...]
    time: float
    status: Status | None = None
    topology: str | None = None
    marks: tuple[tuple[str, bytes], ...] = ()
    mailbox: Edit | None = None
    """Committed with the events, in the order of the batches. If it is refused, so is the batch, with `SessionBusy`."""
    asleep: bool = False
    """With the status `running`: the run goes on by itself, so it is not `interrupted` while its lock is free."""


class SessionInfo(Frozen, frozen=True, kw_only=True):
    """A session at a glance. `created` and `updated` are the times of its first and its last commit."""

    session: str
    status: Status
    topology: str | None
    events: int
    created: float
    updated: float
    asleep: bool = False
    """Whether its run, which is `running`, holds no process while it waits for a time or an answer."""
    trimmed: int = 0
    """How many of its `events`, from the first on, have been removed."""


@runtime_checkable
class Store(Protocol):
    """Methods block, and are called by one thread at a time. Any of them raises `StoreError` if the store fails."""

    def acquire(self, sessions: Sequence[str]) -> Sequence[Lease | SessionBusy]:
        """Lock each session and give it a new epoch, or answer `SessionBusy` where someone holds its lock."""
        ...

    def release(self, *sessions: str) -> None:
        """Give up those of the locks that are held. This works even when the store cannot be written."""
        ...

    def commit(self, batches: Sequence[Batch]) -> Sequence[SessionBusy | None]:
        """Make the batches, each of another session, durable in one transaction.

        A batch whose epoch is not the session's latest, or that does not start right after the log's end, is
        answered with `SessionBusy` and fails no other.
        """
        ...

    def read(self, session: str, after: int, limit: int) -> Sequence[bytes]:
        """The first `limit` events whose seq is above `after`; fewer only at the log's end. It needs no lock."""
        ...

    def mark(self, session: str, key: str) -> bytes | None:
        """The session's latest mark of that key."""
        ...

    def sessions(self, prefix: str, status: Status | None = None) -> Sequence[SessionInfo]:
        """The sessions that have events and whose id starts with `prefix`, most recently updated first.

        One that was left `running` and whose lock nobody holds is reported as `interrupted`. Servers ask for that
        status every few seconds, so finding those must not cost more as finished sessions pile up.
        """
        ...

    def info(self, session: str) -> SessionInfo | None:
        """What `sessions` says of this one."""
        ...

    def delete(self, session: str, epoch: int) -> None:
        """Remove the session's events and marks, or raise `SessionBusy` if `epoch` is not its latest.

        The epoch is spent: no lease from before the deletion can ever append again.
        """
        ...

    def close(self) -> None:
        """Release every lock, and all else that the store holds."""
        ...


@runtime_checkable
class SharedStore(Store, Protocol):
    """A store that several processes use. Its mail is how a command reaches the one that owns a session."""

    def ends(self, sessions: Sequence[str]) -> Mapping[str, int]:
        """The last seq of each of the sessions that exists."""
        ...

    def post(self, address: str, data: bytes) -> None:
        """Leave mail. It need not be durable, and may go after a minute.

        If the address is a session's id, the mail is void once that session's epoch has changed.
        """
        ...

    def collect(self, addresses: Collection[str]) -> Sequence[tuple[str, bytes]]:
        """Remove the mail for these addresses, and give each piece with its address, oldest first."""
        ...

    def hint(self, callback: Callable[[], None], on: bool) -> None:
        """Start or stop calling back, from any thread, when another process has committed or posted.

        This only makes readers quicker, so a store that cannot tell does nothing.
        """
        ...


@runtime_checkable
class SizedStore(Store, Protocol):
    """A store that knows the sizes of events without reading them, so that a page can be bounded in bytes."""

    def fitting(self, session: str, after: int, limit: int, max_bytes: int) -> int:
        """The `limit` with which `read` gives about `max_bytes`, or the given one if that gives less."""
        ...


@runtime_checkable
class MailboxStore(Store, Protocol):
    """A store with durable mailboxes, which entities and sleeping runs need. No call costs more as others' rows grow.

    Deleting a session, even one with no events, also deletes its receipts, signals and failed messages. Its mailbox
    goes too, unless it has messages: it is then unblocked, and keeps those.
    """

    def require_mailboxes(self) -> None:
        """Migrate the store if it has an older format. If that is not allowed, raise `Refused`, saying what to do.

        Until a store is migrated, the methods that only read find no mailboxes, and `expire` does nothing. Where it
        cannot be migrated, `edit`, `trim` and a commit with `mailbox` or `asleep` raise `StoreError`.
        """
        ...

    def edit(self, requests: Sequence[Request]) -> Sequence[Applied]:
        """Make the edits durable, in order, and up to 1,000 of them in one transaction. This needs no lock."""
        ...

    def peek(self, wanted: Sequence[tuple[str, int]], now: float) -> Sequence[Sequence[Row]]:
        """For each address and limit, rows that are due, from one snapshot of that mailbox, blocked or not.

        They are its first 1,000 signals, its first `limit` messages whose `due` is 0, and its first `limit` other
        messages, each group by `due` and then by `position`. A group ends early once it holds a megabyte of data.
        """
        ...

    def due(self, topology: str, now: float, after: tuple[float, str] | None, limit: int) -> Due:
        """The mailboxes whose `due` has come, without those whose sessions another store object has locked."""
        ...

    def find(self, address: str, name: str) -> Row | None: ...

    def rows(self, address: str, kind: RowKind, after: tuple[float, int] | None, limit: int) -> Sequence[Row]:
        """A page of a mailbox's rows of one kind, by `due` and then by `position`."""
        ...

    def mailbox(self, addresses: Sequence[str]) -> Sequence[MailboxInfo | None]: ...

    def mailboxes(self, prefix: str, after: str, limit: int) -> Sequence[MailboxInfo]:
        """A page of the mailboxes whose address starts with `prefix`, in the order of their UTF-8 bytes."""
        ...

    def expire(self, now: float, unclaimed_before: float) -> bool:
        """Delete some of the receipts whose time is up, and say whether more is left to delete.

        Rows whose topology is empty are answers to callers who may have gone. Those that were due before
        `unclaimed_before` are deleted too. Such a mailbox cannot be blocked, and goes with its last row, however that
        is deleted.
        """
        ...

    def trim(self, session: str, epoch: int, through: int, marks: Sequence[str]) -> None:
        """Remove the events up to this seq, which is not the last, and these marks, or raise `SessionBusy`.

        `read` then starts after `through` at the earliest, and gives up to `limit` events from there.
        """
        ...
