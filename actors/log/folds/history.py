"""The fold of a whole session: the state and conversations from its earlier runs, and the record of the last.

The last run's changes are applied only when another run starts, because a resume replays it from its first state.

Two kinds of mark spare a reader the log. The checkpoint, which each new one replaces, is for the session's end.
A run with a streaming map gets checkpoints while it goes on, which hold its record.
Snapshots of the state, taken now and then at the start of a run and all kept, are for the results of earlier runs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec

from ....topology.values import Json, record
from ...errors import StoreCorrupt
from ...message import Frozen
from ...ports.model import Usage
from ...ports.store import Status
from ..conversation import Exchange, carried, with_history
from ..events import Emitted, Event, MessageSent, RunFinished, RunStarted
from ..result import Result
from ..state import Change, changed
from . import saved_run
from .run import RunRecord

CHECKPOINT = "checkpoint"
SNAPSHOT_BYTES = 16 << 10
"""The least that the log grows between two snapshots."""
STREAM_CHECKPOINT_BYTES, STREAM_CHECKPOINT_GROWTH = 1 << 20, 8
"""Between two checkpoints within a run, the log grows by at least this much, and by this many times the last one."""


def run_mark(run: str) -> str:
    """The key of the mark that holds the first seq of a run with a request id."""
    return f"run:{run}"


def position_mark(run: str) -> str:
    """The key of the mark that holds a run's `RunPosition`. A run that comes before the first snapshot has none."""
    return f"position:{run}"


def snapshot_mark(seq: int) -> str:
    """The key of the mark that holds the state from which the run at this seq started."""
    return f"state:{seq}"


class RunPosition(Frozen, frozen=True):
    """The first seq of a run, and that of the nearest run at or before it which has a snapshot."""

    first_seq: int
    snapshot: int


class RunSummary(Frozen, frozen=True):
    """All that later runs and callers need from a finished run."""

    run: str
    first_seq: int
    opening: tuple[Change, ...]
    local: tuple[str, ...]
    finished: RunFinished
    usage: Usage
    unread: tuple[MessageSent, ...]
    exchanges: tuple[Exchange, ...]
    reused: int = 0


class SavedRecord(Frozen, frozen=True):
    seq: int
    shape: int
    data: Json


class Checkpoint(Frozen, frozen=True, omit_defaults=True):
    """A history at the end of a run, or with a `record`, at any event."""

    runs: int
    state: tuple[tuple[str, Json], ...]
    exchanges: tuple[Exchange, ...]
    last: RunSummary | None
    snapshot: int = 0
    due_at_start: int = 0
    due: int = 0
    record: SavedRecord | None = None


