"""The Store protocol: durable, append-only logs with one writer each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from ..errors import SessionBusy
from ..message import Frozen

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
    """

    session: str
    epoch: int
    first_seq: int
    events: tuple[bytes, ...]
    time: float
    status: Status | None = None
    topology: str | None = None
    marks: tuple[tuple[str, bytes], ...] = ()


class SessionInfo(Frozen, frozen=True, kw_only=True):
    """A session at a glance. `created` and `updated` are the times of its first and its last commit."""

    session: str
    status: Status
    topology: str | None
    events: int
    created: float
    updated: float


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
