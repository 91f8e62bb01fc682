"""Reads a log of any size through a system, with one page in memory at a time."""

from collections.abc import AsyncIterator

from ..actors.errors import Refused
from ..actors.kernel.future import Future
from ..actors.log.events import Event, RunStarted
from ..actors.log.folds.history import CHECKPOINT, History
from ..actors.log.folds.run import RunRecord
from ..actors.log.result import Result
from ..actors.services.store import ReadMark
from ..actors.services.system import GetPage
from ..actors.session.reading import PAGE
from .arguments import session_id
from .system import System


def read_page(system: System, session: str, after: int, limit: int = PAGE) -> Future[list[Event]]:
    """Up to `limit` events whose seq is above `after`, or fewer if they are large. Only the log's end gives none."""
    return system._ask(GetPage(session_id(session), after, limit))


async def events_between(system: System, session: str, after: int, through: int) -> AsyncIterator[Event]:
    while after < through and (page := await read_page(system, session, after, min(PAGE, through - after))):
        for event in page:
            if event.seq <= through:
                yield event
        after = page[-1].seq


async def start_of(system: System, run: Result) -> RunStarted:
    match await read_page(system, run.session, run.first_seq - 1, 1):
        case [RunStarted() as started] if started.run == run.run:
            return started
    raise Refused(f"the session {run.session!r} no longer holds this run")


async def saved_history(system: System, run: Result) -> History | None:
    """The checkpoint, if it lies within this run and so has its record."""
    history = History(await system._ask(ReadMark(run.session, CHECKPOINT)))
    return history if history.record and history.record.id == run.run else None


async def record_of(system: System, run: Result, saved: History | None) -> tuple[RunRecord, int]:
    """The fold of a run, and the seq up to which it goes, which is at least that of `run`."""
    if saved and saved.record:
        record, seq = saved.record, saved.seq
    else:
        record, seq = RunRecord(await start_of(system, run)), run.first_seq
    async for event in events_between(system, run.session, seq, run.seq):
        if event.run == run.run:
            record.apply(event)
    return record, max(seq, run.seq)
