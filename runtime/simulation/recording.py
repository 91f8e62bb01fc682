"""The answers that a run's log holds, by the place at which each was given. Pure."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from ...actors.log import events
from ...actors.log.events import Event

T = TypeVar("T")


class ToolRun(NamedTuple):
    effects: list[events.Emitted | events.StateSet]
    returned: events.ToolReturned


class Recording:
    """A place has several answers if it was retried. A simulation keeps one of its own, to know which is next."""

    def __init__(self, log: Iterable[Event] = ()) -> None:
        self.log: list[Event] = []
        self.turns: dict[str, dict[int, list[events.ModelReplied | events.Summarized | events.ModelFailed]]] = {}
        self.steps: dict[tuple[str, int, str], list[events.StepFinished]] = {}
        """By name too, since mended code may do another step at an ordinal."""
        self.tools: dict[str, list[ToolRun]] = {}
        self.cut_short: dict[str, ToolRun] = {}
        self.intents: dict[tuple[str, int | None], Event] = {}
        """The effects that have been announced and have not ended. Only a step's key has its ordinal."""
        self.asked_at: dict[str, int] = {}
        """For each call's id, the seq of the reply that made it."""
        self.decisions: dict[str, events.ApprovalDecided] = {}
        self.from_outside: list[events.MessageSent] = []
        self.reopenings: list[events.RunResumed] = []
        """The times that the run was resumed after it had finished."""
        self.finished = self.completed = False
        self._effects: dict[str, dict[int | None, events.Emitted | events.StateSet]] = {}
        for event in log:
            self.add(event)

    def add(self, event: Event) -> None:
        self.log.append(event)
        branch = event.branch
        match event:
            case events.ModelCalled():
                self.intents[branch, None] = event
            case events.ToolCalled():
                self.intents[branch, None], self._effects[branch] = event, self._effects.get(branch, {})
            case events.StepStarted():
                self.intents[branch, event.ordinal] = event
            case events.Emitted() | events.StateSet() if branch in self._effects:
                self._effects[branch][event.ordinal] = event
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


def nth(answers: list[T] | None, given: int) -> T | None:
    """The answer that follows those already given. The last one stands for any more."""
    return answers[min(given, len(answers) - 1)] if answers else None
