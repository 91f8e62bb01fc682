"""Folds one run's events into the tree of branches that replay reads.

A completed leaf keeps its outcome and drops its effects. So memory grows with the results and the work in flight,
and not with the length of the log.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ....topology.specs import traits_of
from ....topology.values import NULL
from ..effect_names import effect_name
from ..events import (
    AgentCalled,
    AgentFinished,
    AgentStarted,
    ApprovalRequested,
    Discarded,
    EffectCancelled,
    Emitted,
    EntityAsked,
    Event,
    FannedOut,
    HandedOff,
    ItemFinished,
    MessageAwaited,
    MessageSent,
    ModelCalled,
    ModelReplied,
    StateSet,
    StepFinished,
    StepStarted,
    TimerStarted,
    TimerStopped,
    ToolCalled,
    ToolReturned,
)
from ..failure import TOO_MANY_FAILURES
from . import outcomes
from .branch import TOOL, Announcement, Branch, Outcome

_WAITS = (MessageAwaited, TimerStarted, TimerStopped, EntityAsked)


class Branches(dict[str, Branch]):
    """Every branch of a run, by path."""

    def __init__(self) -> None:
        self.root: Branch | None = None
        self.has_unused_outputs = False
        self.orphans: list[str] = []
        """The paths of branches that were removed while open. The run's record must end their waits."""
        self.announced: dict[str, Announcement] = {}
        """By agent, the last `departed`. It counts for each branch of that agent, since they all run the same code."""
        self.told: list[tuple[str, str, Announcement]] = []
        """The path and the agent of each branch that has started under an announcement."""
        self.may_guess: set[str] = set()

    def start(self, event: AgentStarted) -> None:
        branch = self.get(event.branch)
        if branch is None:
            branch = self._add(Branch(event.branch, event.agent, event.type, traits_of(event.type), event.index))
            if event.call or event.after:
                branch.call_id, branch.after = event.call, event.after
            return
        keeps_task = branch.traits.remote and branch.abandoned_task is None
        self._void_the_cause(branch)
        if branch.status != "failed" and branch.error:
            branch.failures = 0
        branch.status, branch.attempt, branch.uncaught, branch.unseen = "open", event.attempt, (), ()
        branch.outcome = branch.call_result = None
        if branch.notes:
            branch.notes.deadline = None
        if branch.traits.remote:
            branch.effects = {n: effect for n, effect in branch.effects.items() if type(effect) is not StepStarted}
        # A remote agent skips its inherited effects, so a new task gets new ordinals, and from those a new message id.
        if not keeps_task:
            branch.inherited = max(branch.effects, default=-1) + 1
        if branch.name in self.announced:
            branch.open_notes().announced = self.announced[branch.name]
            self.told.append((branch.path, branch.name, self.announced[branch.name]))
        if branch.name in self.may_guess:
            branch.open_notes().may_guess = True
        _drop_unused_wakes(branch)

    def forget_announcements(self) -> None:
        """An error allows a takeover only by the resumption that follows it. That one may have had the old code."""
        while self.told:
            path, agent, announcement = self.told.pop()
            if self.announced.get(agent) == announcement:
                del self.announced[agent]
            if (branch := self.get(path)) and branch.notes:
                branch.notes.announced = None

    def finish(self, event: AgentFinished) -> None:
        branch = self[event.branch]
        branch.status, branch.ended_at = event.status, event.seq
        if event.status == "completed":
            for path in event.stale:
                self._remove(branch, self[path])
            branch.outcome = outcomes.completed(branch, event)
            if branch.traits.leaf:
                if self.has_unused_outputs and self._drops_outputs(event.branch.rpartition("/")[0]):
                    branch.outcome = replace(branch.outcome, output=NULL)
                branch.effects = {}
                if branch.notes:
                    branch.notes.starts, branch.notes.times, branch.notes.wakes = {}, {}, []
                for child in list(branch.children.values()) if branch.children else ():
                    if taken := list(child.messages_taken()):
                        branch.open_notes().taken_inside += taken
                    self._remove(branch, child)
            return
        if event.status == "failed":
            branch.failures += 1
            branch.uncaught, branch.unseen, branch.final = event.uncaught, event.unseen, event.final
            if event.departed is not None:
                self.announced[branch.name] = Announcement(event.departed, event.seq)
            if event.ambiguous:
                self.may_guess.add(branch.name)
            branch.outcome = Outcome(error=event.error)
        else:
            branch.outcome = outcomes.cancelled(branch)
        # A wait ends with its attempt. The next attempt logs a new one.
        for ordinal in [n for n, effect in branch.effects.items() if type(effect) in _WAITS]:
            del branch.effects[ordinal]

    def drop_item(self, event: ItemFinished) -> None:
        """Forget an item of a streaming map, but for the messages that it took from outside."""
        if item := self.get(event.child):
            parent, inside = self[event.branch], f"{event.branch}/"
            if item.notes or item.children:
                parent.open_notes().taken_inside += (
                    m for m in item.messages_taken() if not m.branch.startswith(inside)
                )
            self._remove(parent, item)

    def adopt(self, parent: Branch, children: Iterable[Branch]) -> None:
        """Take over branches of another fold, with all that is inside them."""
        for child in children:
            self[child.path] = parent.mutable_children()[child.path] = child
            self.adopt(child, list(child.children.values()))

    def cancel(self, event: EffectCancelled) -> MessageSent | None:
        """Gives the message that a cancelled wait had been given, which the function has not seen."""
        branch = self[event.branch]
        notes = branch.open_notes()
        notes.cancelled[event.ordinal] = event.seq
        if message := notes.taken.pop(event.ordinal, None):
            branch.effects[event.ordinal] = MessageAwaited(run=event.run, branch=event.branch, ordinal=event.ordinal)
        return message

    def discard(self, event: Discarded) -> list[MessageSent]:
        """Gives the messages that were taken in the discarded part."""
        branch, messages = self[event.branch], list[MessageSent]()
        notes = branch.open_notes()
        for ordinal in event.ordinals:
            notes.discards[ordinal] = notes.discards.get(ordinal, 0) + 1
            notes.voided.pop(ordinal, None)
            notes.cancelled.pop(ordinal, None)
            messages += filter(None, [notes.taken.pop(ordinal, None)])
        if kept := [ordinal for ordinal in event.ordinals if ordinal in branch.effects]:
            children = list(branch.children.values())
            taken = [list(child.messages_taken()) for child in children]
            self._truncate(branch, min(kept))
            messages += (
                each for child, own in zip(children, taken, strict=True) if child.path not in self for each in own
            )
            _drop_unused_wakes(branch)
        return messages

    def use_tool(self, event: ToolCalled | ToolReturned | ApprovalRequested) -> None:
        branch = self.get(event.branch) or self._add(
            Branch(event.branch, event.tool, TOOL, traits_of(TOOL), event.index)
        )
        branch.call_id = event.id
        if not isinstance(event, ToolReturned):
            branch.status, branch.call_result, branch.intent = "open", None, event
            return
        branch.call_result = outcomes.call_result(branch, event)
        if branch.is_tool:
            branch.status = "cancelled" if event.status == "cancelled" else "completed"

    def put(self, path: str, ordinal: int, event: Event) -> None:
        """Record an effect. If it replaces a different one, the later effects go too, since they depended on that."""
        branch = self[path]
        answers = type(event) is ModelReplied and type(branch.effects.get(ordinal)) is ModelCalled
        if not answers and ordinal in branch.effects and (old := branch.effect(ordinal)) is not None:
            if effect_name(old) != effect_name(event) and not branch.traits.positional:
                self._truncate(branch, ordinal)
            elif isinstance(old, AgentCalled) and old.child in self:
                self._remove(branch, self[old.child])  # It is called again, with another input.
            elif type(old) is StateSet:
                event = replace(event, seq=old.seq)  # Its `Ack` keeps its place among the function's results.
        branch.effects[ordinal] = event.seq if type(event) is Emitted else event
        if type(event) is FannedOut:
            branch.tolerant, branch.width = event.tolerant, event.count
            self.has_unused_outputs |= not event.collect

    def note_time(self, event: Event) -> None:
        """For an event of release 0.1.0. See `Unordered`."""
        is_end, ordinal = type(event) is AgentFinished, getattr(event, "ordinal", None)
        branch = self.get(event.branch.rpartition("/")[0] if is_end else event.branch)
        if branch is None or not branch.traits.leaf or branch.traits.converses or branch.traits.remote:
            return
        if is_end or ordinal is not None:
            notes = branch.open_notes()
            notes.times[event.seq] = event.time
            if ordinal is not None:
                notes.starts.setdefault(ordinal, event.seq)

    def holders(self, path: str) -> Iterator[str]:
        """A branch's agent, followed by each agent that handed the conversation down to it."""
        while True:
            yield self[path].name
            parent = self.get(path.rpartition("/")[0])
            if parent is None or parent.handoff_target is not self[path] or not self[path].traits.converses:
                return
            path = parent.path

    def void_failures(self, branch: Branch) -> bool:
        """Void every failure inside a branch, and remove the siblings that saw one. True if there was any."""
        changed: set[int] = set()
        for child in [] if branch.traits.leaf else branch.joined_children():
            if changed and (branch.traits.sequential or changed.intersection(child.after)):
                changed.add(child.index)
                self._remove(branch, child)
            elif self.void_failures(child) or child.status == "failed":
                changed.add(child.index)
                if child.status == "failed":
                    child.status = "void"
        has_changed = bool(branch.stream and branch.stream.void_failures()) or bool(changed)
        if has_changed and branch.status == "completed":
            branch.status = "void"
        return has_changed

    def _drops_outputs(self, path: str) -> bool:
        fan = self[path].effects.get(0) if path else None
        return type(fan) is FannedOut and not fan.collect

    def _void_the_cause(self, branch: Branch) -> None:
        """Make a new attempt redo what failed the last one. Failures that were caught or tolerated are kept."""
        if not branch.traits.leaf and (branch.error or not branch.tolerant):
            for child in branch.children.values():
                if child.status == "failed":
                    child.status = "void"
        if branch.stream and branch.error and branch.error.type == TOO_MANY_FAILURES:
            branch.stream.void_failures()
        for ordinal in {*branch.uncaught, *branch.unseen}:
            effect, notes = branch.effects.get(ordinal), branch.notes
            was_cancelled = notes and ordinal in branch.uncaught and notes.cancelled.pop(ordinal, None)
            callee = self.get(effect.child) if isinstance(effect, AgentCalled | HandedOff) else None
            if callee and callee.status == "failed":
                callee.status = "void"
            elif ordinal in branch.uncaught and not was_cancelled:
                branch.effects.pop(ordinal, None)
                if isinstance(effect, StepStarted | StepFinished | AgentCalled) and not branch.traits.remote:
                    branch.open_notes().voided[ordinal] = effect_name(effect)
                if notes:
                    notes.taken.pop(ordinal, None)
                if callee:
                    self._remove(branch, callee)

    def _add(self, branch: Branch) -> Branch:
        self[branch.path] = branch
        if parent_path := branch.path.rpartition("/")[0]:
            parent = self[parent_path]
            parent.mutable_children()[branch.path] = branch
            if parent.traits.sequential:
                parent.width = len(parent.children)
            if notes := parent.notes:
                discards = notes.discards.get(branch.index if parent.traits.leaf else 0)
                if scope := notes.key_scope + (f"\0{parent_path}\0{discards}" if discards else ""):
                    branch.open_notes().key_scope = scope
        else:
            self.root = branch
        return branch

    def _remove(self, parent: Branch, branch: Branch) -> None:
        for child in list(branch.children.values()):
            self._remove(branch, child)
        if branch.status == "open":
            self.orphans.append(branch.path)
        del parent.mutable_children()[branch.path], self[branch.path]

    def _truncate(self, branch: Branch, count: int) -> None:
        branch.effects = {ordinal: effect for ordinal, effect in branch.effects.items() if ordinal < count}
        branch.inherited = min(branch.inherited, count)
        if branch.traits.leaf or not count:
            effects = branch.in_order()
            kept = {call.id for call in outcomes.calls_in(effects)}
            kept.update(effect.child for effect in effects if isinstance(effect, AgentCalled | HandedOff))
            for child in [child for child in branch.children.values() if (child.call_id or child.path) not in kept]:
                self._remove(branch, child)


def _drop_unused_wakes(branch: Branch) -> None:
    """Drop the wakes on which no kept effect or cancel depends, so that a retry does not repeat a fatal timeout."""
    if notes := branch.notes:
        end, last_cancel = max(branch.effects, default=-1) + 1, max(notes.cancelled.values(), default=0)
        notes.wakes = [wake for wake in notes.wakes if wake.effects < end or wake.seq < last_cancel]
        notes.starts = {ordinal: seq for ordinal, seq in notes.starts.items() if ordinal in branch.effects}
