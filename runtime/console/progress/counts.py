"""The fold of a run's events into the counts that its progress shows. Pure, and O(1) for each event.

Items, rounds and calls of one agent share a row, so the rows follow the topology and not the input. A branch is kept
only while it is open, or has failed or been cancelled, since a new attempt then takes that end back.
"""

from collections import deque
from dataclasses import dataclass, field

from ....actors.log import events
from ....actors.ports.model import Usage

PACE_MARKS = 30
MARK_SECONDS = 1.0
MIN_PACE_SECONDS = 0.5


class Pace:
    """Items a second, over the last half minute or, where they are slow, the last thirty of them."""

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
    """All the branches that have one path, once its indexes are left out. `open` includes those that are `waiting`."""

    name: str
    type: str
    children: dict[str, "Row"] = field(default_factory=dict)
    open: int = 0
    waiting: int = 0
    ended: dict[str, int] = field(default_factory=lambda: {"completed": 0, "failed": 0, "cancelled": 0})
    usage: Usage = field(default_factory=Usage)
    items: int = 0
    """How many items its maps have had in all."""
    items_left: int = 0
    """How many items of its open maps have not ended."""
    pace: Pace | None = None
    busy_seconds: float = 0
    busy_since: float = 0

    def seconds(self, clock: float) -> float:
        """For how long any of its branches has been open."""
        return self.busy_seconds + (max(0, clock - self.busy_since) if self.open else 0)


@dataclass(slots=True)
class _Branch:
    row: Row
    parent: "_Branch | None"
    status: str = "open"
    items_left: int = 0
    tolerant: bool = False
    waits: int = 0


