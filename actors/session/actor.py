"""The session actor: the one writer of a session's log.

The lock is given up with the last commit before the session falls idle, so whoever hears that a run has stopped
finds the session free.
"""

from functools import partial
from typing import Any

from msgspec.structs import replace

from ..agents.activation import AcquireSlot, Idle, Spawn
from ..errors import SessionBusy, StoreError
from ..kernel.actor import LoopActor, Ref, Stop, Terminated, tell
from ..kernel.dispatcher import Kernel
from ..log.branch import Outcome
from ..log.events import Event, ReasoningToken, Token
from ..log.failure import Failure
from ..message import Frozen
from ..services.store import Commit, Committed
from .commands import Desk
from .journal import Journal
from .live_run import Alarm
from .messages import (
    Append,
    AwaitInput,
    BranchLost,
    Command,
    FinishBranch,
    GetCallHistory,
    Passivate,
    Published,
    StartBranch,
    TakeMessages,
    Watchers,
)
from .relay import Relay, Relayed
from .runs import Runs

_FROM_AGENTS = frozenset({StartBranch, FinishBranch, GetCallHistory, TakeMessages, AwaitInput, BranchLost})


class _Flush(Frozen, frozen=True):
    """Queued behind the messages that are already waiting, so that their appends share a commit."""


class SessionActor(LoopActor):
    def __init__(
        self, kernel: Kernel, parent: Ref, session: str, store: Ref, limiter: Ref, spawn: Spawn, relay: Relay | None
    ) -> None:
        super().__init__(kernel, parent)
        flush_soon = partial(tell, self.actor_ref, _Flush())
        self._id = session
        self._ref = self.actor_ref
        self._system = parent
        self._store = store
        self._relay = relay
        self._journal = Journal(session, kernel.now, flush_soon)
        self._runs = Runs(self, self._journal, limiter, spawn, relay)
        self._desk = Desk(self, store, self._journal, self._runs, relay, flush_soon)
        self._watchers: tuple[Ref, ...] = ()
        self._commands = 0

    def on_receive(self, message: Frozen) -> Any:
        live = self._runs.live
        match message:
            # The commonest are told by their type alone, since each class pattern would cost as much as a call.
            case _ if type(message) is Append and live is not None:
                live.append(message.event, self.defer())
            case _ if type(message) is Token or type(message) is ReasoningToken:
                if self._watchers:
                    self._publish((replace(message, seq=self._journal.committed_seq, time=self.kernel.now()),))
            case _ if type(message) is _Flush:
                self._flush()
            case _ if type(message) is Committed:
                self._committed(message.error)
            case _ if type(message) in _FROM_AGENTS and live is not None:
                live.receive(message, self.defer())
            case Relayed():
                if live and self._relay:
                    self._desk.submit(message, self._relay.reply_to(message.order))
                    self._desk.serve()
            case Command():
                self._commands += 1
                self._desk.submit(message, self.defer())
                self._desk.serve()
            case Idle() if live:
                live.idle(message)
            case AcquireSlot():
                pass  # The root competes with nobody for a slot.
            case Alarm() if live:
                live.ring(message)
            case Terminated(outcome=outcome):
                self._runs.end(outcome if isinstance(outcome, Outcome) else None)
                self._flush()
            case Watchers(refs):
                self._watchers, self._journal.watched = refs, bool(refs)
            case Stop():
                self.terminate()
        return None

    def clean_up(self) -> None:
        del self._runs, self._desk  # They point back here, and a cycle would wait for the collector.

    def _flush(self) -> None:
        journal, desk = self._journal, self._desk
        live = self._runs.live is not None
        if not live:
            desk.serve()
        if journal.committing is not None:
            return
        if not live and journal.lease and not desk.needs_lock:
            journal.surrender()
        if journal.filling is not None:
            batch, release = journal.take()
            if batch or release:
                tell(self._store, Commit(self._ref, self._id, batch, release))
            else:
                self._committed(None)
        elif not live and not desk.busy:
            tell(self._system, Passivate(self._id, self._commands))

    def _committed(self, error: Failure | None) -> None:
        if error is None:
            round = self._journal.confirm()
            if self._watchers and round.lines:
                self._publish(round.published())
            round.settle(self._journal.committed_seq)
            if self._runs.live is not None and self._journal.filling is None:
                return
        else:
            self._runs.lose(error, partial(SessionBusy if error.type == "SessionBusy" else StoreError, error.message))
        self._flush()

    def _publish(self, events: tuple[Event, ...]) -> None:
        message = Published(events)
        for watcher in self._watchers:
            tell(watcher, message)
