"""`tellask log --check`: verifies one session, or a whole store."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import click

from ...actors.errors import StoreCorrupt, UnknownSession
from ...actors.log.events import Event, RunFinished, RunResumed, RunStarted, RunSuspended
from ...actors.log.history import run_mark
from ...actors.services.store import ReadMark
from ..simulation.checker import Violation, check_log
from ..stores import open_store
from ..system import System, default_store
from .sessions import read_pages
from .text import inert, json_line


class Finding(NamedTuple):
    session: str | None
    seq: int | None
    """With `branch`, the event that breaks a rule of the log. Damage has none."""
    branch: str
    rule: str

    def line(self, *, with_session: bool) -> str:
        if self.seq is None:
            return self.rule
        return f"{f'session {self.session!r}, ' if with_session else ''}{Violation(self.seq, self.branch, self.rule)}"


def check_store(where: str | None, session: str | None, *, as_json: bool) -> bool:
    """Print what is wrong, and say whether all is well."""
    found: list[Finding] = []
    with closing(open_store(default_store() if where is None else where, create=False)) as store:
        if session is None and (find_damage := getattr(store, "find_damage", None)):
            try:
                found += (Finding(None, None, "", line) for line in find_damage())
            except StoreCorrupt as error:
                found.append(Finding(None, None, "", str(error)))
        with System(store) as system:
            found += _check_all(system) if session is None else _check_session(system, session)
    lines = "\n".join(finding.line(with_session=session is None) for finding in found)
    said = inert(lines) or "the log obeys every rule"
    click.echo(json_line([finding._asdict() for finding in found]) if as_json else said)
    return not found


def _check_all(system: System) -> Iterator[Finding]:
    try:
        sessions = system.sessions().get()
    except StoreCorrupt as error:
        yield Finding(None, None, "", str(error))
        return
    for info in sessions:
        with suppress(UnknownSession):  # It has been deleted meanwhile.
            yield from _check_session(system, info.session)


def _check_session(system: System, session: str) -> Iterator[Finding]:
    try:
        while True:
            log = [event for page in read_pages(system, session) for event in page]
            found = [Finding(session, *violation) for violation in check_log(log)]
            found += (Finding(session, None, "", line) for line in _disagreements(system, session, log))
            # A log that was trimmed while it was read may seem to lack events or marks.
            if not found or (info := system.info(session).get()) is None or info.trimmed < log[0].seq:
                yield from found
                return
    except StoreCorrupt as error:
        yield Finding(session, None, "", str(error))


def _disagreements(system: System, session: str, log: list[Event]) -> Iterator[str]:
    """Where the session's row and marks do not say what its log does."""
    status, topology = "idle", None
    for event in log:
        match event:
            case RunStarted():
                status, topology = "running", event.topology
                mark = ReadMark(session, run_mark(str(event.run)))
                if event.request_id is not None and system._ask(mark).get() != b"%d" % event.seq:
                    yield f"session {session!r} has lost the mark {mark.key!r}, by which a repeated request is known"
            case RunResumed():
                status = "running"
            case RunSuspended() | RunFinished():
                status = event.status
    if (info := system.info(session).get()) and info.events == log[-1].seq:
        listed = "running" if (info.status, status) == ("interrupted", "running") else info.status
        if (listed, info.topology) != (status, topology):
            recorded = f"{info.status} in {info.topology!r}"
            yield f"session {session!r} is listed as {recorded}, but its log says {status} in {topology!r}"
