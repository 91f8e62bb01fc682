"""The write side of a session: events that are not committed yet, and the answers that wait for them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..errors import SessionBusy, StoreError
from ..kernel.future import Future
from ..log.events import Event, RunFinished, RunResumed, RunStarted, RunSuspended, decode_event, encode_event_into
from ..log.history import CHECKPOINT, History, run_mark
from ..log.result import Ack
from ..ports.store import Batch, Lease, Status


class Round(Struct):
    """What goes to the store together. An answer that is an exception fails its future."""

    events: list[Event] = []
    """Kept only while someone watches, since a wide round would hold each value twice."""
    lines: list[bytes] = []
    acks: list[Future[Ack] | None] = []
    """For each line, who waits for it."""
    answers: list[tuple[Future[Any], object]] = []
    status: Status | None = None
    topology: str | None = None
    marks: tuple[tuple[str, bytes], ...] = ()
    release: bool = False
    began: tuple[str | None, ...] = ()
    """The runs that start in it."""

    def published(self) -> tuple[Event, ...]:
        return tuple(self.events if len(self.events) == len(self.lines) else map(decode_event, self.lines))

    def settle(self, last_seq: int) -> None:
        for seq, ack in enumerate(self.acks, last_seq - len(self.acks) + 1):
            if ack is not None:
                ack.resolve(Ack(seq))
        for future, answer in self.answers:
            if isinstance(answer, BaseException):
                future.fail(answer)
            else:
                future.resolve(answer)


class Journal:
    """An event is applied to the history as it is appended, ahead of its commit, so that the next decision sees it.

    Nobody outside hears of it before the commit, and a commit that fails discards the history.
    """

    def __init__(self, session: str, now: Callable[[], float], wanted: Callable[[], None]) -> None:
        self.session = session
        self.now = now
        self.lease: Lease | None = None
        self.history: History | None = None
        self.seq = self.committed_seq = 0
        self.filling: Round | None = None
        self.committing: Round | None = None
        self.watched = False
        self._buffer = bytearray()
        self._wanted = wanted

    def own(self, lease: Lease) -> None:
        self.lease = lease
        self.seq = self.committed_seq = lease.last_seq

    def surrender(self) -> None:
        """Give up the lock with the next commit. Others may write after that, so the history goes too."""
        (self.filling or self._open()).release = True

    async def settled(self) -> None:
        """Wait until all that has been appended so far is committed, or lost."""
        if self.filling or self.committing:
            done: Future[None] = Future()
            self.answer(done, None)
            with suppress(StoreError, SessionBusy):
                await done

    def append(self, event: Event, time: float | None = None, ack: Future[Ack] | None = None) -> Event:
        """Give the event its place in the log, and return it as it will be stored."""
        seq = self.seq + 1
        event = replace(event, seq=seq, time=self.now() if time is None else time)
        # By way of a buffer, since what `encode` gives keeps up to half as much again in spare room.
        encode_event_into(event, self._buffer)
        line = bytes(self._buffer)
        if self.history is not None:
            self.history.apply(event, len(line))
        self.seq = seq
        round = self.filling or self._open()
        if self.watched:
            round.events.append(event)
        round.lines.append(line)
        round.acks.append(ack)
        if not event.branch:
            self._note(event, round)
        return event

    def answer(self, future: Future[Any], answer: object) -> None:
        """Answer once all that has been appended so far is committed."""
        (self.filling or self._open()).answers.append((future, answer))

    def take(self) -> tuple[Batch | None, bool]:
        """Begin to commit what has gathered: the batch, if there are events, and whether to release the lock."""
        round = self.committing = self.filling or Round()
        lease, self.filling, self._buffer = self.lease, None, bytearray()
        if round.release:
            self.lease = self.history = None
        if not round.lines or lease is None:
            return None, round.release
        batch = Batch(
            session=self.session,
            epoch=lease.epoch,
            first_seq=self.committed_seq + 1,
            events=tuple(round.lines),
            time=self.now(),
            status=round.status,
            topology=round.topology,
            marks=round.marks,
        )
        return batch, round.release

    def confirm(self) -> Round:
        round, self.committing = self.committing or Round(), None
        self.committed_seq += len(round.lines)
        return round

    def abandon(self) -> list[tuple[Future[Any], object]]:
        """Drop all that is not committed, and return the answers that were waiting for it."""
        answers: list[tuple[Future[Any], object]] = []
        for round in filter(None, (self.committing, self.filling)):
            answers += [*((ack, None) for ack in round.acks if ack is not None), *round.answers]
        self.committing = self.filling = self.lease = self.history = None
        return answers

    def _open(self) -> Round:
        self.filling = Round()
        self._wanted()
        return self.filling

    def _note(self, event: Event, round: Round) -> None:
        match event:
            case RunStarted():
                round.status, round.topology = "running", event.topology
                round.began += (event.run,)
                if event.request_id is not None:
                    round.marks += ((run_mark(str(event.run)), b"%d" % event.seq),)
            case RunResumed():
                round.status = "running"
            case RunSuspended():
                round.status = event.status
            case RunFinished():
                round.status = event.status
                if self.history and (checkpoint := self.history.checkpoint()):
                    round.marks = (*(mark for mark in round.marks if mark[0] != CHECKPOINT), (CHECKPOINT, checkpoint))
