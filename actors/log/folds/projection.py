"""The one reading of the log that every display shares: statuses, work in flight, waits, usage and running time.

`Projection.apply` turns each event into an `Update`. A display counts, lays out or words the updates, and decides no
status itself. The projection is pure, takes amortised O(1) for each event, and forgets a branch once it completes,
or once a streaming map has its item's result.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ....topology.specs import traits_of
from ...message import Frozen
from ...ports.model import ToolCall, Usage
from ...ports.store import Status
from .. import events
from ..result import Wait
from .waits import WaitStart, wait_id, wait_of

Ending: TypeAlias = Literal["completed", "failed", "cancelled", "denied"]
DisplayStatus: TypeAlias = Literal["running", "waiting"] | Ending
ActivityKind: TypeAlias = Literal["model", "tool", "step", "queue", "approval", "message", "time", "answer"]

OPEN = ("running", "waiting")
_NO_CHANGE = {events.Emitted, events.Token, events.ReasoningToken, events.StateSet, events.MessageSent}
_NO_CHANGE |= {events.Woken, events.Patched, events.Unscheduled, events.Trimmed, events.ItemsDelivered}
_BEFORE_A_REQUEST = {events.Prompted, events.AnswerRejected, events.Nudged, events.Truncated, events.Summarized}
_TOOL_ENDINGS: dict[str, Ending] = {"ok": "completed", "cancelled": "cancelled", "denied": "denied"}


class Activity(Frozen, frozen=True, gc=False):
    """Something that a branch does or waits for. The `id` of a wait is that of its `Wait`.

    The log has no event for a permit, so a `queue` lasts from when an agent is ready until its request.
    """

    id: str
    kind: ActivityKind
    branch: str
    label: str
    since: float


class Transition(Frozen, frozen=True, gc=False):
    """A branch's change of status, in the attempt that began at `since`. `kind` is its agent's, or `tool`.

    An agent also waits while one of its tool calls does. A `running` branch stays so while its run is suspended.
    """

    branch: str
    name: str
    kind: str
    before: DisplayStatus | None
    after: DisplayStatus
    since: float


class Update(Frozen, frozen=True, gc=False):
    """What one event changed. Its `time` never goes back, though a clock can, or can be another machine's."""

    time: float
    run_status: Status | None = None
    transitions: tuple[Transition, ...] = ()
    ended: tuple[Activity, ...] = ()
    began: tuple[Activity, ...] = ()
    outcome: Ending | None = None
    """Set if the event ends a run, attempt, request, tool call, step or ask, or an effect is cancelled or refused."""
    usage: Usage | None = None


@dataclass(slots=True)
class _Branch:
    path: str
    name: str = ""
    kind: str = "tool"
    status: DisplayStatus | None = None
    since: float = 0
    activities: dict[str, Activity] = field(default_factory=dict)
    waits: int = 0
    unanswered_calls: int = 0
    answers_call: bool = False
    """Set for an agent that a model has called. It is kept until the `tool_returned` that follows its end."""


