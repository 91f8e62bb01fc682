"""Finds the timing decisions in which two runs differ, and the events that those decisions can have affected.

A timing decision is an outcome that may rightly vary with the schedule: which branches win a join, which message is
received first, whether a timeout expires, or which of its results a function has got when it looks or cancels.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ....actors.errors import StateConflict
from ....actors.log import events
from ....actors.log.events import Event
from ....actors.log.failure import TOO_MANY_FAILURES, Failure
from ....topology.specs import traits_of


class TimingSource(NamedTuple):
    """From the seq `since` on, what `branch` does may depend on timing. An empty `branch` means every branch."""

    branch: str
    since: int


class _Decision(NamedTuple):
    choice: object
    source: TimingSource


class _MessageId(NamedTuple):
    """Identifies a message in the same way under every schedule. A message from outside has an empty branch."""

    branch: str
    ordinal: int | None
    repeat: int


class Timing:
    """The timing decisions in one log. `timed_out_at` is the seq at which a user's own timeout first expired.

    `raced` has the branch and ordinal of each result whose place in the order a function could see. No log says that.
    """

    def __init__(self, log: list[Event], timed_out_at: int | None, raced: Collection[tuple[str, int]] = ()) -> None:
        self._raced = set(raced)
        self._results: dict[str, dict[int, int]] = {}
        """By branch and ordinal, the seq of the last end of each step, call, message and timer, in that order."""
        self._calls: dict[str, events.AgentCalled] = {}
        self._wakes: Counter[tuple[str, int]] = Counter()
        self._read: Counter[str] = Counter()
        self._retries: Counter[str] = Counter()
        self._to_entities: dict[str, TimingSource] = {}
        """By id, where each message to an entity was first sent."""
        self.starts: Counter[str] = Counter()
        self.answers: list[TimingSource] = []
        """Where an entity has answered, which brings in whatever that entity had met."""
        self._log = log
        self.timed_out_at = timed_out_at
        self._choices: dict[object, _Decision] = {}
        """Decisions such as a join's winners. Two runs differ only if both have the key, with different choices."""
        self._incidents: dict[object, _Decision] = {}
        """Timeouts, crashes and limits. Two runs also differ if only one of them has the key."""
        self._started: dict[str, events.AgentStarted] = {}
        self._messages: dict[int, _MessageId] = {}
        self._repeats: Counter[tuple[str, int | None]] = Counter()
        self._taken: dict[_MessageId, events.MessageReceived] = {}
        self._awaited: set[tuple[str, int]] = set()
        self._endings: dict[tuple[str, int, str | None], TimingSource] = {}
        """Attempts that did not complete, by (branch, attempt, branch where the failure began or None if cancelled)."""
        self._uninterrupted: dict[str, bool] = {}
        """For each branch that ended, whether none of its attempts was cancelled or timed out."""
        self._cut_short: set[str] = set()
        """The branches at or under which work may have been stopped, or never begun."""
        for event in log:
            self._add(event)

    def sources(self, other: "Timing") -> list[TimingSource]:
        """The points at which this log made a different timing decision from the other log."""
        found = [own.source for at, own in self._choices.items() if other._choices.get(at, own).choice != own.choice]
        for at, own in self._incidents.items():
            if at not in other._incidents or other._incidents[at].choice != own.choice:
                found.append(own.source)
        if raced := self._raced | other._raced:
            theirs = other._places(raced)
            for at, own in self._places(raced).items():
                if theirs.get(at, own).choice != own.choice:
                    found.append(own.source)
        for message, taken in self._taken.items():
            # A receiver that did not wait, such as an llm agent, could have missed the message under any schedule.
            key = (taken.branch, taken.ordinal)
            if (key in other._awaited or key not in self._awaited) and other._missed(message):
                found.append(TimingSource(taken.branch, taken.seq))
        for id, sent in self._to_entities.items():
            if id not in other._to_entities and other._was_cut_short(sent.branch):
                found.append(sent)
        # If both runs failed, timing decides how far siblings got. A failure in only one run is a real difference.
        own_origins, other_origins = ({origin for _, _, origin in each._endings} for each in (self, other))
        if own_origins - {None} and other_origins - {None} and None in own_origins | other_origins:
            found += [source for ending, source in self._endings.items() if ending not in other._endings]
        return found if self.timed_out_at is None else [*found, TimingSource("", self.timed_out_at)]

    def unaffected(self, sources: list[TimingSource]) -> set[int]:
        """The seqs of the events that cannot depend on any of `sources`, and so must be the same in both runs."""
        due = sorted(sources, key=lambda source: source.since, reverse=True)
        affected, clean = _Affected(self._started), set[int]()
        for event in self._log:
            while due and due[-1].since <= event.seq:
                affected.add(due.pop().branch)
            match event:
                case events.MessageReceived(sent=int(sent)) if sent not in clean:
                    affected.add(event.branch)
                case events.AgentStarted() if event.attempt > 1 and affected.covers(event.branch):
                    affected.add(event.branch)
            if not affected.covers((isinstance(event, events.ItemFinished) and event.child) or event.branch):
                clean.add(event.seq)
        return clean

    def _places(self, raced: set[tuple[str, int]]) -> dict[tuple[str, int], _Decision]:
        """For each result, a hash of the earlier ones. Two results count for each other only if one was raced."""
        places = {}
        for branch, results in self._results.items():
            everything = only_raced = 0
            for ordinal, seq in results.items():
                is_raced = (branch, ordinal) in raced
                places[branch, ordinal] = _Decision(everything if is_raced else only_raced, TimingSource(branch, seq))
                everything += hash(str(ordinal))
                only_raced += hash(str(ordinal)) if is_raced else 0
        return places

    def _add_result(self, branch: str, ordinal: int, seq: int) -> None:
        self._results.setdefault(branch, {}).pop(ordinal, None)
        self._results[branch][ordinal] = seq

    def _missed(self, message: _MessageId) -> bool:
        """Whether timing kept the message from being received. False if its sender simply chose not to send it."""
        if message in self._taken:
            return False
        if not message.branch or self._repeats[message.branch, message.ordinal] > message.repeat:
            return True
        return self._was_cut_short(message.branch)

    def _was_cut_short(self, branch: str) -> bool:
        """Whether something else stopped the branch, or kept it from beginning."""
        return not self._uninterrupted.get(branch) and not self._cut_short.isdisjoint(_lineage(branch))

    def _add(self, event: Event) -> None:
        branch = event.branch
        here = TimingSource(branch, event.seq)
        if isinstance(event, events.EntityTold | events.EntityAsked):
            self._to_entities.setdefault(event.id, here)
        match event:
            case events.AgentStarted():
                self._started[branch] = event
                self.starts[branch] += 1
                if self.starts[branch] == 1:
                    self._cut_short.discard(branch)
            case events.AgentFinished():
                self._end(event)
                if (call := self._calls.get(branch)) and event.status != "cancelled":
                    self._add_result(call.branch, call.ordinal, event.seq)
            case events.StepFinished():
                self._add_result(branch, event.ordinal, event.seq)
            case events.TimerFired(sleep=True) | events.EntityTold() | events.Unscheduled():
                self._add_result(branch, event.ordinal, event.seq)
            case events.EntityAnswered():
                self._add_result(branch, event.ordinal, event.seq)
                self.answers.append(here)
                if event.outcome == "timeout":
                    self._incidents[branch, event.ordinal, "timeout"] = _Decision(True, here)
            case events.TimerFired():
                self._add_result(branch, event.ordinal, event.seq)
                self._raced.add((branch, event.ordinal))
                self._incidents[branch, event.ordinal, "timer"] = _Decision(True, here)
            case events.EffectCancelled():
                self._incidents[branch, event.ordinal, "cancel"] = _Decision(True, here)
            case events.Woken():
                self._wakes[branch, event.effects] += 1
                key = branch, event.effects, "wake", self._wakes[branch, event.effects]
                got = {ordinal for ordinal, seq in self._results.get(branch, {}).items() if seq <= event.after}
                self._incidents[key] = _Decision(got, here)
            case events.AgentCalled():
                self._calls[event.child] = event
                self._cut_short.add(event.child)  # Removed once the child starts. Its caller may return before that.
            case events.Joined():
                self._choices[branch, "winners"] = _Decision(event.winners, here)
                self._cut_short.add(branch)
            case events.ItemsRead():
                self._read[branch] = event.first + len(event.items)
            case events.ItemFinished(error=Failure() as error) if event.child:
                # The sink hears which failure came first in the item, though a retry then decides that again.
                first = error.message if error.type == TOO_MANY_FAILURES else error.branch
                self._choices[event.child, "result", event.retried] = _Decision(
                    first, TimingSource(event.child, event.seq)
                )
            case events.ItemRetried():  # It goes before the items that have not been read by then.
                self._retries[branch] += 1
                self._choices[branch, "retry", self._retries[branch]] = _Decision(
                    (event.index, self._read[branch]), here
                )
            case events.MessageSent():
                self._messages[event.seq] = _MessageId(branch, event.ordinal, self._repeats[branch, event.ordinal])
                self._repeats[branch, event.ordinal] += 1
            case events.MessageAwaited():
                self._awaited.add((branch, event.ordinal))
            case events.MessageReceived():
                self._add_result(branch, event.ordinal, event.seq)
                message = None if event.sent is None else self._messages[event.sent]
                self._choices[branch, event.ordinal, self.starts[branch]] = _Decision(message, here)
                if message:
                    self._taken[message] = event
                    self._choices["taker", message] = _Decision((branch, event.ordinal), here)
            case events.ToolReturned(status="unknown") if event.error is None:
                self._incidents[branch, "unknown"] = _Decision(True, here)
            case events.ToolReturned(status="cancelled"):
                self._endings[branch, 0, None] = here
            case events.RunSuspended(status="paused") if event.error:
                self._incidents["limit"] = _Decision(event.seq, self._incidents.get("limit", _Decision(0, here)).source)

    def _end(self, event: events.AgentFinished) -> None:
        branch, attempt = event.branch, self.starts[event.branch]
        here = TimingSource(branch, event.seq)
        # Code that is being cancelled may still act before its end is logged, so timing affects the whole attempt.
        throughout = TimingSource(branch, self._started[branch].seq)
        stopped = event.status == "cancelled"
        match event.error:
            case Failure(type="TimeoutError", traceback=None, branch=origin) if origin == branch:
                self._incidents[branch, attempt, "timeout"] = _Decision(True, throughout)
                stopped = True
            case Failure(type="TooManyFailures", message=message):
                self._choices[branch, "failures"] = _Decision(message, here)
            case Failure(branch=origin) if origin != branch:
                self._choices[branch, "first failure"] = _Decision(origin, here)
        is_conflict = branch in self._read and event.error is not None and event.error.type == StateConflict.__name__
        if is_conflict or (event.uncaught == (events.SINK_ORDINAL,) and traits_of(self._started[branch].type).per_item):
            # A delivery has failed. Timing decides how many items had begun, and one of those may have no record.
            self._incidents[branch, attempt, "delivery"] = _Decision(True, here)
        self._uninterrupted[branch] = self._uninterrupted.get(branch, True) and not stopped
        if event.status != "completed":
            self._cut_short.add(branch)
            origin_or_cut = event.error.branch if event.error and event.status == "failed" else None
            self._endings[branch, attempt, origin_or_cut] = throughout


class _Affected:
    """The branches that timing can affect. A branch affects all others, except its siblings in a fan-out."""

    def __init__(self, started: dict[str, events.AgentStarted]) -> None:
        self._started = started
        self._sources: set[str] = set()
        self._beneath: Counter[str] = Counter()

    def add(self, branch: str) -> None:
        if branch not in self._sources:
            self._sources.add(branch)
            self._beneath.update(_lineage(branch))

    def covers(self, branch: str) -> bool:
        below = 0
        for path in _lineage(branch):
            isolates = path != branch and path in self._started and _is_fan_out(self._started[path].type)
            if path in self._sources or (self._beneath[path] > below and not isolates):
                return True
            below = self._beneath[path]
        return False


def _is_fan_out(kind: str) -> bool:
    traits = traits_of(kind)
    return (traits.per_item or traits.runs_all) and not traits.sequential


def _lineage(branch: str) -> Iterator[str]:
    """Yield the branch and then each ancestor, ending with the empty path of the run itself."""
    yield branch
    while branch:
        branch = branch.rpartition("/")[0]
        yield branch
