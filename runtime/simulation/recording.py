"""Indexes a run's log: the results of its model requests, tools and steps, by where each was requested."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from ...actors.log import events
from ...actors.log.events import Event, encode_event
from ...topology.topology import Topology
from ..secrets import GivenSecrets
from .reach import Reach
from .streams import RecordedStream, record_stream

T = TypeVar("T")

ToolEffect: TypeAlias = events.Emitted | events.StateSet | events.ToEntity | events.TimerStarted


class ToolRun(NamedTuple):
    effects: list[ToolEffect]
    returned: events.ToolReturned


class Recording:
    """The index of one log. A retried request has several answers.

    A simulation also indexes its own log as it grows, to count how many of the recorded answers it has used.
    """

    def __init__(self, log: Iterable[Event] = ()) -> None:
        self.log: list[Event] = []
        self.turns: dict[str, dict[int, list[events.ModelReplied | events.Summarized | events.ModelFailed]]] = {}
        self.steps: dict[tuple[str, int, str], list[events.StepFinished]] = {}
        """Keyed by (branch, ordinal, name). The name is included since edited code may run another step there."""
        self.tools: dict[str, list[ToolRun]] = {}
        self.cut_short: dict[str, ToolRun] = {}
        self.intents: dict[tuple[str, int | None], Event] = {}
        """Effects whose start is logged and whose end is not, by (branch, ordinal). Only steps have an ordinal."""
        self.asked_at: dict[str, int] = {}
        """For each tool call's id, the seq of the model's reply that made the call."""
        self.answers: dict[str, events.EntityAnswered] = {}
        """By the id of each ask, its last answer."""
        self.decisions: dict[str, events.ApprovalDecided] = {}
        self.streams: dict[str, list[RecordedStream]] = {}
        """By the branch of each map. One that is run afresh, with its earlier record dropped, has several."""
        self.from_outside: list[events.MessageSent] = []
        self.reopenings: list[events.RunResumed] = []
        """The events that resumed the run after it had finished."""
        self.finished = self.completed = False
        self._effects: dict[str, dict[int | None, ToolEffect]] = {}
        for event in log:
            self.add(event)

    def add(self, event: Event) -> None:
        self.log.append(event)
        branch = event.branch
        record_stream(self.streams, event)
        match event:
            case events.ModelCalled():
                self.intents[branch, None] = event
            case events.ToolCalled():
                self.intents[branch, None], self._effects[branch] = event, self._effects.get(branch, {})
            case events.StepStarted():
                self.intents[branch, event.ordinal] = event
            case events.Emitted() | events.StateSet() | events.ToEntity() | events.TimerStarted(sleep=True):
                if branch in self._effects:
                    self._effects[branch][event.ordinal] = event
            case events.EntityAnswered():
                self.answers[event.id] = event
            case events.StepFinished():
                self.intents.pop((branch, event.ordinal), None)
                self.steps.setdefault((branch, event.ordinal, event.name), []).append(event)
            case events.ModelFailed() if event.retrying or event.error.type == "Cancelled":
                self.intents.pop((branch, None), None)
            case events.ModelReplied() | events.Summarized() | events.ModelFailed():
                self.intents.pop((branch, None), None)
                self.turns.setdefault(branch, {}).setdefault(event.ordinal, []).append(event)
                for part in getattr(event, "content", ()):
                    self.asked_at[getattr(part, "id", "")] = event.seq
            case events.ToolReturned():
                self.intents.pop((branch, None), None)
                if event.status == "cancelled":
                    self.cut_short[branch] = ToolRun([], event)
                else:
                    run = ToolRun(list(self._effects.pop(branch, {}).values()), event)
                    self.tools.setdefault(branch, []).append(run)
            case events.ApprovalDecided():
                self.decisions[branch] = event
            case events.MessageSent() if not branch:
                self.from_outside.append(event)
            case events.RunFinished():
                self.finished, self.completed = True, event.status == "completed"
            case events.RunResumed():
                self.reopenings += [event] if self.finished else []
                self.finished = self.completed = False


class Scenario:
    """What every schedule of one search is made from."""

    def __init__(self, topology: Topology, reach: Reach, deps: object, secrets: GivenSecrets = ()) -> None:
        self.topology, self.reach, self.deps, self.secrets = topology, reach, deps, secrets
        self.before = {session: tuple(map(encode_event, log)) for session, log in reach.before.items() if log}
        self.recordings = {str(reach.result.run): Recording()}
        """By run. A message's first run has that message's id."""
        self.order: dict[str, list[str]] = {}
        """By session, the ids of the messages that an entity has handled."""
        for session, log in reach.logs.items():
            for event in log:
                if isinstance(event, events.RunStarted) and event.message:
                    self.recordings[str(event.run)] = Recording()
                    self.order.setdefault(session, []).append(event.message.id)
                if event.run:
                    self.recordings[event.run].add(event)
        self.tool_uses = [e for e in self.events() if isinstance(e, events.ToolCalled | events.ApprovalRequested)]

    def events(self) -> Iterator[Event]:
        return chain.from_iterable(recording.log for recording in self.recordings.values())


def nth(answers: list[T] | None, given: int) -> T | None:
    """The next answer after `given` answers have been used. Once they run out, the last answer repeats."""
    return answers[min(given, len(answers) - 1)] if answers else None
