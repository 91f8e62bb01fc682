"""The write side of a session: events that are not committed yet, and the answers that wait for them."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..kernel.future import Future, answered
from ..log.events import (
    Emitted,
    Event,
    RunFinished,
    RunResumed,
    RunStarted,
    RunSuspended,
    decode_event,
    encode_event_into,
    encode_events,
)
from ..log.folds.history import CHECKPOINT, History, run_mark
from ..log.result import Ack
from ..log.run_index import entry_of
from ..ports.mailbox import Edit, Row
from ..ports.store import Batch, Lease, Status
from ..secrets.secrets import NO_SECRETS, Secrets
from ..services.store import TimerKind


class PendingEdit(Struct):
    """The changes to mailboxes in one commit, reduced to what they come to in the end."""

    take: list[tuple[str, int]] = []
    remove: dict[tuple[str, str], None] = {}
    put: dict[object, Row] = {}
    """By address and name, for the rows that have one."""
    block: tuple[str, str, bool] | None = None

    def stored(self, local: str) -> Edit | None:
        """Without the answers to this address, whose callers are in this process."""
        put = tuple(row for row in self.put.values() if row.address != local)
        edit = Edit(take=tuple(self.take), remove=tuple(self.remove), put=put, block=self.block)
        return edit if edit.take or edit.remove or put or edit.block else None


class PendingBatch(Struct, gc=False):
    """Events that are committed together, and the answers that wait for them. An exception fails its future.

    Most batches of most sessions have one append and nothing else. So they make no more containers than they need,
    each of which would bring the next collection nearer.
    """

    events: list[Event] | None = None
    """Kept only for subscribers, since a large batch would otherwise hold each value twice."""
    lines: list[bytes] = []
    acks: list[Future[Ack] | None] = []
    """For each line, the reply that gets its `Ack`."""
    answers: list[tuple[int, Future[Any], object]] | None = None
    """Each with the number of lines that came before it."""
    status: Status | None = None
    topology: str | None = None
    marks: dict[str, bytes] = {}
    edit: PendingEdit | None = None
    asleep: bool = False
    release: bool = False
    started: tuple[str | None, ...] = ()
    """The runs that start in it."""
    first_topology: str | None = None
    copied: int = 0
    timers: list[tuple[TimerKind, float]] | None = None
    """These three are for the fields of `Commit`."""

    def decoded(self) -> tuple[Event, ...]:
        return tuple(
            self.events if self.events and len(self.events) == len(self.lines) else map(decode_event, self.lines)
        )

    def acknowledge(self, last_seq: int) -> None:
        """Answer every append and command that waited for this batch. Only now may their senders go on.

        The answers go out in the order of the log, which is the order in which a function gets its results.
        """
        if not self.answers and len(self.acks) == 1 and (only := self.acks[0]) is not None:
            only.resolve(Ack(last_seq))
            return
        first_seq, done = last_seq - len(self.acks) + 1, 0
        for lines, future, answer in (*(self.answers or ()), (len(self.acks), None, None)):
            if lines > done:
                for seq, ack in enumerate(self.acks[done:lines], first_seq + done):
                    if ack is not None:
                        ack.resolve(Ack(seq))
                done = lines
            if future is None:
                return
            if isinstance(answer, BaseException):
                future.fail(answer)
            else:
                future.resolve(answer)


class Journal:
    """An event is applied to the history as it is appended, ahead of its commit, so that the next decision sees it.

    Nobody outside hears of it before the commit, and a commit that fails discards the history.
    """

    def __init__(
        self, session: str, now: Callable[[], float], flush_soon: Callable[[], None], secrets: Secrets = NO_SECRETS
    ) -> None:
        self.session = session
        self._secrets = secrets or None
        self.now = now
        self.lease: Lease | None = None
        self.history: History | None = None
        self.seq = self.committed_seq = self.epoch = 0
        self.last_started: str | None = None
        self.last_line = b""
        self.filling: PendingBatch | None = None
        self.committing: PendingBatch | None = None
        self.has_subscribers = self.has_mailboxes = False
        self._buffer = bytearray()
        self._flush_soon = flush_soon

    @property
    def replayed(self) -> History:
        """The history, in a phase that has recovered it."""
        assert self.history is not None
        return self.history

    def own(self, lease: Lease) -> None:
        self.lease, self.epoch = lease, lease.epoch
        self.seq = self.committed_seq = lease.last_seq

    def release_lease(self) -> None:
        """Release the lease with the next commit. Others may write after that, so the history is dropped."""
        (self.filling or self._open()).release = True
        self.lease = self.history = None

    def settled(self) -> Future[None]:
        """Answered when all that has been appended so far is committed. It fails if that commit does."""
        if not (self.filling or self.committing):
            return answered(None)
        done: Future[None] = Future()
        self.answer(done, None)
        return done

    def append(self, event: Event, time: float | None = None, ack: Future[Ack] | None = None) -> Event:
        """Give the event its place in the log, and return it as it will be stored."""
        seq = self.seq + 1
        event = replace(event, seq=seq, time=self.now() if time is None else time)
        if self._secrets is not None:
            event = self._secrets.for_log(event)
        # Copied from a buffer, because the bytes that `encode` returns keep up to 50% of spare capacity.
        encode_event_into(event, self._buffer)
        line = self.last_line = bytes(self._buffer)
        if self.history is not None:
            self.history.apply(event, len(line))
        self.seq = seq
        pending = self.filling or self._open()
        if self.has_subscribers:
            pending.events = pending.events or []
            pending.events.append(event)
        pending.lines.append(line)
        pending.acks.append(ack)
        if not event.branch:
            self._index(event, pending)
        return event

    def append_emits(self, emits: Sequence[Emitted], acks: Sequence[Future[Ack]]) -> None:
        """As `append` for each of a live run's emits, with what they have in common done once."""
        pending, time = self.filling or self._open(), self.now()
        events = [replace(event, seq=seq, time=time) for seq, event in enumerate(emits, self.seq + 1)]
        if self._secrets is not None:
            events = list(map(self._secrets.for_log, events))
        lines = (data := encode_events(events)).split(b"\n")[:-1]
        self.replayed.apply_emits(events, len(data) - len(lines))
        self.seq, self.last_line = events[-1].seq, lines[-1]
        if self.has_subscribers:
            pending.events = pending.events or []
            pending.events += events
        pending.lines += lines
        pending.acks += acks

    def answer(self, future: Future[Any], answer: object) -> None:
        """Answer once all that has been appended so far is committed."""
        pending = self.filling or self._open()
        pending.answers = pending.answers or []
        pending.answers.append((len(pending.lines), future, answer))

    def mark(self, key: str, value: bytes) -> None:
        """Store a mark with the event that was just appended."""
        (self.filling or self._open()).marks[key] = value

    def sleep(self) -> None:
        """The run that has just logged its sleep is not to be taken for cut off."""
        pending = self.filling or self._open()
        pending.status, pending.asleep = "running", True

    def copy(self, events: list[Event]) -> None:
        """Begin the log with another session's events."""
        for event in events:
            self.append(event, event.time)
        (self.filling or self._open()).copied = len(events)

    def fire(self, kind: TimerKind, due: float) -> None:
        """Note that the next event is that of a timer."""
        pending = self.filling or self._open()
        pending.timers = pending.timers or []
        pending.timers.append((kind, due))

    def put(self, row: Row) -> None:
        put, key = self._edit().put, object() if row.name is None else (row.address, row.name)
        put.pop(key, None)
        put[key] = row

    def remove(self, address: str, name: str) -> None:
        edit = self._edit()
        edit.put.pop((address, name), None)
        edit.remove[address, name] = None

    def take(self, row: Row) -> None:
        """Delete a row that was read. If it has gone meanwhile, the commit is refused."""
        self._edit().take.append((row.address, row.position))

    def block(self, topology: str, *, blocked: bool) -> None:
        self._edit().block = self.session, topology, blocked

    def begin_commit(self, local: str) -> tuple[Batch | None, bool, Edit | None]:
        """What to send to the store: a batch if there are events, whether to release the lease, and any other edit."""
        pending = self.committing = self.filling or PendingBatch()
        self.filling, self._buffer = None, bytearray()
        edit = pending.edit.stored(local) if pending.edit else None
        if not pending.lines:
            return None, pending.release, edit
        if self.history and (checkpoint := self.history.checkpoint_in_run()):
            pending.marks[CHECKPOINT] = checkpoint
        batch = Batch(
            session=self.session,
            epoch=self.epoch,
            first_seq=self.committed_seq + 1,
            events=tuple(pending.lines),
            time=self.now(),
            status=pending.status,
            topology=pending.topology,
            marks=tuple(pending.marks.items()) if pending.marks else (),
            mailbox=edit,
            asleep=pending.asleep,
        )
        return batch, pending.release, None

    def end_commit(self) -> PendingBatch:
        pending, self.committing = self.committing or PendingBatch(), None
        self.committed_seq += len(pending.lines)
        return pending

    def discard(self) -> list[tuple[Future[Any], object]]:
        """Drop all that is not committed, and return the answers that were waiting for it."""
        answers: list[tuple[Future[Any], object]] = []
        for pending in filter(None, (self.committing, self.filling)):
            answers += [
                *((ack, None) for ack in pending.acks if ack is not None),
                *(each[1:] for each in pending.answers or ()),
            ]
        self.committing = self.filling = self.lease = self.history = None
        return answers

    def _open(self) -> PendingBatch:
        self.filling = PendingBatch()
        self._flush_soon()
        return self.filling

    def _edit(self) -> PendingEdit:
        pending = self.filling or self._open()
        pending.edit = pending.edit or PendingEdit()
        return pending.edit

    def _index(self, event: Event, pending: PendingBatch) -> None:
        """Update what the store keeps beside the log: the session's status, and marks."""
        pending.asleep &= not isinstance(event, RunResumed | RunSuspended | RunFinished)
        run = self.history.record if self.history else None
        if run and pending.first_topology is None:
            pending.first_topology = run.started.topology
        if run and (entry := entry_of(self.session, run.started.topology, event)):
            pending.marks.update(entry.marks())
        match event:
            case RunStarted():
                pending.status, pending.topology = "running", event.topology
                pending.started += (event.run,)
                self.last_started = event.run
                if event.request_id is not None:
                    pending.marks[run_mark(str(event.run))] = b"%d" % event.seq
                if self.history:
                    pending.marks.update(self.history.marks_of(event))
            case RunResumed():
                pending.status = "running"
            case RunSuspended():
                pending.status = event.status
            case RunFinished():
                pending.status = event.status
                if self.history and (checkpoint := self.history.checkpoint()):
                    pending.marks[CHECKPOINT] = checkpoint
