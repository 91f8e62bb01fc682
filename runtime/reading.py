"""Reads a log of any size through a system, with one page in memory at a time."""

from collections.abc import AsyncIterator

from ..actors.kernel.future import Future
from ..actors.log.events import Event
from ..actors.services.system import GetPage
from ..actors.session.reading import PAGE
from .arguments import session_id
from .system import System


def read_page(system: System, session: str, after: int, limit: int = PAGE) -> Future[list[Event]]:
    """Up to `limit` events whose seq is above `after`, or fewer if they are large. Only the log's end gives none."""
    return system._ask(GetPage(session_id(session), after, limit))


async def events_between(system: System, session: str, after: int, through: int) -> AsyncIterator[Event]:
    while after < through and (page := await read_page(system, session, after, min(PAGE, through - after))):
        for event in page:
            if event.seq <= through:
                yield event
        after = page[-1].seq
