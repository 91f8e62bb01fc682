"""Counts a run's updates for the live tree. Pure, and O(1) for each event.

Items, rounds and calls of one agent share a row, so the number of rows follows the topology and not the input.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from ....actors.log import events
from ....actors.log.folds.branch import Branch
from ....actors.log.folds.projection import OPEN, Projection, Transition
from ....actors.log.folds.run import RunRecord
from ....actors.log.folds.stream import Stream
from ....actors.ports.model import Usage
from ....topology.specs import Traits, traits_of
from ..event_text import event_detail

PACE_MARKS = 30
MARK_SECONDS = 1.0
MIN_PACE_SECONDS = 0.5


class Pace:
    """A map's items per second, over the last half minute, or over the last thirty items if those took longer."""

    def __init__(self, clock: float) -> None:
        self._count = 0
        self._marks = deque([(clock, 0)], PACE_MARKS)

    def count(self, clock: float) -> None:
        self._count += 1
        if clock - self._marks[-1][0] >= MARK_SECONDS:
            self._marks.append((clock, self._count))

    def rate(self, clock: float) -> float | None:
        since, count = self._marks[0]
        return (self._count - count) / (clock - since) if self._count and clock - since >= MIN_PACE_SECONDS else None


@dataclass(slots=True, eq=False)
class Row:
    """All the branches that have the same path, once its indexes are left out."""

    name: str
    traits: Traits
    parent: "Row | None" = None
    depth: int = -1
    children: dict[str, "Row"] = field(default_factory=dict)
    statuses: Counter[str] = field(default_factory=Counter)
    usage: Usage = field(default_factory=Usage)
    items: int = 0
    """How many items its maps have had in all."""
    items_left: int = 0
    """How many items of its open maps have not ended."""
    earlier: Counter[str] = field(default_factory=Counter)
    """By status, the items that its children's rows do not count: unreadable ones, and those before a checkpoint."""
    is_open_ended: bool = False
    """Whether a source has more items, and has not said how many."""
    pace: Pace | None = None
    busy_seconds: float = 0
    busy_since: float = 0

    @property
    def open(self) -> int:
        return self.statuses["running"] + self.statuses["waiting"]

    def seconds(self, clock: float) -> float:
        """For how long any of its branches has been open."""
        return self.busy_seconds + (max(0, clock - self.busy_since) if self.open else 0)


@dataclass(slots=True)
class _BranchCounts:
    row: Row
    tolerant: bool = False
    items_left: int = 0
    streamed: int = 0
    """How many items its source is expected to have."""

    def expect(self, read: int, total: int | None, *, is_exhausted: bool) -> None:
        more = (read if is_exhausted else max(read, total or 0)) - self.streamed
        self.streamed += more
        self.row.items += more
        self.row.is_open_ended = total is None and not is_exhausted
        self.add_items_left(more)

    def add_items_left(self, count: int) -> None:
        if self.row.traits.per_item:
            self.items_left += count
            self.row.items_left += count


