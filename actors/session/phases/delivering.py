"""Delivering: the session reads its mailbox, and then wakes its run or starts one for its next message."""

from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ....topology.values import NULL
from ...agents.activation import RunConfig
from ...errors import StoreError
from ...kernel.actor import ask, logger
from ...kernel.future import Future, answered
from ...log import mail
from ...log.events import Event, Trimmed
from ...log.folds.history import CHECKPOINT, snapshot_mark
from ...log.folds.run import RunRecord
from ...log.mail import Answer, EntityMessage, Trim
from ...ports.mailbox import Row
from ...services.mailbox_calls import TrimLog
from ...services.mailboxes import Peek
from .. import sleeping
from ..mailbox import inbox
from ..mailbox.trimming import Cut, find_cut
from ..messages import Deliver, GetConfig
from ..queue import PendingCommand
from . import runs
from .phase import Session, StashingPhase
from .starting import resume_run, start_run, wake_run


class Delivering(StashingPhase):
    """Serves one `Deliver`, which has a page of messages. The command waits for its turn after each run that it begins.

    It is answered when the page is used up or the session cannot go on, with whether more may be due.
    """

    def __init__(self, session: Session, call: PendingCommand) -> None:
        super().__init__(session, call)
        self._me = session.address
        self._history = session.journal.replayed
        self._signals: list[tuple[Row, mail.Signal]] = []
        self._messages: deque[tuple[Row, EntityMessage]] = deque()
        self.has_more = False

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def begin(self) -> None:
        session, journal = self.session, self.journal
        if not journal.has_mailboxes:
            self._read(answered(inbox.MailboxPage([], [], has_more=False)))
        elif journal.filling or journal.committing:  # The store may still have rows that have been taken.
            self.wait(journal.settled(), lambda _: self.begin())
        else:
            limit = 0 if self._unfinished or self._me is None else inbox.PAGE
            self.wait(ask(session.services.mailboxes, Peek(session.id, limit)), partial(self._peeked, limit))

    def go_on(self) -> None:
        """The run that this began, or waited for, has stopped."""
        self._require_history()
        if self._unfinished:
            self._end()
        else:
            self._next_message()

    def forget_messages(self) -> None:
        """A deadlock's end may withdraw one of those that were read."""
        self.has_more |= bool(self._messages)
        self._messages.clear()

    def handle(self, call: PendingCommand) -> None:
        self.session.phase = self.session.ready
        self._require_history()
        super().handle(call)

    def _require_history(self) -> None:
        if self.journal.history is not self._history:
            raise StoreError("a commit has failed")

    @property
    def _unfinished(self) -> RunRecord | None:
        return self._history.record if self._history.status in runs.UNFINISHED else None

    def _peeked(self, limit: int, rows: Future[tuple[Row, ...]]) -> None:
        session, journal, found = self.session, self.journal, inbox.page_of(rows.get(), limit)
        if found.signals:
            checked = inbox.check_signals(session.services, session.id, journal.seq, found, journal.now())
            self.wait(session.start_task(checked), self._read)
        else:
            self._read(answered(found))

    def _read(self, read: Future[inbox.MailboxPage]) -> None:
        found, run = read.get(), self._unfinished
        self._signals, self._messages, self.has_more = found.signals, deque(found.messages), found.has_more
        if run is not None and self._should_go_on(run):
            self._get_config(run.started.topology, run.started.tenant, partial(self._wake, run))
        else:
            if run and self._signals:
                runs.log_interruption(self.journal, run)
            self._take_signals(run)
            self._trim()

    def _should_go_on(self, run: RunRecord) -> bool:
        if run.status not in ("running", "interrupted"):
            return False
        if isinstance(command := self.call.command, Deliver) and command.resume:
            return True
        if run.is_released:
            return any(signal == mail.Wake() or self._is_awaited(signal) for _, signal in self._signals)
        # A run that is cut off again and again may be the cause, and is left to the host's guard against that.
        return self._me is not None and run.interruptions + (run.status == "running") < 2

    def _is_awaited(self, signal: mail.Signal) -> bool:
        return isinstance(signal, Answer) and sleeping.is_awaited(self._unfinished, signal)

    def _get_config(self, topology: str, tenant: str | None, then: Callable[[Future[RunConfig]], None]) -> None:
        session = self.session
        self.wait(ask(session.services.delivery, GetConfig(session.id, topology, tenant)), then)

    def _wake(self, run: RunRecord, found: Future[RunConfig]) -> None:
        session, config = self.session, found.get()
        if (cached := session.cached) and (cached.is_evicted or not cached.fits(config)):
            cached.evict()
            self.wait(cached.stopped, lambda _: self._wake(run, found))
            return
        if cached:
            wake_run(session, cached, self._take_signals(run))
        else:
            run.require_fit(config.topology)
            runs.log_interruption(self.journal, run)
            self._take_signals(run)
            resume_run(session, run, config)
        self.has_more = True
        self._wait_for_run()

    def _take_signals(self, run: RunRecord | None) -> list[Event]:
        trims = [pair for pair in self._signals if isinstance(pair[1], Trim)]
        ended_waits = runs.take_signals(self.journal, run, self._signals)
        self._signals = trims
        return ended_waits

    def _trim(self) -> None:
        if not self._signals:
            self.go_on()
            return
        through = max(signal.through for _, signal in self._signals if isinstance(signal, Trim))
        cut = find_cut(self.session.store, self.session.id, through, can_checkpoint=not self._unfinished)
        self.wait(self.session.start_task(cut), self._found_cut)

    def _found_cut(self, found: Future[Cut | None]) -> None:
        session, journal, cut = self.session, self.journal, found.get()
        if cut is None:
            self._trimmed(answered(None), is_last=True)
            return
        # The state and the conversations must be whole without the events that go.
        journal.append(Trimmed(run=None, branch="", through=cut.through))
        journal.mark(snapshot_mark(cut.through + 1), cut.snapshot)
        if checkpoint := self._history.checkpoint(always=True):
            journal.mark(CHECKPOINT, checkpoint)

        async def trim(committed: Future[None]) -> None:
            await committed
            await ask(session.store, TrimLog(session.id, journal.epoch, cut.through, cut.marks))

        self.wait(session.start_task(trim(journal.settled())), partial(self._trimmed, is_last=cut.is_last))

    def _trimmed(self, done: Future[None], *, is_last: bool) -> None:
        done.get()
        for row, _ in self._signals if is_last else ():
            self.journal.take(row)
        self.has_more |= not is_last
        self.go_on()

    def _next_message(self) -> None:
        if not self._messages or self._me is None or self.session.closing:
            self._end()
        elif (message := self._messages[0][1]).repeat in ("answer", "retry"):
            found = self.session.start_task(inbox.find_runs(self.session.store, self.session.id, message))
            self.wait(found, self._found_runs)
        else:
            self._get_config(self._me.topology, self._me.tenant, self._start)

    def _found_runs(self, found: Future[tuple[int, RunRecord | None]]) -> None:
        (count, last), (row, message) = found.get(), self._messages.popleft()
        finished = last.finished if last else None
        if message.repeat == "retry" and (finished is None or finished.status != "completed"):
            again = replace(
                message, repeat="possible", failures=count, earlier=last.sent.for_next_run() if last else ()
            )
            self._messages.appendleft((row, again))
        else:
            self.journal.take(row)
            inbox.answer(self.journal, message, finished)
        self._next_message()

    def _start(self, found: Future[RunConfig]) -> None:
        assert self._me is not None
        config, (row, message), journal = found.get(), self._messages.popleft(), self.journal
        if message.declared and not message.failures and not _is_declared(message, config):
            logger.warning("a tick of the schedule %r is dropped, since this code does not declare it", message.name)
            journal.take(row)
            self._next_message()
            return
        if row.due:
            journal.fire("delayed" if message.cron is None else "cron", row.due)
        inbox.take(journal, self._me, row, message, reschedule=True)
        journal.block(self._me.topology, blocked=True)
        start_run(
            self.session,
            config,
            mail.run_id(message.id, message.failures),
            message.data_json,
            request_id=None if message.repeat == "never" else message.id,
            tenant=self._me.tenant,
            message=replace(message, data_json=NULL, error=None),
        )
        self._wait_for_run()

    def _wait_for_run(self) -> None:
        assert self.session.delivering is None
        self.session.delivering = self
        self.session.queue.add_run(self.call)

    def _end(self) -> None:
        run, outcome = self._unfinished, "more" if self.has_more else "done"
        if run is not None:
            outcome = "interrupted" if run.status in ("running", "interrupted") and not run.is_released else "done"
        self.journal.answer(self.call.reply, outcome)


def _is_declared(message: EntityMessage, config: RunConfig) -> bool:
    """Whether the topology still has the schedule that this is a tick of."""
    schedule = config.topology.schedules.get(str(message.name))
    return schedule is not None and (schedule.entity, schedule.key) == (message.entity, message.key)
