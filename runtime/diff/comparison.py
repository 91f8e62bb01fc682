"""Pairs the branches of two sessions by run and path, and finds the fields in which they differ."""

import heapq
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec import UNSET

from ...actors.errors import Refused, StoreError, UnknownSession
from ...actors.ports.model import Usage
from ..reading import read_page
from ..system import System
from .fields import digest_of, fields_of, plain
from .summary import BranchRow, Field, SessionSummary

_RANKS = {
    "input": -4,
    "arguments": -4,
    "history": -4,
    "tools": -4,
    "model": -3,
    "instruction": -2,
    "prompt": -1,
    "status": 1,
    "error": 2,
    "output": 3,
}
"""Causes are shown before their results. A branch's effects have the rank 0."""


class Difference(NamedTuple):
    """`read` gives the two values, with `UNSET` for one that is missing. Equal `digests` mean equal values."""

    field: str
    digests: tuple[bytes | None, bytes | None]
    read: Callable[[], tuple[object, object]]


class BranchDifferences(NamedTuple):
    """The run's own have no `branch`, and those of the sessions' final state have no `run` either."""

    run: int | None
    branch: str
    only_in: int | None
    """0 or 1, if only that session has the branch."""
    differences: list[Difference]


class Comparison:
    def __init__(self, system: System, db: sqlite3.Connection, sessions: tuple[str, str]) -> None:
        self.sessions = sessions
        self.summaries = SessionSummary(db, "a"), SessionSummary(db, "b")
        self.branches = 0
        """How many have been compared so far."""
        self._system = system
        for session in sessions:
            if (info := system.info(session).get()) is None:
                raise UnknownSession(f"there is no session {session!r}; `tellask sessions` lists them")
            if info.trimmed:
                raise Refused(f"the session {session!r} has been trimmed, so its runs cannot be paired with another's")
        for session, summary in zip(sessions, self.summaries, strict=True):
            seq = 0
            while page := read_page(system, session, seq).get():
                for event in page:
                    summary.apply(event)
                seq = page[-1].seq

    def __iter__(self) -> Iterator[BranchDifferences]:
        def rows(side: int) -> Iterator[tuple[tuple[int, str], int, BranchRow]]:
            return ((key, side, row) for key, row in self.summaries[side].rows())

        for (run, _), group in groupby(heapq.merge(rows(0), rows(1)), key=lambda each: each[0]):
            found = {side: row for _, side, row in group}
            path = next(iter(found.values())).path
            a, b = (found.get(side) or BranchRow(path) for side in (0, 1))
            self.branches += bool(path and (a.own or b.own))
            if differences := list(self._between(a, b)):
                yield BranchDifferences(
                    run, path, None if bool(a.own) == bool(b.own) else int(bool(b.own)), differences
                )
        if differences := list(self._between_states()):
            yield BranchDifferences(None, "", None, differences)

    def paths(self) -> Iterator[str]:
        return (row.path for summary in self.summaries for _, row in summary.rows())

    def _between(self, a: BranchRow, b: BranchRow) -> Iterator[Difference]:
        ours, theirs = a.fields(), b.fields()
        for name in sorted(ours | theirs, key=lambda name: _RANKS.get(name, 0)):
            x, y = ours.get(name), theirs.get(name)
            if (digests := (x.digest if x else None, y.digest if y else None))[0] != digests[1]:
                yield Difference(name, digests, partial(self._read, x, y))
        # A reused answer is the same answer. Its being free would mark every branch that has not changed.
        if a.usage != b.usage and not (a.reused or b.reused):
            x_usage, y_usage = _rounded(a.usage), _rounded(b.usage)
            if x_usage != y_usage:
                yield Difference("cost", (digest_of(x_usage), digest_of(y_usage)), lambda: (x_usage, y_usage))

    def _between_states(self) -> Iterator[Difference]:
        states = [summary.state for summary in self.summaries]
        for key in sorted({*states[0], *states[1]}):
            a, b = (state.get(key, UNSET) for state in states)
            x, y = (None if value is UNSET else digest_of(value) for value in (a, b))
            if x != y:
                yield Difference(f"state.{key}", (x, y), partial(_pair, a, b))

    def _read(self, a: Field | None, b: Field | None) -> tuple[object, object]:
        def value(session: str, field: Field | None) -> object:
            if field is None:
                return UNSET
            page = read_page(self._system, session, field.seq - 1, 1).get()
            if not page or field.name not in (fields := fields_of(page[0])):
                raise Refused(f"the session {session!r} was deleted while it was being compared")
            return fields[field.name]

        return _pair(value(self.sessions[0], a), value(self.sessions[1], b))


@contextmanager
def compared(system: System, a: str, b: str) -> Iterator[Comparison]:
    """It blocks while it reads both sessions into a temporary file, which SQLite removes however the process ends."""
    try:
        with closing(sqlite3.connect("", isolation_level=None)) as db:
            db.executescript("PRAGMA journal_mode = OFF; BEGIN")
            yield Comparison(system, db, (a, b))
    except sqlite3.Error as error:
        raise StoreError(f"the temporary file for the comparison has failed: {error}") from None


def _pair(a: object, b: object) -> tuple[object, object]:
    return plain(a), plain(b)


def _rounded(usage: Usage) -> Usage:
    return msgspec.structs.replace(usage, cost=float(f"{usage.cost:.10g}"))
