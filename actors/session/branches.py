"""The fold of one run's events into a tree of branches: what replay reads. Pure, with no actor.

A branch that has completed keeps its outcome and drops its effects, so memory follows the results and the work in
flight, not the length of the log.
"""

from collections.abc import Iterator
from operator import attrgetter

from ..conversation import Exchange, exchange_of
from ..events import (
    AgentFinished,
    AgentStarted,
    ApprovalRequested,
    Event,
    FannedOut,
    MessageAwaited,
    ModelReplied,
    Prompted,
    StateSet,
    ToolCalled,
    ToolReturned,
    effect_name,
)
from ..failure import Failure
from ..model import ToolCall
from ..scene import Outcome, returned_by_id
from ..state import Write
from .messages import BranchStatus, Past

_FRESH = Past()
_NOTHING = Outcome()
_by_index = attrgetter("index")


class Branch:
    """An agent's activation, or a tool call. A `void` one has ended, but is to be done again."""

    status: BranchStatus = "open"
    attempt = 1
    failures = 0
    inherited = 0
    tolerant = False
    outcome: Outcome | None = None
    uncaught: tuple[int, ...] = ()
    call_id = ""
    called = False
    asked = False

    def __init__(self, path: str, name: str, kind: str, index: int) -> None:
        self.path = path
        self.name = name
        self.kind = kind
        self.index = index
        self.effects: dict[int, Event] = {}
        self.children: dict[str, Branch] = {}

    @property
    def error(self) -> Failure | None:
        return self.outcome.error if self.outcome else None

    def past(self) -> Past:
        if self.status == "open" and not self.effects and not self.failures and self.kind != "tool":
            return _FRESH
        effects = tuple(map(self.effects.get, range(max(self.effects) + 1))) if self.effects else ()
        return Past(self.status, effects, self.inherited, self.failures, self.outcome, False, self.called, self.asked)

    def in_order(self) -> list["Branch"]:
        return sorted(self.children.values(), key=_by_index)

    def still_open(self) -> Iterator["Branch"]:
        """The open branches inside this one, children before their parents."""
        for child in self.children.values():
            if child.status == "open":
                yield from child.still_open()
                yield child

    def remembered(self, accepted: tuple[BranchStatus, ...]) -> Iterator[Exchange]:
        """The exchanges of this branch and those inside it, in declared order."""
        if self.status in accepted:
            if self.outcome:
                yield from self.outcome.exchanges
            for child in self.in_order():
                yield from child.remembered(accepted)


