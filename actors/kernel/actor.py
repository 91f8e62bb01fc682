"""The base of every actor that lives on the loop. This is the only module that uses Pykka's underscore names."""

import asyncio
import contextvars
import itertools
import logging
import sys
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self, TypeAlias, cast

import pykka
from msgspec import Struct

from ..message import Frozen
from .blocking import BlockingInbox
from .core import Kernel
from .future import Future

Ref: TypeAlias = pykka.ActorRef[Any]

logger = logging.getLogger("tellask")
_serials = itertools.count(1)


class Ended(Frozen, frozen=True):
    """An actor's last word, to its parent."""

    child: Ref
    outcome: Frozen | None = None


class _Envelope(Struct, frozen=True, gc=False):
    """Has the shape of Pykka's own, and is quicker to make."""

    message: Any
    reply_to: Any


def tell(ref: Ref, message: Frozen, reply: Future[Any] | None = None) -> None:
    """Send a message, and have any answer go to `reply`. Unlike `ref.tell`, it does not mind if the actor has ended."""
    ref.actor_inbox.put(_Envelope(message, reply))  # type: ignore[arg-type]


def ask(ref: Ref, message: Frozen) -> Future[Any]:
    """Send a message without blocking. The future is always answered, with an error if the actor ends first."""
    reply: Future[Any] = Future()
    ref.actor_inbox.put(_Envelope(message, reply))  # type: ignore[arg-type]
    return reply


class _Inbox:
    """An actor's address in the kernel's mail. It doubles as Pykka's `actor_stopped` flag, to spare an `Event`.

    It keeps its actor alive, which a ref does not, and lets go when the actor stops, so that no cycle remains.
    """

    __slots__ = ("actor", "kernel")
    actor: "LoopActor | None"
    kernel: Kernel

    def put(self, envelope: _Envelope) -> None:
        kernel = self.kernel
        kernel.mail.append((self, envelope))
        if not kernel.due or kernel.closed:
            kernel.wake()

    def deliver(self, envelope: _Envelope) -> None:
        actor, message = self.actor, envelope.message
        if actor is None:
            self.refuse(envelope)
            return
        actor._reply = envelope.reply_to
        try:
            answer = actor._handle_receive(message) if type(envelope) is not _Envelope else actor.on_receive(message)
        except (Exception, asyncio.CancelledError):
            if envelope.reply_to is not None:
                envelope.reply_to.set_exception()
            else:
                logger.exception("%s failed on %s", actor, type(message).__name__)
                actor.on_failure(*sys.exc_info())
        else:
            if actor._reply is not None:
                actor._reply.set(answer)
        actor._reply = None

    def refuse(self, envelope: _Envelope) -> None:
        if envelope.reply_to is not None:
            error = self.kernel.closed_error() if self.kernel.closed else pykka.ActorDeadError("the actor has ended")
            envelope.reply_to.set_exception((type(error), error, None))

    def is_set(self) -> bool:
        return self.actor is None

    def set(self) -> None:
        self.actor = None


class _LoopRef(pykka.ActorRef[Any]):
    """Makes its name and its weak reference only for those who ask, since a wide run has many refs."""

    __slots__ = ("actor_class", "actor_inbox", "actor_stopped")

    def __init__(self, actor: "LoopActor") -> None:
        self.actor_class = type(actor)
        self.actor_inbox = self.actor_stopped = actor.actor_inbox  # type: ignore[assignment]

    @cached_property
    def actor_urn(self) -> str:  # type: ignore[override]
        return f"urn:tellask:{next(_serials)}"

    def _actor_weakref(self) -> "LoopActor | None":  # type: ignore[override]
        return cast(_Inbox, self.actor_inbox).actor


