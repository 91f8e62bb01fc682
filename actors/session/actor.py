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

import asyncio
import math
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..agents.activation import AcquireSlot, Idle
from ..errors import Cancelled
from ..kernel.actor import Envelope, LoopActor, Ref, Stop, Terminated, Wake, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future, answered
from ..log.events import Emitted, ReasoningToken, Token
from ..log.failure import Failure
from ..message import Frozen
from ..services.poller import LogChanged
from ..services.store import Acquired, Commit, Committed
from .cached_run import CachedRun
from .crash import abandon
from .items import read_results, read_retries
from .journal import PendingBatch, PendingEdit
from .live_run import LiveRun
from .messages import (
    Append,
    Attach,
    AwaitAccepted,
    AwaitCommit,
    AwaitEnd,
    AwaitInput,
    AwaitQuiet,
    BranchLost,
    CancelBranch,
    Close,
    Command,
    DeliveryFailed,
    Evict,
    FinishBranch,
    ForgetHandle,
    GetCallHistory,
    Opened,
    Passivate,
    Published,
    ReadResults,
    ReadRetries,
    RowsAdded,
    SendToEntity,
    SetSubscribers,
    StartBranch,
    StartDelivery,
    TakeMessages,
)
from .phases.phase import DelayEnded, Flush, Services, Session
from .phases.ready import Ready
from .phases.runs import roll_back
from .queue import PendingCommand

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
        SendToEntity,
        StartDelivery,
        DeliveryFailed,
    }
)
_FROM_RUN = _FROM_AGENTS | {Append, Idle, AcquireSlot, Terminated}
_FOR_PHASE = frozenset({Wake, Acquired, Terminated})

ACTIVE_SECONDS = 1.0
"""How long an entity keeps its lease and its fold after its last message."""


