"""The commands that work on a store without a topology."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...actors.errors import Refused, SessionBusy, UnknownSession
from ...actors.log.events import Event
from ...actors.ports.store import Status
from ...actors.session.reading import PAGE
from ..stores import open_store
from ..system import System, default_store

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@contextmanager
def existing(where: str | None) -> Iterator[System]:
    """A system on a store that is there already: looking at a store never makes one."""
    store = open_store(default_store() if where is None else where, create=False)
    try:
        with System(store) as system:
            yield system
    finally:
        store.close()


def log_of(system: System, session: str | None, *, follow: bool) -> Iterator[Event]:
    """A session's events, by default the latest session's. `follow` then waits for more, without end."""
    if session is None:
        sessions = system.sessions().get()
        if not sessions:
            raise UnknownSession("the store has no sessions")
        session = sessions[0].session
    seq = 0
    while page := system.events(session, seq, PAGE).get():
        yield from page
        seq = page[-1].seq
    if follow:
        if not seq:
            print(f"there is no session {session!r} yet; waiting for it", file=sys.stderr)
        yield from system.subscribe(session, seq)
    elif not seq:
        raise UnknownSession(f"there is no session {session!r}; `tellask sessions` lists them")


def prune(system: System, age: str, status: Status | None, prefix: str) -> list[str]:
    """Delete the sessions that have no unfinished run and have been idle for an age such as `30d`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", age.strip().lower())
    if match is None:
        raise Refused(f"--prune needs an age with a unit (s, m, h, d or w), such as 30d, not {age!r}")
    before = time.time() - float(match[1]) * _SECONDS[match[2]]
    deleted = []
    for info in system.sessions(status, prefix).get():
        with suppress(SessionBusy):
            if info.updated < before and system.delete(info.session, idle_since=before).get():
                deleted.append(info.session)
    return deleted
