"""The base classes of all actors. This is the only module that uses Pykka's underscore names."""

import asyncio
import contextvars
import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Self, TypeAlias, cast

import pykka
import pykka.messages
from msgspec import Struct

from ..message import Frozen
from .blocking import BlockingInbox
from .clock import Timer
from .dispatcher import Kernel
from .exits import TASK_NAME
from .future import Future

Ref: TypeAlias = pykka.ActorRef[Any]

logger = logging.getLogger("tellask")
_serials = itertools.count(1)


class Started(Frozen, frozen=True):
    """From a `Service` to its parent, which must stop it in the end."""

    child: Ref


class Stop(Frozen, frozen=True):
    """From a parent to its child: stop your own children and tasks, and then terminate."""


class Terminated(Frozen, frozen=True):
    """From a child to its parent, after it has stopped or failed."""

    child: Ref
    outcome: Frozen | None = None


class Wake(Frozen, frozen=True):
    """From an actor to itself: a request or a task that it was waiting for has ended."""


class _Start(Frozen, frozen=True):
    """Runs `on_start` on the loop, for an actor that was made on another thread."""


class Envelope(Struct, frozen=True, gc=False):
    """Has the fields of Pykka's `Envelope`, and is quicker to create."""

    message: Any
    reply_to: Any


def tell(ref: Ref, message: Frozen, reply: Future[Any] | None = None) -> None:
    """Send a message, and have any answer go to `reply`. Unlike `ref.tell`, it never raises for a dead actor."""
    ref.actor_inbox.put(Envelope(message, reply))  # type: ignore[arg-type]


def ask(ref: Ref, message: Frozen) -> Future[Any]:
    """Send a message without blocking. The future is always answered, with an error if the actor ends first."""
    reply: Future[Any] = Future()
    ref.actor_inbox.put(Envelope(message, reply))  # type: ignore[arg-type]
    return reply


def ask_from_outside(ref: Ref, message: Frozen) -> Future[Any]:
    """`ask` a loop's actor, for a caller who outlives the loop. The future is answered even if the loop ends first."""
    reply: Future[Any] = Future()
    cast(_Inbox, ref.actor_inbox).kernel.fail_on_close(reply)
    tell(ref, message, reply)
    return reply


class _Inbox:
    """An actor's address in the kernel's run queue. It also serves as Pykka's `actor_stopped`, to save an `Event`.

    Pykka's refs are weak, so this is what keeps an actor alive. It drops the actor when that stops.
    """

    __slots__ = ("actor", "kernel")
    actor: "LoopActor | None"
    kernel: Kernel

    def put(self, envelope: Envelope) -> None:
        kernel = self.kernel
        kernel.run_queue.append((self, envelope))
        if not kernel.due or kernel.closed:
            kernel.wake()

    def deliver(self, envelope: Envelope) -> None:
        actor, message = self.actor, envelope.message
        if actor is None:
            self.refuse(envelope)
            return
        actor._reply = envelope.reply_to
        try:
            answer = actor._handle_receive(message) if type(envelope) is not Envelope else actor.on_receive(message)
        except (Exception, asyncio.CancelledError) as error:
            if envelope.reply_to is not None:
                envelope.reply_to.fail(error)
            else:
                actor._handle_failure(*sys.exc_info(), hook=actor.on_failure)
        except BaseException:  # Such as KeyboardInterrupt, which the loop's owner must see.
            actor.terminate()
            self.refuse(envelope)
            raise
        else:
            if actor._reply is not None:
                actor._reply.resolve(answer)
        actor._reply = None

    def refuse(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, pykka.messages._ActorStop) and envelope.reply_to is not None:
            envelope.reply_to.resolve()
        else:
            self.kernel.refuse(envelope.reply_to)

    def is_set(self) -> bool:
        return self.actor is None

    def set(self) -> None:
        self.actor = None

    def wait(self, timeout: float | None = None) -> bool:
        """This polls, so that the many actors for which nobody waits need no lock."""
        began = time.monotonic()
        while self.actor is not None and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(0.001)
        return self.actor is None