class ProgressCounts:
    """A `clock` is the run's running time, as `Projection.seconds` gives it."""

    def __init__(self) -> None:
        self.projection = Projection()
        self.top = Row("", Traits())
        self._branches: dict[str, _BranchCounts] = {}
        self._causes: dict[str, str] = {}
        """Why each branch failed, for the notice of its retry. Cleared on a resume, since the stop reported them."""
        self._replaying = False

    def rows(self) -> list[Row]:
        """Depth first."""
        rows, stack = [], [self.top]
        while stack:
            rows.append(stack.pop())
            stack += reversed(rows[-1].children.values())
        return rows[1:]

    def start_from(self, run: RunRecord) -> None:
        """Go on from a fold, in place of reading its log. What ran inside finished items is not counted."""
        at: dict[str, Any] = {"run": run.id, "time": run.started.time}
        self.add(run.started)
        agents = [branch for branch in run.branches.values() if not branch.is_tool]
        for each in agents:
            kind: dict[str, Any] = {"agent": each.name, "type": each.kind, "index": each.index}
            self.add(events.AgentStarted(**at, **kind, branch=each.path, attempt=1))
            if isinstance(fan := each.effects.get(0), events.FannedOut):
                self.add(fan)
            if each.stream:
                self._start_stream_from(each, each.stream, at)
        for each in reversed(agents):
            if (status := "failed" if each.status == "void" else each.status) != "open":
                self.add(events.AgentFinished(**at, branch=each.path, agent=each.name, status=status))
        for wait in run.waits.started.values():
            self.add(wait)
        self.add(events.RunSuspended(**at, branch="", status="paused", seconds=run.seconds()))
        if run.status == "running":  # It may be live in another process, which logs no resumption.
            self.add(events.RunResumed(run=run.id, branch="", time=time.time()))
        self.projection.usage, self.projection.reused = run.usage, run.reused

    def _start_stream_from(self, branch: Branch, stream: Stream, at: dict[str, Any]) -> None:
        read: dict[str, Any] = {"first": stream.read, "total": stream.total, "last": stream.exhausted, "items": ()}
        self.add(events.ItemsRead(**at, **read, branch=branch.path, position=stream.position, tolerant=branch.tolerant))
        counts = self._branches[branch.path]
        finished = stream.read - len(stream.unfinished)
        failed = stream.failures + len(stream.to_retry)
        counts.row.earlier.update(completed=finished - failed, failed=failed)
        counts.add_items_left(-finished)

    def add(self, event: events.Event) -> str | None:
        """Count an event. Returns a notice if it shows trouble that the run survives; the report covers the rest."""
        update = self.projection.apply(event)
        if self._replaying or update.run_status == "running":
            # A replay takes time but logs nothing, so the pace restarts at the first event after a resume.
            self._replaying = update.run_status == "running"
            self._causes.clear()
            for row in self.rows():
                row.pace = Pace(self.projection.seconds(event.time)) if row.traits.per_item else None
        for transition in update.transitions:
            self._count(transition, self.projection.seconds(event.time))
        if (branch := self._branches.get(event.branch)) is None:
            return None
        if update.usage:
            branch.row.usage += update.usage
        match event:
            case events.AgentStarted() if cause := self._causes.pop(event.branch, None):
                return f"attempt {event.attempt}, after {cause}"
            case events.AgentFinished() if update.outcome == "failed" and event.error:
                if self._parent(event.branch).tolerant:
                    return f"failed: {event.error.cause}"
                if event.error.branch == event.branch:
                    self._causes[event.branch] = event.error.cause
            case events.ModelReplied(finish="length"):
                return "the reply was cut off by the token limit"
            case events.ModelFailed() if event.overflow or event.retrying:
                return f"{'too long' if event.overflow else 'retrying'}: {event.error.message}"
            case events.Discarded():
                return f"discarded {event_detail(event)}"
            case events.ItemsRead():
                branch.tolerant = event.tolerant
                branch.expect(event.first + len(event.items), event.total, is_exhausted=event.last)
            case events.ItemFinished():
                for path in self.projection.forgotten:
                    self._branches.pop(path, None)
                    self._causes.pop(path, None)
                if event.error and not event.child:
                    branch.row.earlier["failed"] += 1
                    branch.add_items_left(-1)
                    return f"failed: {event.error.cause}"
            case events.FannedOut():
                branch.tolerant = event.tolerant
                if branch.row.traits.per_item:
                    # A new attempt may fan out over other items, which replace those that were left.
                    branch.row.items += event.count - branch.items_left
                    branch.add_items_left(event.count - branch.items_left)
        return None

    def _parent(self, path: str) -> _BranchCounts:
        return self._branches.get(path.rpartition("/")[0]) or _BranchCounts(self.top)

    def _count(self, change: Transition, clock: float) -> None:
        parent = self._parent(change.branch)
        above = parent.row
        if (row := above.children.get(change.name)) is None:
            row = above.children[change.name] = Row(change.name, traits_of(change.kind), above, above.depth + 1)
        # Only `retry_failed` reopens a completed branch, and only for the failures that it tolerated.
        branch = self._branches.setdefault(change.branch, _BranchCounts(row, tolerant=change.before == "completed"))
        opened = (change.after in OPEN) - (change.before in OPEN)
        if opened > 0 and not row.open:
            row.busy_since, row.pace = clock, Pace(clock) if row.traits.per_item else None
        elif opened < 0 and row.open == 1:
            row.busy_seconds = row.seconds(clock)
        row.statuses[change.after] += 1
        row.items_left += opened * branch.items_left
        if change.before:
            counted = row.statuses if row.statuses[change.before] else above.earlier
            counted[change.before] -= 1
            parent.add_items_left(opened)
        if opened < 0 and above.pace:
            above.pace.count(clock)
        if change.after == "completed":
            del self._branches[change.branch]
