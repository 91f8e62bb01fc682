"""The root actor. It gives each session one actor, for as long as that has work, and closes everything in order."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from ..agents.kinds import start_agent
from ..errors import SystemClosed
from ..kernel.actor import LoopActor, Ref, Started, Stop, Terminated, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..message import Frozen
from ..ports.store import SessionInfo, SharedStore, Status, Store
from ..session.actor import SessionActor
from ..session.messages import Close, Command, Passivate, Watchers
from ..session.reading import read_events
from ..session.relay import Relay
from .limiter import Limiter
from .poller import StorePoller
from .store import GetInfo, ListSessions, StoreActor, StoreChanged
from .subscriber import FinalPage, Finish, Span, Subscriber


class Subscribe(Frozen, frozen=True):
    """Answered with the ref of a new subscriber."""

    session: str
    after: int
    farewell: Future[FinalPage]
    span: Span | None = None
    tokens: bool = False
    reasoning: bool = False
    lingers: bool = False


class GetEvents(Frozen, frozen=True):
    session: str
    after: int
    limit: int | None


class GetSessions(Frozen, frozen=True):
    status: Status | None
    prefix: str


class Shutdown(Frozen, frozen=True):
    grace: float


class _Review(Frozen, frozen=True):
    pass


class _SessionEntry:
    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.commands = 0


class SystemActor(LoopActor):
    def __init__(self, kernel: Kernel, store: Store, owns_store: bool) -> None:
        super().__init__(kernel, None)
        self._start_store = partial(kernel.start_blocking, StoreActor, kernel, store, self.actor_ref, owned=owns_store)
        self._shared = isinstance(store, SharedStore)
        self._limiter: Ref = Limiter.start(kernel, self.actor_ref)
        self._sessions: dict[str, _SessionEntry] = {}
        self._watchers: dict[str, dict[Ref, None]] = {}
        self._children: dict[Ref, str] = {}
        """Each session actor and subscriber that has not ended, with its session."""
        self._tasks = TaskSet(SystemClosed, partial(tell, self.actor_ref, _Review()))
        self._closing: list[Callable[[], None]] | None = None
        self._services: set[Ref] = set()

    @cached_property
    def _store(self) -> Ref:
        """Started on first use, so that a system which is never used has no thread."""
        return self._start_store()

    @cached_property
    def _lookout(self) -> Ref:
        return StorePoller.start(self.kernel, self.actor_ref, self._store)

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Command() | Subscribe() | GetEvents() | GetSessions() | GetInfo() if self._closing is not None:
                raise SystemClosed
            case Command():
                self._forward(message, self.defer())
            case Passivate(session, commands):
                tenant = self._sessions.get(session)
                if tenant and tenant.commands == commands:
                    tell(self._sessions.pop(session).ref, Stop())
            case Subscribe():
                return self._subscribe(message)
            case GetEvents(session, after, limit):
                self._tasks.start(self, read_events(self._store, session, after, limit), self.defer())
            case GetSessions():
                self._tasks.start(self, self._list(message), self.defer())
            case GetInfo():
                tell(self._store, message, self.defer())
            case StoreChanged():
                tell(self._lookout, message)
            case Started(child):
                self._services.add(child)
            case Terminated(child):
                self._forget(child)
            case Shutdown(grace):
                if self._closing is None:
                    self._closing = [self._finish_subscribers, self._stop_services, self._exit]
                for session in self._sessions:
                    self._forward(Close(session, grace), None)
        # Each stage of closing begins when what the one before left running has ended.
        while self._closing and self._stage_is_over():
            self._closing.pop(0)()
        return None

    def _forward(self, command: Command, reply: Future[Any] | None) -> None:
        session = command.session
        tenant = self._sessions.get(session)
        if tenant is None:
            kernel, store = self.kernel, self._store
            relay = Relay(kernel, session, store, self._lookout) if self._shared else None
            ref = SessionActor.start(kernel, self.actor_ref, session, store, self._limiter, start_agent, relay)
            tenant = self._sessions[session] = _SessionEntry(ref)
            self._children[ref] = session
            if session in self._watchers:
                self._update_watchers(session)
        tenant.commands += 1
        tell(tenant.ref, command, reply)

    def _subscribe(self, message: Subscribe) -> Ref:
        ref = Subscriber.start(
            self.kernel,
            self.actor_ref,
            self._store,
            self._lookout,
            message.session,
            message.after,
            message.farewell,
            span=message.span,
            tokens=message.tokens,
            reasoning=message.reasoning,
            lingers=message.lingers,
        )
        self._children[ref] = message.session
        self._watchers.setdefault(message.session, {})[ref] = None
        self._update_watchers(message.session)
        return ref

    def _update_watchers(self, session: str) -> None:
        if tenant := self._sessions.get(session):
            tell(tenant.ref, Watchers(tuple(self._watchers.get(session, ()))))

    def _forget(self, child: Ref) -> None:
        self._services.discard(child)
        session = self._children.pop(child, None)
        if session is None:
            return
        if (tenant := self._sessions.get(session)) and tenant.ref is child:
            del self._sessions[session]
        elif child in (watchers := self._watchers.get(session, {})):
            del watchers[child]
            if not watchers:
                del self._watchers[session]
            self._update_watchers(session)

    async def _list(self, query: GetSessions) -> list[SessionInfo]:
        return list(await ask(self._store, ListSessions(query.prefix, query.status)))

    def _stage_is_over(self) -> bool:
        if self._closing and self._closing[0] == self._finish_subscribers:
            return not self._sessions
        return not (self._children or self._tasks or (self._services and len(self._closing or ()) == 1))

    def _finish_subscribers(self) -> None:
        for watchers in self._watchers.values():
            for ref in watchers:
                tell(ref, Finish())

    def _stop_services(self) -> None:
        for ref in self._services:
            tell(ref, Stop())
        self._services.add(self._store)
        self._store.stop(block=False)
        if "_lookout" in vars(self):
            self._lookout.stop(block=False)

    def _exit(self) -> None:
        self.terminate()
        self.kernel.close()
