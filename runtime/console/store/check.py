"""`tellask log --check`: verifies one session, or a whole store."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import click

from ....actors.errors import StoreCorrupt, UnknownSession
from ....actors.log.events import Event, RunFinished, RunResumed, RunStarted, RunSuspended
from ....actors.log.folds.history import run_mark
from ....actors.services.store import ReadMark
from ...simulation.invariants.log import Violation, check_log
from ...system import System
from ..text import inert, json_line
from .sessions import existing_store, read_pages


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
    with existing_store(where) as store:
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
            reader = _Reader(system, session)
            found = [Finding(session, *violation) for violation in check_log(reader.events())]
            found += (Finding(session, None, "", line) for line in reader.disagreements)
            # A log that was trimmed while it was read may seem to lack events or marks.
            if not found or (info := system.info(session).get()) is None or info.trimmed < reader.first_seq:
                yield from found
                return
    except StoreCorrupt as error:
        yield Finding(session, None, "", str(error))


class _Reader:
    """Reads a log once, a page at a time, and notes where the session's row and marks do not say what it does."""

    def __init__(self, system: System, session: str) -> None:
        self.first_seq = 0
        self.disagreements: list[str] = []
        self._system, self._session = system, session

    def events(self) -> Iterator[Event]:
        session, status, topology, seq = self._session, "idle", None, 0
        for event in chain.from_iterable(read_pages(self._system, session)):
            self.first_seq, seq = self.first_seq or event.seq, event.seq
            match event:
                case RunStarted():
                    status, topology = "running", event.topology
                    self._check_mark(event)
                case RunResumed():
                    status = "running"
                case RunSuspended() | RunFinished():
                    status = event.status
            yield event
        if (info := self._system.info(session).get()) and info.events == seq:
            listed = "running" if (info.status, status) == ("interrupted", "running") else info.status
            if (listed, info.topology) != (status, topology):
                recorded, logged = f"{info.status} in {info.topology!r}", f"{status} in {topology!r}"
                self.disagreements.append(f"session {session!r} is listed as {recorded}, but its log says {logged}")

    def _check_mark(self, event: RunStarted) -> None:
        mark = ReadMark(self._session, run_mark(str(event.run)))
        if event.request_id is not None and self._system._ask(mark).get() != b"%d" % event.seq:
            lost = f"the mark {mark.key!r}, by which a repeated request is known"
            self.disagreements.append(f"session {self._session!r} has lost {lost}")
