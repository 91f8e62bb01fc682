"""Relaying: another process has the lease, so a command goes to that process through the store's mail.

Mail can be lost, so an order is posted until it is answered. It takes effect once, however often it arrives: a
message has a request id, and the other commands are idempotent.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec

from ....topology.values import NULL, Json
from ...errors import Refused, SessionBusy, StoreError, SystemClosed
from ...kernel.actor import Ref, ask, tell
from ...kernel.future import Future
from ...log.result import Ack, Result
from ...message import Frozen
from ...ports.model import Content
from ...ports.store import Lease
from ...services.poller import Listen, Mail, Unlisten
from ...services.store import Post
from ..messages import Attach, Cancel, Command, Control, Decide, GetStatus, Pause, Send
from ..queue import PendingCommand
from ..reading import read_status
from .phase import Phase, Session, StashingPhase

ROUND_SECONDS = 0.5
PATIENCE_SECONDS = 30.0


class Order(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """Processes of different versions may share a store, so fields are only ever added."""

    verb: Literal["send", "approve", "deny", "pause", "cancel", "edit", "answer"]
    """An edit is no `approve`, since a process that does not know of edits would run the call as it was."""
    reply_to: str
    run: str | None
    id: str = ""
    data: Json = NULL
    to: str | None = None
    by: str | None = None
    reason: str | None = None
    result: tuple[Content, ...] = ()

    def command(self, session: str) -> Control:
        match self.verb:
            case "send":
                return Send(session, None, self.data, self.to, self.id)
            case "approve" | "deny" | "edit" | "answer":
                return Decide(session, None, self.id, self.verb != "deny", self.by, self.reason, self.data, self.result)
            case "pause":
                return Pause(session, None, self.reason)
        return Cancel(session, None)


class _Answer(Frozen, frozen=True, omit_defaults=True):
    seq: int | None = None
    refusal: str | None = None


class Relaying(StashingPhase):
    """Posts the order and waits for a round, then tries for the lease in case the owner has gone, and repeats."""

    def __init__(self, session: Session, call: PendingCommand, poller: Ref) -> None:
        super().__init__(session, call)
        self._poller = poller
        self._id = f"{session.actor.kernel.random.getrandbits(128):032x}"
        self._address = f"\x01{self._id}"  # No session's id has a control character.
        self._answer: Future[bytes] = Future()
        # Time in the queue counts, except while the owner was answering the commands in front.
        self._deadline = max(call.since, session.owner_answered_at) + PATIENCE_SECONDS
        if isinstance(call.command, Send):
            call.command = msgspec.structs.replace(call.command, request_id=call.command.request_id or self._id)

    def begin(self) -> None:
        session, stash = self.session, self.session.queue.stash
        for _ in range(len(stash)):
            self.submit(stash.popleft())
        tell(self._poller, Listen(self._address, session.actor.actor_ref))
        self.call.reply.on_done(partial(tell, self._poller, Unlisten(self._address)))
        if self.call.run:
            self._post()
        else:  # An order may arrive twice, and must not then hit the session's next run.
            self.wait(session.start_task(read_status(session.store, session.id)), self._found_run)

    def submit(self, call: PendingCommand) -> None:
        """Reads go ahead, since the owner may take long to answer."""
        if isinstance(call.command, GetStatus | Attach):
            Phase.handle(self, call)
        else:
            super().submit(call)

    def receive(self, message: Frozen) -> None:
        if isinstance(message, Mail) and message.address == self._address:
            self._answer.resolve(message.data)
        super().receive(message)

    def _found_run(self, status: Future[Result]) -> None:
        self.call.run = status.get().run
        self._post()

    def _post(self) -> None:
        session = self.session
        if session.owner_is_silent and session.actor.kernel.loop.time() >= self._deadline:
            raise SessionBusy(f"the process that has the session {session.id!r} does not answer; it may be stopped")
        if session.owner_is_silent and session.closing:
            raise SystemClosed
        post = Post(session.id, msgspec.json.encode(_order(self.call.command, self._address, self.call.run)))
        self.wait(session.start_task(_exchange(session.store, post, self._answer)), self._exchanged)

    def _exchanged(self, answer: Future[bytes | None]) -> None:
        if (data := answer.get()) is None:
            self.acquire(self._acquired)
        else:
            self.session.owner_answered_at, self.session.owner_is_silent = self.session.actor.kernel.loop.time(), False
            self.journal.answer(self.call.reply, _decode_answer(data))

    def _acquired(self, lease: Future[Lease]) -> None:
        if isinstance(lease.error, SessionBusy):
            self.session.owner_is_silent = True
            self._post()
        else:
            lease.get()
            self.serve_again()


def receive_order(session: Session, data: bytes) -> None:
    """The owner's side: queue the command, and mail its answer. If the store fails, the sender will ask again."""
    try:
        order = msgspec.json.decode(data, type=Order)
    except msgspec.DecodeError:
        return
    store, now = session.store, session.actor.kernel.loop.time()
    reply: Future[Ack | None] = Future()

    def post() -> None:
        if reply.error is None or isinstance(reply.error, Refused):
            ack, refusal = (None, str(reply.error)) if reply.error else (reply.get(), None)
            tell(store, Post(order.reply_to, msgspec.json.encode(_Answer(ack.seq if ack else None, refusal))), Future())

    reply.on_done(post)
    session.phase.submit(PendingCommand(order.command(session.id), reply, now, run=order.run, relayed=True))


async def _exchange(store: Ref, post: Post, answer: Future[bytes]) -> bytes | None:
    await ask(store, post)
    with suppress(TimeoutError):
        async with asyncio.timeout(ROUND_SECONDS):
            return await answer
    return None


def _order(command: Command, reply_to: str, run: str | None) -> Order:
    order = partial(Order, reply_to=reply_to, run=run)
    match command:
        case Send():
            return order(verb="send", id=command.request_id or "", data=command.data, to=command.to)
        case Decide() if command.result:
            return order(verb="answer", id=command.id, by=command.by, result=command.result)
        case Decide() if command.args != NULL:
            return order(verb="edit", id=command.id, by=command.by, data=command.args)
        case Decide(approved=approved):
            return order(verb="approve" if approved else "deny", id=command.id, by=command.by, reason=command.reason)
        case Pause():
            return order(verb="pause", reason=command.reason)
    return order(verb="cancel")


def _decode_answer(data: bytes) -> Ack | None:
    try:
        answer = msgspec.json.decode(data, type=_Answer)
    except msgspec.DecodeError as error:
        raise StoreError(f"the store holds mail that cannot be read: {error}") from None
    if answer.refusal is not None:
        raise Refused(answer.refusal)
    return None if answer.seq is None else Ack(answer.seq)
