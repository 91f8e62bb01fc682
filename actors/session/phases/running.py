"""Running: the session has a live run. This serves commands and logs the run's end, while `LiveRun` serves agents."""

from functools import partial

from msgspec.structs import replace

from ....topology.values import require_size
from ...agents.activation import AcquireSlot, Deadline, Idle
from ...errors import Refused
from ...kernel.actor import Terminated, logger, tell
from ...kernel.exits import catching_exits
from ...kernel.future import Future
from ...log.events import Emitted
from ...log.failure import Failure
from ...log.folds.branch import Outcome
from ...log.mail import Trim
from ...log.result import Ack
from ...log.state import Snapshot, Workspace, changes_between
from ...message import Frozen
from ...services.poller import Listen, Mail, Unlisten
from .. import inputs, sleeping
from ..cached_run import CachedRun, is_worth_caching
from ..live_run import Halt, LiveRun
from ..mailbox import inbox
from ..messages import (
    Attach,
    AwaitQuiet,
    AwaitStop,
    Cancel,
    Close,
    CopyFrom,
    Decide,
    Delete,
    Deliver,
    GetStatus,
    Pause,
    Publish,
    Resume,
    Send,
    Slept,
    Start,
    Unlogged,
)
from ..queue import PendingCommand
from ..reading import read_prefix
from ..timers import Timeout
from . import runs
from .phase import Phase, Session
from .relaying import receive_order

IDLE_SECONDS = 0.5
"""How long a run that only waits for a time or an answer stays live."""
POSTPONE_SECONDS = 3600.0


