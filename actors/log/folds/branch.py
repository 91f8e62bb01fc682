"""One branch of a run as the log records it, and the values that are read from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypeGuard

from msgspec import Struct

from ....topology.specs import Traits
from ....topology.values import NULL, Json
from ...message import Frozen
from ...ports.remote import RemoteStatus
from .. import events
from ..conversation import Exchange
from ..events import ApprovalRequested, Event, MessageSent, ToolCalled, ToolReturned, Woken
from ..failure import Failure
from ..state import Write
from .stream import Stream, StreamHistory

TOOL = "tool"
"""The `kind` of a tool call's branch."""

BranchStatus: TypeAlias = Literal["open", "completed", "failed", "cancelled", "void"]
"""A `void` branch has ended, but that end no longer counts: it will run again."""


class Outcome(Frozen, frozen=True, gc=False):
    """What a branch gives its parent when it ends. A branch that was stopped has no outcome."""

    output: Json = NULL
    writes: tuple[Write, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    error: Failure | None = None
    returned: ToolReturned | None = None
    """For a tool call, the result that the model gets."""
    no_messages: bool = False
    """For a tool call that has just ended: no agent had a message queued, so its agent need not ask for any."""

    @classmethod
    def combine(cls, parts: Sequence["Outcome"]) -> "Outcome":
        """The writes and the exchanges of all the parts, in order."""
        writes = [write for part in parts for write in part.writes]
        return cls(NULL, tuple(writes), tuple([exchange for part in parts for exchange in part.exchanges]))


def has_taken_effect(event: object) -> TypeGuard[Event]:
    """Whether doing this effect again would repeat something that others can have seen."""
    is_finished_step = isinstance(event, events.StepFinished) and not event.error
    return is_finished_step or isinstance(event, events.AgentCalled | MessageSent)


def returned_by_id(outcomes: Iterable[Outcome | None]) -> dict[str, ToolReturned]:
    return {outcome.returned.id: outcome.returned for outcome in outcomes if outcome and outcome.returned}


class CallEnd(Frozen, frozen=True):
    """A called agent ended at this seq. With `failures`, its `retry` may still give it another attempt."""

    ordinal: int
    seq: int
    failures: int
    outcome: Outcome | None
    """That of a leaf that has completed, which needs no actor to be replayed."""


class Announcement(Frozen, frozen=True):
    """The error at this seq has said that what had finished, from this ordinal on, may run again."""

    ordinal: int
    seq: int

    def covers(self, ordinal: int, seq: int) -> bool:
        return ordinal >= self.ordinal and seq < self.seq


class Unordered(Frozen, frozen=True):
    """Where and when release 0.1.0 logged a function's events, which is all that shows what the function saw."""

    starts: tuple[tuple[int, int], ...]
    """Each effect's ordinal, and the seq of its first event."""
    times: tuple[tuple[int, float], ...]
    """The seq and the time of those events, and of the results."""
    call_ends: tuple[int, ...]


class Notes(Frozen, frozen=True):
    """What replay needs to know of a branch besides its effects. Most branches have none of it."""

    call_ends: tuple[CallEnd, ...] = ()
    cancelled: tuple[tuple[int, int], ...] = ()
    """The ordinal of each effect that the function has cancelled, with the seq of that event."""
    wakes: tuple[Woken, ...] = ()
    patches: tuple[str, ...] = ()
    voided: tuple[tuple[int, str], ...] = ()
    """The ordinals and names of the steps and calls that were voided. Other work must not get their keys."""
    discards: tuple[tuple[int, int], ...] = ()
    """How often the effect at an ordinal has been discarded. That count is part of its idempotency key."""
    key_scope: str = ""
    """Also part of each key. It tells this branch from a discarded one that had the same path."""
    announced: Announcement | None = None
    """The last error that was about this agent's code."""
    may_guess: bool = False
    unordered: Unordered | None = None
    deadline: float | None = None
    """When the attempt's `timeout` ends, if the run has slept during it."""


NO_NOTES = Notes()


class OpenNotes(Struct, eq=False):
    """The fold's mutable form of `Notes`, and the messages that the branch has taken."""

    cancelled: dict[int, int] = {}
    wakes: list[Woken] = []
    patches: list[str] = []
    voided: dict[int, str] = {}
    discards: dict[int, int] = {}
    key_scope: str = ""
    announced: Announcement | None = None
    may_guess: bool = False
    deadline: float | None = None
    starts: dict[int, int] = {}
    times: dict[int, float] = {}
    taken: dict[int, MessageSent] = {}
    """By ordinal."""
    taken_inside: list[MessageSent] = []
    """What its children had taken, once they are no longer kept."""
    stream: Stream | None = None


class BranchHistory(Frozen, frozen=True, gc=False):
    """What an agent needs in order to replay its branch."""

    status: BranchStatus = "open"
    effects: tuple[Event | None, ...] = ()
    """By ordinal, with None where an effect must be done again."""
    inherited: int = 0
    """How many of the effects come from earlier attempts. Changed code may depart from those."""
    failures: int = 0
    """How many attempts have failed, which counts against `retry`."""
    outcome: Outcome | None = None
    final: bool = False
    """Whether there can be no new attempt, because its parent has completed or has been given its failure."""
    failed_calls: tuple[int, ...] = ()
    """The ordinals of the calls whose failure ended the last attempt. They may be given another input."""
    succeeded: tuple[int, ...] = ()
    """The indexes of the children that have completed, in the order in which they did."""
    notes: Notes = NO_NOTES
    worked_at: int = 0
    """For a map that is being tried again, the seq at which work last finished inside it, or 0."""
    stream: StreamHistory | None = None


class CallHistory(Frozen, frozen=True):
    """What a tool call needs in order to replay its branch."""

    outcome: Outcome | None = None
    intent: ToolCalled | ApprovalRequested | None = None
    """The last event before its result, which holds its arguments."""
    effects: tuple[Event | None, ...] = ()
    no_messages: bool = False
    """Set by the session, for `Outcome.no_messages`."""


FRESH = BranchHistory()
_CHILDLESS: Mapping[str, Any] = MappingProxyType({})
_by_index, _by_end = attrgetter("index"), attrgetter("ended_at")


class Branch(Struct, eq=False, gc=False):
    """An agent's activation, or a tool call. Branches form a tree with no cycle, so the collector may skip them."""

    path: str
    name: str
    kind: str
    traits: Traits
    index: int
    effects: dict[int, Event | int] = {}
    """By ordinal. An emit is kept only as its seq, since replay needs to know no more than that it was made."""
    children: "Mapping[str, Branch]" = _CHILDLESS
    status: BranchStatus = "open"
    attempt: int = 1
    failures: int = 0
    inherited: int = 0
    outcome: Outcome | None = None
    uncaught: tuple[int, ...] = ()
    unseen: tuple[int, ...] = ()
    ended_at: int = 0
    final: bool = False
    notes: OpenNotes | None = None
    # Of a parent.
    tolerant: bool = False
    width: int = 0
    # Of a graph's node.
    after: tuple[int, ...] = ()
    # Of a tool or an agent that a model has called.
    call_id: str | None = None
    intent: ToolCalled | ApprovalRequested | None = None
    call_result: Outcome | None = None

    @property
    def is_tool(self) -> bool:
        return self.kind == TOOL

    @property
    def stream(self) -> Stream | None:
        return self.notes.stream if self.notes else None

    @property
    def error(self) -> Failure | None:
        return self.outcome.error if self.outcome else None

    @property
    def handoff_target(self) -> "Branch | None":
        last = self.effects[max(self.effects)] if self.traits.converses and self.effects else None
        return self.children.get(last.child) if isinstance(last, events.HandedOff) else None

    @property
    def abandoned_task(self) -> RemoteStatus | None:
        """The last known status of the remote task that this branch's attempt has ended without.

        An attempt that failed on a request has only lost contact with its task, so the next attempt continues it.
        """
        if not self.traits.remote or self.status == "open" or self.uncaught:
            return None
        steps = [e for e in self.in_order() if isinstance(e, events.StepFinished) and e.ordinal >= self.inherited]
        return next((RemoteStatus.decode(step.output_json) for step in reversed(steps) if not step.error), None)

    def effect(self, ordinal: int) -> Event | None:
        found = self.effects.get(ordinal)
        return events.Emitted(seq=found, run=None, branch="", data_json=NULL) if isinstance(found, int) else found

    def mutable_children(self) -> "dict[str, Branch]":
        """Most branches never have a child, so the dictionary is created on first use."""
        if not isinstance(self.children, dict):
            self.children = {}
        return self.children

    def history(self) -> BranchHistory:
        if self.status == "open" and not self.effects and not self.failures and self.notes is None:
            return FRESH
        if self.status == "completed" and self.traits.leaf:
            return BranchHistory(self.status, outcome=self.outcome)
        void = [path for path, child in self.children.items() if child.status == "void"]
        calls = (effect for effect in self.effects.values() if isinstance(effect, events.AgentCalled)) if void else ()
        succeeded = sorted((c for c in self.children.values() if c.status == "completed"), key=_by_end)
        return BranchHistory(
            self.status,
            self._by_ordinal(),
            self.inherited,
            self.failures,
            self.outcome,
            self.final and self.status == "failed",
            failed_calls=tuple(call.ordinal for call in calls if call.child in void),
            succeeded=tuple(map(_by_index, succeeded)),
            notes=self._frozen_notes(),
            worked_at=self._worked_at() if self.traits.per_item and self.inherited else 0,
            stream=self.stream.history(len(self.children)) if self.stream else None,
        )

    def open_notes(self) -> OpenNotes:
        if self.notes is None:
            self.notes = OpenNotes()
        return self.notes

    def messages_taken(self) -> Iterator[MessageSent]:
        """The messages that this branch and those inside it have taken."""
        if self.notes:
            yield from (*self.notes.taken.values(), *self.notes.taken_inside)
        for child in self.children.values():
            yield from child.messages_taken()

    def call_history(self, *, no_messages: bool = False) -> CallHistory:
        return CallHistory(self.call_result, self.intent, self._by_ordinal() if self.is_tool else (), no_messages)

    def in_order(self, count: int | None = None) -> list[Event]:
        """The first `count` effects, without the emits."""
        effects = (self.effects[ordinal] for ordinal in sorted(self.effects) if count is None or ordinal < count)
        return [effect for effect in effects if not isinstance(effect, int)]

    def joined_children(self) -> list["Branch"]:
        """The children in declared order, without those that lost a `first` or a quorum."""
        joined = self.effects.get(1)
        winners = set(joined.winners) if isinstance(joined, events.Joined) else None
        return sorted((c for c in self.children.values() if winners is None or c.index in winners), key=_by_index)

    def unfinished(self) -> Iterator["Branch"]:
        """The descendants that are open or still owe a model a result, each after its own descendants."""
        for child in self.children.values():
            if child.status == "open":
                yield from child.unfinished()
            if child.status == "open" or (child.call_id and not child.call_result):
                yield child

    def has_failures(self) -> bool:
        """Whether `retry_failed` has anything to redo. A failed call that a leaf agent has handled does not count."""
        if self.status == "failed" or (self.stream and self.stream.can_retry):
            return True
        return not self.traits.leaf and any(child.has_failures() for child in self.joined_children())

    def _worked_at(self) -> int:
        seqs = [effect.seq for effect in self.effects.values() if has_taken_effect(effect)]
        seqs += [self.ended_at] if self.status == "completed" else []
        seqs += [self.intent.seq] if isinstance(self.intent, ToolCalled) else []
        seqs += [self.stream.worked_at] if self.stream else []
        return max([*seqs, *(child._worked_at() for child in self.children.values())], default=0)

    def _frozen_notes(self) -> Notes:
        ends = tuple(
            CallEnd(
                child.index,
                child.ended_at,
                0 if child.final or not child.error else child.failures,
                child.outcome if child.traits.leaf and child.status == "completed" else None,
            )
            for child in (self.children.values() if self.traits.leaf else ())
            if child.status in ("completed", "failed")
        )
        if (notes := self.notes) is None:
            return Notes(ends) if ends else NO_NOTES
        return Notes(
            ends,
            tuple(notes.cancelled.items()),
            tuple(notes.wakes),
            tuple(notes.patches),
            tuple(notes.voided.items()),
            tuple(notes.discards.items()),
            notes.key_scope,
            notes.announced,
            notes.may_guess,
            Unordered(tuple(notes.starts.items()), tuple(notes.times.items()), tuple(end.seq for end in ends))
            if notes.starts
            else None,
            notes.deadline,
        )

    def _by_ordinal(self) -> tuple[Event | None, ...]:
        return tuple(map(self.effect, range(max(self.effects) + 1))) if self.effects else ()
