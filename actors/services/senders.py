"""What a system's own callers send to entities, and their asks that wait for an answer."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec.structs import replace

from ...topology.errors import TellaskError
from ...topology.specs import Schedule
from ...topology.topology import Topology
from ...topology.values import Json, decode, encode, same
from ..errors import CallError, MailboxFull, Refused, StoreCorrupt, UnknownSession
from ..kernel.actor import LoopActor, Ref, ask
from ..kernel.clock import Timer
from ..kernel.future import Future
from ..log import mail
from ..log.addresses import Address
from ..log.mail import Answer, EntityMessage, ReplyTo
from ..log.result import Ack
from ..message import Frozen
from ..ports.mailbox import Applied, Edit, Request, Row
from ..session.mailbox.inbox import failure_of
from ..session.mailbox.outbox import mailbox_full, scheduled
from ..session.reading import find_start, read_run
from .mailbox_calls import FindRow
from .mailboxes import EditMailbox, Peek

RECEIPT_SECONDS = 7 * 24 * 3600
"""For how long a repeated request id is known."""


class SendMessage(Frozen, frozen=True):
    """A tell is answered with an `Ack`, and an ask with the output. `once` is for a message with a request id."""

    to: Address
    message: EntityMessage
    time: float
    max_messages: int
    once: bool
    is_ask: bool = False
    timeout: float | None = None


class RemoveMessage(Frozen, frozen=True):
    """Answered with whether the mailbox had a row of that name."""

    to: Address
    name: str


class Resend(Frozen, frozen=True):
    """Queue a failed message again. Answered with an `Ack`."""

    to: Address
    id: str


class AskTimedOut(Frozen, frozen=True):
    token: int
    message: str


class Senders:
    """Its coroutines are tasks of the actor that owns it. `added` is told of each row once that is committed."""

    def __init__(
        self, actor: LoopActor, store: Ref, mailboxes: Ref, address: str, added: Callable[[Row], None]
    ) -> None:
        self._actor = actor
        self._now = actor.kernel.now
        self._store, self._mailboxes, self._address = store, mailboxes, address
        self._added = added
        self._tokens = count(1)
        self._repeats: set[int] = set()
        """The tokens of the repeated asks that wait in a mailbox."""
        self.asks: dict[int, tuple[Future[object], Timer | None, str]] = {}
        """By token, the reply, the timer and the session of each ask that waits."""

    def tell(self, request: SendMessage) -> Coroutine[Any, Any, Ack]:
        """This and the next two make their edit before they return, so that a caller's calls keep their order."""
        return self._sent(request, self._put(request, request.message))

    def ask(self, request: SendMessage, reply: Future[object]) -> Coroutine[Any, Any, None]:
        token, timer = next(self._tokens), None
        if (seconds := request.timeout) is not None:
            late = AskTimedOut(token, f"{request.to} gave no answer within {seconds:g} s")
            timer = self._actor.tell_at(self._now() + seconds, late)
        self.asks[token] = reply, timer, request.to.session
        reply_to = ReplyTo(self._address, "", token)
        message = replace(request.message, reply_to=reply_to, repeat="possible" if request.once else "never")
        return self._asked(request, message, token, self._put(request, message))

    def remove(self, request: RemoveMessage) -> Coroutine[Any, Any, bool]:
        async def found(applied: Future[Applied]) -> bool:
            return (await applied).removed > 0

        return found(
            ask(self._mailboxes, EditMailbox(Request(edit=Edit(remove=((request.to.session, request.name),)))))
        )

    async def resend(self, request: Resend) -> Ack:
        if row := await ask(self._store, FindRow(request.to.session, mail.failed_name(request.id))):
            now = self._now()
            again = mail.message_row(request.to, replace(mail.message_of(row), due=now), now)
            if (result := await self._apply(Edit(take=((row.address, row.position),), put=(again,)))).outcome == "done":
                return Ack(result.position)
        raise Refused(f"{request.to} has no failed message {request.id!r}")

    async def declare(self, topology: Topology, *, replacing: bool) -> None:
        """Put the next tick of each schedule in its mailbox if that has none, or when `replacing`, a different one."""
        for name, schedule in topology.schedules.items():
            to, now = Address(None, topology.name, schedule.entity, str(schedule.key)), self._now()
            old = await ask(self._store, FindRow(to.session, mail.given_name(name, declared=True)))
            if old is None or (replacing and not _is_tick_of(mail.message_of(old), schedule)):
                id, data = mail.derived_id(to.session, name, now), encode(schedule.message)
                first = EntityMessage(id=id, entity=to.entity, key=to.key, due=now, data_json=data, declared=True)
                row = mail.message_row(to, scheduled(first, None, None, schedule.cron, schedule.timezone, name), now)
                await self._apply(Edit(put=(row,)), if_absent=old is None)

    async def collect(self) -> None:
        """Take the answers that other processes have left."""
        if rows := await ask(self._mailboxes, Peek(self._address, 0)):
            for row in rows:
                self.answer(row)
            await self._apply(Edit(remove=tuple((row.address, str(row.name)) for row in rows)))

    def answer(self, row: Row, error: Exception | None = None) -> None:
        if row.address == self._address and isinstance(answer := mail.signal_of(row), Answer):
            self.end_ask(answer.token, error or (CallError(answer.error) if answer.error else answer.output_json))

    async def time_out(self, token: int, text: str) -> None:
        """A repeat only fetches an answer, so it is withdrawn. Otherwise a caller who polls would fill the mailbox."""
        session = self.asks[token][2] if token in self._repeats else None
        self.end_ask(token, TimeoutError(text))
        if session:
            await self._apply(Edit(remove=((session, mail.ask_name(self._address, token)),)))

    def end_ask(self, token: int, result: Json | Exception) -> None:
        reply, timer, _ = self.asks.pop(token, (Future(), None, ""))
        self._repeats.discard(token)
        if timer:
            timer.cancel()
        reply.fail(result) if isinstance(result, Exception) else reply.resolve(decode(result))

    def end_asks_to(self, session: str, error: StoreCorrupt) -> None:
        for token in [token for token, (_, _, asked) in self.asks.items() if asked == session]:
            self.end_ask(token, StoreCorrupt(f"{error}; the message stays in the mailbox"))

    def _put(self, request: SendMessage, message: EntityMessage) -> tuple[Row, Future[Applied]]:
        row = mail.message_row(request.to, message, request.time)
        receipt = (message.id, request.time + RECEIPT_SECONDS) if request.once else None
        edit = Request(edit=Edit(put=(row,)), receipt=receipt, max_messages=request.max_messages)
        return row, ask(self._mailboxes, EditMailbox(edit))

    async def _applied(self, request: SendMessage, put: tuple[Row, Future[Applied]]) -> Applied:
        try:
            applied = await put[1]
        finally:  # An edit that fails may still have been committed.
            self._added(put[0])
        if applied.outcome == "full":
            raise MailboxFull(mailbox_full(request.to, request.max_messages))
        return applied

    async def _sent(self, request: SendMessage, put: tuple[Row, Future[Applied]]) -> Ack:
        return Ack((await self._applied(request, put)).position)

    async def _asked(
        self, request: SendMessage, message: EntityMessage, token: int, put: tuple[Row, Future[Applied]]
    ) -> None:
        try:
            if (await self._applied(request, put)).outcome == "repeat":
                await self._ask_again(request, message, token)
        except TellaskError as error:
            self.end_ask(token, error)

    async def _ask_again(self, request: SendMessage, message: EntityMessage, token: int) -> None:
        """The log has the answer if the first ask's run has finished. Otherwise a request for it queues behind that."""
        session = request.to.session
        with suppress(UnknownSession):  # It has just been trimmed.
            found = await find_start(self._store, session, message.id)
            record = (await read_run(self._store, session, message.id)).record if found else None
            if record and record.finished:
                error = failure_of(record.finished)
                self.end_ask(token, CallError(error) if error else record.finished.output_json)
        if token in self.asks:
            self._repeats.add(token)
            again = mail.message_row(request.to, replace(message, repeat="answer"), request.time)
            await self._apply(Edit(put=(replace(again, name=mail.ask_name(self._address, token)),)))

    async def _apply(self, edit: Edit, *, if_absent: bool = False) -> Applied:
        applied: Applied = await ask(self._mailboxes, EditMailbox(Request(edit=edit, if_absent=if_absent)))
        for row in edit.put:
            self._added(row)
        return applied


def _is_tick_of(message: EntityMessage, schedule: Schedule) -> bool:
    return (message.cron, message.timezone) == (schedule.cron, schedule.timezone) and same(
        message.data_json, encode(schedule.message)
    )