class ProgressCounts:
    def __init__(self) -> None:
        self.top = Row("", "")
        self.usage = Usage()
        self.waits: dict[str, dict[int | None, events.ApprovalRequested | events.MessageAwaited]] = {}
        """By branch, oldest first, and then by ordinal, which an approval lacks."""
        self._outside = _Branch(self.top, None)
        self._branches: dict[str, _Branch] = {}
        self._maps: list[Row] = []
        self._origin = 0.0
        self._seconds = 0.0
        self._causes: dict[str, str] = {}
        """Why a branch failed, for the notice of its retry. A person who resumes a failed run has been told."""
        self._replaying = False

    def clock(self, time: float) -> float:
        """The run's running time at a time of day, which leaves out the time for which it was stopped."""
        return time - self._origin

    def see(self, event: events.Event) -> str | None:
        """Count an event, and describe any trouble that the run gets past. What ends the run is left to its report."""
        if self._replaying:
            # Replay logs nothing, so the first event after it is where the new pace begins.
            self._replaying = False
            for row in self._maps:
                row.pace = Pace(self.clock(event.time))
        match event:
            case events.AgentStarted():
                self._open(event, event.agent, event.type, again=event.attempt > 1)
                if cause := self._causes.pop(event.branch, None):
                    return f"attempt {event.attempt}, after {cause}"
            case events.AgentFinished():
                branch = self._end(event, event.status)
                if branch and event.error and event.status == "failed":
                    if branch.parent and branch.parent.tolerant:
                        return f"failed: {event.error.cause}"
                    if event.error.branch == event.branch:
                        self._causes[event.branch] = event.error.cause
            case events.StepStarted() | events.StepFinished() | events.Emitted():
                pass  # These are most of many a log, so they skip the cases below.
            case events.ModelReplied():
                self._spend(event.branch, event.usage)
                return "the reply was cut off by the token limit" if event.finish == "length" else None
            case events.ModelFailed():
                self._spend(event.branch, event.usage)
                if event.overflow:
                    return f"too long: {event.error.message}"
                return f"retrying: {event.error.message}" if event.retrying else None
            case events.Summarized():
                self._spend(event.branch, event.usage)
            case events.ToolCalled():
                self._open(event, event.tool, "tool")
            case events.ToolReturned() if (branch := self._branches.get(event.branch)) and branch.row.type == "tool":
                self._end(event, {"ok": "completed", "cancelled": "cancelled"}.get(event.status, "failed"))
            case events.ApprovalRequested():
                self._open(event, event.tool, "tool")
                self._wait(event, None)
            case events.MessageAwaited():
                self._wait(event, event.ordinal)
            case events.ApprovalDecided():
                self._end_wait(event.branch, None)
            case events.MessageReceived():
                self._end_wait(event.branch, event.ordinal)
            case events.FannedOut() if branch := self._branches.get(event.branch):
                self._fan_out(branch, event)
            case events.RunStarted():
                self._origin = event.time
            case events.RunSuspended() | events.RunFinished():
                self._seconds = event.seconds
            case events.RunResumed():
                self._origin, self._replaying = event.time - self._seconds, True
                for row in self._maps:
                    row.pace = None
                self._causes.clear()
        return None

    def _open(self, event: events.Event, name: str, type: str, *, again: bool = False) -> None:
        known = self._branches.get(event.branch)
        if known and known.status == "open":
            return
        parent = self._branches.get(event.branch.rpartition("/")[0], self._outside)
        if (row := parent.row.children.get(name)) is None:
            row = parent.row.children[name] = Row(name, type)
            if type == "map":
                self._maps.append(row)
        branch = self._branches[event.branch] = _Branch(row, parent)
        if known:
            branch.items_left, branch.tolerant = known.items_left, known.tolerant
            row.items_left += known.items_left
        if again or (known and type == "tool"):
            # Only `retry_failed` reopens a branch that had completed, and only for the failures that it tolerated.
            branch.tolerant |= known is None
            row.ended[known.status if known else "completed"] -= 1
            _add_items_left(parent, 1)
        if not row.open:
            row.busy_since = self.clock(event.time)
            row.pace = Pace(row.busy_since) if type == "map" else None
        row.open += 1

    def _end(self, event: events.Event, status: str) -> _Branch | None:
        branch = self._branches.get(event.branch)
        if branch is None or branch.status != "open":
            return None
        row, clock = branch.row, self.clock(event.time)
        branch.status = status
        if status == "completed" or (status == "failed" and row.type == "tool"):
            del self._branches[event.branch]
        if row.open == 1:
            row.busy_seconds = row.seconds(clock)
        row.open -= 1
        row.ended[status] += 1
        row.items_left -= branch.items_left
        if self.waits.pop(event.branch, None):
            _add_waits(branch, -1)
        if (parent := branch.parent) and parent.row.type == "map":
            _add_items_left(parent, -1)
            if parent.row.pace:
                parent.row.pace.count(clock)
        return branch

    def _fan_out(self, branch: _Branch, event: events.FannedOut) -> None:
        branch.tolerant = event.tolerant
        if branch.row.type == "map":
            # A new attempt may fan out over other items, which replace those that were left.
            branch.row.items += event.count - branch.items_left
            _add_items_left(branch, event.count - branch.items_left)

    def _spend(self, path: str, usage: Usage) -> None:
        self.usage += usage
        if branch := self._branches.get(path):
            branch.row.usage += usage

    def _wait(self, event: events.ApprovalRequested | events.MessageAwaited, ordinal: int | None) -> None:
        if branch := self._branches.get(event.branch):
            _add_waits(branch, event.branch not in self.waits)
            self.waits.setdefault(event.branch, {})[ordinal] = event

    def _end_wait(self, path: str, ordinal: int | None) -> None:
        if (waits := self.waits.get(path)) and waits.pop(ordinal, None) and not waits:
            del self.waits[path]
            _add_waits(self._branches[path], -1)


def _add_waits(branch: _Branch, count: int) -> None:
    """An agent waits for as long as one of its tool calls does."""
    branch.row.waiting += bool(branch.waits + count) - bool(branch.waits)
    branch.waits += count
    if branch.row.type == "tool" and branch.parent:
        _add_waits(branch.parent, count)


def _add_items_left(branch: _Branch, count: int) -> None:
    if branch.row.type == "map":
        branch.items_left += count
        branch.row.items_left += count