class SessionActor(LoopActor):
    def __init__(self, kernel: Kernel, parent: Ref, id: str, services: Services) -> None:
        super().__init__(kernel, parent)
        session = self._session = Session(self, id, services)
        self._lease_timer: asyncio.TimerHandle | None = None
        self._active_at = -math.inf
        session.phase = session.ready = Ready(session)
        self._system = parent
        self._journal = session.journal
        self._subscribers: tuple[Ref, ...] = ()
        self._handles: dict[int, Future[Opened | None]] = {}
        """The reply to each handle's `AwaitAccepted` or `Attach`, until the handle is forgotten."""
        self._commands = 0
        self._unanswered: dict[Future[Any], None] = {}
        self._was_stopped = False

    def on_receive(self, message: Frozen) -> Any:
        session, kind = self._session, type(message)
        live = session.live
        match message:
            case _ if live is not None and live.stalled and kind in _FROM_RUN:
                live.stall(message, self.defer())
            # The most frequent messages are matched by type, since a class pattern costs as much as a call.
            case _ if type(message) is Append and live is not None:
                if len(live.run.branches) == 1 and not (self._journal.filling or self.has_following()):
                    self._append_alone(live, message)
                elif type(message.event) is Emitted and (following := self.take_following(Append)):
                    live.append_all([Envelope(message, self.defer()), *following])
                else:
                    live.append(message.event, self.defer())
            case _ if kind in _FROM_AGENTS and live is not None:
                live.receive(message, self.defer())
            case _ if type(message) is Committed:
                self._committed() if message.error is None else self._commit_failed(message.error)
            case _ if kind is Flush:
                self._flush()
            case _ if type(message) is Token or type(message) is ReasoningToken:
                if self._subscribers:
                    token = replace(message, seq=self._journal.committed_seq, time=self.kernel.now())
                    self._publish(Published((token,), (len(token.text),)))
            case _ if session.cached and kind in _FROM_RUN:
                self._receive_cached(session.cached, message, self.defer())
            case _ if kind is Wake and live is not None and live.stalled:
                self._receive_stalled(live)
                self._serve()
            case _ if kind in _FOR_PHASE:
                self._receive_other(message)
            case AwaitQuiet():
                self._commands += 1
                session.awaiting_quiet.append(self.defer())
                session.phase.receive(message)
                self._serve()
            case Command():
                self._submit(message, self.defer())
                self._serve()
            case DelayEnded():
                session.delays -= 1
                self._flush()
            case ForgetHandle(id=id):
                self._handles.pop(id, None)
                self._serve()
            case Stop():
                self._was_stopped = True
                self.terminate()
            case ReadResults(seqs):
                session.start_task(read_results(session.store, session.id, seqs), self.defer())
            case ReadRetries(seqs):
                session.start_task(read_retries(session.store, session.id, seqs), self.defer())
            case Evict():
                session.evict()
            case LogChanged():
                session.serve_awaiting_wake()
            case SetSubscribers(refs):
                self._subscribers, self._journal.has_subscribers = refs, bool(refs)
            case _:
                self._receive_other(message)
        return None

    def _append_alone(self, live: LiveRun, message: Append) -> None:
        """A run's only agent has sent nothing after this, so there is nothing for a `Flush` to queue behind."""
        self._journal.filling = PendingBatch()
        try:
            live.append(message.event, self.defer())
        finally:
            self._flush()

    def _receive_other(self, message: Frozen) -> None:
        session = self._session
        session.phase.receive(message)
        if isinstance(message, Terminated):
            self._active_at = self.kernel.loop.time()
            if not session.delivering:
                self._flush()  # The run's end need not share a commit, and its fate, with the next run's start.
            elif session.delivering.has_messages:
                session.delay_commit()  # An entity's next run is about to start.
        self._serve()

    def _receive_stalled(self, live: LiveRun) -> None:
        for message, reply in live.receive_stalled():
            if (cached := self._session.cached) is not None:  # It has just fallen idle.
                self._receive_cached(cached, message, reply)
            elif self._session.live is not live:
                reply.fail(Cancelled("the run has stopped"))
            elif isinstance(message, Append):
                live.append(message.event, reply)
            elif type(message) in _FROM_AGENTS:
                live.receive(message, reply)
            else:
                self._receive_other(message)
                reply.resolve(None)

    def _receive_cached(self, cached: CachedRun, message: Frozen, reply: Future[Any]) -> None:
        cached.receive(message, reply)
        if cached.stopped.done:
            self._session.cache(None)
            self._serve()

    def clean_up(self) -> None:
        if not self._was_stopped:
            abandon(self._session, list(self._unanswered))
        self._session.evict()
        self._session.cache(None)
        if self._lease_timer:
            self._lease_timer.cancel()
        del self._session.phase, self._session.ready, self._session  # A cycle would wait for the garbage collector.

    def _submit(self, command: Command, reply: Future[Any]) -> None:
        session, handle = self._session, getattr(command, "handle", None)
        self._commands += 1
        self._unanswered[reply] = None
        reply.on_done(partial(self._unanswered.pop, reply))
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
        if journal.committing is not None or session.delays:
            return
        idle = session.live is None and not session.queue
        if idle and journal.lease and not self._keeps_lease():
            journal.release_lease()
        if (pending := journal.filling) is not None:
            batch, release, edit = journal.begin_commit(session.services.address)
            if batch or release or edit:
                topology, copied, timers = pending.first_topology, pending.copied, tuple(pending.timers or ())
                tell(session.store, Commit(self.actor_ref, session.id, batch, release, edit, topology, copied, timers))
            else:
                self._committed()
            return
        if session.awaiting_quiet and self._is_quiet():
            while session.awaiting_quiet:
                session.awaiting_quiet.pop().resolve()
        is_needed = session.tasks or session.cached or session.awaiting_wake or journal.lease
        if idle and not is_needed and (session.closing or not self._handles):
            tell(self._system, Passivate(self.actor_ref, session.id, self._commands))

    def _keeps_lease(self) -> bool:
        """An entity that has just finished a run may soon have another."""
        session, history, now = self._session, self._journal.history, self.kernel.loop.time()
        left = self._active_at + ACTIVE_SECONDS - now
        if session.address is None or session.closing or left <= 0 or not (history and history.summary):
            return False
        if self._lease_timer is None or self._lease_timer.when() <= now + 0.001:
            self._lease_timer = self.tell_later(left, Flush())
        return True

    def _is_quiet(self) -> bool:
        session, live = self._session, self._session.live
        if live is None:
            return not session.queue
        return live.idle is not None and not (live.halt or live.stalled or session.queue.has_work)

    def _committed(self) -> None:
        session, journal = self._session, self._journal
        batch = journal.end_commit()
        if batch.edit:
            self._report_rows(batch.edit, None)
        if self._subscribers and batch.lines:
            self._publish(Published(batch.decoded(), tuple(map(len, batch.lines))))
        batch.acknowledge(journal.committed_seq)
        if session.live is None or journal.filling is not None or session.awaiting_quiet:
            self._flush()

    def _commit_failed(self, error: Failure) -> None:
        session, journal = self._session, self._journal
        for pending in (journal.committing, journal.filling):
            if pending and pending.edit:
                self._report_rows(pending.edit, error)
        roll_back(journal, session.live, error)
        session.evict()
        self._flush()

    def _report_rows(self, edit: PendingEdit, error: Failure | None) -> None:
        if edit.put:
            tell(self._session.services.delivery, RowsAdded(tuple(edit.put.values()), error))

    def _publish(self, message: Published) -> None:
        for subscriber in self._subscribers:
            tell(subscriber, message)
