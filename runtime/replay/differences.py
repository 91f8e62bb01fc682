"""Says how an event of a replay differs from the one that the log holds in its place."""

from ...actors.log import events
from ...actors.log.effect_names import effect_name
from ...actors.log.events import AgentFinished, Event, ToolReturned
from ...topology.values import Json, array, encode, record, same
from ..simulation.comparing.runs import contrast, value_in


def difference(recorded: Event, event: Event) -> str | None:
    """None if they agree in all that the log holds. An emit's data may vary, as with a timestamp."""
    if effect_name(recorded) != effect_name(event):
        return f"the log has {effect_name(recorded)}, but the code now does {effect_name(event)}"
    if isinstance(recorded, AgentFinished) and isinstance(event, AgentFinished):
        if recorded.saved_as != event.saved_as:
            return f"its `save_as` differs: {event.saved_as!r} instead of {recorded.saved_as!r}"
        if event.effects < recorded.effects:
            return f"it now ends at ordinal {event.effects}, where the log goes on"
        if {ordinal for ordinal, _ in recorded.merged} != {ordinal for ordinal, _ in event.merged}:
            return "it now takes the results, and so the writes, of other calls"
    (what, expected), (_, got) = (value_in(each) or _other_value(each) for each in (recorded, event))
    if why := value_difference(what, expected, got):
        return why
    if isinstance(recorded, events.EntityTold) and isinstance(event, events.EntityTold):
        # Its `after` and `at` may come from the real time.
        old, new = (encode({"cron": e.cron, "timezone": e.timezone, "name": e.name}) for e in (recorded, event))
        return value_difference("the message's schedule", old, new)
    if isinstance(recorded, events.ItemFinished) and isinstance(event, events.ItemFinished):
        old, new = (array([record({w.key: w.value}) for w in each.writes]) for each in (recorded, event))
        return value_difference(f"what item {event.index} adds to the state", old, new)
    if isinstance(event, events.Prompted):  # It is appended only if something in it has changed.
        return "the prompt differs in its images or documents, or in the agent's `memory`"
    return None


def value_difference(what: str, expected: Json, got: Json) -> str | None:
    return None if same(expected, got) else f"{what} differs: {contrast(expected, got)}"


def _other_value(event: Event) -> tuple[str, Json]:
    match event:
        case ToolReturned():
            return "the result that the model gets", encode([getattr(part, "text", "") for part in event.content])
        case events.Skipped():
            return "the list of skipped nodes", encode(event.agents)
        case events.Nudged():
            return "what the model is told", encode(event.text)
    return "", encode(None)
