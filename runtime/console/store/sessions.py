"""Opens a store that exists, reads a session's log, saves its timeline, and prunes sessions."""

import hashlib
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from ....actors.errors import Refused, SessionBusy, UnknownSession
from ....actors.log.addresses import Address
from ....actors.log.events import Event
from ....actors.ports.store import Status, Store
from ....topology.durations import seconds_of
from ...files.outputs import STANDARD_OUTPUT, require_writable, write_atomically
from ...reading import read_page
from ...stores import open_store
from ...system import System, default_store
from ...viewer.page import require_room, saved_page
from ..text import inert

_NAME_CHARACTERS = 60


def existing_store(where: str | None) -> AbstractContextManager[Store]:
    """A command that only reads must not create a store."""
    return closing(open_store(default_store() if where is None else where, create=False))


@contextmanager
def open_existing(where: str | None) -> Iterator[System]:
    with existing_store(where) as store, System(store) as system:
        yield system


def named_or_latest(system: System, session: str | None) -> str:
    if session is not None:
        return session
    if not (sessions := system.sessions(limit=1).get()):
        raise UnknownSession("the store has no sessions")
    return sessions[0].session


def read_pages(system: System, session: str, *, after: int = 0, follow: bool = False) -> Iterator[list[Event]]:
    """A session's events. With `follow`, it then waits for more without end, and gives each as it comes."""
    seq = after
    while page := read_page(system, session, seq).get():
        yield page
        seq = page[-1].seq
    if follow:
        if not seq:
            print(f"there is no session {session!r} yet; waiting for it", file=sys.stderr)
        for event in system.subscribe(session, seq):
            yield [event]
    elif not seq:
        raise UnknownSession(f"there is no session {session!r}; `tellask sessions` lists them")


def prune_sessions(system: System, age: str, status: Status | None, prefix: str) -> list[str]:
    """Delete the sessions that have no unfinished run and have been idle for an age such as `30d`, but no entity's."""
    try:
        before = time.time() - seconds_of(age.strip().lower())
    except ValueError:
        raise Refused(f"--prune needs an age with a unit (s, m, h, d or w), such as 30d, not {age!r}") from None
    deleted = []
    for info in system.sessions(status, prefix).get():
        with suppress(SessionBusy):
            is_old = info.updated < before and Address.of(info.session) is None
            if is_old and system.delete(info.session, idle_since=before).get():
                deleted.append(info.session)
    return deleted


def save_timeline(store: str | None, session: str | None, output: str | None) -> None:
    with open_existing(store) as system:
        session = named_or_latest(system, session)
        path = output or page_name(session)
        if path not in STANDARD_OUTPUT:
            require_writable(path, default_store() if store is None else store)
        if info := system.info(session).get():
            require_room(session, info.events - info.trimmed)
        page = saved_page(session, (event for events in read_pages(system, session) for event in events))
    if path in STANDARD_OUTPUT:
        sys.stdout.buffer.write(page)
        sys.stdout.buffer.flush()
    else:
        write_atomically(path, page)
        print(inert(path))


def page_name(session: str) -> str:
    """An id can be any text. One that had to change gets a checksum, so that two sessions do not share a file."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", session)[:_NAME_CHARACTERS].strip("._-")
    if name != session:
        name = f"{name or 'session'}-{hashlib.blake2b(session.encode(), digest_size=4).hexdigest()}"
    return f"{name}.html"
