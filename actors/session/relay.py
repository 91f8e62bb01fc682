"""Commands for a run that is live in another process. They reach its owner through the store's mail.

Mail can be lost, so an order is posted until it is answered. Each takes effect once however often it arrives: a
message by its request id, and the others by their nature.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec

from ...topology.values import NULL, Json
from ..errors import Refused, SessionBusy, StoreError, SystemClosed
from ..kernel.actor import Ref, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..log.result import Ack
from ..message import Frozen
from ..services.poller import Listen
from ..services.store import Post
from .messages import Cancel, Command, Control, Decide, Pause, Send

ROUND_SECONDS = 0.5
PATIENCE_SECONDS = 30.0


class Order(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """Processes of different versions may share a store, so fields are only ever added."""

    verb: Literal["send", "approve", "deny", "pause", "cancel"]
    reply_to: str
    run: str | None
    id: str = ""
    data: Json = NULL
    to: str | None = None
    by: str | None = None
    reason: str | None = None

    def command(self, session: str) -> Control:
        match self.verb:
            case "send":
                return Send(session, None, self.data, self.to, self.id)
            case "approve" | "deny":
                return Decide(session, None, self.id, self.verb == "approve", self.by, self.reason)
            case "pause":
                return Pause(session, None, self.reason)
        return Cancel(session, None)


class Relayed(Command, frozen=True):
    order: Order


class _Answer(Frozen, frozen=True, omit_defaults=True):
    seq: int | None = None
    refusal: str | None = None


class Relay:
    def __init__(self, kernel: Kernel, session: str, store: Ref, lookout: Ref) -> None:
        self._kernel = kernel
        self._session = session
        self._store = store
        self._lookout = lookout
        self._answered_at = -math.inf
        self._silent = False

    def listen(self, owner: Ref | None) -> None:
        """Have orders sent to the session's actor, for as long as its run is live."""
        tell(self._lookout, Listen(self._session, partial(_deliver, owner, self._session) if owner else None))

    def reply_to(self, order: Order) -> Future[Ack | None]:
        """A future whose answer goes back. If the store failed, the sender hears nothing, and asks again."""
        reply: Future[Ack | None] = Future()

        def post() -> None:
            if reply.error is None or isinstance(reply.error, Refused):
                ack, refusal = (None, str(reply.error)) if reply.error else (reply.get(), None)
                answer = _Answer(ack.seq if ack else None, refusal)
                tell(self._store, Post(order.reply_to, msgspec.json.encode(answer)), Future())

        reply.on_done(post)
        return reply

    async def send(
        self,
        command: Control,
        run: str | None,
        since: float,
        here: Callable[[Control], Awaitable[Ack | None]],
        closing: Future[None],
    ) -> Ack | None:
        """Have the owner carry out a command that was submitted at `since`. Once there is no owner, `here` does."""
        order, loop = self._order(command, run), self._kernel.loop
        if isinstance(command, Send):
            command = msgspec.structs.replace(command, request_id=order.id)
        answer: Future[bytes] = Future()
        # Time in the line counts, unless the owner was answering the commands in front.
        deadline = max(since, self._answered_at) + PATIENCE_SECONDS
        tell(self._lookout, Listen(order.reply_to, answer.resolve))
        try:
            while not self._silent or loop.time() < deadline:
                if self._silent and closing.done:
                    raise SystemClosed
                await ask(self._store, Post(self._session, msgspec.json.encode(order)))
                with suppress(TimeoutError):
                    async with asyncio.timeout(ROUND_SECONDS):
                        data = await answer
                        self._answered_at, self._silent = loop.time(), False
                        return _outcome(data)
                with suppress(SessionBusy):
                    return await here(command)
                self._silent = True
        finally:
            tell(self._lookout, Listen(order.reply_to, None))
        raise SessionBusy(f"the process that has the session {self._session!r} does not answer; it may be stopped")

    def _order(self, command: Control, run: str | None) -> Order:
        id = f"{self._kernel.random.getrandbits(128):032x}"
        # No session's id has a control character, so this is no session's address.
        order = partial(Order, reply_to=f"\x01{id}", run=run)
        match command:
            case Send():
                return order(verb="send", id=command.request_id or id, data=command.data, to=command.to)
            case Decide(approved=approved):
                return order(
                    verb="approve" if approved else "deny", id=command.id, by=command.by, reason=command.reason
                )
            case Pause():
                return order(verb="pause", reason=command.reason)
        return order(verb="cancel")


def _deliver(owner: Ref, session: str, data: bytes) -> None:
    with suppress(msgspec.DecodeError):
        tell(owner, Relayed(session, msgspec.json.decode(data, type=Order)))


def _outcome(data: bytes) -> Ack | None:
    try:
        answer = msgspec.json.decode(data, type=_Answer)
    except msgspec.DecodeError as error:
        raise StoreError(f"the store holds mail that cannot be read: {error}") from None
    if answer.refusal is not None:
        raise Refused(answer.refusal)
    return None if answer.seq is None else Ack(answer.seq)
