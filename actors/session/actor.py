"""The session actor: the only writer of a session's log.

    Ready <--> Recovering --> Relaying --> Ready     Ready       has no live run, and serves commands.
      |  <--> Deleting                               Recovering  acquires the lease, and replays the log.
      `--> Running --> draining --> stopping         Relaying    sends a command to the process that has the lease.
                                       `--> Ready    Running     has a live run, and serves its agents and commands.

Commands are served in order. One that does not fit the phase is stashed in the `CommandQueue`. Messages from agents
bypass that queue, so a slow command cannot delay an append. No handler waits: the store's answers come as messages.

The lease is released with the last commit before the session falls idle, so a caller who hears that a run has stopped
finds the session free. A waiting run's actors may outlive that, as a `CachedRun`.
"""

from typing import Any

from msgspec.structs import replace

from ..agents.activation import AcquireSlot, Idle, Spawn
from ..kernel.actor import LoopActor, Ref, Stop, Terminated, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future, answered
from ..log.events import Event, ReasoningToken, Token
from ..log.failure import Failure
from ..message import Frozen
from ..services.store import Commit, Committed
from .messages import (
    Append,
    Attach,
    AwaitAccepted,
    AwaitCommit,
    AwaitEnd,
    AwaitInput,
    BranchLost,
    CancelBranch,
    Close,
    Command,
    Evict,
    FinishBranch,
    ForgetHandle,
    GetCallHistory,
    Opened,
    Passivate,
    Published,
    SetSubscribers,
    StartBranch,
    TakeMessages,
)
from .phase import Flush, Session
from .queue import PendingCommand
from .ready import Ready
from .runs import roll_back

_FROM_AGENTS = frozenset(
    {
        StartBranch,
        FinishBranch,
        AwaitCommit,
        AwaitEnd,
        CancelBranch,
        GetCallHistory,
        TakeMessages,
        AwaitInput,
        BranchLost,
    }
)
_FROM_ROOT = frozenset({Idle, AcquireSlot, Terminated})


class SessionActor(LoopActor):
    def __init__(
        self, kernel: Kernel, parent: Ref, id: str, store: Ref, poller: Ref | None, limiter: Ref, spawn: Spawn
    ) -> None:
        super().__init__(kernel, parent)
        session = self._session = Session(self, id, store, poller, limiter, spawn)
        session.phase = session.ready = Ready(session)
        self._system = parent
        self._journal = session.journal
        self._subscribers: tuple[Ref, ...] = ()
        self._handles: dict[int, Future[Opened | None]] = {}
        """The reply to each handle's `AwaitAccepted` or `Attach`, until the handle is forgotten."""
        self._commands = 0

    def on_receive(self, message: Frozen) -> Any:
        session = self._session
        live = session.live
        match message:
            # The most frequent messages are matched by type, since a class pattern costs as much as a call.
            case _ if type(message) is Append and live is not None:
                live.append(message.event, self.defer())
            case _ if type(message) is Token or type(message) is ReasoningToken:
                if self._subscribers:
                    self._publish((replace(message, seq=self._journal.committed_seq, time=self.kernel.now()),))
            case _ if type(message) is Flush:
                self._flush()
            case _ if type(message) is Committed:
                self._committed(message.error)
            case _ if type(message) in _FROM_AGENTS and live is not None:
                live.receive(message, self.defer())
            case _ if session.cached and (type(message) in _FROM_ROOT | _FROM_AGENTS or type(message) is Append):
                session.cached.receive(message, self.defer())
                if session.cached.stopped.done:
                    session.cache(None)
                    self._serve()
            case Evict():
                session.evict()
            case Command():
                self._submit(message, self.defer())
                self._serve()
            case ForgetHandle(id=id):
                self._handles.pop(id, None)
                self._serve()
            case SetSubscribers(refs):
                self._subscribers, self._journal.has_subscribers = refs, bool(refs)
            case Stop():
                self.terminate()
            case _:
                session.phase.receive(message)
                if isinstance(message, Terminated):
                    self._flush()  # The run's end need not share a commit, and its fate, with the next run's start.
                self._serve()
        return None

    def clean_up(self) -> None:
        self._session.evict()
        self._session.cache(None)
        del self._session.phase, self._session.ready, self._session  # A cycle would wait for the garbage collector.

    def _submit(self, command: Command, reply: Future[Any]) -> None:
        session, handle = self._session, getattr(command, "handle", None)
        self._commands += 1
        session.closing |= isinstance(command, Close)
        accepted = None
        if handle is not None:
            if isinstance(command, AwaitAccepted | Attach):
                self._handles[handle.id] = reply
            accepted = answered(handle.opened) if handle.id is None else self._handles[handle.id]
        if not isinstance(command, AwaitAccepted):
            session.phase.submit(PendingCommand(command, reply, self.kernel.loop.time(), accepted))

    def _serve(self) -> None:
        """Serve commands, until one has to wait or the phase takes no more."""
        session = self._session
        while session.phase.serves and (call := session.queue.next(may_start=session.live is None)):
            try:
                session.phase.handle(call)
            except Exception as error:
                session.fail(call, error)
        if self._journal.filling is None:  # Otherwise a `Flush` is on its way.
            self._flush()

    def _flush(self) -> None:
        """Commit the pending batch. With nothing left to do, release the lease, and then ask to be stopped."""
        session, journal = self._session, self._journal
        if journal.committing is not None:
            return
        idle = session.live is None and not session.queue
        if idle and journal.lease:
            journal.release_lease()
        if journal.filling is not None:
            batch, release = journal.begin_commit()
            if batch or release:
                tell(session.store, Commit(self.actor_ref, session.id, batch, release))
            else:
                self._committed(None)
        elif idle and not (session.tasks or session.cached) and (session.closing or not self._handles):
            tell(self._system, Passivate(self.actor_ref, session.id, self._commands))

    def _committed(self, error: Failure | None) -> None:
        journal, live = self._journal, self._session.live
        if error is None:
            batch = journal.end_commit()
            if self._subscribers and batch.lines:
                self._publish(batch.decoded())
            batch.acknowledge(journal.committed_seq)
            if live is not None and journal.filling is None:
                return
        else:
            roll_back(journal, live, error)
            self._session.evict()
        self._flush()

    def _publish(self, events: tuple[Event, ...]) -> None:
        message = Published(events)
        for subscriber in self._subscribers:
            tell(subscriber, message)
