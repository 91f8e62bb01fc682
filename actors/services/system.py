"""The root actor. It routes each command to its session's actor, which lives for as long as it has work.

It closes in three phases: the sessions stop, then the subscribers give their last events, then the services stop.
"""

import asyncio
import uuid
from functools import cached_property, partial
from typing import Any, Literal

from ..agents.kinds import start_agent
from ..errors import SystemClosed
from ..kernel.actor import LoopActor, Ref, Started, Stop, Terminated, Wake, ask, logger, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..message import Frozen
from ..ports.store import MailboxStore, SharedStore, Store
from ..secrets.secrets import Secrets
from ..session.actor import SessionActor
from ..session.messages import (
    Attach,
    AwaitQuiet,
    AwaitStop,
    Close,
    Command,
    Evict,
    ForgetHandle,
    GetStatus,
    Passivate,
    RunCached,
    SetSubscribers,
)
from ..session.phases.phase import Services
from ..session.reading import read_conversation, read_events, read_page, read_status
from .delivery import AddHost, Delivery, Drain, Settle
from .limiter import Limiter
from .listing_calls import ListingCall
from .mailbox_calls import MailboxCall
from .mailboxes import Mailboxes
from .metrics.meter import Meter, StartMeter
from .poller import INTERVAL_SECONDS, StorePoller
from .run_cache import RunCache
from .senders import RemoveMessage, Resend, SendMessage
from .store import GetInfo, ReadMark, StoreActor, StoreChanged
from .subscriber import EndAt, Finish, Next, StartAfter, Subscribe, Subscriber


class ToSubscriber(Frozen, frozen=True):
    """Passed on to the subscriber with this id, and answered with None if that has ended."""

    session: str
    id: int
    message: Next | StartAfter | EndAt | Stop


class GetEvents(Frozen, frozen=True):
    session: str
    after: int
    limit: int | None


class GetPage(Frozen, frozen=True):
    """As `GetEvents`, but gives fewer if they are large."""

    session: str
    after: int
    limit: int


class ReadConversation(Frozen, frozen=True):
    session: str
    agent: str | None


class ReadStatus(Frozen, frozen=True):
    """Gives the `Result` of a session's last run as the store has it, whatever that session is doing."""

    session: str


class AwaitIdle(Frozen, frozen=True):
    """Answered when nothing is due or at work."""


class Shutdown(Frozen, frozen=True):
    grace: float


_READS = (GetStatus, Attach, AwaitStop, AwaitQuiet)
_REQUESTS = (
    *(Command, Subscribe, GetEvents, GetPage, ReadStatus, ListingCall, GetInfo, ReadMark, MailboxCall),
    *(ReadConversation, SendMessage, RemoveMessage, Resend, AddHost, AwaitIdle, StartMeter),
)
_ESSENTIAL = (Delivery, Limiter, Mailboxes, StorePoller)
"""If one of these crashes, requests to it are lost, so the system cannot go on."""
_CRASHED = "the system has failed; its log has the cause"
_NOTABLE_STEP_SECONDS = 1.0


class _SessionEntry:
    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.commands = 0
        """How many commands the actor has been sent. If its `Passivate` counts fewer, more are on their way."""