class History:
    def __init__(self, checkpoint: bytes | None = None) -> None:
        self.seq = 0
        self.runs = 0
        self.record: RunRecord | None = None
        """The last run in full. If that had finished by the checkpoint, there may be only its summary."""
        self.summary: RunSummary | None = None
        self.exchanges: tuple[Exchange, ...] = ()
        self._state: Mapping[str, Json] = {}
        self._saved_bytes = self.unsaved_bytes = 0
        self._snapshot = 0
        """The first seq of the last run that has a snapshot."""
        self._due = self._due_at_start = SNAPSHOT_BYTES
        """In how many bytes of log the next snapshot is due: from here, and from the start of the last run."""
        if checkpoint is not None:
            try:
                saved = msgspec.json.decode(checkpoint, type=Checkpoint)
                if saved.record and saved.record.shape == saved_run.SHAPE:
                    self.record, self.seq = saved_run.restore(saved.record.data), saved.record.seq
                elif saved.last:
                    self.seq = saved.last.finished.seq
                else:
                    return
            except (msgspec.DecodeError, UnicodeDecodeError):
                return  # A damaged checkpoint is ignored, since the log has all that it held.
            self.runs, self.summary = saved.runs, saved.last
            self._state, self.exchanges = dict(saved.state), saved.exchanges
            self._saved_bytes = len(checkpoint)
            self._snapshot, self._due_at_start, self._due = saved.snapshot, saved.due_at_start, saved.due

    @classmethod
    def from_snapshot(cls, seq: int, snapshot: bytes | None) -> Self:
        """The history just before `seq`, which serves for results only: it lacks the conversations.

        If the snapshot is missing or damaged, this is the history before the first event.
        """
        history = cls()
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            history._state, history.seq = msgspec.json.decode(snapshot or b"", type=dict[str, Json]), seq - 1
        return history

    @property
    def last_run(self) -> str | None:
        return self.record.id if self.record else self.summary.run if self.summary else None

    @property
    def status(self) -> Status:
        return self.record.status if self.record else self.summary.finished.status if self.summary else "idle"

    @property
    def size(self) -> int:
        """The bytes of checkpoint and log that it stands for."""
        return self._saved_bytes + self.unsaved_bytes

    def apply(self, event: Event, size: int) -> None:
        if event.seq != self.seq + 1:
            raise StoreCorrupt(f"the log is damaged: event {self.seq + 1} is missing, and no checkpoint stands for it")
        self.seq = event.seq
        self.unsaved_bytes += size
        run = self.record
        if event.branch and run is not None and run.id == event.run:
            run.apply(event)
        elif type(event) is RunStarted:
            self._state = self.next_state()
            self.exchanges = with_history(self.next_exchanges(), event)
            self.record, self.summary = RunRecord(event), None
            self.runs += 1
            if self._due <= 0:
                # The log grows by a multiple of a snapshot's size before the next, so their total size is linear.
                state_bytes = sum(len(key) + len(value) for key, value in self._state.items())
                self._snapshot, self._due = event.seq, max(SNAPSHOT_BYTES, 8 * state_bytes)
            self._due_at_start = self._due
        elif event.run is not None:
            if run is None or run.id != event.run:
                raise StoreCorrupt(f"the log is damaged: event {event.seq} belongs to no open run")
            run.apply(event)
            self.summary = None if run.finished is None else _summarise(run, run.finished)
        self._due -= size

    def apply_emits(self, events: Sequence[Emitted], size: int) -> None:
        """As `apply` for each of the last run's next events, which have this size together."""
        assert self.record is not None
        self.record.apply_emits(events)
        self.seq, self.unsaved_bytes, self._due = events[-1].seq, self.unsaved_bytes + size, self._due - size

    def rewind(self) -> None:
        """Go back to just before the last run, so that its events can be applied again."""
        if self.summary:
            self.seq, self.summary, self.record = self.summary.first_seq - 1, None, None
            self.runs, self._due = self.runs - 1, self._due_at_start

    def next_state(self) -> Mapping[str, Json]:
        """The state that the next run starts from."""
        last = self.summary
        if last is None or last.finished.status != "completed":
            return self._state
        return changed(state := self.last_state(), [Change(key, "drop") for key in last.local if key in state])

    def next_exchanges(self) -> tuple[Exchange, ...]:
        """The conversations that the next run starts from."""
        return carried(self.exchanges, self.summary.exchanges if self.summary else ())

    def last_state(self) -> Mapping[str, Json]:
        """The last run's state: its first, or its final one if it has completed."""
        if self.summary:
            return changed(self._state, self.summary.opening + self.summary.finished.changes)
        return changed(self._state, self.record.started.changes if self.record else ())

    @property
    def first_state(self) -> Mapping[str, Json]:
        """The session's state before the last run. It is replaced when a run starts, and never changed."""
        return self._state

    def checkpoint(self, *, always: bool = False) -> bytes | None:
        """A new checkpoint, if the log has grown by the last one's size. That keeps their total cost linear."""
        if self.summary is None or (self.unsaved_bytes < self._saved_bytes and not always):
            return None
        return self._checkpoint()

    def checkpoint_in_run(self) -> bytes | None:
        """A new checkpoint, if the run streams and one is due."""
        if self.unsaved_bytes < STREAM_CHECKPOINT_BYTES:
            return None
        is_due = self.unsaved_bytes >= STREAM_CHECKPOINT_GROWTH * self._saved_bytes
        return self._checkpoint() if is_due and self._streaming_run() else None

    def _streaming_run(self) -> RunRecord | None:
        """An entity's log is trimmed up to its checkpoint, so that has to lie between two runs."""
        run = self.record
        return run if run and run.streams and run.started.message is None else None

    def _checkpoint(self) -> bytes:
        state, snapshots = tuple(self._state.items()), (self._snapshot, self._due_at_start, self._due)
        saved = SavedRecord(self.seq, saved_run.SHAPE, saved_run.save(run)) if (run := self._streaming_run()) else None
        data = msgspec.json.encode(Checkpoint(self.runs, state, self.exchanges, self.summary, *snapshots, saved))
        self._saved_bytes, self.unsaved_bytes = len(data), 0
        return data

    def marks_of(self, started: RunStarted) -> Iterator[tuple[str, bytes]]:
        """The marks from which the run that has just started can be read later, without the log before them."""
        if self._snapshot == started.seq:
            yield snapshot_mark(started.seq), bytes(record(self._state))
        if self._snapshot:
            yield position_mark(str(started.run)), msgspec.json.encode(RunPosition(started.seq, self._snapshot))

    def result(self, session: str) -> Result:
        """The last run's current result."""
        state, last, run = record(self.last_state()), self.summary, self.record
        result = partial(Result, session=session, run=self.last_run, status=self.status, seq=self.seq, state_json=state)
        if last:
            result = partial(result, first_seq=last.first_seq, usage=last.usage, unread_messages=last.unread)
            return result(error=last.finished.error, output_json=last.finished.output_json, reused=last.reused)
        if run:
            result = partial(result, first_seq=run.started.seq, usage=run.usage, unread_messages=run.unread())
            return result(error=run.error, waits=tuple(run.waits.values()), reused=run.reused)
        return result()


def _summarise(run: RunRecord, finished: RunFinished) -> RunSummary:
    started = run.started
    return RunSummary(
        run.id,
        started.seq,
        started.changes,
        started.local,
        finished,
        run.usage,
        run.unread(),
        run.remembered(),
        run.reused,
    )
