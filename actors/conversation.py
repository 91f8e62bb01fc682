"""Conversations, derived from events. Whatever happened, each tool call gets exactly one result."""

import hashlib
import string
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from ..topology.values import as_text
from .events import AnswerRejected, Event, MessageReceived, ModelReplied, Prompted, ToolReturned
from .message import Frozen
from .model import Message, Text, ToolCall, ToolResult

NEVER_RAN = (Text("The call was cancelled before it ran."),)

_ID_ALPHABET = string.ascii_letters + string.digits
_parse_object = msgspec.json.Decoder(dict).decode


class Exchange(Frozen, frozen=True):
    """One activation's part of an agent's conversation: its prompt, and all that followed."""

    agent: str
    messages: tuple[Message, ...]
    last_turns: int | None = None


def carried(earlier: tuple[Exchange, ...], new: tuple[Exchange, ...]) -> tuple[Exchange, ...]:
    """The exchanges that later runs can still need. Those that have left a window stay only in the log."""
    kept = earlier + new
    for agent, count in {exchange.agent: exchange.last_turns for exchange in new}.items():
        if count is not None:
            dropped = set([place for place, exchange in enumerate(kept) if exchange.agent == agent][:-count])
            kept = tuple(exchange for place, exchange in enumerate(kept) if place not in dropped)
    return kept


def call_id(run_number: int, branch: str, index: int, call: ToolCall) -> str:
    """An id that is the same under every schedule. Nine letters and digits is a form that every provider takes.

    It covers the tool and the arguments, so that an approval can never reach a call other than the one it was for.
    """
    identity = f"{run_number}/{branch}#{index}/{call.name}/{call.arguments}"
    digest = hashlib.blake2b(identity.encode(), digest_size=9).digest()
    return "".join(_ID_ALPHABET[byte % len(_ID_ALPHABET)] for byte in digest)


def message_of(event: Event) -> Message | None:
    """What an llm agent's event adds to its conversation."""
    match event:
        case Prompted():
            return Message("user", event.content)
        case ModelReplied():
            return Message("assistant", tuple(_sendable(p) if isinstance(p, ToolCall) else p for p in event.content))
        case AnswerRejected():
            text = f"That answer cannot be used: {event.reason}\nAnswer again, with only the corrected JSON."
        case MessageReceived():
            text = (f"Message from {event.sender}: " if event.sender else "") + as_text(event.data_json)
        case _:
            return None
    return Message("user", (Text(text),))


def results_of(calls: Iterable[ToolCall], returned: Mapping[str, ToolReturned]) -> Message:
    """The message that answers a turn's calls, given the results that there are, by call id."""
    results = []
    for call in calls:
        event = returned.get(call.id)
        content, failed = (event.content, event.status != "ok") if event else (NEVER_RAN, True)
        results.append(ToolResult(call.id, call.name, content, failed))
    return Message("tool", tuple(results))


def exchange_of(agent: str, events: Sequence[Event], returned: Mapping[str, ToolReturned]) -> Exchange:
    messages = []
    for event in events:
        if message := message_of(event):
            messages.append(message)
            if calls := message.calls:
                messages.append(results_of(calls, returned))
    return Exchange(agent, tuple(messages), getattr(events[0], "last_turns", None))


def _sendable(call: ToolCall) -> ToolCall:
    """Providers refuse a history with malformed arguments. The model sees what it wrote in the call's error."""
    try:
        _parse_object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return replace(call, arguments="{}")
    return call
