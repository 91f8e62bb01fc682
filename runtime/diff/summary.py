"""Folds a session into one row of a table for each branch, as that branch stands after all its attempts.

A row holds each value's digest and the seq of its event, never the value. Only open branches are in memory.
"""

import re
import sqlite3
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ...actors.log import events
from ...actors.log.state import Change, changed
from ...actors.ports.model import Usage
from ...topology.specs import traits_of
from ...topology.values import Json
from .fields import digest_of, fields_of, replaced_by

BRANCH_INDEX = re.compile(r"(?<=[\[#])\d+")
_ENDS = (events.AgentFinished, events.ToolReturned, events.ItemFinished)


class Field(NamedTuple):
    name: str
    seq: int
    digest: bytes


class BranchRow(Struct, array_like=True, gc=False):
    """The run's own row has an empty path."""

    path: str
    kind: str = ""
    index: int = 0
    own: dict[str, Field] = {}
    effects: dict[int, Field] = {}
    """By ordinal, the fields that a branch can have many of."""
    calls: dict[int, str] = {}
    """By ordinal, the paths of the agents that it has called."""
    usage: Usage = Usage()
    """Of all its attempts, also of those that no longer count."""
    reused: int = 0

    def fields(self) -> dict[str, Field]:
        """Effects are matched by name and count, since one more step before them changes their ordinals."""
        found, counts = dict(self.own), dict[str, int]()
        for _, field in sorted(self.effects.items()):
            count = counts[field.name] = counts.get(field.name, 0) + 1
            found[field.name if count == 1 else f"{field.name} ({count})"] = field
        return found


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(BranchRow).decode


def sort_key(path: str) -> str:
    """It puts item 9 before item 10, and a branch right before those inside it."""
    return BRANCH_INDEX.sub(lambda number: number[0].zfill(12), path).replace("/", "\x01")


