"""What a branch hands up, derived from its effects and its children, so that no event repeats a write."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...topology.values import as_text
from ..agents.activation import Outcome, returned_by_id
from ..ports.model import Message, Text, ToolCall
from ..session.messages import BranchStatus
from .branch import LEAVES, Branch
from .conversation import Exchange, exchange_of
from .events import AgentCalled, AgentFinished, Event, ModelReplied, StateSet, ToolReturned
from .state import Write

_NOTHING = Outcome()


def completed(branch: Branch, event: AgentFinished) -> Outcome:
    """For a composite, this is only its own `save_as`."""
    saved = () if event.saved_as is None else (Write(event.saved_as, event.output_json, branch.path),)
    if branch.kind not in LEAVES:
        return Outcome(writes=saved) if saved else _NOTHING
    if branch.kind != "llm" and not event.merged and StateSet not in map(type, branch.effects.values()):
        return Outcome(event.output_json, saved)
    effects = branch.in_ordinal_order(event.effects)
    parts = _of_function(branch, effects, event) if branch.kind == "function" else _of_llm(branch, effects, event)
    return replace(_together([*parts, Outcome(writes=saved)]), output=event.output_json)


def cancelled(branch: Branch) -> Outcome:
    """A cancelled llm agent keeps what was said until then."""
    exchange = _exchange(branch, branch.in_ordinal_order(), None) if branch.kind == "llm" else None
    return Outcome(exchanges=(exchange,)) if exchange else _NOTHING


def told(branch: Branch, event: ToolReturned) -> Outcome:
    if event.status != "ok":
        return Outcome(returned=event)
    if branch.kind == "tool":
        return Outcome(writes=tuple(_own_writes(branch.in_ordinal_order(event.effects))), returned=event)
    return replace(_share(branch), returned=event)


def remembered(branch: Branch, accepted: tuple[BranchStatus, ...]) -> Iterator[Exchange]:
    """The exchanges of a branch and those inside it, in declared order."""
    if branch.status in accepted:
        for child in branch.counted() if branch.children else ():
            if child.children or (child.outcome and child.outcome.exchanges):
                yield from remembered(child, accepted)
        if branch.outcome:
            yield from (exchange for exchange in branch.outcome.exchanges if not exchange.handed)


def calls_in(effects: Iterable[Event]) -> Iterator[ToolCall]:
    for effect in effects:
        if isinstance(effect, ModelReplied):
            yield from (part for part in effect.content if isinstance(part, ToolCall))


def _share(branch: Branch | None) -> Outcome:
    """The writes and exchanges that a branch gives its parent, which is nothing unless it has completed."""
    if branch is None or branch.status != "completed" or branch.outcome is None:
        return _NOTHING
    return _together([*(() if branch.kind in LEAVES else map(_share, branch.counted())), branch.outcome])


def _together(parts: list[Outcome]) -> Outcome:
    return Outcome(
        writes=tuple(write for part in parts for write in part.writes),
        exchanges=tuple(exchange for part in parts for exchange in part.exchanges),
    )


def _own_writes(effects: list[Event]) -> list[Write]:
    return [Write(effect.key, effect.value_json, effect.branch) for effect in effects if type(effect) is StateSet]


def _of_function(branch: Branch, effects: list[Event], event: AgentFinished) -> list[Outcome]:
    """Its own writes and its calls', in the order in which the function came to see them."""
    placed = [((e.ordinal, 1), Outcome(writes=tuple(_own_writes([e])))) for e in effects if isinstance(e, StateSet)]
    for ordinal, merged_at in event.merged:
        if isinstance(call := branch.effects.get(ordinal), AgentCalled):
            placed.append(((merged_at, 0), _share(branch.children.get(call.child))))
    return [outcome for _, outcome in sorted(placed, key=lambda pair: pair[0])]


def _of_llm(branch: Branch, effects: list[Event], event: AgentFinished) -> list[Outcome]:
    answers = {child.call_id: child.told for child in branch.children.values()}
    parts = [answers.get(call.id) or _NOTHING for call in calls_in(effects)]
    heir = _share(branch.heir)
    parts.append(replace(heir, exchanges=tuple(exchange for exchange in heir.exchanges if not exchange.handed)))
    if exchange := _exchange(branch, effects, event):
        parts.append(Outcome(exchanges=(exchange,)))
    return parts


def _exchange(branch: Branch, effects: list[Event], event: AgentFinished | None) -> Exchange | None:
    """An llm agent's own turns, and then those of the agent that it handed off to."""
    exchange = exchange_of(branch.name, effects, returned_by_id(child.told for child in branch.children.values()))
    heir = branch.heir
    if exchange is None or heir is None:
        return exchange
    if heir.kind != "llm":
        answer = (Message("assistant", (Text(as_text(event.output_json)),)),) if event else ()
        return exchange.then(Exchange(branch.name, answer))
    rest = next((each for each in (heir.outcome or _NOTHING).exchanges if each.handed), Exchange(heir.name))
    return replace(exchange.then(rest), holder=rest.holder or heir.name)
