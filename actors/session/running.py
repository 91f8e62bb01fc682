"""Running: the session has a live run. This serves commands and logs the run's end, while `LiveRun` serves agents."""

from functools import partial

from ...topology.values import require_size
from ..agents.activation import Activation, Idle, RunConfig, RunContext
from ..errors import Refused
from ..kernel.actor import Terminated, logger, tell
from ..kernel.future import Future
from ..log.branch import Outcome
from ..log.events import Emitted, Event
from ..log.failure import Failure
from ..log.result import Ack, Result
from ..log.state import Snapshot, Workspace, changes_between
from ..message import Frozen
from ..services.poller import Listen, Mail, Unlisten
from . import delivery, runs
from .cached_run import CachedRun, is_worth_caching
from .live_run import Halt, LiveRun, Timeout
from .messages import (
    Attach,
    AwaitStop,
    Cancel,
    Close,
    CopyFrom,
    Decide,
    Delete,
    GetStatus,
    Pause,
    Publish,
    Resume,
    Send,
    Start,
)
from .phase import Phase, Session
from .queue import PendingCommand
from .reading import read_prefix
from .relaying import receive_order


def start_root(session: Session, config: RunConfig) -> None:
    """Start the root agent of the session's last run."""
    actor, journal = session.actor, session.journal
    history, run = journal.replayed, runs.last_run(journal)
    name, task, context, me = config.topology.root, run.started.input_json, config.context.copy(), actor.actor_ref
    trace = context.run(config.tracer.start, config.topology.name, session.id, run.id) if config.tracer else None
    shared = RunContext(config, session.id, run.id, history.runs, task, me, session.limiter, session.spawn, trace)
    activation = Activation(name, name, 0, task, Snapshot.of(history.last_state()), history.exchanges)
    live = LiveRun(actor, journal, run, config, context.run(session.spawn, actor.kernel, me, shared, activation))
    Running(session, live)
    if trace is not None:
        # As the first caller, the trace hears only what is committed, and ends before any other caller hears.
        stop: Future[Result] = Future()
        stop.on_done(lambda: trace.end(stop.error or stop.get()))
        live.callers.append(stop)


class Running(Phase):
    def __init__(self, session: Session, live: LiveRun) -> None:
        """Enter this phase."""
        super().__init__(session)
        session.cache(None)
        session.phase, session.live, self.live = self, live, live
        live.start_clock()
        if session.poller:
            tell(session.poller, Listen(session.id, session.actor.actor_ref))

    def wake(self, ended_waits: list[Event], idle: Idle) -> None:
        """Go on with a run from the cache. If none of its agents was in one of those waits, it is still idle."""
        self.live.notify(ended_waits)
        self.receive(idle)

    @property
    def serves(self) -> bool:
        """A command must be judged against the status that the run stops in, so none is served while it stops."""
        return not self.live.stopping

    def handle(self, call: PendingCommand) -> None:
        session, journal, live, run = self.session, self.journal, self.live, self.live.run
        match command := call.command:
            case Publish(data=data):
                journal.append(Emitted(run=None, branch="", data_json=data), ack=call.reply)
            case Start() if command.run == run.id:
                runs.accept(session, call)
            case Resume() if not live.halt:
                runs.accept(session, call)
            case Start() if not runs.is_new(session, call, command):
                pass
            case Start() | Resume():
                session.queue.add_run(call)
            case Attach() if command.run in (None, run.id):
                journal.answer(call.reply, runs.opened(run))
            case GetStatus() if command.run in (None, run.id):
                journal.answer(call.reply, journal.replayed.result(session.id))
            case AwaitStop() if call.run == run.id:
                live.callers.append(call.reply)
            case Pause() | Cancel() | Send() | Decide() if not runs.target(session, call):
                pass
            case Pause():
                live.drain("paused", command.cause)
                journal.answer(call.reply, None)
            case Cancel():
                live.stop("cancelled")
                live.cancellers.append(call.reply)
            case Send() | Decide():
                if not isinstance(answer := delivery.check_input(run, live.config.topology, command), Ack):
                    answer, ended_waits = delivery.log_input(journal, run, answer)
                    live.notify(ended_waits)
                journal.answer(call.reply, answer)
            case Delete(before=None):
                raise Refused(f"the session {session.id!r} has a live run; cancel it first")
            case Delete():
                journal.answer(call.reply, False)
            case CopyFrom(source=source, at=at):
                if (read := session.look_up(call, partial(read_prefix, session.store, source, at))) and read.get():
                    raise Refused(f"the session {session.id!r} exists already")
            case Close(grace=grace):
                super().handle(call)
                live.drain("interrupted", grace=grace)
            case _:
                super().handle(call)

    def receive(self, message: Frozen) -> None:
        match message:
            case Terminated(outcome=outcome):
                self.live.clean_up()
                self._leave(outcome if isinstance(outcome, Outcome) else None)
            case Idle() if not self.live.only_waits(message):
                pass
            case Idle() if is_worth_caching(self.live, self.journal.seq, message) and not self.session.closing:
                self.live.stop_clock()
                self._leave(None, "waiting")
                self.session.cache(CachedRun(self.live, self.journal.replayed, message))
            case Idle():
                self.live.stop("waiting")
            case Timeout():
                self.live.on_timeout(message)
            case Mail(address, data) if address == self.session.id:
                receive_order(self.session, data)

    def _leave(self, outcome: Outcome | None, halt: Halt | None = None) -> None:
        """The run is no longer live: with an outcome if its root has finished, and otherwise because it was halted."""
        session, journal, live = self.session, self.journal, self.live
        session.phase, session.live = session.ready, None
        if session.poller:
            tell(session.poller, Unlisten(session.id))
        if (answer := live.lost) is None:
            try:
                self._log_stop(outcome, halt or live.halt)
                answer = journal.replayed.result(session.id)
            except Exception as error:  # The log then shows an interrupted run, and no caller is left waiting.
                logger.exception("the end of a run could not be logged")
                answer = error
        callers, live.callers = live.callers, []
        for caller in callers:
            journal.answer(caller, answer)
        for canceller in live.cancellers:
            journal.answer(canceller, answer if isinstance(answer, Exception) else None)

    def _log_stop(self, outcome: Outcome | None, halt: Halt | None) -> None:
        journal, live = self.journal, self.live
        if outcome is None and halt == "cancelled":
            runs.finish(journal, live.run, live.config, "cancelled")
        elif outcome is None:
            assert halt != "cancelled"
            runs.suspend(journal, live.run, halt or "interrupted", live.run.seconds(journal.now()), live.reason)
        elif outcome.error:
            runs.finish(journal, live.run, live.config, "failed", error=outcome.error)
        else:
            self._complete(outcome)

    def _complete(self, outcome: Outcome) -> None:
        """Apply the root agent's writes to the session's state."""
        journal, run, config = self.journal, self.live.run, self.live.config
        first = journal.replayed.last_state()
        state = Workspace(Snapshot.of(first), config.topology.state)
        try:
            state.apply(outcome.writes)
            changes = changes_between(first, state.encoded())
            require_size(len(outcome.output), "the run's output")
            require_size(sum(len(change.value_json) for change in changes), "what the run wrote to the state")
        except Exception as error:  # One of those limits, or a user's reducer that is not pure.
            runs.finish(journal, run, config, "failed", error=Failure.of(error, config.topology.root))
        else:
            runs.finish(journal, run, config, "completed", output=outcome.output, changes=changes)