class SystemActor(LoopActor):
    def __init__(self, kernel: Kernel, store: Store, owns_store: bool, secrets: Secrets) -> None:
        super().__init__(kernel, None)
        self._secrets = secrets
        self._start_store = partial(kernel.start_blocking, StoreActor, kernel, store, self.actor_ref, owned=owns_store)
        self._has_mail, self._has_mailboxes = isinstance(store, SharedStore), isinstance(store, MailboxStore)
        self._changes = 0
        """Counts the commands that may have given a session work."""
        self._limiter: Ref = Limiter.start(kernel, self.actor_ref)
        self._sessions: dict[str, _SessionEntry] = {}
        self._cache = RunCache()
        self._clock_step = 0.0
        self._subscribers: dict[str, dict[int, Ref]] = {}
        self._children: dict[Ref, tuple[str, int | None]] = {}
        """Each session actor and subscriber that has not terminated, with its session, and a subscriber's id."""
        self._delivery: Ref | None = None
        self._services: set[Ref] = set()
        self._tasks = TaskSet(SystemClosed, partial(tell, self.actor_ref, Wake()))
        self._stopping: Literal["sessions", "subscribers", "services"] | None = None

    @cached_property
    def _store(self) -> Ref:
        """Started on first use, so that a system which is never used has no thread."""
        return self._start_store()

    @cached_property
    def _poller(self) -> Ref:
        return StorePoller.start(self.kernel, self.actor_ref, self._store)

    @cached_property
    def _for_sessions(self) -> Services:
        kernel, me, store, address = self.kernel, self.actor_ref, self._store, f"\x01{uuid.uuid4().hex}"
        mailboxes: Ref = Mailboxes.start(kernel, me, store)
        delivery: Ref = Delivery.start(kernel, me, store, mailboxes, address, self._has_mail, self._has_mailboxes)
        self._children[delivery], self._delivery = ("", None), delivery
        poller = self._poller if self._has_mail else None
        return Services(store, poller, self._limiter, mailboxes, delivery, address, start_agent, self._secrets)

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case _ if self._stopping and isinstance(message, _REQUESTS):
                raise SystemClosed
            case Command():
                self._changes += not isinstance(message, _READS)
                self._route(message, self.defer())
            case SendMessage() | RemoveMessage() | Resend() | AddHost():
                self._changes += 1
                tell(self._for_sessions.delivery, message, self.defer())
            case AwaitIdle():
                self._tasks.start(self, self._wait_until_idle(), self.defer())
            case ForgetHandle(session) if session in self._sessions:
                tell(self._sessions[session].ref, message)
            case Passivate(sender, session, commands):
                if (entry := self._sessions.get(session)) and (entry.ref, entry.commands) == (sender, commands):
                    tell(self._forget_session(session), Stop())
            case RunCached(session, size):
                for evicted in self._cache.add(session, size):
                    tell(self._sessions[evicted].ref, Evict())
            case Subscribe():
                self._subscribe(message, self.defer())
            case ToSubscriber(session, id, inner) if id in self._subscribers.get(session, ()):
                tell(self._subscribers[session][id], inner, self.defer())
            case GetEvents(session, after, limit):
                self._tasks.start(self, read_events(self._store, session, after, limit), self.defer())
            case GetPage(session, after, limit):
                self._tasks.start(self, read_page(self._store, session, after, limit), self.defer())
            case ReadConversation(session, agent):
                self._tasks.start(self, read_conversation(self._store, session, agent), self.defer())
            case ReadStatus(session):
                self._tasks.start(self, read_status(self._store, session), self.defer())
            case GetInfo() | ReadMark() | MailboxCall() | ListingCall():
                tell(self._store, message, self.defer())
            case StartMeter(scope):
                return Meter.start(self.kernel, self.actor_ref, self._store, self._limiter, scope)
            case StoreChanged() if self._stopping != "services":
                tell(self._poller, message)
                self._tell_delivery(message)
            case Started(child):
                self._services.add(child)
                if self._stopping == "services":
                    tell(child, Stop())
            case Terminated(child) if child.actor_class in _ESSENTIAL and not self._stopping:
                self.terminate()
            case Terminated(child):
                self._forget(child)
            case Shutdown(grace):
                self._stopping = self._stopping or "sessions"
                self._tell_delivery(Drain())
                for session in self._sessions:
                    self._route(Close(session, grace), None)
        if self._stopping:
            self._continue_closing()
        return None

    def clean_up(self) -> None:
        self.kernel.close(None if self._stopping == "services" else _CRASHED)

    def _route(self, command: Command, reply: Future[Any] | None) -> None:
        session = command.session
        if (entry := self._sessions.get(session)) is None:
            self._hold_clock()
            ref = SessionActor.start(self.kernel, self.actor_ref, session, self._for_sessions)
            entry = self._sessions[session] = _SessionEntry(ref)
            self._children[ref] = session, None
            if session in self._subscribers:
                self._update_subscribers(session)
        entry.commands += 1
        tell(entry.ref, command, reply)

    def _hold_clock(self) -> None:
        if abs((step := self.kernel.steady_clock.hold()) - self._clock_step) > _NOTABLE_STEP_SECONDS:
            self._clock_step = step
            logger.warning("the machine's clock is %+.0f s from ours, which follows it once no session is active", step)

    def _subscribe(self, request: Subscribe, reply: Future[Any]) -> None:
        ref = Subscriber.start(self.kernel, self.actor_ref, self._store, self._poller, request)
        tell(ref, request, reply)
        self._children[ref] = request.session, request.id
        self._subscribers.setdefault(request.session, {})[request.id] = ref
        self._update_subscribers(request.session)

    def _update_subscribers(self, session: str) -> None:
        if entry := self._sessions.get(session):
            tell(entry.ref, SetSubscribers(tuple(self._subscribers.get(session, {}).values())))

    def _forget(self, child: Ref) -> None:
        self._services.discard(child)
        session, id = self._children.pop(child, ("", None))
        if id is not None:
            del self._subscribers[session][id]
            if not self._subscribers[session]:
                del self._subscribers[session]
            self._update_subscribers(session)
        elif (entry := self._sessions.get(session)) and entry.ref is child:
            self._forget_session(session)

    def _forget_session(self, session: str) -> Ref:
        self._cache.remove(session)
        if len(self._sessions) == 1:
            self.kernel.steady_clock.release()
            self._clock_step = 0
        return self._sessions.pop(session).ref

    def _tell_delivery(self, message: Frozen) -> None:
        if self._delivery:
            tell(self._delivery, message)

    async def _wait_until_idle(self) -> None:
        """That is so after a round in which no session had work, and none was given any."""
        while True:
            changes = self._changes
            for quiet in [ask(self.actor_ref, AwaitQuiet(session)) for session in self._sessions]:
                await quiet
            if self._stopping:  # The delivery may have stopped already.
                raise SystemClosed
            has_more = await ask(self._for_sessions.delivery, Settle())
            await ask(self.actor_ref, Wake())  # What it has delivered is ahead of this in our mailbox.
            if self._stopping:
                raise SystemClosed
            if changes == self._changes and not has_more:
                return
            if changes == self._changes:
                await asyncio.sleep(INTERVAL_SECONDS / 5)

    def _continue_closing(self) -> None:
        if self._stopping == "sessions" and not self._sessions:
            self._stopping = "subscribers"
            self._tell_delivery(Stop())
            for subscribers in self._subscribers.values():
                for ref in subscribers.values():
                    tell(ref, Finish())
        if self._stopping == "subscribers" and not (self._children or self._tasks):
            self._stopping = "services"
            for ref in self._services:
                tell(ref, Stop())
            self._services.add(self._store)
            self._store.stop(block=False)
        if self._stopping == "services" and not self._services:
            self.terminate()
