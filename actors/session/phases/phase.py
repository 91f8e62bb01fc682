"""The base classes of a session's phases, and the state that the phases share."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from ....topology.errors import TellaskError
from ...agents.activation import Spawn
from ...errors import SystemClosed
from ...kernel.actor import LoopActor, Ref, Wake, logger, tell
from ...kernel.future import Future
from ...kernel.tasks import TaskSet
from ...log.addresses import Address
from ...log.result import Result
from ...message import Frozen
from ...ports.store import Lease
from ...secrets.secrets import NO_SECRETS, Secrets
from ...services.poller import WatchLog
from ...services.store import Acquire, Acquired
from ..cached_run import CachedRun
from ..journal import Journal
from ..live_run import LiveRun
from ..messages import Attach, AwaitStop, CheckMailbox, Close, Evict, GetStatus, Resume, RunCached, Start, Woke
from ..queue import CommandQueue, PendingCommand
from ..reading import ends_with, find_run, read_status, read_stop

T = TypeVar("T")


class Flush(Frozen, frozen=True):
    """Queued behind the messages that are already waiting, so that their appends share a commit."""


class DelayEnded(Frozen, frozen=True):
    """The turn of the loop that `Session.delay_commit` asked for has passed."""


class Services(NamedTuple):
    """What a system's sessions share. There is no `poller` without mail. Its own callers' answers go to `address`."""

    store: Ref
    poller: Ref | None
    limiter: Ref
    mailboxes: Ref
    delivery: Ref
    address: str
    spawn: Spawn
    secrets: Secrets = NO_SECRETS


class PausedDelivery(Protocol):
    """A `Deliver` that waits for the end of the live run."""

    call: PendingCommand
    has_more: bool

    @property
    def has_messages(self) -> bool: ...

    def go_on(self) -> None: ...

    def forget_messages(self) -> None: ...


class Session:
    """The state of one session actor. Only that actor's handlers change it."""

    phase: "Phase"
    ready: "Phase"

    def __init__(self, actor: LoopActor, id: str, services: Services) -> None:
        self.actor, self.id, self.services = actor, id, services
        self.store, self.poller = services.store, services.poller
        self.address = Address.of(id)
        self.delivering: PausedDelivery | None = None
        self.awaiting_wake: list[PendingCommand] = []
        """The `AwaitStop`s for a run that sleeps."""
        self.awaiting_quiet: list[Future[None]] = []
        flush_soon = partial(tell, actor.actor_ref, Flush())
        self.journal = Journal(id, actor.kernel.now, flush_soon, services.secrets)
        self.queue = CommandQueue(partial(tell, actor.actor_ref, Wake()))
        self.tasks = TaskSet(SystemClosed, flush_soon)
        self.delays = 0
        """No commit begins until a `DelayEnded` has come for each."""
        self.live: LiveRun | None = None
        self.cached: CachedRun | None = None
        """It is independent of the phase, but there is none while a run is live."""
        self._expiry: asyncio.TimerHandle | None = None
        self.closing = False
        """Whether `Close` has arrived. `closed` is answered when it is served."""
        self.closed: Future[None] = Future()
        self.owner_answered_at = -math.inf
        """When another process last answered a relayed command. It is silent if it has missed one since."""
        self.owner_is_silent = False

    def start_task(self, work: Coroutine[Any, Any, T], reply: Future[T] | None = None) -> Future[T]:
        """Use the store in the background, once all that has been appended so far is committed or lost."""
        settled, reply = self.journal.settled(), reply or Future()

        async def after_commit() -> T:
            with suppress(TellaskError):
                await settled
            return await work

        self.tasks.start(self.actor, after_commit(), reply)
        return reply

    def delay_commit(self) -> None:
        """Keep the pending batch open for one turn of the loop, so that what a new task appends can share it."""
        kernel = self.actor.kernel
        self.delays += 1
        kernel.loop.call_soon(tell, self.actor.actor_ref, DelayEnded(), context=kernel.context)

    def look_up(
        self, call: PendingCommand, read: Callable[[], Coroutine[Any, Any, T]], key: object = None
    ) -> Future[T] | None:
        """The result of a read that a command needs. Until there is one for this `key`, the command is stashed."""
        if call.lookup and call.lookup[0] == key:
            return call.lookup[1]
        call.lookup = key, self.start_task(read())
        self.queue.wait(call, call.lookup[1])
        return None

    def cache(self, run: CachedRun | None) -> None:
        if self._expiry:
            self._expiry.cancel()
        self.cached, self._expiry = run, None
        if run and self.actor.parent:
            tell(self.actor.parent, RunCached(self.id, run.size()))
            if (seconds := run.live.config.cache_seconds) < math.inf:
                self._expiry = self.actor.tell_later(seconds, Evict())

    def evict(self) -> None:
        if self.cached:
            self.cached.evict()

    def check_cache(self) -> Coroutine[Any, Any, bool]:
        """Whether the log is as the cached run left it. Another process may have added to it, or replaced it."""
        assert self.cached is not None
        return ends_with(self.store, self.id, self.cached.history.seq, self.journal.last_line)

    def after_commit(self, message: Frozen) -> None:
        """Tell the delivery actor, once all that has been appended so far is committed or lost."""
        self.journal.settled().on_done(partial(tell, self.services.delivery, message))

    def tell_of_waking(self) -> None:
        """If the commit is lost the run still sleeps, and the delivery actor must keep what it takes to wake it."""
        committed, delivery, woke = Future[None](), self.services.delivery, Woke(self.id)
        committed.on_done(lambda: None if committed.error else tell(delivery, woke))
        self.journal.answer(committed, None)

    def check_mailbox(self) -> None:
        if self.address and not self.delivering:
            self.after_commit(CheckMailbox(self.id))

    def answer_stop(self, call: PendingCommand, result: Result) -> None:
        """Answer an `AwaitStop`, or keep it until the log of a sleeping run changes."""
        through_sleep = isinstance(call.command, AwaitStop) and call.command.through_sleep
        if result.status != "running" or not through_sleep or self.closing:
            call.reply.resolve(result)
            return
        self.awaiting_wake.append(call)
        if self.live or self.journal.seq > result.seq:
            self.serve_awaiting_wake()
        elif self.poller:
            tell(self.poller, WatchLog(self.actor.actor_ref, self.id, result.seq, existed=True))

    def serve_awaiting_wake(self) -> None:
        while self.awaiting_wake:
            self.queue.retry(replace(self.awaiting_wake.pop(), lookup=None))

    def await_stop(self, call: PendingCommand) -> None:
        read = self.start_task(read_stop(self.store, self.id, call.run, self.closed))
        read.on_done(lambda: call.reply.fail(read.error) if read.error else self.answer_stop(call, read.get()))

    def fail(self, call: PendingCommand, error: BaseException) -> None:
        if not isinstance(error, TellaskError):
            logger.error("the session %r failed on %s", self.id, type(call.command).__name__, exc_info=error)
        if call.accepted and isinstance(call.command, Start | Resume):
            self.journal.answer(call.accepted, error)
        self.journal.answer(call.reply, error)


