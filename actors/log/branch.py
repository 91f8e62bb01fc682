"""One branch, as the fold of the log knows it."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from ...topology.values import NULL
from ..agents.activation import Outcome
from ..ports.remote import RemoteStatus
from ..session.messages import BranchHistory, BranchStatus, CallHistory
from .events import AgentCalled, ApprovalRequested, Emitted, Event, HandedOff, Joined, StepFinished, ToolCalled
from .failure import Failure

LEAVES = ("function", "llm", "a2a")
"""The kinds that record their own outcome, and that messages can be sent to."""

_FRESH = BranchHistory()
_CHILDLESS: Mapping[str, Any] = MappingProxyType({})
_by_index, _by_end = attrgetter("index"), attrgetter("ended_at")


class Branch(Struct, eq=False, gc=False):
    """An agent's activation, or a tool call. A `void` one has ended, but is to be done again.

    Branches form a tree, which has no cycle for the collector to look for.
    """

    path: str
    name: str
    kind: str
    index: int
    effects: dict[int, Event | int] = {}
    """Of an emit there is only its seq, since replay needs to know no more than that it was made."""
    children: "Mapping[str, Branch]" = _CHILDLESS
    status: BranchStatus = "open"
    attempt: int = 1
    failures: int = 0
    inherited: int = 0
    outcome: Outcome | None = None
    uncaught: tuple[int, ...] = ()
    unseen: tuple[int, ...] = ()
    ended_at: int = 0
    # Of a parent.
    tolerant: bool = False
    width: int = 0
    # Of a graph's node.
    after: tuple[int, ...] = ()
    # Of a tool or an agent that a model has called.
    call_id: str | None = None
    intent: ToolCalled | ApprovalRequested | None = None
    told: Outcome | None = None

    @property
    def error(self) -> Failure | None:
        return self.outcome.error if self.outcome else None

    @property
    def heir(self) -> "Branch | None":
        """The branch that this one has handed its conversation to."""
        last = self.effects[max(self.effects)] if self.kind == "llm" and self.effects else None
        return self.children.get(last.child) if isinstance(last, HandedOff) else None

    @property
    def given_up(self) -> RemoteStatus | None:
        """The last news of the remote task, if this is an a2a agent whose attempt has ended and let go of one.

        An attempt that failed on a request has only lost touch with its task, and the next goes on with it.
        """
        if self.kind != "a2a" or self.status == "open" or self.uncaught:
            return None
        steps = [e for e in self.in_ordinal_order() if isinstance(e, StepFinished) and e.ordinal >= self.inherited]
        return next((RemoteStatus.decode(step.output_json) for step in reversed(steps) if not step.error), None)

    def effect(self, ordinal: int) -> Event | None:
        found = self.effects.get(ordinal)
        return Emitted(seq=found, run=None, branch="", data_json=NULL) if isinstance(found, int) else found

    def brood(self) -> "dict[str, Branch]":
        """The children, to be changed. Most branches never have any, and so no dictionary for them."""
        if not isinstance(self.children, dict):
            self.children = {}
        return self.children

    def history(self) -> BranchHistory:
        if self.status == "open" and not self.effects and not self.failures:
            return _FRESH
        if self.status == "completed" and self.kind in LEAVES:
            return BranchHistory(self.status, outcome=self.outcome)
        void = [path for path, child in self.children.items() if child.status == "void"]
        calls = (effect for effect in self.effects.values() if isinstance(effect, AgentCalled)) if void else ()
        succeeded = sorted((c for c in self.children.values() if c.status == "completed"), key=_by_end)
        return BranchHistory(
            self.status,
            self._by_ordinal(),
            self.inherited,
            self.failures,
            self.outcome,
            failed_calls=tuple(call.ordinal for call in calls if call.child in void),
            succeeded=tuple(map(_by_index, succeeded)),
        )

    def call_history(self, *, no_mail: bool = False) -> CallHistory:
        return CallHistory(self.told, self.intent, self._by_ordinal() if self.kind == "tool" else (), no_mail)

    def in_ordinal_order(self, count: int | None = None) -> list[Event]:
        """The first `count` effects, without the emits."""
        effects = (self.effects[ordinal] for ordinal in sorted(self.effects) if count is None or ordinal < count)
        return [effect for effect in effects if not isinstance(effect, int)]

    def counted(self) -> list["Branch"]:
        """The children in declared order, without those that lost a `first` or a quorum."""
        joined = self.effects.get(1)
        winners = set(joined.winners) if isinstance(joined, Joined) else None
        return sorted((c for c in self.children.values() if winners is None or c.index in winners), key=_by_index)

    def unfinished(self) -> Iterator["Branch"]:
        """The branches inside this one that are open, or whose model has not been answered. Children come first."""
        for child in self.children.values():
            if child.status == "open":
                yield from child.unfinished()
            if child.status == "open" or (child.call_id and not child.told):
                yield child

    def has_failures(self) -> bool:
        """Whether `retry_failed` would find anything. What a function or a model made of a failed call stands."""
        return self.status == "failed" or (self.kind not in LEAVES and any(c.has_failures() for c in self.counted()))

    def _by_ordinal(self) -> tuple[Event | None, ...]:
        return tuple(map(self.effect, range(max(self.effects) + 1))) if self.effects else ()
