"""The fold of one run's events into a tree of branches: what replay reads. Pure, with no actor.

A branch that has completed keeps its outcome and drops its effects, so memory follows the results and the work in
flight, not the length of the log.
"""

from collections.abc import Iterator

from ..agents.activation import Outcome
from . import outcomes
from .branch import LEAVES, Branch
from .events import (
    AgentCalled,
    AgentFinished,
    AgentStarted,
    ApprovalRequested,
    Emitted,
    Event,
    FannedOut,
    HandedOff,
    MessageAwaited,
    ModelCalled,
    ModelReplied,
    StepStarted,
    ToolCalled,
    ToolReturned,
    effect_name,
)


class Branches(dict[str, Branch]):
    """Every branch of a run, by path."""

    root: Branch | None = None

    def __init__(self) -> None:
        self.orphans: list[str] = []
        """Branches that were forgotten while open, whose waits have yet to be ended."""

    def start(self, event: AgentStarted) -> None:
        branch = self.get(event.branch)
        if branch is None:
            branch = self._add(Branch(event.branch, event.agent, event.type, event.index))
            if event.call or event.after:
                branch.call_id, branch.after = event.call, event.after
            return
        keeps_task = branch.kind == "a2a" and branch.given_up is None
        self._void_the_cause(branch)
        if branch.status != "failed" and branch.error:
            branch.failures = 0
        branch.status, branch.attempt, branch.uncaught, branch.unseen = "open", event.attempt, (), ()
        branch.outcome = branch.told = None
        if branch.kind == "a2a":
            branch.effects = {n: effect for n, effect in branch.effects.items() if type(effect) is not StepStarted}
        # An a2a agent begins after what it inherits, so a new task gets new ordinals, and with them a new message id.
        if not keeps_task:
            branch.inherited = max(branch.effects, default=-1) + 1

    def finish(self, event: AgentFinished) -> None:
        branch = self[event.branch]
        branch.status, branch.ended_at = event.status, event.seq
        if event.status == "completed":
            for path in event.stale:
                self._forget(branch, self[path])
            branch.outcome = outcomes.completed(branch, event)
            if branch.kind in LEAVES:
                branch.effects = {}
                for child in list(branch.children.values()) if branch.children else ():
                    self._forget(branch, child)
            return
        if event.status == "failed":
            branch.failures += 1
            branch.uncaught, branch.unseen = event.uncaught, event.unseen
            branch.outcome = Outcome(error=event.error)
        else:
            branch.outcome = outcomes.cancelled(branch)
        # A wait ends with its attempt. The next one asks anew.
        for ordinal in [ordinal for ordinal, effect in branch.effects.items() if isinstance(effect, MessageAwaited)]:
            del branch.effects[ordinal]

    def use_tool(self, event: ToolCalled | ToolReturned | ApprovalRequested) -> None:
        branch = self.get(event.branch) or self._add(Branch(event.branch, event.tool, "tool", event.index))
        branch.call_id = event.id
        if not isinstance(event, ToolReturned):
            branch.status, branch.told, branch.intent = "open", None, event
            return
        branch.told = outcomes.told(branch, event)
        if branch.kind == "tool":
            branch.status = "cancelled" if event.status == "cancelled" else "completed"

    def put(self, path: str, ordinal: int, event: Event) -> None:
        """Record an effect. One that departs from the record there ends the record: the rest followed the old one."""
        branch = self[path]
        old = branch.effect(ordinal) if ordinal in branch.effects else None
        if old is not None and not (type(old) is ModelCalled and type(event) is ModelReplied):
            if effect_name(old) != effect_name(event) and branch.kind != "parallel":
                self._truncate(branch, ordinal)
            elif isinstance(old, AgentCalled) and old.child in self:
                self._forget(branch, self[old.child])  # It is called again, with another input.
        branch.effects[ordinal] = event.seq if type(event) is Emitted else event
        if type(event) is FannedOut:
            branch.tolerant, branch.width = event.tolerant, event.count

    def holders(self, path: str) -> Iterator[str]:
        """A branch's agent, and those that handed the conversation down to it, if it is an llm."""
        while True:
            yield self[path].name
            parent = self.get(path.rpartition("/")[0])
            if parent is None or parent.heir is not self[path] or self[path].kind != "llm":
                return
            path = parent.path

    def void_failures(self, branch: Branch) -> bool:
        """Void every failure inside a branch, and forget the steps, rounds and nodes that came after one."""
        changed: set[int] = set()
        for child in [] if branch.kind in LEAVES else branch.counted():
            if changed and (branch.kind in ("sequence", "loop") or changed.intersection(child.after)):
                self._forget(branch, child)
            elif self.void_failures(child) or child.status == "failed":
                changed.add(child.index)
                if child.status == "failed":
                    child.status = "void"
        if changed and branch.status == "completed":
            branch.status = "void"
        return bool(changed)

    def _void_the_cause(self, branch: Branch) -> None:
        """A new attempt does again what made the last one fail. A failure that was caught or tolerated stands."""
        if branch.kind not in LEAVES and (branch.error or not branch.tolerant):
            for child in branch.children.values():
                if child.status == "failed":
                    child.status = "void"
        for ordinal in {*branch.uncaught, *branch.unseen}:
            effect = branch.effects.get(ordinal)
            callee = self.get(effect.child) if isinstance(effect, AgentCalled | HandedOff) else None
            if callee and callee.status == "failed":
                callee.status = "void"
            elif ordinal in branch.uncaught:
                branch.effects.pop(ordinal, None)
                if callee:
                    self._forget(branch, callee)

    def _add(self, branch: Branch) -> Branch:
        self[branch.path] = branch
        if parent_path := branch.path.rpartition("/")[0]:
            parent = self[parent_path]
            parent.brood()[branch.path] = branch
            if parent.kind == "sequence":
                parent.width = len(parent.children)
        else:
            self.root = branch
        return branch

    def _forget(self, parent: Branch, branch: Branch) -> None:
        for child in list(branch.children.values()):
            self._forget(branch, child)
        if branch.status == "open":
            self.orphans.append(branch.path)
        del parent.brood()[branch.path], self[branch.path]

    def _truncate(self, branch: Branch, count: int) -> None:
        branch.effects = {ordinal: effect for ordinal, effect in branch.effects.items() if ordinal < count}
        branch.inherited = min(branch.inherited, count)
        if branch.kind in LEAVES or not count:
            effects = branch.in_ordinal_order()
            kept = {call.id for call in outcomes.calls_in(effects)}
            kept.update(effect.child for effect in effects if isinstance(effect, AgentCalled | HandedOff))
            for child in [child for child in branch.children.values() if (child.call_id or child.path) not in kept]:
                self._forget(branch, child)