class Branches(dict[str, Branch]):
    """Every branch of a run, by path."""

    root: Branch | None = None

    def start(self, event: AgentStarted) -> None:
        branch = self.get(event.branch)
        if branch is None:
            self._add(Branch(event.branch, event.agent, event.type, event.index))
            return
        # A new attempt voids what made the last one fail. A failure that a tolerant join had caught stands.
        if branch.error or not branch.tolerant:
            for child in branch.children.values():
                if child.status == "failed":
                    child.status = "void"
        for ordinal in branch.uncaught:
            branch.effects.pop(ordinal, None)
        if branch.status != "failed" and branch.error:
            branch.failures = 0
        branch.status, branch.attempt, branch.outcome, branch.uncaught = "open", event.attempt, None, ()
        branch.inherited = max(branch.effects, default=-1) + 1

    def finish(self, event: AgentFinished) -> None:
        branch = self[event.branch]
        branch.status = event.status
        if event.status == "completed":
            if branch.kind in ("function", "llm"):
                branch.outcome = self._outcome(branch, self._effects(branch, event.effects), event)
                branch.effects = {}
                for child in list(branch.children.values()):
                    self._forget(branch, child)
            else:
                branch.outcome = _NOTHING
            return
        if event.status == "failed":
            branch.failures += 1
            branch.uncaught = event.uncaught
            branch.outcome = Outcome(error=event.error)
        else:
            branch.outcome = Outcome(exchanges=self._exchanges(branch, self._effects(branch, None)))
        # A wait ends with its attempt. The next one asks anew.
        for ordinal in [ordinal for ordinal, effect in branch.effects.items() if isinstance(effect, MessageAwaited)]:
            del branch.effects[ordinal]

    def use_tool(self, event: ToolCalled | ToolReturned | ApprovalRequested) -> None:
        branch = self.get(event.branch) or self._add(Branch(event.branch, event.tool, "tool", event.index))
        branch.call_id = event.id
        if isinstance(event, ToolReturned):
            branch.status = "cancelled" if event.status == "cancelled" else "completed"
            writes = self._writes(branch, self._effects(branch, event.effects)) if event.status == "ok" else ()
            branch.outcome = Outcome(writes=writes, returned=event)
        else:
            branch.status, branch.outcome = "open", None
            branch.called |= isinstance(event, ToolCalled)
            branch.asked |= isinstance(event, ApprovalRequested)

    def put(self, path: str, ordinal: int, event: Event) -> None:
        """Record an effect. One that departs from the record there ends the record: the rest followed the old one."""
        branch = self[path]
        old = branch.effects.get(ordinal)
        if old is not None and effect_name(old) != effect_name(event) and branch.kind != "parallel":
            self._truncate(branch, ordinal)
        branch.effects[ordinal] = event
        if type(event) is FannedOut:
            branch.tolerant = event.tolerant

    def void_failures(self, branch: Branch) -> bool:
        """Void every failure inside a branch, and forget the steps and rounds that came after one."""
        changed = False
        for child in branch.in_order():
            if changed and branch.kind in ("sequence", "loop"):
                self._forget(branch, child)
            elif self.void_failures(child) or child.status == "failed":
                changed = True
                if child.status == "failed":
                    child.status = "void"
        if changed and branch.status == "completed":
            branch.status = "void"
        return changed

    def _add(self, branch: Branch) -> Branch:
        self[branch.path] = branch
        if parent := branch.path.rpartition("/")[0]:
            self[parent].children[branch.path] = branch
        else:
            self.root = branch
        return branch

    def _forget(self, parent: Branch, branch: Branch) -> None:
        for child in list(branch.children.values()):
            self._forget(branch, child)
        del parent.children[branch.path], self[branch.path]

    def _truncate(self, branch: Branch, count: int) -> None:
        branch.effects = {ordinal: effect for ordinal, effect in branch.effects.items() if ordinal < count}
        branch.inherited = min(branch.inherited, count)
        if branch.children:
            kept = {call.id for call in _calls(list(branch.effects.values()))}
            for child in [child for child in branch.children.values() if child.call_id not in kept]:
                self._forget(branch, child)

    def _effects(self, branch: Branch, count: int | None) -> list[Event]:
        effects = branch.effects
        return [effects[ordinal] for ordinal in sorted(effects) if count is None or ordinal < count]

    def _outcome(self, branch: Branch, effects: list[Event], event: AgentFinished) -> Outcome:
        writes = self._writes(branch, effects)
        if event.saved_as is not None:
            writes += (Write(event.saved_as, event.output_json, branch.path),)
        return Outcome(event.output_json, writes, self._exchanges(branch, effects))

    def _writes(self, branch: Branch, effects: list[Event]) -> tuple[Write, ...]:
        writes = [Write(e.key, e.value_json, e.branch) for e in effects if type(e) is StateSet]
        if branch.children:
            outcomes = {child.call_id: child.outcome for child in branch.children.values()}
            writes += [write for call in _calls(effects) for write in (outcomes.get(call.id) or _NOTHING).writes]
        return tuple(writes)

    def _exchanges(self, branch: Branch, effects: list[Event]) -> tuple[Exchange, ...]:
        if not effects or not isinstance(effects[0], Prompted) or not effects[0].memory:
            return ()
        outcomes = (child.outcome for child in branch.children.values())
        return (exchange_of(branch.name, effects, returned_by_id(outcomes)),)


def _calls(effects: list[Event]) -> Iterator[ToolCall]:
    for effect in effects:
        if isinstance(effect, ModelReplied):
            yield from (part for part in effect.content if isinstance(part, ToolCall))
