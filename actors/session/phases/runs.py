"""What `Ready` and `Running` both do with runs: find the one that a command is for, accept it, and log its end."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from ....topology.values import NULL, Json
from ...agents.activation import RunConfig
from ...errors import Refused, SessionBusy, StoreError, UnknownSession
from ...kernel.actor import Ref, tell
from ...kernel.future import Future, value_of
from ...log.events import Event, RunFinished, RunSuspended
from ...log.failure import Failure
from ...log.folds.run import RunRecord
from ...log.mail import Answer, Signal, Trim
from ...log.result import Result
from ...log.state import Change
from ...ports.mailbox import Row
from .. import sleeping
from ..journal import Journal
from ..live_run import LiveRun
from ..mailbox import inbox
from ..messages import Cancel, Decide, Opened, Send, Slept, Start
from ..queue import PendingCommand
from ..reading import find_ack, find_start, read_stop
from ..remotes import cancel_abandoned_task
from .phase import Session

UNFINISHED = ("running", "waiting", "paused", "interrupted")
CUT_OFF = Failure("CutOff", "its process ended, or its store failed, while it ran")


def last_run(journal: Journal) -> RunRecord:
    history = journal.replayed
    if history.record is None:
        if not history.seq:
            raise UnknownSession(f"there is no session {journal.session!r}")
        raise Refused(f"the session {journal.session!r} has had no run")
    return history.record


def opened(run: RunRecord) -> Opened:
    return Opened(run.id, run.started.seq - 1)


def accept(session: Session, call: PendingCommand) -> None:
    """Answer a `Start` or a `Resume` with the last run, and with that run's result when it stops."""
    assert call.accepted is not None
    session.journal.answer(call.accepted, opened(last_run(session.journal)))
    if session.live:
        session.live.callers.append(call.reply)
    else:
        session.journal.answer(call.reply, session.journal.replayed.result(session.id))


def is_new(session: Session, call: PendingCommand, command: Start) -> bool:
    """False while the request id is being looked up, and if the log has a run with it: the caller gets that run."""
    if command.request_id is None:
        return True
    # Another process may make the run before we get the lease, and so may a run that starts here first.
    valid_for = session.journal.lease, session.journal.last_started
    if not (lookup := session.look_up(call, partial(find_start, session.store, session.id, command.run), valid_for)):
        return False
    if (earlier := lookup.get()) and call.accepted:
        call.accepted.resolve(earlier)
        stop = session.start_task(read_stop(session.store, session.id, command.run, session.closed))
        stop.on_done(partial(_adopt_if_asleep, session.services.delivery, command, stop))
        stop.pipe(call.reply)
    return earlier is None


def _adopt_if_asleep(delivery: Ref, command: Start, stop: Future[Result]) -> None:
    """Whoever starts a run again after a restart waits for its result, so this system has to wake it."""
    if (result := value_of(stop)) and result.status == "running":
        tell(delivery, Slept(command.session, command.handle.config))


def target(session: Session, call: PendingCommand) -> RunRecord | None:
    """The last run, if a `Control` is for that. One for an earlier run can change nothing, and is answered here."""
    run = last_run(session.journal)
    if isinstance(call.command, Cancel) and not (call.relayed or call.retried):
        call.reply = _retry_if_replaced(session, replace(call, run=call.run or run.id, retried=True))
    if call.run in (None, run.id):
        return run
    if isinstance(call.command, Send | Decide):
        session.start_task(find_ack(session.store, call.run, call.command), call.reply)
    else:
        session.journal.answer(call.reply, None)
    return None


def _retry_if_replaced(session: Session, call: PendingCommand) -> Future[None]:
    """A process learns that another has taken its lease only when its commit is refused."""
    attempt: Future[None] = Future()
    queue = session.queue
    attempt.on_done(lambda: queue.retry(call) if isinstance(attempt.error, SessionBusy) else attempt.pipe(call.reply))
    return attempt


def suspend(
    journal: Journal,
    run: RunRecord,
    status: Literal["waiting", "paused", "interrupted"],
    seconds: float,
    error: Failure | None,
) -> None:
    sleeping.end_sleep(journal, run)
    journal.append(RunSuspended(run=run.id, branch="", status=status, seconds=seconds, error=error))


def log_interruption(journal: Journal, run: RunRecord) -> None:
    """If the log says that the run is at work while we have the lease, its process ended at its last event."""
    if run.status == "running" and not run.is_released:
        suspend(journal, run, "interrupted", run.seconds(), CUT_OFF)


def take_signals(journal: Journal, run: RunRecord | None, signals: Iterable[tuple[Row, Signal]]) -> list[Event]:
    """Take all but those that trim. Gives the events that end waits because of them."""
    ended_waits: list[Event] = []
    for row, signal in signals:
        if not isinstance(signal, Trim):
            journal.take(row)
        if run and isinstance(signal, Answer) and sleeping.is_awaited(run, signal):
            ended_waits += sleeping.receive(journal, run, signal)
    return ended_waits


def finish(
    journal: Journal,
    run: RunRecord,
    config: RunConfig | None,
    status: Literal["completed", "failed", "cancelled"],
    *,
    output: Json = NULL,
    changes: tuple[Change, ...] = (),
    error: Failure | None = None,
) -> None:
    seconds = run.seconds()
    for event in run.cancellations(run.branches.root):
        cancel_abandoned_task(journal, run, config, journal.append(event))
    sleeping.end_sleep(journal, run)
    journal.append(
        RunFinished(
            run=run.id, branch="", status=status, seconds=seconds, output_json=output, changes=changes, error=error
        )
    )
    inbox.settle(journal, run)


def roll_back(journal: Journal, live: LiveRun | None, cause: Failure) -> None:
    """A commit has failed. All that was pending counts as not logged, and a run that is in the log is interrupted."""
    error = partial(SessionBusy if cause.type == "SessionBusy" else StoreError, cause.message)
    never_logged = {run for batch in (journal.committing, journal.filling) if batch for run in batch.started}

    def corrected(answer: object) -> Any:
        if isinstance(answer, Opened) and answer.run not in never_logged:
            return answer
        if not isinstance(answer, Result) or answer.run in never_logged:
            return error()
        interrupted = Result(session=answer.session, run=answer.run, status="interrupted")
        return replace(interrupted, seq=journal.committed_seq, error=cause, usage=answer.usage)

    if live and live.lost is None:
        live.lost = corrected(journal.replayed.result(journal.session))
        live.stop("interrupted")
    for future, answer in journal.discard():
        journal.answer(future, corrected(answer))
    while live and live.cancellers:
        journal.answer(live.cancellers.pop(0), error())
