"""Conversations, derived from events. Whatever happened, each tool call gets exactly one result."""

import hashlib
import string
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from ..topology.values import as_text
from .events import AnswerRejected, Event, MessageReceived, ModelReplied, Nudged, Prompted, Summarized, ToolReturned
from .message import Frozen
from .model import Image, Message, Text, ToolCall, ToolResult

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000

NEVER_RAN = (Text("The call was cancelled before it ran."),)

_ID_ALPHABET = string.ascii_letters + string.digits
_parse_object = msgspec.json.Decoder(dict).decode


class Exchange(Frozen, frozen=True, omit_defaults=True):
    """One activation's part of an agent's conversation: its prompt, and all that followed.

    A `summary` stands for all that came before, but for the last `kept` messages.
    """

    agent: str
    messages: tuple[Message, ...] = ()
    last_turns: int | None = None
    holder: str | None = None
    """The agent that the conversation was last handed to."""
    handed: bool = False
    """Whether this is only the rest of its parent's exchange."""
    summary: Message | None = None
    kept: int = 0

    def then(self, later: "Exchange") -> "Exchange":
        """One exchange that has the effect of these two."""
        if later.summary is None:
            return replace(self, messages=self.messages + later.messages)
        own = self.messages[max(0, len(self.messages) - later.kept) :]
        return replace(self, messages=own + later.messages, summary=later.summary, kept=later.kept - len(own))


def messages_of(exchanges: Iterable[Exchange]) -> list[Message]:
    messages: list[Message] = []
    for exchange in exchanges:
        if exchange.summary:
            messages = [exchange.summary, *messages[max(0, len(messages) - exchange.kept) :]]
        messages += exchange.messages
    return messages


def carried(earlier: tuple[Exchange, ...], new: tuple[Exchange, ...]) -> tuple[Exchange, ...]:
    """The exchanges that later runs can still need. What a window or a summary has left behind is only in the log."""
    kept = earlier + new
    for agent, last in {each.agent: each for each in new if each.last_turns or each.summary}.items():
        own = [exchange for exchange in kept if exchange.agent == agent]
        if last.last_turns:
            own = own[-last.last_turns :]
        else:
            own = [Exchange(agent, tuple(messages_of(own)), holder=own[-1].holder)]
        kept = (*(exchange for exchange in kept if exchange.agent != agent), *own)
    return kept


def summary_of(event: Summarized) -> Exchange:
    text = f"A summary of the conversation so far:\n{event.text}"
    return Exchange("", summary=Message("user", (Text(text),)), kept=event.kept)


def estimate_tokens(messages: Iterable[Message]) -> int:
    """A rough count that needs no tokenizer, and is the same for every provider."""
    parts = [part for message in messages for part in message.content]
    parts += [inner for part in parts if isinstance(part, ToolResult) for inner in part.content]
    size = sum(len(msgspec.json.encode(part)) for part in parts if not isinstance(part, ToolResult | Image))
    return size // BYTES_PER_TOKEN + TOKENS_PER_IMAGE * sum(isinstance(part, Image) for part in parts)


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
        case Prompted() if event.content:
            return Message("user", event.content)
        case ModelReplied():
            return Message("assistant", tuple(_sendable(p) if isinstance(p, ToolCall) else p for p in event.content))
        case AnswerRejected():
            text = f"That answer cannot be used: {event.reason}\nAnswer again, with only the corrected JSON."
        case Nudged():
            text = event.text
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


def exchange_of(agent: str, events: Sequence[Event], returned: Mapping[str, ToolReturned]) -> Exchange | None:
    """What an llm agent's effects add to its conversation, if it has memory."""
    if not events or not isinstance(prompt := events[0], Prompted) or not prompt.memory:
        return None
    exchange = Exchange(agent, last_turns=prompt.last_turns, handed=not prompt.content)
    messages: list[Message] = []
    for event in events:
        if isinstance(event, Summarized) and event.lasting:
            exchange, messages = exchange.then(Exchange(agent, tuple(messages))).then(summary_of(event)), []
        elif message := message_of(event):
            messages.append(message)
            if calls := message.calls:
                messages.append(results_of(calls, returned))
    return exchange.then(Exchange(agent, tuple(messages)))


def _sendable(call: ToolCall) -> ToolCall:
    """Providers refuse a history with malformed arguments. The model sees what it wrote in the call's error."""
    try:
        _parse_object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return replace(call, arguments="{}")
    return call
