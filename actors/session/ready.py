"""Ready: the session has no live run. It starts the next one, and changes a stopped one directly in the log."""

from functools import partial

from ..agents.activation import RunConfig
from ..errors import Refused, SystemClosed
from ..log.events import Emitted, Event, RunResumed, RunStarted
from ..log.failure import Failure
from ..log.history import History
from ..log.result import Ack
from ..log.run import RunRecord
from ..log.state import changes_between, first_state
from . import delivery, runs
from .deleting import Deleting
from .messages import (
    Attach,
    AwaitStop,
    Cancel,
    Control,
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
from .phase import Phase
from .queue import PendingCommand
from .reading import read_prefix
from .recovering import recover
from .remotes import cancel_abandoned_task
from .running import Running, start_root

CUT_OFF = Failure("CutOff", "its process ended, or its store failed, while it ran")


class Ready(Phase):
    def handle(self, call: PendingCommand) -> None:
        session = self.session
        match command := call.command:
            case _ if call.relayed:
                pass  # The run has stopped. The sender will ask again, and get the lease.
            case Publish(data=data):
                if recover(session, call, "lease"):
                    self.journal.append(Emitted(run=None, branch="", data_json=data), ack=call.reply)
            case Start() | Resume() if session.closed.done:
                raise SystemClosed
            case Start() if not runs.is_new(session, call, command):
                pass
            case Start() | Resume() if not call.has_turn:
                session.queue.add_run(call)
            case Start():
                if recover(session, call, "state"):
                    self._start(command)
                    runs.accept(session, call)
            case Resume():
                if recover(session, call, "last_run"):
                    self._resume(command)
                    runs.accept(session, call)
            case Pause() | Cancel() | Send() | Decide():
                if recover(session, call, "last_run") and (run := runs.target(session, call)):
                    self.journal.answer(call.reply, self._control(command, run))
            case Delete(before=before):
                if recover(session, call, "lease"):
                    Deleting(session, call).begin(before)
            case CopyFrom(source=source, at=at):
                read = session.look_up(call, partial(read_prefix, session.store, source, at))
                if read and (events := read.get()) and recover(session, call, "lease"):
                    self._copy(events)
                    self.journal.answer(call.reply, session.id)
            case GetStatus() | Attach() | AwaitStop() if session.cached:
                self._read_cached(call, call.run if isinstance(command, AwaitStop) else command.run)
            case _:
                super().handle(call)

    def _read_cached(self, call: PendingCommand, run: str | None) -> None:
        session, cached = self.session, self.session.cached
        if cached is None or run not in (None, cached.live.run.id):
            super().handle(call)
        elif (is_current := session.look_up(call, session.check_cache)) is None:
            pass
        elif is_current.error or not is_current.get():
            cached.evict()
            super().handle(call)
        elif isinstance(call.command, Attach):
            call.reply.resolve(runs.opened(cached.live.run))
        else:
            call.reply.resolve(cached.history.result(session.id))

    def _start(self, command: Start) -> None:
        history, config = self.journal.replayed, command.handle.config
        if history.status in runs.UNFINISHED:
            status = "interrupted" if history.status == "running" else history.status
            raise Refused(f"the last run of the session {command.session!r} is {status}; resume it or cancel it first")
        topology, kept = config.topology, history.next_state()
        self.journal.append(
            RunStarted(
                run=command.run,
                branch="",
                topology=topology.name,
                input_json=command.input,
                changes=changes_between(kept, first_state(kept, topology.state, command.state)),
                local=tuple(key for key, spec in topology.state.items() if spec.scope == "run"),
                request_id=command.request_id,
                ordered=True,
            )
        )
        start_root(self.session, config)

    def _resume(self, command: Resume) -> None:
        run = runs.last_run(self.journal)
        retry_failed = command.retry_failed and run.has_failures()
        wanted = not command.if_interrupted or run.status in ("running", "interrupted")
        if wanted and run.status != "cancelled" and (run.status != "completed" or retry_failed):
            self._wake(run, command.handle.config, retry_failed)

    def _control(self, command: Control, run: RunRecord) -> Ack | None:
        config = command.handle.config if command.handle else None
        match command:
            case Pause() if run.status in ("running", "interrupted"):
                runs.suspend(self.journal, run, "paused", run.seconds(), command.cause)
            case Cancel() if run.status in runs.UNFINISHED:
                runs.finish(self.journal, run, config, "cancelled")
            case Send() | Decide() if config:
                if isinstance(event := delivery.check_input(run, config.topology, command), Ack):
                    return event
                self._log_interruption(run)
                ack, ended_waits = delivery.log_input(self.journal, run, event)
                if ended_waits and run.status == "waiting":
                    if cached := self.session.cached:
                        self.journal.append(RunResumed(run=run.id, branch=""))
                        Running(self.session, cached.live).wake(ended_waits, cached.idle)
                    else:
                        self._wake(run, config, retry_failed=False)
                return ack
        return None

    def _wake(self, run: RunRecord, config: RunConfig, retry_failed: bool) -> None:
        run.require_fit(config.topology)
        self._log_interruption(run)
        # The fold is about to discard what came after each failure, so no branch may be left open.
        for event in run.cancellations(run.branches.root) if retry_failed else ():
            cancel_abandoned_task(self.journal, run, config, self.journal.append(event))
        self.journal.append(RunResumed(run=run.id, branch="", retry_failed=retry_failed, ordered=True))
        start_root(self.session, config)

    def _log_interruption(self, run: RunRecord) -> None:
        """If the log says that the run is running while we have the lease, its process ended at its last event."""
        if run.status == "running":
            runs.suspend(self.journal, run, "interrupted", run.seconds(), CUT_OFF)

    def _copy(self, events: list[Event]) -> None:
        if self.journal.seq:
            raise Refused(f"the session {self.session.id!r} exists already")
        self.journal.history = History()
        for event in events:
            self.journal.append(event, event.time)
