"""The fold of one run's events: its branches, its queued messages, its open waits and its usage."""

from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from ....topology.specs import Agent
from ....topology.topology import Topology
from ...errors import Refused
from ...ports.model import Text, Usage
from ...ports.store import Status
from ..batch import is_batch, runs_batches
from ..conversation import NEVER_RAN, OUTCOME_UNKNOWN, Exchange, with_edit_noted
from ..events import (
    AgentFinished,
    AgentStarted,
    ApprovalDecided,
    ApprovalRequested,
    Discarded,
    Effect,
    EffectCancelled,
    Emitted,
    EntityAnswered,
    EntityAsked,
    Event,
    FannedOut,
    ItemFinished,
    ItemRetried,
    ItemsDelivered,
    ItemsRead,
    MessageAwaited,
    MessageReceived,
    MessageSent,
    ModelFailed,
    ModelReplied,
    Patched,
    RunFinished,
    RunResumed,
    RunSlept,
    RunStarted,
    RunSuspended,
    StepFinished,
    Summarized,
    TimerFired,
    TimerStarted,
    TimerStopped,
    ToEntity,
    ToolCalled,
    ToolReturned,
    Woken,
    decode_event,
)
from ..failure import Failure
from .branch import Branch, OpenNotes
from .branches import Branches
from .outcomes import remembered
from .stream import Stream, StreamHistory
from .waits import SentMessages, Waits, wait_id

_NOT_PLAIN = {MessageAwaited, TimerStarted, TimerFired, TimerStopped}
_PLAIN_EFFECTS = {*Effect.__subclasses__(), StepFinished} - _NOT_PLAIN
"""The events that change nothing but their own branch's record."""
_CUT_SHORT = (Text(f"The call was cancelled while it ran. {OUTCOME_UNKNOWN}"),)


