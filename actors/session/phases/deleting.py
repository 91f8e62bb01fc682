"""Deleting: the session has its lease, and waits for the store to remove its log.

An entity first empties its mailbox, and fails the asks that it will never answer. Messages that come after that are
left by the store, and start the entity afresh.
"""

from contextlib import suppress

from ...errors import StoreCorrupt
from ...kernel.actor import Ref, ask
from ...kernel.future import Future
from ...log import mail
from ...log.failure import Failure
from ...log.mail import EntityMessage
from ...ports.mailbox import Row
from ...services.mailbox_calls import GetMailboxes, ListRows
from ...services.store import DeleteSession, GetInfo
from ..mailbox import inbox
from ..messages import Woke
from ..reading import read_history
from .phase import StashingPhase
from .runs import UNFINISHED

_DELETED = Failure("Cancelled", "the entity was deleted")
_PAGE = 256


class Deleting(StashingPhase):
    def begin(self, before: float | None) -> None:
        session, store = self.session, self.session.store
        if session.address is None:
            self.wait(session.start_task(_may_delete(store, session.id, before)), self._delete)
        elif before is not None:  # An entity is never pruned.
            self.journal.answer(self.call.reply, False)
        else:
            self.wait(session.start_task(_find_entity(store, session.id)), self._found_entity)

    def _found_entity(self, found: Future[tuple[bool, EntityMessage | None]]) -> None:
        exists, in_hand = found.get()
        if not exists:
            self.journal.answer(self.call.reply, False)
            return
        if in_hand:
            inbox.put_answer(self.journal, in_hand, "failed", _DELETED)
        self._list_messages()

    def _list_messages(self, *, is_last: bool = False) -> None:
        """Once what has been done so far is committed."""
        session, committed = self.session, self.journal.settled()

        async def rest() -> tuple[Row, ...]:
            await committed
            return () if is_last else await ask(session.store, ListRows(session.id, "message", None, _PAGE))

        self.wait(session.start_task(rest()), self._drop_messages)

    def _drop_messages(self, found: Future[tuple[Row, ...]]) -> None:
        for row in (rows := found.get()):
            self.journal.take(row)
            inbox.put_answer(self.journal, mail.message_of(row), "failed", _DELETED)
        if rows:
            self._list_messages(is_last=len(rows) < _PAGE)
        else:
            self._erase()

    def _delete(self, may: Future[bool]) -> None:
        if may.get():
            self._erase()
        else:
            self.journal.answer(self.call.reply, False)

    def _erase(self) -> None:
        session, request = self.session, DeleteSession(self.session.id, self.journal.epoch)

        async def erase() -> None:
            await ask(session.store, request)

        self.wait(session.start_task(erase()), self._erased)

    def _erased(self, erased: Future[None]) -> None:
        self.journal.release_lease()
        self.session.after_commit(Woke(self.session.id))
        self.session.serve_awaiting_wake()
        self.session.check_mailbox()
        erased.get()
        self.journal.answer(self.call.reply, True)


async def _may_delete(store: Ref, session: str, before: float | None) -> bool:
    info = await ask(store, GetInfo(session))
    return info is not None and (before is None or (info.updated < before and info.status not in UNFINISHED))


async def _find_entity(store: Ref, session: str) -> tuple[bool, EntityMessage | None]:
    """Whether it has events or a mailbox, and the message of its unfinished run."""
    if (info := await ask(store, GetInfo(session))) is None:
        return (await ask(store, GetMailboxes((session,))))[0] is not None, None
    with suppress(StoreCorrupt):  # A damaged entity can still be deleted.
        if info.status in UNFINISHED and (record := (await read_history(store, session)).record):
            return True, record.started.message
    return True, None