class Projection:
    """Takes a session's events in order. `status`, `usage`, `waits` and `seconds` describe the latest run.

    It may start in the middle of a run, and then knows nothing of what was open before.
    """

    def __init__(self) -> None:
        self.status: Status = "idle"
        self.asleep = False
        """Whether the run, which is `running`, only waits for a time or an answer."""
        self.usage = Usage()
        self.reused = 0
        self.waits: dict[str, Wait] = {}
        """By id, oldest first."""
        self.forgotten: Collection[str] = ()
        """The failed and cancelled branches that went with the last item of a streaming map."""
        self._branches: dict[str, _Branch] = {}
        self._streams: set[str] = set()
        self._unsuccessful: dict[str, set[str]] = {}
        """By the path of a streaming map's item, the branches in it that have failed or been cancelled."""
        self._in_flight: dict[str, Activity] = {}
        """The open activities but the waits, which outlast a suspension."""
        self._suspended: list[Activity] = []
        self._time = self._running_since = self._seconds = 0.0
        self._transitions: list[Transition] = []
        self._ended: list[Activity] = []
        self._began: list[Activity] = []

    def seconds(self, now: float) -> float:
        """The run's running time at the time of day `now`, without the time for which it was stopped or asleep."""
        is_counted = self.status == "running" and not self.asleep
        return self._seconds + (max(0, now - self._running_since) if is_counted else 0)

    def apply(self, event: events.Event) -> Update:
        # A crash is logged only when the run is next touched, which may be days later. It dates from the last work.
        if not (type(event) is events.RunSuspended and event.error and event.error.type == "CutOff"):
            self._time = max(self._time, event.time)
        if type(event) in _NO_CHANGE:
            return Update(self._time)
        if type(event) is events.RunSlept:
            self.status, self.asleep, self._seconds = "running", True, event.seconds
            return Update(self._time)
        self._transitions, self._ended, self._began = [], [], []
        if event.branch:
            branch = self._branch(event.branch)
            outcome = self._apply_to_branch(branch, event)
            if branch.status == "completed" and not branch.answers_call:
                del self._branches[branch.path]
        else:
            outcome = self._apply_to_run(event)
        if usage := getattr(event, "usage", None):
            self.usage += usage
            self.reused += getattr(event, "reused", 0) > 0
        run_status = None if event.branch else self.status
        changes = tuple(self._transitions), tuple(self._ended), tuple(self._began)
        return Update(self._time, run_status, *changes, outcome, usage)

    def _apply_to_run(self, event: events.Event) -> Ending | None:
        self.asleep = False
        if isinstance(event, events.RunSuspended | events.RunFinished):
            self.status, self._seconds = event.status, event.seconds
            self._suspended += self._in_flight.values()
            ending = event.status if isinstance(event, events.RunFinished) else None
            stopped: list[Activity | Wait] = [*self._in_flight.values(), *(self.waits.values() if ending else ())]
            for each in stopped:
                self._end(self._branch(each.branch), each.id)
            return ending
        if isinstance(event, events.RunStarted):
            self.usage, self.reused, self._seconds, self._branches = Usage(), 0, 0, {}
            self._streams, self._unsuccessful = set(), {}
            self.waits, self._in_flight = {}, {}  # The end of the run before may have been trimmed away unread.
        self.status, self._running_since = "running", event.time
        while self._suspended:
            if branch := self._branches.get(self._suspended.pop().branch):
                self._queue_if_ready(branch)
        return None

    def _apply_to_branch(self, branch: _Branch, event: events.Event) -> Ending | None:
        path = branch.path
        match event:
            case events.AgentStarted():
                branch.name, branch.kind, branch.answers_call = event.agent, event.type, bool(event.call)
                if branch.status is None and event.attempt > 1:
                    branch.status = "completed"  # It was forgotten, and `retry_failed` reopens it.
                if branch.status:
                    self._queue_if_ready(branch)
                self._open(branch)
            case events.AgentFinished():
                self._close(branch, event.status)
                return event.status
            case events.ItemFinished():
                self.forgotten = self._unsuccessful.pop(event.child, ())
                for inside in self.forgotten:
                    self._branches.pop(inside, None)
            case events.ItemsRead():
                self._streams.add(path)
            case events.ItemRetried():
                for earlier in (events.decode_event(bytes(line)) for line in event.history):
                    if isinstance(earlier, events.AgentFinished):
                        self._remember(earlier)
            case events.StepStarted():
                self._begin(branch, f"{path}:{event.ordinal}", "step", event.name)
            case events.StepFinished():
                self._end(branch, f"{path}:{event.ordinal}")
                return "failed" if event.error else "completed"
            case events.ModelCalled():
                self._end(branch, f"{path}:queue")
                self._begin(branch, f"{path}:model", "model", event.model)
            case events.ModelReplied():
                self._end(branch, f"{path}:queue")  # A reply that is reused, or that a hook gave, had no request.
                self._end(branch, f"{path}:model")
                branch.unanswered_calls = sum(isinstance(part, ToolCall) for part in event.content)
                return "completed"
            case events.ModelFailed():
                self._end(branch, f"{path}:model")
                if event.retrying:
                    self._begin(branch, f"{path}:queue", "queue", "backing off")
                return "cancelled" if event.error.type == "Cancelled" else "failed"
            case _ if type(event) in _BEFORE_A_REQUEST:
                self._end(branch, f"{path}:model")
                self._begin(branch, f"{path}:queue", "queue", "queued")
            case events.HandedOff():
                self._end(branch, f"{path}:queue")
            case events.ToolCalled():
                branch.name = event.tool
                self._open(branch)
                self._begin(branch, f"{path}:tool", "tool", event.tool)
            case events.ToolReturned():
                return self._return_to_model(branch, event)
            case events.ApprovalRequested():
                branch.name = event.tool
                self._open(branch)
                self._wait(branch, event, event.tool if event.client else "approval")
            case events.MessageAwaited():
                self._wait(branch, event, "message")
            case events.TimerStarted():
                self._wait(branch, event, "sleep" if event.sleep else "deadline")
            case events.EntityAsked():
                self._wait(branch, event, f"{event.entity}/{event.key}")
            case events.ApprovalDecided() | events.MessageReceived() | events.TimerFired() | events.TimerStopped():
                self._end(branch, wait_id(event))
            case events.EntityAnswered():
                self._end(branch, wait_id(event))
                return "completed" if event.outcome == "answered" else "failed"
            case events.EntityTold() if event.error:
                return "failed"
            case events.EffectCancelled():  # A called agent logs its own end.
                self._end(branch, f"{path}:{event.ordinal}")
                return "cancelled"
            case events.Discarded():
                for ordinal in event.ordinals:
                    self._end(branch, f"{path}:{ordinal}")
        return None

    def _return_to_model(self, branch: _Branch, event: events.ToolReturned) -> Ending:
        ending = _TOOL_ENDINGS.get(event.status, "failed")
        if branch.kind == "tool":
            branch.name = event.tool
            self._close(branch, ending)
        if ending != "cancelled":  # A cancelled call is answered again, if its agent gets another attempt.
            branch.answers_call = False
            (caller := self._caller(branch)).unanswered_calls -= 1
            self._queue_if_ready(caller)
        return ending

    def _branch(self, path: str) -> _Branch:
        return self._branches.get(path) or self._branches.setdefault(path, _Branch(path))

    def _caller(self, branch: _Branch) -> _Branch:
        return self._branches.get(branch.path.rpartition("/")[0]) or _Branch("")

    def _queue_if_ready(self, branch: _Branch) -> None:
        if traits_of(branch.kind).converses and branch.unanswered_calls <= 0:
            self._begin(branch, f"{branch.path}:queue", "queue", "queued")

    def _open(self, branch: _Branch) -> None:
        if branch.status not in OPEN:
            branch.since = self._time
            self._set_status(branch, "running")

    def _close(self, branch: _Branch, ending: Ending) -> None:
        self._set_status(branch, ending)
        if ending != "completed" and self._streams:
            self._note_unsuccessful(branch.path)
        for id in list(branch.activities):
            self._end(branch, id)

    def _remember(self, end: events.AgentFinished) -> None:
        """Know again how a branch of an item that is to be retried had ended."""
        self._branches.pop(end.branch, None)
        if end.status != "completed":
            self._branch(end.branch).status = end.status
            self._note_unsuccessful(end.branch)

    def _note_unsuccessful(self, path: str) -> None:
        item = path
        while (parent := item.rpartition("/")[0]) and parent not in self._streams:
            item = parent
        if parent:
            self._unsuccessful.setdefault(item, set()).add(path)

    def _set_status(self, branch: _Branch, status: DisplayStatus) -> None:
        if status != branch.status:
            since = branch.since or self._time
            self._transitions.append(Transition(branch.path, branch.name, branch.kind, branch.status, status, since))
            branch.status = status

    def _wait(self, branch: _Branch, event: WaitStart, label: str) -> None:
        wait = wait_of(event, (self._caller(branch) if branch.kind == "tool" else branch).name)
        self.waits[wait.id] = wait
        self._begin(branch, wait.id, wait.kind, label)

    def _begin(self, branch: _Branch, id: str, kind: ActivityKind, label: str) -> None:
        if id not in branch.activities:
            activity = branch.activities[id] = Activity(id, kind, branch.path, label, self._time)
            self._began.append(activity)
            if id in self.waits:
                self._count_waits(branch, 1)
            else:
                self._in_flight[id] = activity

    def _end(self, branch: _Branch, id: str) -> None:
        if activity := branch.activities.pop(id, None):
            self._ended.append(activity)
            self._in_flight.pop(id, None)
            if self.waits.pop(id, None):
                self._count_waits(branch, -1)

    def _count_waits(self, branch: _Branch, change: int) -> None:
        for each in (branch, self._caller(branch)) if branch.kind == "tool" else (branch,):
            each.waits += change
            if each.status in OPEN:
                self._set_status(each, "waiting" if each.waits > 0 else "running")
