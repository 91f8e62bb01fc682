"""An entity's side of its mailbox: reading it, starting the run for a message, and settling that when the run ends."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ....topology.cron import next_tick
from ....topology.values import NULL, Json
from ...errors import SessionBusy
from ...kernel.actor import Ref, ask, logger, tell
from ...log import mail
from ...log.addresses import Address
from ...log.events import RunFinished
from ...log.failure import Failure
from ...log.folds.run import RunRecord
from ...log.mail import Answer, EntityMessage, Signal
from ...ports.mailbox import Row
from ...services.deadlocks import end_deadlock
from ...services.mailboxes import Peek
from ...services.store import GetInfo
from ..journal import Journal
from ..messages import RowsAdded
from ..phases.phase import Services
from ..reading import find_start, read_run

PAGE = 64
"""How many messages an entity handles before it lets others have its place."""

_FORGOTTEN = Failure("AnswerLost", "the message was sent before, and the entity's log no longer holds its answer")


class MailboxPage(NamedTuple):
    signals: list[tuple[Row, Signal]]
    messages: list[tuple[Row, EntityMessage]]
    has_more: bool


async def read_mailbox(services: Services, session: str, seq: int, limit: int, now: float) -> MailboxPage:
    """What is due for a session whose log, as far as its writer knows, ends at `seq`."""
    found = page_of(await ask(services.mailboxes, Peek(session, limit)), limit)
    return await check_signals(services, session, seq, found, now)


def page_of(rows: Sequence[Row], limit: int) -> MailboxPage:
    """What a `Peek` with this limit has given. If that has signals, it is not to be used before `check_signals`."""
    signals = [(row, mail.signal_of(row)) for row in rows if row.kind == "signal"]
    messages = mail.in_order(rows)
    return MailboxPage(signals, messages, len(rows) > len(signals) + len(messages) or len(rows) >= max(limit, 1))


async def check_signals(services: Services, session: str, seq: int, found: MailboxPage, now: float) -> MailboxPage:
    """A `Search` is carried out here, so that no crash can come between the taking of its row and its result."""
    store, signals = services.store, found.signals
    # An answer to an ask that we have not logged is for a deleted session, unless another writer has replaced us.
    if any(isinstance(signal, Answer) and signal.token > seq for _, signal in signals):
        await require_end(store, session, seq)
    if any(signal == mail.Search() for _, signal in signals) and (row := await end_deadlock(store, session, now)):
        tell(services.delivery, RowsAdded((row,), None))
    return found


async def require_end(store: Ref, session: str, seq: int) -> None:
    if (info := await ask(store, GetInfo(session))) and info.events != seq:
        raise SessionBusy(f"session {session!r} was taken over by another writer")


async def find_runs(store: Ref, session: str, message: EntityMessage) -> tuple[int, RunRecord | None]:
    """How many runs a repeated ask has had, and the last of them."""
    count = 0
    while await find_start(store, session, mail.run_id(message.id, count)):
        count += 1
    last = await read_run(store, session, mail.run_id(message.id, count - 1)) if count else None
    if last and last.record and not last.record.finished:
        raise SessionBusy(f"session {session!r} was taken over by another writer")
    return count, last.record if last else None


def take(journal: Journal, me: Address, row: Row, message: EntityMessage, *, reschedule: bool) -> None:
    """Remove a message from the mailbox. A schedule's next tick is the first after now, so missed ones come as one."""
    journal.take(row)
    if reschedule and message.cron is not None and not message.failures:
        now = journal.now()
        try:
            due = next_tick(message.cron, message.timezone or "UTC", max(now, message.due))
        except ValueError as error:  # The zone's rules have changed, or this machine lacks them.
            logger.error("the schedule %r of %s ends: %s", message.name, me, error)
            return
        journal.put(mail.message_row(me, replace(message, id=mail.derived_id(message.id, due), due=due), now))


def answer(journal: Journal, message: EntityMessage, finished: RunFinished | None) -> None:
    if finished is None:
        put_answer(journal, message, "lost", _FORGOTTEN)
    else:
        error = failure_of(finished)
        put_answer(journal, message, "failed" if error else "answered", error, finished.output_json)


def put_answer(
    journal: Journal, message: EntityMessage, outcome: mail.Outcome, error: Failure | None, output: Json = NULL
) -> None:
    if to := message.reply_to:
        given = Answer(id=message.id, token=to.token, time=journal.now(), outcome=outcome, output_json=output)
        journal.put(mail.answer_row(to, replace(given, error=error)))


def settle(journal: Journal, run: RunRecord) -> None:
    """The run for a message has ended: answer the asker or keep a failed tell, and let the next message in."""
    message, finished = run.started.message, run.finished
    if message is None or finished is None or (me := Address.of(journal.session)) is None:
        # A fork of an entity's session is an ordinary one.
        return
    journal.block(me.topology, blocked=False)
    if message.reply_to:
        answer(journal, message, finished)
    elif error := failure_of(finished):
        failed = replace(message, data_json=run.started.input_json, error=error, failures=message.failures + 1)
        journal.put(mail.failed_row(me, replace(failed, earlier=run.sent.for_next_run())))
    if (keep := run.started.keep) is not None:
        # The runs of one tenth of `keep` share a signal, and each moves it on to its own end.
        period = int(finished.time // (keep / 10)) + 1
        trim, due = mail.Trim(finished.seq), period * keep / 10 + keep
        journal.put(mail.signal_row(me.session, me.topology, trim, f"trim:{period}", due))


def failure_of(finished: RunFinished) -> Failure | None:
    return Failure("Cancelled", "its run was cancelled") if finished.status == "cancelled" else finished.error
