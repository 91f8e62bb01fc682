"""Reads the runs of a session from a system's store, also if the first of them have been trimmed."""

from collections.abc import Iterator
from itertools import chain

from ...actors.errors import StoreError
from ...actors.log.events import Event, RunStarted
from ...actors.log.folds.history import CHECKPOINT, History, snapshot_mark
from ...actors.services.store import ReadMark
from ..console.store.sessions import read_pages
from ..system import System
from .recorded import RecordedRun, Trimmed, runs_in


def stored_runs(system: System, session: str, *, keep_attempts: bool) -> Iterator[RecordedRun]:
    """Without `keep_attempts`, the runs before a checkpoint may be left out, as they are by a resume."""
    if not keep_attempts and (saved := History(system._ask(ReadMark(session, CHECKPOINT)).get())).record:
        tail = chain.from_iterable(read_pages(system, session, after=saved.seq))
        return runs_in(tail, keep_attempts=False, saved=saved)
    events = (event for page in read_pages(system, session) for event in page)
    if (first := next(events)).seq == 1:
        return runs_in(chain([first], events), keep_attempts=keep_attempts)
    # Only an entity's log is trimmed, and its checkpoints lie between its runs.
    # The checkpoint is read before the rest of the log, so that it cannot lie beyond that.
    snapshot, checkpoint = (system._ask(ReadMark(session, key)).get() for key in (snapshot_mark(first.seq), CHECKPOINT))
    log: list[Event] = system.events(session).get()
    history, whole = History.from_snapshot(first.seq, snapshot), History(checkpoint)
    whole.rewind()
    if not (history.seq and whole.seq >= history.seq and log[:1] == [first]):
        raise StoreError(f"the state before event {first.seq} is missing; if it is just being trimmed, try again")
    history.runs = whole.runs - sum(isinstance(event, RunStarted) and event.seq <= whole.seq for event in log)
    return runs_in(log, keep_attempts=keep_attempts, trimmed=Trimmed(history, whole))