class RunRecord:
    def __init__(self, started: RunStarted) -> None:
        self.started = started
        self.id = str(started.run)
        self.status: Status = "running"
        self.error: Failure | None = None
        self.finished: RunFinished | None = None
        self.usage = Usage()
        self.reuse, self.reused = started.reuse, 0
        self.branches = Branches()
        self.waits = Waits()
        self.sent = SentMessages((each.id, each) for each in (started.message.earlier if started.message else ()))
        self.slept: RunSlept | None = None
        """Set while the run sleeps."""
        self.interruptions = 0
        self.queues: dict[str, deque[MessageSent]] = {}
        self.decisions: dict[str, ApprovalDecided] = {}
        self.requests: dict[str, int] = {}
        """The seq of each message that came with a request id."""
        self.streams = False
        """Whether it has had a streaming map."""
        self._ordered = started.ordered
        self._seconds = 0.0
        self._since = self._latest = started.time

    def apply(self, event: Event) -> None:
        branches = self.branches
        # The most frequent events are matched by exact type, which is much faster than a class pattern.
        if type(event) is Emitted:
            ordinal = event.ordinal or 0
            if branches[event.branch].effects.setdefault(ordinal, event.seq) != event.seq:
                branches.put(event.branch, ordinal, event)
        elif type(event) is AgentStarted:
            branches.start(event)
        elif type(event) is AgentFinished:
            if event.unseen and event.status == "completed" and (notes := branches[event.branch].notes):
                self._requeue(filter(None, [notes.taken.pop(ordinal, None) for ordinal in event.unseen]))
            branches.finish(event)
            if self.waits:
                self.waits.end_all(event.branch)
        elif type(event) in _PLAIN_EFFECTS:
            branches.put(event.branch, event.ordinal, event)  # type: ignore[attr-defined]
        else:
            self._apply_other(event)
        if not self._ordered:
            branches.note_time(event)
        while branches.orphans:
            self.waits.end_all(branches.orphans.pop())
        self._latest = event.time

    def apply_emits(self, events: Sequence[Emitted]) -> None:
        """As `apply` for each. A new effect in an ordered run is only noted by its seq."""
        branches, is_ordered = self.branches, self._ordered
        for event in events:
            if not is_ordered or (ordinal := event.ordinal) in (effects := branches[event.branch].effects):
                self.apply(event)
            else:
                effects[ordinal or 0] = event.seq
        self._latest = events[-1].time

    def _apply_other(self, event: Event) -> None:
        branches = self.branches
        match event:
            case ItemFinished():
                self._stream(event).finish(event)
                branches.drop_item(event)
            case ModelReplied() | Summarized():
                branches.put(event.branch, event.ordinal, event)
                self.usage += event.usage
                self.reused += event.reused > 0
            case ToolCalled():
                branches.use_tool(event)
            case ToolReturned():
                branches.use_tool(event)
                self.waits.end_all(event.branch)
            case RunFinished() | RunSuspended():
                self.status, self.error, self._seconds = event.status, event.error, event.seconds
                self.finished, self.slept = event if isinstance(event, RunFinished) else None, None
                self.interruptions += event.status == "interrupted"
            case RunSlept():
                self.slept, self._seconds = event, event.seconds
                for path, deadline in event.timeouts:
                    branches[path].open_notes().deadline = deadline
            case ModelFailed():
                if event.overflow:
                    branches.put(event.branch, event.ordinal, event)
                self.usage += event.usage
                self.reused += event.reused > 0
            case ApprovalRequested():
                branches.use_tool(event)
                self.decisions.pop(event.id, None)
                self.waits.open(event, self._agent_of(event.branch))
            case ApprovalDecided():
                self.decisions[event.id] = event
                self.waits.end(event.id)
            case MessageSent():
                self.queues.setdefault(event.to, deque()).append(event)
                if event.request_id is not None:
                    self.requests[event.request_id] = event.seq
                if event.ordinal is not None:
                    branches.put(event.branch, event.ordinal, event)
            case MessageAwaited() | TimerStarted():
                branches.put(event.branch, event.ordinal, event)
                self.waits.open(event, self._agent_of(event.branch))
            case TimerFired() | TimerStopped():
                branches.put(event.branch, event.ordinal, event)
                self.waits.end(wait_id(event))
            case ToEntity() | EntityAnswered():
                branches.put(event.branch, event.ordinal, event)
                self.sent.apply(event, self.waits.timed.get(f"{event.branch}:{event.ordinal}"))
                if isinstance(event, EntityAsked):
                    self.waits.open(event, self._agent_of(event.branch))
                elif isinstance(event, EntityAnswered):
                    self.waits.end(wait_id(event))
            case MessageReceived():
                branches.put(event.branch, event.ordinal, event)
                self.waits.end(wait_id(event))
                if event.sent is not None and (sent := self.next_message(event.branch)) and sent.seq == event.sent:
                    branches[event.branch].open_notes().taken[event.ordinal] = self.queues[sent.to].popleft()
            case EffectCancelled():
                self.waits.end(wait_id(event))
                self._requeue(filter(None, [branches.cancel(event)]))
            case Discarded():
                for ordinal in event.ordinals:
                    self.waits.end(f"{event.branch}:{ordinal}")
                self._requeue(branches.discard(event))
            case Woken():
                branches[event.branch].open_notes().wakes.append(event)
            case Patched():
                branches[event.branch].open_notes().patches.append(event.name)
            case RunResumed():
                self._resume(event)
            case ItemsRead():
                self._stream(event).add(event)
                branches[event.branch].tolerant = event.tolerant
            case ItemsDelivered():
                self._stream(event).deliver(event)
            case ItemRetried():
                self._stream(event).retry(event)
                self._restore_item(branches[event.branch], event)

    @property
    def is_released(self) -> bool:
        """Whether it sleeps with no lock."""
        return self.slept is not None and self.slept.released

    def seconds(self, now: float | None = None) -> float:
        """The running time up to `now`, or up to the last event."""
        if self.status != "running" or self.slept:
            return self._seconds
        return self._seconds + max(0, (self._latest if now is None else now) - self._since)

    def next_message(self, path: str) -> MessageSent | None:
        """The oldest message for a branch's agent, or for one that has handed its conversation to this branch."""
        heads = [queue[0] for name in self.branches.holders(path) if (queue := self.queues.get(name))]
        return min(heads, key=attrgetter("seq"), default=None)

    def unread(self) -> tuple[MessageSent, ...]:
        return tuple(sorted((sent for queue in self.queues.values() for sent in queue), key=attrgetter("seq")))

    def remembered(self) -> tuple[Exchange, ...]:
        """What this finished run adds to its agents' conversations.

        As with writes, only completed branches count. But a cancelled run keeps what was said and done until then.
        """
        root = self.branches.root
        if root is None or self.status == "failed":
            return ()
        return tuple(remembered(root, ("completed", "cancelled") if self.status == "cancelled" else ("completed",)))

    def cancellations(self, top: Branch | None, *, inside: bool = False) -> Iterator[Event]:
        """The events that end a branch that is open, or only what is still open `inside` it."""
        branches = [*top.unfinished(), *([] if inside else [top])] if top and (inside or top.status == "open") else []
        for branch in branches:
            if branch.status == "open" and not branch.is_tool:
                yield AgentFinished(run=self.id, branch=branch.path, agent=branch.name, status="cancelled")
            if branch.call_id and not branch.call_result:
                began = not branch.is_tool or isinstance(branch.intent, ToolCalled)
                yield ToolReturned(
                    run=self.id,
                    branch=branch.path,
                    id=branch.call_id,
                    tool=branch.name,
                    index=branch.index,
                    status="cancelled",
                    content=with_edit_noted(branch.intent, _CUT_SHORT) if began else NEVER_RAN,
                )

    def has_failures(self) -> bool:
        return self.branches.root is not None and self.branches.root.has_failures()

    def root_in(self, topology: Topology) -> str:
        """The agent at which the run starts: the topology's root, or an entity's handler."""
        if (message := self.started.message) is None:
            if not topology.root:
                raise Refused(f"the topology {topology.name!r} has only entities, so it has no root to run")
            return topology.root
        if (entity := topology.entities.get(message.entity)) is None:
            raise Refused(f"the topology {topology.name!r} has no entity {message.entity!r}")
        return entity.agent

    def require_fit(self, topology: Topology) -> None:
        """Refuse a topology whose structure could not have made the branches that the log holds."""
        root = self.branches.root
        if is_batch(self.started) and not runs_batches(topology):
            raise Refused(
                "the run is a batch or an evaluation, which goes on only with `tellask resume`, "
                "or with the `evaluate` that began it"
            )
        if root and root.name != (name := self.root_in(topology)):
            raise Refused(f"the run began at the agent {root.name!r}, but this topology's root is {name!r}")
        for branch in self.branches.values():
            if branch.is_tool:
                continue
            spec = topology.agents.get(branch.name)
            if spec is None or spec.kind != branch.kind:
                now = f"makes it a {spec.kind}" if spec else "has no such agent"
                raise Refused(f"the log has the agent {branch.name!r} as a {branch.kind}, but the topology {now}")
            if why := changed_results(branch.effects.get(0), branch.stream, spec):
                raise Refused(f"the map {branch.name!r} {why}")
            declared = spec.children
            if branch.traits.runs_all and branch.status == "completed" and len(declared) != branch.width:
                raise Refused(f"the agent {branch.name!r} has finished, so it cannot gain or lose a child")
            for child in branch.children.values():
                places = declared[child.index : child.index + 1] if branch.traits.positional else declared
                if not branch.traits.leaf and child.name not in places:
                    raise Refused(
                        f"the agent {branch.name!r} no longer fits the log, in which it ran {child.path}; "
                        "put that agent back in its place, or cancel the run"
                    )

    def _resume(self, event: RunResumed) -> None:
        self._ordered |= event.ordered
        self.reuse = self.reuse if event.reuse is None else event.reuse
        self.branches.forget_announcements()
        if root := self.branches.root:
            if event.retry_failed:
                self.branches.void_failures(root)
            # Resuming a failed run resets the root's retries. After a mere interruption, the count continues.
            if self.status == "failed" and root.status == "failed":
                root.status = "void"
        self.status, self.error, self.finished, self._since = "running", None, None, event.time
        self.slept = None

    def _stream(self, event: Event) -> Stream:
        notes = self.branches[event.branch].open_notes()
        if notes.stream is None:
            notes.stream, self.streams = Stream(event.seq), True
        return notes.stream

    def _restore_item(self, parent: Branch, event: ItemRetried) -> None:
        """Fold the item's events apart from the rest, so that its usage and its messages do not count twice."""
        apart, notes = RunRecord(self.started), parent.open_notes()
        top = Branch(parent.path, parent.name, parent.kind, parent.traits, parent.index)
        top.notes = OpenNotes(discards=notes.discards, key_scope=notes.key_scope)
        apart.branches.root = apart.branches[top.path] = top
        apart._ordered = True
        for earlier in map(decode_event, map(bytes, event.history)):
            if isinstance(earlier, EntityAsked) and earlier.repeat:  # The first may be of a stream that was discarded.
                apart.sent[earlier.id] = self.sent[earlier.id]
            apart.apply(earlier)
        apart.branches.forget_announcements()
        apart.branches.void_failures(top)
        self.branches.adopt(parent, top.children.values())

    def _agent_of(self, path: str) -> str:
        return self.branches[path.rpartition("/")[0] if self.branches[path].is_tool else path].name

    def _requeue(self, messages: Iterable[MessageSent]) -> None:
        """Put messages back, so that each queue is still in the order of sending."""
        for message in messages:
            insort(self.queues[message.to], message, key=attrgetter("seq"))


def changed_results(first_effect: object, stream: Stream | StreamHistory | None, spec: Agent) -> str | None:
    """Why a map that has begun cannot go on under this spec, for what it has kept of its items."""
    fan, streams = first_effect if isinstance(first_effect, FannedOut) else None, getattr(spec, "streams", False)
    if (fan and streams) or (stream and not streams):
        return "has begun, so it cannot change whether it has a `source` or a `sink`"
    if stream and stream.isolate != getattr(spec, "isolate", False):
        return "has begun, so it cannot change `isolate`"
    if fan and getattr(spec, "collect", True) and not fan.collect:
        return "has begun with `collect: false`, so it has not kept its results"
    return None
