"""Compares two runs of one topology on the same recorded answers, and finds their first difference.

Runs that made the same timing decisions (see timing.py) are compared in full. Otherwise they are compared in part: only
the events that no differing decision can have affected.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ....actors.agents.flow.items import settled
from ....actors.log import events
from ....actors.log.events import Event
from ....actors.log.result import Result
from ....actors.ports.model import Request, Text
from ....topology.values import NULL, Json, as_text, encode, same
from ..stubs import StubInput
from .outcome import RunOutcome

_SHOWN_CHARACTERS = 300
_SENDS = (events.MessageSent, events.EntityTold, events.EntityAsked)
_LEAVE_THE_RUN = (*_SENDS, events.ItemFinished)
"""What others get, though the run's result may not show it."""


class Difference(NamedTuple):
    what: str
    branch: str
    event: Event | None = None
    expected: Event | None = None
    session: str | None = None
    """That of the entity in which it was found."""


def compare(expected: RunOutcome, got: RunOutcome) -> tuple[bool, Difference | None]:
    """Whether the runs were compared in full, and their first difference. See the module's docstring."""
    ours, theirs = expected.timing.sources(got.timing), got.timing.sources(expected.timing)
    if expected.result and got.result and not ours and not theirs:
        return True, _in_full(expected, got, expected.result, got.result)
    return False, compare_in_part(expected, got, distrust_answers=False)


def compare_in_part(expected: RunOutcome, got: RunOutcome, *, distrust_answers: bool) -> Difference | None:
    """With `distrust_answers`, timing may have changed any answer of an entity."""
    clean_expected, clean_got = (
        own.unaffected(own.sources(other) + (own.answers if distrust_answers else []))
        for own, other in ((expected.timing, got.timing), (got.timing, expected.timing))
    )
    for what, other, event in _contradictions(expected, got):
        if other.seq in clean_expected and event.seq in clean_got:
            return Difference(what, event.branch, event, other)
    for key, call in got.calls.items():
        before = expected.calls.get(key)
        if before is None or before.seq not in clean_expected or call.seq not in clean_got:
            continue
        if differs := input_difference(key[2], before.input, call.input):
            return Difference(differs, key[0], next(event for event in got.log if event.seq == call.seq))
    return None


def _contradictions(expected: RunOutcome, got: RunOutcome) -> Iterator[tuple[str, Event, Event]]:
    """Yield (description, expected event, event) for each key whose value differs. Superseded attempts are ignored.

    A message that only one run sent is paired with its sender's `agent_finished` in the other run.
    """
    known, found = ({_key(event): event for event in each.log if value_in(event)} for each in (expected, got))
    # If one run ended before an item's last retry did, its last result for that item is of an earlier retry.
    retries = [
        Counter(_key(event) for event in each.log if isinstance(event, events.ItemFinished) and event.retried)
        for each in (expected, got)
    ]
    for key, event in found.items():
        if retries[0][key] != retries[1][key]:
            continue
        if (other := known.get(key)) and (a := value_in(other)) and (b := value_in(event)):
            end = (event.branch, "agent_finished", None)
            once = max(expected.timing.starts[event.branch], got.timing.starts[event.branch]) <= 1
            if (once or (end in known and end in found)) and not (a[0] == b[0] and same(a[1], b[1])):
                yield f"{b[0]} differs: {contrast(a[1], b[1])}", other, event
    for key, event in (known | found).items():
        if isinstance(event, _SENDS) and (key in known) != (key in found):
            ended = (found if key in known else known).get((event.branch, "agent_finished", None))
            if ended and expected.timing.starts[event.branch] == got.timing.starts[event.branch] == 1:
                if key in known:
                    yield f"the message to {_receiver(event)} is never sent", event, ended
                else:
                    yield f"the message to {_receiver(event)} is sent only here", ended, event


def _receiver(event: events.MessageSent | events.EntityTold | events.EntityAsked) -> str:
    return event.to if isinstance(event, events.MessageSent) else f"{event.entity}/{event.key}"


def _key(event: Event) -> tuple[object, ...]:
    """Identifies an event in the same way under every schedule."""
    if isinstance(event, events.ItemFinished):
        return event.branch, event.kind, event.index, event.retried
    return event.branch, event.kind, event.id if isinstance(event, events.ToEntity) else getattr(event, "ordinal", None)


def value_in(event: Event) -> tuple[str, Json] | None:
    match event:
        case events.StateSet():
            return f"the value for the state's {event.key!r}", event.value_json
        case events.MessageSent() | events.EntityTold() | events.EntityAsked() if event.branch:
            return f"the message to {_receiver(event)}", event.data_json
        case events.AgentCalled():
            return f"the input for {event.agent}", event.input_json
        case events.Prompted():
            return "the prompt", encode([event.instruction, *(p.text for p in event.content if isinstance(p, Text))])
        case events.AgentFinished(status="completed"):
            return f"the output of {event.agent}", event.output_json
        case events.ItemFinished():
            return f"the result of item {event.index}", settled(event.input_json, event.output_json, event.error)
    return None


