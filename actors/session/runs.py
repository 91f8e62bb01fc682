"""The life of a session's runs: starting, resuming, steering from outside, and ending.

Each method is called by the session actor, when it has the lock and as much history as the command needs.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from ...topology.errors import TellaskError
from ...topology.values import NULL, Json, require_size
from ..agents.activation import Activation, RunConfig, RunContext, Spawn
from ..errors import Refused, UnknownSession
from ..kernel.actor import LoopActor, Ref, logger
from ..kernel.future import Future
from ..log.branch import Outcome
from ..log.events import Event, MessageSent, RunFinished, RunResumed, RunStarted, RunSuspended
from ..log.failure import Failure
from ..log.history import History
from ..log.result import Ack, Result
from ..log.run import RunRecord
from ..log.state import Change, Snapshot, Workspace, changes_between, first_state
from . import delivery
from .journal import Journal
from .live_run import LiveRun
from .messages import Cancel, Control, Decide, Opened, Pause, Resume, Send, Start, Ticket
from .relay import Relay
from .remotes import release

UNFINISHED = ("running", "waiting", "paused", "interrupted")
CUT_OFF = Failure("CutOff", "its process ended, or its store failed, while it ran")


class Runs:
    def __init__(self, owner: LoopActor, journal: Journal, limiter: Ref, spawn: Spawn, relay: Relay | None) -> None:
        self.live: LiveRun | None = None
        self._owner = owner
        self._journal = journal
        self._limiter = limiter
        self._spawn = spawn
        self._relay = relay

    @property
    def _history(self) -> History:
        assert self._journal.history is not None
        return self._journal.history

    def start(self, command: Start, reply: Future[Result]) -> None:
        history, topology = self._history, command.ticket.config.topology
        if history.status in UNFINISHED:
            status = "interrupted" if history.status == "running" else history.status
            raise Refused(f"the last run of the session {command.session!r} is {status}; resume it or cancel it first")
        kept = history.next_state()
        self._journal.append(
            RunStarted(
                run=command.run,
                branch="",
                topology=topology.name,
                input_json=command.input,
                changes=changes_between(kept, first_state(kept, topology.state, command.state)),
                local=tuple(key for key, spec in topology.state.items() if spec.scope == "run"),
                request_id=command.request_id,
            )
        )
        self._go_live(command.ticket.config)
        self.attach(command.ticket, reply)

    def resume(self, command: Resume, reply: Future[Result]) -> None:
        run = self._last_run()
        retry_failed = command.retry_failed and run.has_failures()
        wanted = not command.if_interrupted or run.status in ("running", "interrupted")
        if wanted and run.status != "cancelled" and (run.status != "completed" or retry_failed):
            self._wake(run, command.ticket.config, retry_failed)
        self.attach(command.ticket, reply)

    def attach(self, ticket: Ticket, reply: Future[Result]) -> None:
        """Give a caller the last run, and its result when it stops."""
        run = self._last_run()
        self._journal.answer(ticket.opened, Opened(run.id, run.started.seq - 1))
        if self.live:
            self.live.callers.append(reply)
        else:
            self._journal.answer(reply, self._history.result(self._journal.session))

    def control(self, command: Control, run_id: str | None) -> Ack | None:
        run, live = self._last_run(), self.live
        current = run_id in (None, run.id)
        unfinished = current and run.status in UNFINISHED
        config = live.config if live else command.ticket.config if command.ticket else None
        match command:
            case Pause() if current and live:
                live.drain("paused", _because(command))
            case Pause() if current and run.status in ("running", "interrupted"):
                self._suspend(run, "paused", _because(command))
            case Cancel() if current and live:
                live.stop("cancelled")
            case Cancel() if unfinished:
                self._finish(run, config, "cancelled")
            case Send(request_id=str(id)) if current and id in run.requests:
                return Ack(run.requests[id])
            case Send() if unfinished and config:
                to = delivery.addressee(run, config.topology, command.to)
                self._note_interruption(run)
                sent = self._journal.append(
                    MessageSent(run=run.id, branch="", to=to, data_json=command.data, request_id=command.request_id)
                )
                self._pass_on(run, config, delivery.deliver(self._journal, run, to))
                return Ack(sent.seq)
            case Decide() if current and config:
                if event := delivery.decision(run, command):
                    self._note_interruption(run)
                    self._pass_on(run, config, [self._journal.append(event)])
                return Ack(run.decisions[command.id].seq)
            case Send() | Decide():
                raise Refused(f"the run {f'has {run.status}' if current else 'is over'}, so it takes no more input")
        return None

    def acknowledge(self, command: Control, reply: Future[Any], ack: Ack | None) -> None:
        """Answer once the command's effect is committed. That of a cancel is the run's end."""
        if isinstance(command, Cancel) and self.live and self.live.halt == "cancelled":
            self.live.cancellers.append(reply)
        else:
            self._journal.answer(reply, ack)

    def end(self, outcome: Outcome | None) -> None:
        """The root has ended, by itself if there is an outcome."""
        live, self.live = self.live, None
        assert live is not None
        live.dissolve()
        if self._relay:
            self._relay.listen(None)
        answer = live.lost
        if answer is None:
            try:
                answer = self._log_stop(live, outcome)
            except Exception as error:  # The log then shows an interrupted run, and nobody is left waiting.
                logger.exception("the end of a run could not be logged")
                answer = error
        for caller in live.callers:
            self._journal.answer(caller, answer)
        for canceller in live.cancellers:
            self._journal.answer(canceller, answer if isinstance(answer, Exception) else None)

    def lose(self, cause: Failure, error: Callable[[], TellaskError]) -> None:
        """A commit failed. Whatever it held is taken as not logged, and a run that is in the log is interrupted."""
        journal, live = self._journal, self.live
        rounds = [round for round in (journal.committing, journal.filling) if round]
        never_began = {run for round in rounds for run in round.began}

        def instead(answer: object) -> Any:
            if isinstance(answer, Opened) and answer.run not in never_began:
                return answer
            if not isinstance(answer, Result) or answer.run in never_began:
                return error()
            nothing = Result(session=answer.session, run=answer.run, status="interrupted")
            return replace(nothing, seq=journal.committed_seq, error=cause, usage=answer.usage)

        if live and live.lost is None:
            live.lost = instead(self._history.result(journal.session))
            live.stop("interrupted")
        for future, answer in journal.abandon():
            journal.answer(future, instead(answer))
        while live and live.cancellers:
            journal.answer(live.cancellers.pop(0), error())

    def _last_run(self) -> RunRecord:
        history = self._history
        if history.record is None:
            if not history.seq:
                raise UnknownSession(f"there is no session {self._journal.session!r}")
            raise Refused(f"the session {self._journal.session!r} has had no run")
        return history.record

    def _pass_on(self, run: RunRecord, config: RunConfig, endings: list[Event]) -> None:
        if self.live:
            self.live.notify(endings)
        elif endings and run.status == "waiting":
            self._wake(run, config, retry_failed=False)

    def _wake(self, run: RunRecord, config: RunConfig, retry_failed: bool) -> None:
        run.require_fit(config.topology)
        self._note_interruption(run)
        # What comes after a failure is about to be forgotten, so nothing may be left open.
        for event in run.cancellations(None) if retry_failed else ():
            release(self._journal, run, config, self._journal.append(event))
        self._journal.append(RunResumed(run=run.id, branch="", retry_failed=retry_failed))
        self._go_live(config)

    def _note_interruption(self, run: RunRecord) -> None:
        """The log says that the run is going, but the lock is ours: its process ended. Its clock stopped then."""
        if run.status == "running" and not self.live:
            self._suspend(run, "interrupted", CUT_OFF)

    def _suspend(self, run: RunRecord, status: Literal["paused", "interrupted"], error: Failure | None) -> None:
        self._journal.append(RunSuspended(run=run.id, branch="", status=status, seconds=run.seconds(), error=error))

    def _go_live(self, config: RunConfig) -> None:
        history, run, name = self._history, self._last_run(), config.topology.root
        task = run.started.input_json
        owner, session, context = self._owner, self._journal.session, config.context.copy()
        trace = context.run(config.tracer.start, config.topology.name, session, run.id) if config.tracer else None
        shared = RunContext(
            config, session, run.id, history.runs, task, owner.actor_ref, self._limiter, self._spawn, trace
        )
        me = Activation(name, name, 0, task, Snapshot.of(history.last_state()), history.exchanges)
        root = context.run(self._spawn, owner.kernel, owner.actor_ref, shared, me)
        self.live = LiveRun(owner, self._journal, run, config, root)
        if self._relay:
            self._relay.listen(owner.actor_ref)
        if trace is not None:
            # As the first caller, it hears only what is committed, and has ended its spans before any other hears.
            stop: Future[Result] = Future()
            stop.on_done(lambda: trace.end(stop.error or stop.get()))
            self.live.callers.append(stop)

    def _log_stop(self, live: LiveRun, outcome: Outcome | None) -> Result:
        if outcome is not None:
            self._conclude(live, outcome)
        elif live.halt == "cancelled":
            self._finish(live.run, live.config, "cancelled")
        else:
            status, seconds = live.halt or "interrupted", live.run.seconds(self._journal.now())
            self._journal.append(
                RunSuspended(run=live.run.id, branch="", status=status, seconds=seconds, error=live.reason)
            )
        return self._history.result(self._journal.session)

    def _conclude(self, live: LiveRun, outcome: Outcome) -> None:
        error = outcome.error
        if error is None:
            first = self._history.last_state()
            state = Workspace(Snapshot.of(first), live.config.topology.state)
            try:
                state.apply(outcome.writes)
                changes = changes_between(first, state.encoded())
                require_size(len(outcome.output), "the run's output")
                require_size(sum(len(change.value_json) for change in changes), "what the run wrote to the state")
            except Exception as fault:  # Those limits, or a user's reducer that is not pure.
                error = Failure.of(fault, live.config.topology.root)
            else:
                self._finish(live.run, live.config, "completed", output=outcome.output, changes=changes)
                return
        self._finish(live.run, live.config, "failed", error=error)

    def _finish(
        self,
        run: RunRecord,
        config: RunConfig | None,
        status: Literal["completed", "failed", "cancelled"],
        *,
        output: Json = NULL,
        changes: tuple[Change, ...] = (),
        error: Failure | None = None,
    ) -> None:
        seconds = run.seconds()
        for event in run.cancellations(None):
            release(self._journal, run, config, self._journal.append(event))
        self._journal.append(
            RunFinished(
                run=run.id, branch="", status=status, seconds=seconds, output_json=output, changes=changes, error=error
            )
        )


def _because(pause: Pause) -> Failure | None:
    return None if pause.reason is None else Failure("Paused", pause.reason)