class _LoopRef(pykka.ActorRef[Any]):
    """Creates its URN on first use, since a wide run has many refs and few are ever named."""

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

    `on_receive` answers an `ask` with its return value, unless it calls `defer` to answer later. The lifecycle hooks
    follow Pykka's rules. The actor is not in Pykka's registry: its parent tracks it, and gets `Terminated`.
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
        """Sent to the parent in `Terminated`."""
        self._reply: Any = None

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self._actor_ref.actor_urn

    @classmethod
    def start(cls, *args: Any, **kwargs: Any) -> "pykka.ActorRef[Self]":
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
        if threading.get_ident() == self.kernel.thread:
            self._actor_loop_setup()
        else:
            self._actor_ref.tell(_Start())

    def _handle_receive(self, message: Any) -> Any:
        return self._actor_loop_setup() if type(message) is _Start else super()._handle_receive(message)

    def defer(self) -> Future[Any]:
        """Take over answering the message that is being handled."""
        reply: Future[Any] | None = self._reply
        self._reply = None
        return Future() if reply is None else reply

    def has_following(self) -> bool:
        """Whether the message that would be delivered right after this one is for this actor too."""
        return self.kernel.is_next(self.actor_inbox)  # type: ignore[arg-type]

    def take_following(self, kind: type[Frozen]) -> list[Envelope]:
        """Take over the messages of this kind that would be delivered right after this one, and answering them."""
        return self.kernel.take_following(self.actor_inbox, kind)  # type: ignore[arg-type]

    def tell_self(self, message: Frozen) -> None:
        tell(self._actor_ref, message)

    def tell_later(self, seconds: float, message: Frozen) -> asyncio.TimerHandle:
        return self.kernel.loop.call_later(seconds, tell, self._actor_ref, message, context=self.kernel.context)

    def tell_at(self, when: float, message: Frozen) -> Timer:
        return self.kernel.call_at(when, partial(tell, self._actor_ref, message))

    def tell_when_done(self, future: Future[Any], message: Frozen) -> None:
        """Send this actor a message once one of its own requests has been answered."""
        future.on_done(partial(tell, self._actor_ref, message))

    def start_task(
        self, work: Coroutine[Any, Any, Any], context: contextvars.Context | None = None
    ) -> asyncio.Task[Any]:
        """Run a coroutine that this actor owns. The actor must keep the task, and outlive it."""
        # Not loop.create_task: a host's eager task factory would run the coroutine inside the handler.
        return asyncio.Task(work, loop=self.kernel.loop, name=TASK_NAME, context=context)

    def terminate(self) -> None:
        """Stop now, without handling the messages that are still queued."""
        if not self.actor_stopped.is_set():
            self.actor_stopped.set()
            try:
                self.on_stop()
            except Exception:
                logger.exception("%s failed in on_stop", self)
            self._notify_parent()

    _stop = terminate

    def clean_up(self) -> None:
        """Release timers, children and the like. Unlike Pykka's `on_stop`, this also runs after a failure."""

    def _handle_failure(self, *exc_info: Any, hook: Callable[..., None] | None = None) -> None:
        logger.error("%s failed", self, exc_info=exc_info)
        if not self.actor_stopped.is_set():
            self.actor_stopped.set()
            self._notify_parent()
        try:
            if hook:
                hook(*exc_info)
        except Exception:
            logger.exception("%s failed in on_failure", self)

    def _notify_parent(self) -> None:
        try:
            self.clean_up()
        except Exception:
            logger.exception("%s failed to clean up", self)
        if self.parent is not None:
            tell(self.parent, Terminated(self._actor_ref, self.outcome))


class Service(LoopActor):
    """An actor that lives as long as its parent. Anyone may start it: it introduces itself to the parent."""

    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        tell(parent, Started(self._actor_ref))


class BlockingActor(pykka.ThreadingActor):
    """An actor whose handlers block, on a thread of its own. It is started on the kernel's loop."""

    use_daemon_thread = True

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        super().__init__()
        self._stop_soon = partial(self.actor_ref.stop, block=False)

    @classmethod
    def start(cls, *args: Any, **kwargs: Any) -> "pykka.ActorRef[Self]":
        """It stays out of the registry too, or a host's `ActorRegistry.stop_all()` would stop it under its users."""
        actor = cls(*args, **kwargs)
        actor._kernel.ended.on_done(actor._stop_soon)
        actor._start_actor_loop()
        return actor.actor_ref

    def _create_actor_inbox(self) -> Any:  # type: ignore[override]
        return BlockingInbox(self._kernel)

    @staticmethod
    def _create_future() -> Future[Any]:
        return Future()

    def _actor_loop_teardown(self) -> None:
        self.actor_inbox.closed = True  # type: ignore[attr-defined]
        self._kernel.ended._forget(self._stop_soon)
        super()._actor_loop_teardown()

    def _handle_receive(self, message: Any) -> Any:
        return self.on_receive(message) if isinstance(message, Frozen) else super()._handle_receive(message)


def start_without_thread(actor: pykka.Actor, defer: Callable[[Callable[[], None]], None]) -> Ref:
    """For simulations: run a threading actor's handlers wherever `defer` calls them, one at a time and in order."""

    def handle(envelope: Envelope) -> None:
        reply = envelope.reply_to or Future()
        try:
            if actor.actor_stopped.is_set():
                raise pykka.ActorDeadError("the actor has ended")
            reply.resolve(actor._handle_receive(envelope.message))
        except Exception as error:
            reply.fail(error)

    inbox: Any = SimpleNamespace(put=lambda envelope: defer(partial(handle, envelope)))
    actor.actor_inbox = actor.actor_ref.actor_inbox = inbox
    actor.on_start()
    return actor.actor_ref
