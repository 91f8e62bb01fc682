"""Recovering: the session acquires its lease, and replays as much of its log as a command needs."""

from typing import Literal, TypeAlias

from ...errors import SessionBusy
from ...kernel.future import Future
from ...log.folds.history import History
from ...ports.store import Lease
from ..messages import Control
from ..queue import PendingCommand
from ..reading import check_end, read_history
from .phase import Session, StashingPhase
from .relaying import Relaying

Need: TypeAlias = Literal["lease", "state", "last_run"]
"""Each includes the one before. The last run's record is replayed even if that run has finished."""


def recover(session: Session, call: PendingCommand, need: Need) -> bool:
    """Whether the session has what the command needs. If not, it takes a step, and the command is served again."""
    journal, history, cached = session.journal, session.journal.history, session.cached
    if cached and journal.lease:
        if cached.history is history and not cached.is_evicted and cached.survives(call.command):
            return True
        cached.evict()
        session.queue.wait(call, cached.stopped)
        return False
    if journal.lease and (need == "lease" or (history and (need == "state" or history.record or not history.summary))):
        return True
    if not (settled := journal.settled()).done:
        session.queue.wait(call, settled)
    elif journal.lease is None:
        Recovering(session, call).acquire_lease()
    elif journal.seq:
        Recovering(session, call).replay(whole_run=need == "last_run")
    else:
        journal.history = History()
        return True
    return False


class Recovering(StashingPhase):
    def acquire_lease(self) -> None:
        self.acquire(self._acquired)

    def replay(self, *, whole_run: bool) -> None:
        session = self.session
        self.wait(session.start_task(read_history(session.store, session.id, whole_run=whole_run)), self._replayed)

    def _acquired(self, lease: Future[Lease]) -> None:
        session, call = self.session, self.call
        if isinstance(lease.error, SessionBusy) and isinstance(call.command, Control) and session.poller:
            Relaying(session, call, session.poller).begin()
        elif lease.get() and session.cached:
            self.wait(session.start_task(session.check_cache()), self._checked_cache)
        else:
            self.serve_again()

    def _checked_cache(self, is_current: Future[bool]) -> None:
        if is_current.get() and (cached := self.session.cached):
            self.journal.history = cached.history
        self.serve_again()

    def _replayed(self, history: Future[History]) -> None:
        check_end(self.session.id, history.get(), self.journal.seq)
        self.journal.history = history.get()
        self.serve_again()
