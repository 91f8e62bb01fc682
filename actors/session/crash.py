"""What a session actor does if it crashes, so that nobody waits for it and a new one can take over."""

from collections.abc import Iterable
from typing import Any

from ...topology.errors import TellaskError
from ..kernel.actor import tell
from ..kernel.future import Future
from ..services.poller import Unlisten
from ..services.store import Commit
from .phases.phase import Session


def abandon(session: Session, replies: Iterable[Future[Any]]) -> None:
    """Fail the deferred replies, stop the agents and release the lease. The log then shows an interrupted run."""
    journal, live = session.journal, session.live
    error = TellaskError(f"the actor of the session {session.id!r} has failed; the program's log has the cause")
    if journal.lease or (journal.filling and journal.filling.release):
        tell(session.store, Commit(session.actor.actor_ref, session.id, None, release=True))
    for reply in (*replies, *session.awaiting_quiet, *(future for future, _ in journal.discard())):
        reply.fail(error)
    if live:
        for reply in live.callers:
            reply.fail(error)
        live.stop("interrupted")
        live.clean_up()
        if session.poller:
            tell(session.poller, Unlisten(session.id))
