"""Whether two runs of one topology on the same answers agree, and if not, where they first part. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from ...actors import events
from ...actors.events import Event
from ...actors.failure import Failure
from ...actors.model import Request
from ...topology.values import NULL, Json, as_text, same
from .schedule import Trace

_SHOWN_CHARACTERS = 300


class Difference(NamedTuple):
    what: str
    branch: str
    event: Event | None = None
    expected: Event | None = None


def timing_differs(a: Trace, b: Trace) -> bool:
    """Whether the runs made a different decision that the topology leaves to timing, or that a crash forced."""
    (chosen_a, struck_a), (chosen_b, struck_b) = _decisions(a.log), _decisions(b.log)
    if struck_a != struck_b or any(chosen_b.get(place, choice) != choice for place, choice in chosen_a.items()):
        return True
    # How far a failure's siblings had come is timing too. But a failure that only one of the runs had is not.
    (failed_a, cut_a), (failed_b, cut_b) = _failures(a.log), _failures(b.log)
    return bool(failed_a and failed_b and (cut_a or cut_b) and (failed_a, cut_a) != (failed_b, cut_b))


def difference(expected: Trace, got: Trace) -> Difference | None:
    what = next(_differences(expected, got), None)
    if what is None:
        return None
    known = {place: event for place, _, event in _facts(expected.log)}
    facts = {place: fact for place, fact, _ in _facts(expected.log)}
    last = {place: event for place, _, event in _facts(got.log)}
    parted = [
        (place, event) for place, fact, event in _facts(got.log) if last[place] is event and facts.get(place) != fact
    ]
    # An event that the other run lacks may only have been cancelled there, so one that it contradicts comes first.
    for place, event in sorted(parted, key=lambda pair: pair[0] not in facts):
        return Difference(what[0], event.branch, event, known.get(place))
    in_branch = [event for event in got.log if event.branch == what[1]]
    return Difference(what[0], what[1], (in_branch or got.log)[-1])


def _differences(expected: Trace, got: Trace) -> Iterator[tuple[str, str]]:
    assert expected.result is not None
    assert got.result is not None
    for (branch, kind, position, given), asked in got.asked.items():
        other = expected.asked.get((branch, kind, position, given), asked)
        if isinstance(asked, Request) and isinstance(other, Request) and asked != other:
            yield f"the prompt of model turn {position + 1} differs: {_contrast(*_texts(other, asked))}", branch
        elif isinstance(asked, Json) and isinstance(other, Json) and not same(asked, other):
            yield f"the arguments of the step at ordinal {position} differ: {_contrast(other, asked)}", branch
    prompts = {event.branch: event for event in expected.log if isinstance(event, events.Prompted)}
    for branch, event in {event.branch: event for event in got.log if isinstance(event, events.Prompted)}.items():
        other = prompts.get(branch, event)
        if expected.result.status == "completed" and (other.instruction, other.content) != (
            event.instruction,
            event.content,
        ):
            yield "the prompt differs", branch
    a, b = expected.result, got.result
    if a.status != b.status:
        yield (
            f"the run is {b.status}{f' ({b.error})' if b.error else ''}, not {a.status}",
            b.error.branch if b.error else "",
        )
    if not same(a.output_json, b.output_json):
        yield f"the output differs: {_contrast(a.output_json, b.output_json)}", ""
    if not same(a.state_json, b.state_json):
        yield f"the state differs: {_contrast(a.state_json, b.state_json)}", ""


def _texts(a: Request, b: Request) -> tuple[str, str]:
    texts = ([each.instruction, *(message.text for message in each.messages), ""] for each in (a, b))
    return next(((x, y) for x, y in zip(*texts, strict=False) if x != y), (repr(a.messages), repr(b.messages)))


def _contrast(expected: Json | str, got: Json | str) -> str:
    """The two values, from a little before the point where they part."""
    a, b = (value if isinstance(value, str) else as_text(value) for value in (expected, got))
    parts_at = next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = max(0, parts_at - _SHOWN_CHARACTERS // 3)
    a, b = (("..." if start else "") + text[start : start + _SHOWN_CHARACTERS] for text in (a, b))
    return f"{b} instead of {a}"


def _facts(log: list[Event]) -> Iterator[tuple[tuple[object, ...], object, Event]]:
    """What the topology's own code decided, each with its place, which is the same under every schedule."""
    for event in log:
        fact: object
        match event:
            case events.StateSet():
                fact = (event.key, event.value_json)
            case events.Emitted() | events.MessageSent():
                fact = event.data_json
            case events.AgentCalled():
                fact = (event.agent, event.input_json)
            case events.Prompted():
                fact = (event.instruction, event.content)
            case events.StepStarted():
                fact = event.name
            case events.AgentFinished() | events.RunFinished() if event.status != "cancelled":
                fact = (event.output_json, event.error and event.error.cause, getattr(event, "changes", NULL))
            case _:
                continue
        yield (event.branch, event.kind, getattr(event, "ordinal", None)), fact, event


def _decisions(log: list[Event]) -> tuple[dict[object, object], set[object]]:
    """The choices that were made at each place, and the things that struck or did not."""
    chosen: dict[object, object] = {}
    struck: set[object] = set()
    senders: dict[int | None, object] = {}
    from_outside = 0
    for event in log:
        match event:
            case events.Joined():
                chosen[event.branch, "winners"] = event.winners
            case events.MessageSent():
                from_outside += not event.branch
                senders[event.seq] = (event.branch, event.ordinal) if event.branch else from_outside
            case events.MessageReceived():
                struck.add((event.branch, event.ordinal, senders.get(event.sent)))
            case events.ToolReturned(status="unknown") if event.error is None:
                struck.add((event.branch, "unknown"))
            case events.AgentFinished(error=Failure(type="TimeoutError", traceback=None)):
                struck.add((event.branch, "timeout"))
            case events.AgentFinished(error=Failure(type="TooManyFailures", message=message)):
                chosen[event.branch, "failures"] = message
            case events.AgentFinished(error=Failure(branch=origin)) if origin != event.branch:
                chosen[event.branch, "first failure"] = origin
            case events.RunSuspended(status="paused") if event.error:
                struck.add((event.seq, "limit"))
    return chosen, struck


def _failures(log: list[Event]) -> tuple[list[tuple[str, str]], list[str]]:
    """Each failed attempt with the branch that it began in, and each attempt or call that was cut short."""
    failed, cut = [], []
    for event in log:
        if isinstance(event, events.AgentFinished | events.ToolReturned) and event.status == "cancelled":
            cut.append(f"{event.branch} {event.kind}")
        elif isinstance(event, events.AgentFinished) and event.error:
            failed.append((event.branch, event.error.branch))
    return sorted(failed), sorted(cut)
