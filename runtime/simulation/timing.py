"""The decisions that two runs left to timing and made differently, and what those can have reached. Pure."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...actors.log import events
from ...actors.log.events import Event
from ...actors.log.failure import Failure
from ...topology.specs import traits_of


class Source(NamedTuple):
    """From the event `since` on, what this branch does may depend on timing. An empty branch stands for them all."""

    branch: str
    since: int


class _Decision(NamedTuple):
    choice: object
    source: Source


class _Letter(NamedTuple):
    """A message by its place, which is the same under every schedule. One from outside has no branch."""

    branch: str
    ordinal: int | None
    repeat: int


class Timing:
    """What one log left to timing. `gave_up_at` is the seq at which a timeout in the user's own code first ran out."""

    def __init__(self, log: list[Event], gave_up_at: int | None) -> None:
        self.starts: Counter[str] = Counter()
        self._log = log
        self._gave_up = [] if gave_up_at is None else [Source("", gave_up_at)]
        self._chosen: dict[object, _Decision] = {}
        """These differ only from another choice at the same place."""
        self._struck: dict[object, _Decision] = {}
        """These also differ from nothing having happened there."""
        self._started: dict[str, events.AgentStarted] = {}
        self._letters: dict[int, _Letter] = {}
        self._repeats: Counter[tuple[str, int | None]] = Counter()
        self._taken: dict[_Letter, events.MessageReceived] = {}
        self._awaited: set[tuple[str, int]] = set()
        self._endings: dict[tuple[str, int, str | None], Source] = {}
        """Each attempt that failed, with the branch that the failure began in, or with None if it was cut short."""
        self._ran_out: dict[str, bool] = {}
        """For each branch that ended, whether it always ran to its own end."""
        self._cuts: set[str] = set()
        """The branches at or under which work may have been stopped, or never begun."""
        for event in log:
            self._add(event)

    def sources(self, other: "Timing") -> list[Source]:
        """Where this log decided otherwise than the other."""
        found = [own.source for at, own in self._chosen.items() if other._chosen.get(at, own).choice != own.choice]
        for at, own in self._struck.items():
            if at not in other._struck or other._struck[at].choice != own.choice:
                found.append(own.source)
        for letter, taken in self._taken.items():
            # An llm agent takes its mail without waiting, so it could always have done so.
            place = (taken.branch, taken.ordinal)
            if (place in other._awaited or place not in self._awaited) and other._missed(letter):
                found.append(Source(taken.branch, taken.seq))
        # How far a failure's siblings had come is timing too. But a failure that only one of the runs had is not.
        own_origins, other_origins = ({origin for _, _, origin in each._endings} for each in (self, other))
        if own_origins - {None} and other_origins - {None} and None in own_origins | other_origins:
            found += [source for ending, source in self._endings.items() if ending not in other._endings]
        return found + self._gave_up

    def unreached(self, sources: list[Source]) -> set[int]:
        """The seqs of the events that cannot depend on any of the sources."""
        due = sorted(sources, key=lambda source: source.since, reverse=True)
        reach, clean = _Reach(self._started), set[int]()
        for event in self._log:
            while due and due[-1].since <= event.seq:
                reach.add(due.pop().branch)
            match event:
                case events.MessageReceived(sent=int(sent)) if sent not in clean:
                    reach.add(event.branch)
                case events.AgentStarted() if event.attempt > 1 and reach.covers(event.branch):
                    reach.add(event.branch)
            if not reach.covers(event.branch):
                clean.add(event.seq)
        return clean

    def _missed(self, letter: _Letter) -> bool:
        """Whether nobody took it for a reason of timing. That its sender chose not to send it is no such reason."""
        if letter in self._taken:
            return False
        if not letter.branch or self._repeats[letter.branch, letter.ordinal] > letter.repeat:
            return True
        return not self._ran_out.get(letter.branch) and not self._cuts.isdisjoint(_lineage(letter.branch))

    def _add(self, event: Event) -> None:
        branch = event.branch
        here = Source(branch, event.seq)
        match event:
            case events.AgentStarted():
                self._started[branch] = event
                self.starts[branch] += 1
                if self.starts[branch] == 1:
                    self._cuts.discard(branch)
            case events.AgentFinished():
                self._end(event)
            case events.AgentCalled():
                self._cuts.add(event.child)  # Until it begins: its caller may return first.
            case events.Joined():
                self._chosen[branch, "winners"] = _Decision(event.winners, here)
                self._cuts.add(branch)
            case events.MessageSent():
                self._letters[event.seq] = _Letter(branch, event.ordinal, self._repeats[branch, event.ordinal])
                self._repeats[branch, event.ordinal] += 1
            case events.MessageAwaited():
                self._awaited.add((branch, event.ordinal))
            case events.MessageReceived():
                letter = None if event.sent is None else self._letters[event.sent]
                self._chosen[branch, event.ordinal, self.starts[branch]] = _Decision(letter, here)
                if letter:
                    self._taken[letter] = event
                    self._chosen["taker", letter] = _Decision((branch, event.ordinal), here)
            case events.ToolReturned(status="unknown") if event.error is None:
                self._struck[branch, "unknown"] = _Decision(True, here)
            case events.ToolReturned(status="cancelled"):
                self._endings[branch, 0, None] = here
            case events.RunSuspended(status="paused") if event.error:
                self._struck["limit"] = _Decision(event.seq, self._struck.get("limit", _Decision(0, here)).source)

    def _end(self, event: events.AgentFinished) -> None:
        branch, attempt = event.branch, self.starts[event.branch]
        here = Source(branch, event.seq)
        # Code that is being stopped may still act, before its end is logged.
        throughout = Source(branch, self._started[branch].seq)
        stopped = event.status == "cancelled"
        match event.error:
            case Failure(type="TimeoutError", traceback=None, branch=origin) if origin == branch:
                self._struck[branch, attempt, "timeout"] = _Decision(True, throughout)
                stopped = True
            case Failure(type="TooManyFailures", message=message):
                self._chosen[branch, "failures"] = _Decision(message, here)
            case Failure(branch=origin) if origin != branch:
                self._chosen[branch, "first failure"] = _Decision(origin, here)
        self._ran_out[branch] = self._ran_out.get(branch, True) and not stopped
        if event.status != "completed":
            self._cuts.add(branch)
            origin_or_cut = event.error.branch if event.error and event.status == "failed" else None
            self._endings[branch, attempt, origin_or_cut] = throughout


class _Reach:
    """A branch reaches every other, unless the two part at a fan-out, whose children see nothing of each other."""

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
    """The branch and its ancestors, up to the run's own empty path."""
    yield branch
    while branch:
        branch = branch.rpartition("/")[0]
        yield branch
