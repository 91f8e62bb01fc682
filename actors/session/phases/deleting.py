"""Deleting: the session has its lease, and waits for the store to remove its log."""

from ...kernel.actor import Ref, ask
from ...kernel.future import Future
from ...log.addresses import Address
from ...services.mailbox_calls import GetMailboxes
from ...services.store import DeleteSession, GetInfo
from ..messages import Woke
from .phase import StashingPhase
from .runs import UNFINISHED


class Deleting(StashingPhase):
    def begin(self, before: float | None) -> None:
        session = self.session
        self.wait(session.start_task(_delete(session.store, session.id, self.journal.epoch, before)), self._deleted)

    def _deleted(self, deleted: Future[bool]) -> None:
        if deleted.error or deleted.get():
            self.journal.release_lease()
            self.session.after_commit(Woke(self.session.id))
            self.session.serve_awaiting_wake()
        self.journal.answer(self.call.reply, deleted.get())


async def _delete(store: Ref, session: str, epoch: int, before: float | None) -> bool:
    info = await ask(store, GetInfo(session))
    if Address.of(session):  # It may have a mailbox and no events, and is never pruned.
        if before is not None or not (info or (await ask(store, GetMailboxes((session,))))[0]):
            return False
    elif info is None or (before is not None and (info.updated >= before or info.status in UNFINISHED)):
        return False
    await ask(store, DeleteSession(session, epoch))
    return True
