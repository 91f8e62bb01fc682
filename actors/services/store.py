"""The only actor that calls the store. It commits the waiting batches of all sessions in one transaction."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypeVar

from ...topology.errors import TellaskError
from ..errors import Refused, SessionBusy, StoreError
from ..kernel.actor import BlockingActor, Ref, Terminated, logger, tell
from ..kernel.dispatcher import Kernel
from ..log.failure import Failure
from ..log.raised import Raised
from ..message import Frozen
from ..ports.counting import CountingStore
from ..ports.listing import IndexedStore
from ..ports.mailbox import Edit, Request
from ..ports.store import Batch, Lease, MailboxStore, SharedStore, SizedStore, Status, Store
from .listing_calls import ListingCall
from .mailbox_calls import MailboxCall
from .metrics.counting_calls import CountingCall
from .metrics.figures import AddMeter

T = TypeVar("T")
TimerKind: TypeAlias = Literal["sleep", "timeout", "delayed", "cron"]

NO_MAILBOXES = "this store has no mailboxes, which entities need; use a built-in store, or implement MailboxStore"
PAGE_BYTES = 4 << 20
RECHECK_SECONDS = 10.0
"""How long a store that could not be migrated is taken to be as it was."""


class Acquire(Frozen, frozen=True):
    """Answered with `Acquired`, after the commits that are waiting."""

    sender: Ref
    session: str


class Acquired(Frozen, frozen=True):
    answer: Lease | tuple[Raised, Failure]
    has_mailboxes: bool


class Commit(Frozen, frozen=True, gc=False):
    """Answered with `Committed`. The lease is released before that, on request or if the commit fails.

    The last three fields tell a meter what the events do not.
    """

    sender: Ref
    session: str
    batch: Batch | None
    release: bool
    edit: Edit | None = None
    """For mailboxes, if there is no batch to hold it."""
    topology: str | None = None
    """That of the first run which the batch starts, resumes or stops."""
    copied: int = 0
    """How many of the events, from the first on, a fork has copied."""
    timers: tuple[tuple[TimerKind, float], ...] = ()
    """The timers that fire in it, and when each was due."""


class Committed(Frozen, frozen=True):
    error: Failure | None = None


class Stored(Frozen, frozen=True, gc=False):
    """To each meter, before the sessions are answered."""

    done: tuple[Commit, ...]
    failed: tuple[Commit, ...]


class Read(Frozen, frozen=True):
    """Answered with a `Page` of up to `limit` events, or fewer if they are large."""

    session: str
    after: int
    limit: int


class Page(Frozen, frozen=True):
    lines: tuple[bytes, ...]
    is_last: bool
    """Whether the log is known to end here."""


class ReadMark(Frozen, frozen=True):
    session: str
    key: str


class GetInfo(Frozen, frozen=True):
    session: str


class ListSessions(Frozen, frozen=True):
    prefix: str
    status: Status | None


class DeleteSession(Frozen, frozen=True):
    session: str
    epoch: int


class Poll(Frozen, frozen=True):
    """Answered with a `PollResult` of these sessions, and of the mail for these addresses."""

    sessions: tuple[str, ...]
    addresses: tuple[str, ...]


class PollResult(Frozen, frozen=True):
    ends: MappingProxyType[str, int]
    mail: tuple[tuple[str, bytes], ...]


class Post(Frozen, frozen=True):
    address: str
    data: bytes


class StoreChanged(Frozen, frozen=True):
    """To the parent: the store says that another process has changed something."""


class _Flush(Frozen, frozen=True):
    pass


_DONE = Committed()


class StoreActor(BlockingActor):
    def __init__(self, kernel: Kernel, store: Store, parent: Ref, *, owned: bool) -> None:
        super().__init__(kernel)
        self._store = store
        self._parent = parent
        self._owned = owned
        self._acquires: list[Acquire] = []
        self._commits: list[Commit] = []
        self._shared = store if isinstance(store, SharedStore) else None
        self._mailboxes = store if isinstance(store, MailboxStore) else None
        self._sized = store if isinstance(store, SizedStore) else None
        self._indexed = store if isinstance(store, IndexedStore) else None
        self._counting = store if isinstance(store, CountingStore) else None
        self._meters: list[Ref] = []
        self._is_migrated, self._checked_at = False, -math.inf
        self._hint = partial(tell, parent, StoreChanged())

    def on_start(self) -> None:
        if self._shared:
            with suppress(Exception):  # Without the store's notices, the poller finds each change a little later.
                self._shared.hint(self._hint, True)

    def on_receive(self, message: Frozen) -> Any:
        store = self._store
        match message:
            case _ if type(message) is Commit:
                if not self._commits:
                    self._flush_soon()
                self._commits.append(message)
            case Acquire():
                self._flush_soon()
                self._acquires.append(message)
            case _Flush():
                self._commit_all()
                self._acquire_all()
            case MailboxCall() if self._mailboxes is None:
                raise Refused(NO_MAILBOXES)
            case MailboxCall():
                return _attempt(message.call, self._mailboxes)
            case Read(session, after, limit):
                return _attempt(self._read, session, after, limit)
            case ReadMark(session, key):
                return _attempt(store.mark, session, key)
            case GetInfo(session):
                return _attempt(store.info, session)
            case ListSessions(prefix, status):
                return tuple(_attempt(store.sessions, prefix, status))
            case ListingCall():
                return _attempt(message.call, store, self._indexed)
            case CountingCall():
                began = time.monotonic()
                return _attempt(message.call, store, self._counting), time.monotonic() - began
            case AddMeter(meter):
                self._meters.append(meter)
            case Poll():
                return _attempt(self._poll, message)
            case Post(address, data) if self._shared:
                _attempt(self._shared.post, address, data)
            case DeleteSession(session, epoch):
                _attempt(store.delete, session, epoch)
        return None

    def on_stop(self) -> None:
        try:
            if self._shared:
                self._shared.hint(self._hint, False)
            if self._owned:
                self._store.close()
        except Exception:
            logger.exception("the store could not be closed")
        tell(self._parent, Terminated(self.actor_ref))

    def _read(self, session: str, after: int, limit: int) -> Page:
        # A page has room for two events, since a subscriber reads its last one again.
        if self._sized and limit > 2:
            limit = min(max(self._sized.fitting(session, after, limit, PAGE_BYTES), 2), limit)
        lines = tuple(self._store.read(session, after, limit))
        return Page(lines, len(lines) < limit)

    def _poll(self, poll: Poll) -> PollResult:
        if (shared := self._shared) is None:
            infos = filter(None, map(self._store.info, poll.sessions))
            return PollResult(MappingProxyType({info.session: info.events for info in infos}), ())
        mail = shared.collect(frozenset(poll.addresses)) if poll.addresses else ()
        return PollResult(MappingProxyType(dict(shared.ends(poll.sessions)) if poll.sessions else {}), tuple(mail))

    def _flush_soon(self) -> None:
        # Group commit needs no timer: the flush queues behind the requests that are already in the mailbox.
        if not self._commits and not self._acquires:
            tell(self.actor_ref, _Flush())

    def _commit_all(self) -> None:
        commits, self._commits = self._commits, []
        batches = [commit.batch for commit in commits if commit.batch is not None]
        answers = iter(_each(self._store.commit, batches))
        edits = [Request(edit=commit.edit) for commit in commits if commit.edit is not None]
        applied = iter(_each(self._edit, edits))
        outcomes = [
            (commit, next(answers) if commit.batch else next(applied) if commit.edit else None) for commit in commits
        ]
        if done := [commit.session for commit, error in outcomes if commit.release or error is not None]:
            with suppress(Exception):
                self._store.release(*done)
        if self._meters and outcomes:
            stored = Stored(
                tuple([commit for commit, error in outcomes if error is None]),
                tuple([commit for commit, error in outcomes if error is not None]),
            )
            for meter in self._meters:
                tell(meter, stored)
        for commit, error in outcomes:
            tell(commit.sender, _DONE if error is None else Committed(Failure.of(error)))

    def _edit(self, requests: list[Request]) -> list[SessionBusy | None]:
        assert self._mailboxes is not None
        gone = SessionBusy("another writer has changed the mailbox")
        return [gone if applied.outcome == "gone" else None for applied in self._mailboxes.edit(requests)]

    def _acquire(self, sessions: list[str]) -> Sequence[Lease | SessionBusy]:
        if self._mailboxes and not self._is_migrated and time.monotonic() >= self._checked_at + RECHECK_SECONDS:
            try:
                self._mailboxes.require_mailboxes()
                self._is_migrated = True
            except Refused:
                self._checked_at = time.monotonic()
        return self._store.acquire(sessions)

    def _acquire_all(self) -> None:
        acquires, self._acquires = self._acquires, []
        answers = _each(self._acquire, [acquire.session for acquire in acquires])
        for acquire, answer in zip(acquires, answers, strict=True):
            result = answer if isinstance(answer, Lease) else (Raised.of(answer), Failure.of(answer))
            tell(acquire.sender, Acquired(result, self._is_migrated))


def _each(call: Callable[[list[Any]], Sequence[T]], items: list[Any]) -> Sequence[T | TellaskError]:
    """Call the store once for all the items. If the call fails, its error is the answer for each item."""
    if not items:
        return ()
    try:
        answers = _attempt(call, items)
        if len(answers) != len(items):
            raise StoreError(f"the store gave {len(answers)} answers to {len(items)} requests")
    except TellaskError as error:
        return [type(error)(str(error)) for _ in items]
    return answers


def _attempt(call: Callable[..., T], *args: Any) -> T:
    try:
        return call(*args)
    except (StoreError, SessionBusy, Refused):
        raise
    except BaseException as error:  # Even a user's store that calls `sys.exit` must not end this thread.
        raise StoreError(f"the store failed: {Failure.of(error).cause}") from error