class LoopActor(pykka.Actor):
    """A Pykka actor whose handlers run on the kernel's loop, each to its end. They never await or block.

    `on_receive` answers an `ask` with what it returns, unless it calls `defer` to answer later. These actors stay
    out of Pykka's registry, which is a list. Their parents keep track of them instead, and get `Ended`.
    """

    def __init__(self, kernel: Kernel, parent: Ref | None) -> None:
        # Pykka's own __init__ makes a UUID and an Event, which cost more than all the rest of an agent.
        inbox = self._create_actor_inbox()
        inbox.actor, inbox.kernel = self, kernel
        self.actor_inbox = self.actor_stopped = inbox
        self._actor_ref = _LoopRef(self)
        self.kernel = kernel
        self.parent = parent
        self.outcome: Frozen | None = None
        """What the parent will be told."""
        self._reply: Any = None

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self._actor_ref.actor_urn

    @classmethod
    def start(cls, *args: Any, **kwargs: Any) -> "pykka.ActorRef[Self]":
        """Make the actor and run its `on_start`, both on the calling thread."""
        actor = cls(*args, **kwargs)
        actor._start_actor_loop()
        return actor._actor_ref

    @staticmethod
    def _create_actor_inbox() -> Any:
        return _Inbox()

    @staticmethod
    def _create_future() -> Future[Any]:
        return Future()

    def _start_actor_loop(self) -> None:
        self.on_start()

    def defer(self) -> Future[Any]:
        """Take over answering the message that is being handled."""
        reply: Future[Any] | None = self._reply
        self._reply = None
        return Future() if reply is None else reply

    def tell_self(self, message: Frozen) -> None:
        tell(self._actor_ref, message)

    def tell_later(self, seconds: float, message: Frozen) -> asyncio.TimerHandle:
        return self.kernel.loop.call_later(seconds, tell, self._actor_ref, message, context=self.kernel.context)

    def start_task(
        self, work: Coroutine[Any, Any, Any], context: contextvars.Context | None = None
    ) -> asyncio.Task[Any]:
        """Run a coroutine that this actor owns. It must keep the task, and see it end before it ends itself."""
        # Not loop.create_task: a host's eager task factory would run the coroutine inside the handler.
        return asyncio.Task(work, loop=self.kernel.loop, name="tellask", context=context)

    def end(self) -> None:
        """Stop now, and tell the parent. Messages that are still on their way are refused."""
        if not self.actor_stopped.is_set():
            self.actor_stopped.set()
            self.on_stop()
            if self.parent is not None:
                tell(self.parent, Ended(self._actor_ref, self.outcome))

    _stop = end

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        """A handler raised, and there is no caller to hand the error to."""
        self.end()


class BlockingActor(pykka.ThreadingActor):
    """An actor whose handlers block, on a thread of its own. It is started on the kernel's loop."""

    use_daemon_thread = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        super().__init__()

    def _create_actor_inbox(self) -> Any:  # type: ignore[override]
        return BlockingInbox(self._kernel)

    def _actor_loop_teardown(self) -> None:
        self.actor_inbox.closed = True  # type: ignore[attr-defined]
        super()._actor_loop_teardown()

    def _handle_receive(self, message: Any) -> Any:
        return self.on_receive(message) if isinstance(message, Frozen) else super()._handle_receive(message)


def start_without_thread(actor: pykka.Actor, defer: Callable[[Callable[[], None]], None]) -> Ref:
    """Run a threading actor's handlers wherever `defer` calls them, which must be one at a time and in order."""

    def handle(envelope: _Envelope) -> None:
        reply = envelope.reply_to or Future()
        try:
            if actor.actor_stopped.is_set():
                raise pykka.ActorDeadError("the actor has ended")
            reply.set(actor._handle_receive(envelope.message))
        except Exception:
            reply.set_exception()

    inbox: Any = SimpleNamespace(put=lambda envelope: defer(partial(handle, envelope)))
    actor.actor_inbox = actor.actor_ref.actor_inbox = inbox
    actor.on_start()
    return actor.actor_ref