class Running(Phase):
    def __init__(self, session: Session, live: LiveRun) -> None:
        """Enter this phase."""
        super().__init__(session)
        self._timeouts: tuple[Deadline, ...] = ()
        self._has_skipped_signals = False
        session.cache(None)
        session.phase, session.live, self.live = self, live, live
        session.serve_awaiting_wake()
        live.start_clock()
        if session.poller:
            tell(session.poller, Listen(session.id, session.actor.actor_ref))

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
                if command.reuse not in (None, run.reuse or ""):
                    raise Refused("the run is live, so what it reuses cannot change; pause it first")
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
                if not isinstance(answer := inputs.check_input(run, live.config, command), Ack):
                    answer, ended_waits = inputs.log_input(journal, run, answer)
                    live.notify(ended_waits)
                journal.answer(call.reply, answer)
            case Delete(before=None):
                raise Refused(f"the session {session.id!r} has a live run; cancel it first")
            case Delete():
                journal.answer(call.reply, False)
            case CopyFrom(source=source, at=at):
                if (read := session.look_up(call, partial(read_prefix, session.store, source, at))) and read.get():
                    raise Refused(f"the session {session.id!r} exists already")
            case Deliver():
                self._deliver(call, command)
            case Close(grace=grace):
                super().handle(call)
                self._sleep()
                live.drain("interrupted", grace=grace)
            case _:
                super().handle(call)

    def receive(self, message: Frozen) -> None:
        match message:
            case Terminated(outcome=outcome):
                if isinstance(outcome, Unlogged):
                    outcome = self._log_root_end(outcome)
                self.live.clean_up()
                self._leave(outcome if isinstance(outcome, Outcome) else None)
            case Idle():
                self._on_idle(message)
            case AcquireSlot():
                self.live.work()
            case AwaitQuiet() | Timeout(reason="idle"):
                self._sleep()
            case Timeout():
                self.live.on_timeout(message)
            case Mail(address, data) if address == self.session.id:
                receive_order(self.session, data)

    def _log_root_end(self, outcome: Unlogged) -> Outcome | None:
        """The outcome as the fold has it. A run that was told to halt first does so, and ends when it is resumed."""
        live = self.live
        live.receive(outcome.end, Future())
        return None if live.halt else live.run.branches[outcome.end.event.branch].outcome

    def _deliver(self, call: PendingCommand, command: Deliver) -> None:
        """Only answers can be delivered now. The `Deliver` that waits for this run's end then looks for the rest."""
        session, journal, live, services = self.session, self.journal, self.live, self.session.services
        # A run that awaits no answer seldom has a signal. But a late answer is found by each scan until it is taken.
        should_read = live.run.waits.asks or live.idle or self._has_skipped_signals
        self._has_skipped_signals |= command.has_signals and not should_read
        if command.has_signals and journal.has_mailboxes and should_read:
            read = partial(inbox.read_mailbox, services, session.id, journal.seq, 0, journal.now())
            if (found := session.look_up(call, read, live.run)) is None:
                return
            live.notify(runs.take_signals(journal, live.run, signals := found.get().signals))
            for row, signal in signals if live.run.slept else ():
                if isinstance(signal, Trim):  # It would be due for as long as the run sleeps here.
                    journal.put(replace(row, due=journal.now() + POSTPONE_SECONDS))
        if session.delivering and not command.has_signals:  # What only a scan has found, the next one finds again.
            session.delivering.has_more = True
        call.reply.resolve("done")

    def _on_idle(self, idle: Idle) -> None:
        session, live = self.session, self.live
        if live.halt or (found := sleeping.idleness_of(idle, live.run)) is None:
            return
        if any(each.time <= self.journal.now() for each in found.timeouts):
            return  # That agent is about to fail. Put to sleep first, it would be woken at once, again and again.
        if not (found.kinds or found.timeouts or found.in_tool):
            self._halt("waiting", idle)
            return
        live.idle = idle
        is_counted = "time" in found.kinds and live.config.topology.limits.max_seconds is not None
        if is_counted or session.awaiting_quiet:
            self._sleep()
        else:
            live.timers.set(IDLE_SECONDS, "idle")

    def _sleep(self) -> None:
        """If the run is still idle, log that it sleeps, and give up its lease and its actors if it can."""
        session, live, run, config = self.session, self.live, self.live.run, self.live.config
        if live.halt or run.slept or not live.idle or (found := sleeping.idleness_of(live.idle, run)) is None:
            return
        # A program that knows nothing of hosts finds such a run by its being `interrupted`, and resumes it.
        stays_live = not config.hosted or config.topology.limits.max_seconds is not None
        if stays_live and found.kinds <= {"message"} and not session.address:
            return
        if self.journal.has_mailboxes and not (found.in_tool or found.has_own_timer):
            self._timeouts = found.timeouts
            self._halt("asleep", None if found.timeouts else live.idle)
            return
        sleeping.sleep(self.journal, run, (), release=False)
        live.timers.cancel("max_seconds")
        self._tell_of_sleep()

    def _tell_of_sleep(self) -> None:
        session, live = self.session, self.live
        session.after_commit(Slept(session.id, live.config))
        if session.delivering:
            session.delivering.forget_messages()

    def _halt(self, halt: Halt, idle: Idle | None) -> None:
        """Leave an idle run, in the cache if there is an `idle` to keep it with."""
        if idle and is_worth_caching(self.live, self.journal.seq, idle) and not self.session.closing:
            self.live.timers.cancel_all()
            self.live.idle = None
            self._leave(None, halt)
            self.session.cache(CachedRun(self.live, self.journal.replayed, idle))
        else:
            self.live.stop(halt)

    def _leave(self, outcome: Outcome | None, halt: Halt | None = None) -> None:
        """The run is no longer live: with an outcome if its root has finished, and otherwise because it was halted."""
        session, journal, live = self.session, self.journal, self.live
        session.phase, session.live = session.ready, None
        if session.poller:
            tell(session.poller, Unlisten(session.id))
        if (answer := live.lost) is None:
            try:
                self._log_stop(outcome, halt or live.halt)
                # A result holds the whole state, and an entity's run has no caller to read it.
                answer = journal.replayed.result(session.id) if live.callers else None
            except Exception as error:  # The log then shows an interrupted run, and no caller is left waiting.
                logger.exception("the end of a run could not be logged")
                answer = error
        session.check_mailbox()
        callers, live.callers = live.callers, []
        for caller in callers:
            journal.answer(caller, answer)
        for canceller in live.cancellers:
            journal.answer(canceller, answer if isinstance(answer, Exception) else None)

    def _log_stop(self, outcome: Outcome | None, halt: Halt | None) -> None:
        journal, live = self.journal, self.live
        if outcome is None and halt == "cancelled":
            runs.finish(journal, live.run, live.config, "cancelled")
        elif outcome is None and halt == "asleep":
            sleeping.sleep(journal, live.run, self._timeouts, release=True)
            self._tell_of_sleep()
        elif outcome is None:
            assert halt not in ("cancelled", "asleep")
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
            with catching_exits():
                state.apply(outcome.writes)
                changes = changes_between(first, state.encoded())
            require_size(len(outcome.output), "the run's output")
            require_size(sum(len(change.value_json) for change in changes), "what the run wrote to the state")
        except Exception as error:  # One of those limits, or a user's reducer that is not pure.
            runs.finish(journal, run, config, "failed", error=Failure.of(error, run.root_in(config.topology)))
        else:
            runs.finish(journal, run, config, "completed", output=outcome.output, changes=changes)