class Phase:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.journal = session.journal

    @property
    def serves(self) -> bool:
        """False while every command is stashed."""
        return True

    def submit(self, call: PendingCommand) -> None:
        self.session.queue.stash.append(call)

    def handle(self, call: PendingCommand) -> None:
        """Serve a command. This base serves those that need no lease. An exception is the command's answer."""
        session, store, id = self.session, self.session.store, self.session.id
        match call.command:
            case GetStatus(run=run):
                session.start_task(read_status(store, id, run), call.reply)
            case Attach(run=run):
                session.start_task(find_run(store, id, run), call.reply)
            case AwaitStop():
                session.await_stop(call)
            case Close():
                session.closed.resolve()
                session.evict()
                session.serve_awaiting_wake()

    def receive(self, message: Frozen) -> None:
        """Handle a message that is no command. One that was meant for an earlier phase is dropped."""


class StashingPhase(Phase):
    """A phase that works in steps for one command, and stashes the others. After its last step the session is ready."""

    def __init__(self, session: Session, call: PendingCommand) -> None:
        super().__init__(session)
        self.call = call

    def wait(self, result: Future[T], then: Callable[[Future[T]], None]) -> None:
        """Take the step `then` when the result has come."""
        self.session.phase, self._next_step = self, partial(then, result)
        self.session.queue.wait(self.call, result)

    def acquire(self, then: Callable[[Future[Lease]], None]) -> None:
        self._lease: Future[Lease] = Future()
        tell(self.session.store, Acquire(self.session.actor.actor_ref, self.session.id))
        self.wait(self._lease, then)

    def serve_again(self) -> None:
        """Give the command back to `Ready`."""
        self.session.phase.handle(self.call)

    def handle(self, call: PendingCommand) -> None:
        self.session.phase = self.session.ready
        vars(self).pop("_next_step")()

    def receive(self, message: Frozen) -> None:
        match message:
            case Acquired(Lease() as lease, has_mailboxes):
                self.journal.has_mailboxes = has_mailboxes
                self.journal.own(lease)
                self._lease.resolve(lease)
            case Acquired((raised, failure)):
                self._lease.fail(raised.rebuild(failure))
