"""Ready: the session has no live run. It starts the next one, and changes a stopped one directly in the log."""

from functools import partial

from msgspec.structs import replace

from ...errors import Refused, SessionBusy, SystemClosed
from ...kernel.actor import ask
from ...log.events import ApprovalDecided, ApprovalRequested, Emitted, Event
from ...log.folds.history import History
from ...log.folds.run import RunRecord
from ...log.result import Ack
from .. import inputs, sleeping
from ..messages import (
    Attach,
    AwaitStop,
    Cancel,
    Control,
    CopyFrom,
    Decide,
    Delete,
    Deliver,
    GetConfig,
    GetStatus,
    Pause,
    Publish,
    Resume,
    Send,
    Start,
)
from ..queue import PendingCommand
from ..reading import read_prefix
from ..reuse import require_reusable
from . import runs
from .deleting import Deleting
from .delivering import Delivering
from .phase import Phase
from .recovering import recover
from .starting import resume_run, start_run, wake_run


class Ready(Phase):
    def handle(self, call: PendingCommand) -> None:
        session = self.session
        match command := call.command:
            case _ if call.relayed:
                pass  # The run has stopped. The sender will ask again, and get the lease.
            case Deliver() if call.has_turn and (delivering := session.delivering):
                session.delivering = None
                delivering.go_on()
            case Deliver() if session.delivering:
                # The run stopped while this one read the mailbox. The one that waited for the run goes first.
                session.queue.retry(replace(call, lookup=None))
            case Deliver():
                session.serve_awaiting_wake()  # Another system may have woken the run.
                if recover(session, call, "state"):
                    Delivering(session, call).begin()
            case Send() | Decide() | Resume() if self._takes_hosts_config(call):
                pass
            case Publish(data=data):
                if recover(session, call, "lease"):
                    self.journal.append(Emitted(run=None, branch="", data_json=data), ack=call.reply)
            case Start() | Resume() if session.closed.done:
                raise SystemClosed
            case Start() if not runs.is_new(session, call, command):
                pass
            case Start(reuse=source) | Resume(reuse=source) if source and not self._may_reuse(call, source):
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

    def _may_reuse(self, call: PendingCommand, source: str) -> bool:
        """False while the source is being checked."""
        if call.reuse_check is None:
            session = self.session
            call.reuse_check = session.start_task(require_reusable(session.store, source, lambda: session.closing))
            session.queue.wait(call, call.reuse_check)
            return False
        call.reuse_check.get()
        return True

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
            session.answer_stop(call, cached.history.result(session.id))

    def _start(self, command: Start) -> None:
        history, config = self.journal.replayed, command.handle.config
        if history.record and history.record.is_released:  # As for a live run elsewhere, a server tries again.
            raise SessionBusy(f"the last run of the session {command.session!r} is asleep; wait for it, or cancel it")
        if history.status in runs.UNFINISHED:
            status = "interrupted" if history.status == "running" else history.status
            raise Refused(f"the last run of the session {command.session!r} is {status}; resume it or cancel it first")
        start_run(
            self.session,
            config,
            command.run,
            command.input,
            command.state,
            command.request_id,
            command.tenant,
            reuse=command.reuse,
            chat=command.chat,
        )

    def _resume(self, command: Resume) -> None:
        run = runs.last_run(self.journal)
        retry_failed = command.retry_failed and run.has_failures()
        wanted = not command.if_interrupted or run.status in ("running", "interrupted")
        if wanted and run.status != "cancelled" and (run.status != "completed" or retry_failed):
            if run.finished and self.session.address:
                raise Refused("an entity's run cannot be reopened; send its message again, or `resend` a failed tell")
            resume_run(self.session, run, command.handle.config, retry_failed=retry_failed, reuse=command.reuse)

    def _control(self, command: Control, run: RunRecord) -> Ack | None:
        session, journal, config = self.session, self.journal, command.handle.config if command.handle else None
        match command:
            case Pause() if run.status in ("running", "interrupted"):
                self._end_sleep(run)
                runs.suspend(journal, run, "paused", run.seconds(), command.cause)
            case Cancel() if run.status in runs.UNFINISHED:
                self._end_sleep(run)
                runs.finish(journal, run, config, "cancelled")
                session.check_mailbox()
            case Send() | Decide() if config:
                if isinstance(event := inputs.check_input(run, config, command), Ack):
                    return event
                if (rests := run.status == "waiting" or run.is_released) and run.waits.timed and not session.cached:
                    run.require_fit(config.topology)  # Or a sleeping run would be left with a wait that has ended.
                runs.log_interruption(journal, run)
                expired = list(sleeping.expire(journal, run, journal.now()))
                ack, ended_waits = inputs.log_input(journal, run, event)
                if rests and (expired or ended_waits):
                    if session.cached:
                        wake_run(session, session.cached, expired + ended_waits)
                    else:
                        resume_run(session, run, config)
                return ack
        return None

    def _end_sleep(self, run: RunRecord) -> None:
        if run.slept:
            self.session.tell_of_waking()
            self.session.serve_awaiting_wake()

    def _takes_hosts_config(self, call: PendingCommand) -> bool:
        """Give a command that may wake an entity's run the host's config. True while that is being made."""
        address, handle = self.session.address, getattr(call.command, "handle", None)
        if address is None or handle is None or not handle.config.hosted or call.has_hosts_config:
            return False
        if call.lookup is None:
            call.lookup = (
                None,
                ask(self.session.services.delivery, GetConfig(self.session.id, address.topology, address.tenant)),
            )
            self.session.queue.wait(call, call.lookup[1])
            return True
        call.command = replace(call.command, handle=replace(handle, config=call.lookup[1].get()))
        call.lookup, call.has_hosts_config = None, True
        return False

    def _copy(self, events: list[Event]) -> None:
        if self.journal.seq:
            raise Refused(f"the session {self.session.id!r} exists already")
        secrets = self.session.services.secrets
        for event in events if secrets else ():
            is_changed = secrets.checked(event) is not event
            if is_changed and isinstance(event, ApprovalRequested | ApprovalDecided):
                raise Refused(
                    f"event {event.seq} is an approval that holds a secret. Masked, the fork's call would not be the "
                    "one that was shown; fork before that event"
                )
        self.journal.history = History()
        self.journal.copy(events)
