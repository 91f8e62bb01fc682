"""Derives a branch's outcome from its effects and its children, so that no event has to repeat a write."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ....topology.values import as_text
from ...ports.model import Message, Text, ToolCall
from ..conversation import Exchange, exchange_of
from ..events import AgentCalled, AgentFinished, Event, ModelReplied, Prompted, StateSet, ToolReturned
from ..state import Workspace, Write
from .branch import Branch, BranchStatus, Outcome, returned_by_id

_NOTHING = Outcome()


def merge(state: Workspace, outcomes: Sequence[Outcome]) -> Outcome:
    """Merge concurrent branches into their parent's state, and give what they add to the parent's outcome."""
    if not (outcomes := [outcome for outcome in outcomes if outcome.writes or outcome.exchanges]):
        return _NOTHING
    state.merge([outcome.writes for outcome in outcomes])
    return Outcome.combine(outcomes)


def completed(branch: Branch, event: AgentFinished) -> Outcome:
    """A kind that is no leaf is replayed through its children, so its own outcome holds only its `save_as`.

    A streaming map no longer has its children, so it holds their writes too.
    """
    saved = () if event.saved_as is None else (Write(event.saved_as, event.output_json, branch.path),)
    if not branch.traits.leaf:
        writes = branch.stream.all_writes() + saved if branch.stream else saved
        return Outcome(writes=writes) if writes else _NOTHING
    if not branch.traits.converses and not event.merged and StateSet not in map(type, branch.effects.values()):
        return Outcome(event.output_json, saved)
    if not (parts := (_of_conversation if branch.traits.converses else _of_function)(branch, event)):
        return Outcome(event.output_json, saved)
    return replace(Outcome.combine([*parts, Outcome(writes=saved)]), output=event.output_json)


def cancelled(branch: Branch) -> Outcome:
    """A cancelled llm agent keeps what was said until then."""
    exchange = _exchange(branch, None) if branch.traits.converses else None
    return Outcome(exchanges=(exchange,)) if exchange else _NOTHING


def call_result(branch: Branch, event: ToolReturned) -> Outcome:
    if event.status != "ok":
        return Outcome(returned=event)
    if branch.is_tool:
        writes = tuple(_own_writes(branch.in_order(event.effects))) if branch.effects else ()
        return Outcome(writes=writes, returned=event)
    return replace(_contribution(branch), returned=event)


def remembered(branch: Branch, accepted: tuple[BranchStatus, ...]) -> Iterator[Exchange]:
    """The exchanges of a branch and those inside it, in declared order."""
    if branch.status in accepted:
        for child in branch.joined_children() if branch.children and not branch.stream else ():
            if child.children or (child.outcome and child.outcome.exchanges):
                yield from remembered(child, accepted)
        if branch.outcome:
            yield from (exchange for exchange in branch.outcome.exchanges if not exchange.handed)


def calls_in(effects: Iterable[Event]) -> Iterator[ToolCall]:
    for effect in effects:
        if isinstance(effect, ModelReplied):
            yield from (part for part in effect.content if isinstance(part, ToolCall))


def _contribution(branch: Branch | None) -> Outcome:
    """The writes and exchanges that a branch gives its parent, which is nothing unless it has completed."""
    if branch is None or branch.status != "completed" or branch.outcome is None:
        return _NOTHING
    return Outcome.combine(
        [*(() if branch.traits.leaf else map(_contribution, branch.joined_children())), branch.outcome]
    )


def _own_writes(effects: list[Event]) -> list[Write]:
    return [Write(effect.key, effect.value_json, effect.branch) for effect in effects if type(effect) is StateSet]


def _of_function(branch: Branch, event: AgentFinished) -> list[Outcome]:
    """The function's own writes and those of its calls, in the order in which it merged them."""
    effects = branch.in_order(event.effects)
    placed = [((e.ordinal, 1), Outcome(writes=tuple(_own_writes([e])))) for e in effects if isinstance(e, StateSet)]
    for ordinal, merged_at in event.merged:
        if isinstance(call := branch.effects.get(ordinal), AgentCalled):
            placed.append(((merged_at, 0), _contribution(branch.children.get(call.child))))
    return [outcome for _, outcome in sorted(placed, key=lambda pair: pair[0])]


def _of_conversation(branch: Branch, event: AgentFinished) -> list[Outcome]:
    answers = {
        child.call_id: answer
        for child in branch.children.values()
        if (answer := child.call_result) and (answer.writes or answer.exchanges)
    }
    calls = calls_in(branch.in_order(event.effects)) if answers else ()
    parts = [answers[call.id] for call in calls if call.id in answers]
    if (target := _contribution(branch.handoff_target)) is not _NOTHING:
        parts.append(replace(target, exchanges=tuple(each for each in target.exchanges if not each.handed)))
    if exchange := _exchange(branch, event):
        parts.append(Outcome(exchanges=(exchange,)))
    return parts


def _exchange(branch: Branch, event: AgentFinished | None) -> Exchange | None:
    """An llm agent's own turns, and then those of the agent that it handed off to. None if it has no memory."""
    if not isinstance(prompt := branch.effects.get(0), Prompted) or not prompt.memory:
        return None
    returned = returned_by_id(child.call_result for child in branch.children.values())
    exchange = exchange_of(branch.name, prompt, branch.in_order(event.effects if event else None), returned)
    if (target := branch.handoff_target) is None:
        return exchange
    if not target.traits.converses:
        answer = (Message("assistant", (Text(as_text(event.output_json)),)),) if event else ()
        return exchange.then(Exchange(branch.name, answer))
    rest = next((each for each in (target.outcome or _NOTHING).exchanges if each.handed), Exchange(target.name))
    return replace(exchange.then(rest), holder=rest.holder or target.name)