class SessionSummary:
    def __init__(self, db: sqlite3.Connection, table: str) -> None:
        self.runs = self.reused = 0
        self.usage = Usage()
        self.state: Mapping[str, Json] = {}
        """As the last run's result has it."""
        self._kept: Mapping[str, Json] = {}
        """What the next run would start from."""
        self._first: Mapping[str, Json] = {}
        self._before: Mapping[str, Json] = {}
        self._local: tuple[str, ...] = ()
        self._retried_failures = False
        self._open: dict[str, BranchRow] = {}
        self._db, self._table = db, table
        db.execute(f"CREATE TABLE {table} (run INTEGER, key TEXT, row BLOB, PRIMARY KEY (run, key)) WITHOUT ROWID")

    def rows(self) -> Iterator[tuple[tuple[int, str], BranchRow]]:
        """In the order of their runs and sort keys, which come with them."""
        self._save_open()
        for run, key, row in self._db.execute(f"SELECT * FROM {self._table} ORDER BY run, key"):
            yield (run, key), _decode(row)

    def apply(self, event: events.Event) -> None:
        if event.run is None:
            return
        if not event.branch:
            self._apply_to_run(event)
        fields, usage = fields_of(event), getattr(event, "usage", None)
        if not (fields or usage or isinstance(event, events.Discarded | events.Skipped)):
            return
        path = event.branch
        if isinstance(event, events.ItemFinished):
            path = event.child or f"{path}/[{event.index}]"  # An item that could not be read has no branch.
        row = self._open.get(path) or self._open.setdefault(path, self._load(path))
        self._drop_superseded(row, event)
        if usage:
            reused = getattr(event, "reused", 0) > 0
            row.usage, row.reused = row.usage + usage, row.reused + reused
            self.usage, self.reused = self.usage + usage, self.reused + reused
        for name in replaced_by(fields):
            row.own.pop(name, None)
        for name, value in fields.items():
            field = Field(name, event.seq, digest_of(value))
            if isinstance(event, events.StateSet | events.AgentCalled | events.MessageReceived):
                row.effects[event.ordinal] = field
            else:
                row.own[name] = field
        if isinstance(event, _ENDS):
            self._save(self._open.pop(path))

    def _apply_to_run(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._save_open()
                self.runs, self._retried_failures, self._local = self.runs + 1, False, event.local
                self._before = self._kept
                self.state = self._first = changed(self._kept, event.changes)
            case events.RunResumed():
                self._retried_failures |= event.retry_failed
                self.state, self._kept = self._first, self._before
            case events.RunFinished(status="completed"):
                self.state = changed(self._first, event.changes)
                self._kept = changed(self.state, [Change(key, "drop") for key in self._local if key in self.state])

    def _drop_superseded(self, row: BranchRow, event: events.Event) -> None:
        """Take back what earlier attempts did and this event shows not to count."""
        match event:
            case events.AgentStarted():
                if event.attempt == 1 and row.own:
                    self._drop(row.path)
                elif event.attempt > 1 and self._retried_failures:
                    self._drop_later_steps(row)
                row.kind, row.index = event.type, event.index
            case events.AgentFinished(status="completed") | events.ToolReturned(status="ok"):
                for path in getattr(event, "stale", ()):
                    self._drop(path)
                if isinstance(event, events.AgentFinished) or not row.kind:
                    self._drop_effects(row, [ordinal for ordinal in row.effects if ordinal >= event.effects])
            case events.AgentCalled():
                self._drop_effects(row, [event.ordinal])
                row.calls[event.ordinal] = event.child
            case events.StateSet():
                self._drop_effects(row, [event.ordinal])
            case events.Discarded() if traits_of(row.kind).leaf:
                self._drop_effects(row, list(event.ordinals))
            case events.Discarded():
                self._drop(row.path, only_inside=True)
            case events.Skipped():
                for agent in event.agents:
                    self._drop(f"{row.path}/{agent}")

    def _drop_effects(self, row: BranchRow, ordinals: list[int]) -> None:
        for ordinal in ordinals:
            row.effects.pop(ordinal, None)
            if child := row.calls.pop(ordinal, None):
                self._drop(child)

    def _drop_later_steps(self, row: BranchRow) -> None:
        """They saw the failure that is now being redone, and may not all run again."""
        path = row.path.rpartition("/")[0]
        if path and (parent := self._open.get(path)) and traits_of(parent.kind).sequential:
            for each in self._saved_inside(path):
                if each.index > row.index and each.path.rpartition("/")[0] == path:
                    self._drop(each.path)

    def _drop(self, path: str, *, only_inside: bool = False) -> None:
        """What a branch has spent stays."""
        inside = [row for key, row in self._open.items() if key.startswith(f"{path}/")]
        itself = [] if only_inside else [self._open.get(path) or self._load(path)]
        for rows in (self._saved_inside(path), inside, itself):
            for row in rows:
                if row.own:
                    row.own, row.effects, row.calls = {}, {}, {}
                    self._save(row)

    def _saved_inside(self, path: str) -> Iterator[BranchRow]:
        """A page at a time, so that the caller may save rows meanwhile."""
        after, end = f"{sort_key(path)}\x01", f"{sort_key(path)}\x02"
        query = f"SELECT key, row FROM {self._table} WHERE run = ? AND key > ? AND key < ? ORDER BY key LIMIT 1000"
        while page := self._db.execute(query, (self.runs, after, end)).fetchall():
            yield from (_decode(row) for _, row in page)
            after = page[-1][0]

    def _load(self, path: str) -> BranchRow:
        query = f"SELECT row FROM {self._table} WHERE run = ? AND key = ?"
        found = self._db.execute(query, (self.runs, sort_key(path))).fetchone()
        return _decode(found[0]) if found else BranchRow(path)

    def _save(self, row: BranchRow) -> None:
        self._db.execute(f"REPLACE INTO {self._table} VALUES (?, ?, ?)", (self.runs, sort_key(row.path), _encode(row)))

    def _save_open(self) -> None:
        while self._open:
            self._save(self._open.popitem()[1])