def input_difference(position: int, expected: StubInput, got: StubInput) -> str | None:
    if isinstance(expected, Request) and isinstance(got, Request) and expected != got:
        return f"the prompt of model turn {position + 1} differs: {contrast(*_texts(expected, got))}"
    if isinstance(expected, Json) and isinstance(got, Json) and not same(expected, got):
        return f"the input of the source differs: {contrast(expected, got)}"
    if isinstance(expected, dict) and isinstance(got, dict):
        for key, value in got.items():
            if not same(other := expected.get(key, value), value):
                return f"the arguments of the step at ordinal {position} differ: {contrast(other, value)}"
    return None


def _in_full(expected: RunOutcome, got: RunOutcome, a: Result, b: Result) -> Difference | None:
    first = next(_differences(expected, got, a, b), None)
    if first is None:
        for what, other, event in _contradictions(expected, got):
            if isinstance(event, _LEAVE_THE_RUN) or isinstance(other, _LEAVE_THE_RUN):
                return Difference(what, event.branch, event, other)
        return None
    what, branch = first
    known, found = ({_key(event): event for event in each.log if _fact(event)} for each in (expected, got))
    differing = [event for key, event in found.items() if key not in known or _fact(known[key]) != _fact(event)]
    if differing:
        # Prefer an event that contradicts the other run. One that it lacks may just have been cancelled there.
        event = min(differing, key=lambda event: (_key(event) not in known, event.seq))
        return Difference(what, event.branch, event, known.get(_key(event)))
    in_branch = [event for event in got.log if event.branch == branch]
    return Difference(what, branch, (in_branch or got.log)[-1])


def _differences(expected: RunOutcome, got: RunOutcome, a: Result, b: Result) -> Iterator[tuple[str, str]]:
    """Yield (description, branch) for each difference in what the runs asked for, or in their results `a` and `b`."""
    for key, call in got.calls.items():
        if what := input_difference(key[2], expected.calls.get(key, call).input, call.input):
            yield what, key[0]
    prompts = {event.branch: event for event in expected.log if isinstance(event, events.Prompted)}
    for branch, event in {event.branch: event for event in got.log if isinstance(event, events.Prompted)}.items():
        other = prompts.get(branch, event)
        if a.status == "completed" and (other.instruction, other.content) != (event.instruction, event.content):
            yield "the prompt differs", branch
    yield from differences_in_results(a, b)


def differences_in_results(a: Result, b: Result) -> Iterator[tuple[str, str]]:
    if a.status != b.status:
        cause, branch = (f" ({b.error})", b.error.branch) if b.error else ("", "")
        yield f"the run is {b.status}{cause}, not {a.status}", branch
    if not same(a.output_json, b.output_json):
        yield f"the output differs: {contrast(a.output_json, b.output_json)}", ""
    if not same(a.state_json, b.state_json):
        yield f"the state differs: {contrast(a.state_json, b.state_json)}", ""


def _texts(a: Request, b: Request) -> tuple[str, str]:
    texts = ([each.instruction, *(message.text for message in each.messages), ""] for each in (a, b))
    return next(((x, y) for x, y in zip(*texts, strict=False) if x != y), (repr(a.messages), repr(b.messages)))


def contrast(expected: Json | str, got: Json | str) -> str:
    """Show both values, starting shortly before their first difference."""
    a, b = (value if isinstance(value, str) else as_text(value) for value in (expected, got))
    differs_at = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = max(0, differs_at - _SHOWN_CHARACTERS // 3)
    a, b = (("..." if start else "") + text[start : start + _SHOWN_CHARACTERS] for text in (a, b))
    return f"{b} instead of {a}"


def _fact(event: Event) -> tuple[object, ...] | None:
    """The fields of an event that the user's code determines, or None if it determines none."""
    match event:
        case events.StateSet():
            return event.key, event.value_json
        case events.MessageSent():
            return (event.data_json,)
        case events.EntityTold() | events.EntityAsked():
            return event.entity, event.key, event.data_json
        case events.AgentCalled():
            return event.agent, event.input_json
        case events.Prompted():
            return event.instruction, event.content
        case events.StepStarted():
            return (event.name,)
        case events.AgentFinished() | events.RunFinished() if event.status != "cancelled":
            return event.output_json, event.error and event.error.cause, getattr(event, "changes", NULL)
    return None
