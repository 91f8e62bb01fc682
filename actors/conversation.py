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

_ID_LETTERS = ((string.ascii_letters + string.digits) * 5).encode()[:256]
_parse_object = msgspec.json.Decoder(dict).decode


class Cut(Frozen, frozen=True):
    """After `at` of an exchange's messages, a summary replaced all of the conversation but its last `kept`."""

    at: int
    text: str
    kept: int
    digest: str


class Exchange(Frozen, frozen=True, omit_defaults=True):
    """One activation's part of an agent's conversation: its prompt, and all that followed."""

    agent: str
    messages: tuple[Message, ...] = ()
    last_turns: int | None = None
    holder: str | None = None
    """The agent that the conversation was last handed to."""
    handed: bool = False
    """Whether this is only the rest of its parent's exchange."""
    cuts: tuple[Cut, ...] = ()

    def then(self, later: "Exchange") -> "Exchange":
        cuts = tuple(replace(cut, at=cut.at + len(self.messages)) for cut in later.cuts)
        return replace(self, messages=self.messages + later.messages, cuts=self.cuts + cuts)


def messages_of(exchanges: Iterable[Exchange]) -> list[Message]:
    """A summary applies only to the very conversation that it was made of."""
    messages: list[Message] = []
    for exchange in exchanges:
        done = 0
        for cut in exchange.cuts:
            messages += exchange.messages[done : cut.at]
            done = cut.at
            if digest_of(messages) == cut.digest:
                messages = summarised(messages, cut.text, cut.kept)
        messages += exchange.messages[done:]
    return messages


def holder_of(exchanges: Sequence[Exchange]) -> str | None:
    """Who had the conversation last. An exchange that was cancelled before anyone answered changes nothing."""
    return next((each.holder for each in reversed(exchanges) if each.holder or len(each.messages) > 1), None)


def summarised(messages: Sequence[Message], summary: str, kept: int) -> list[Message]:
    opening = Message("user", (Text(f"A summary of the conversation so far:\n{summary}"),))
    return [opening, *messages[max(0, len(messages) - kept) :]]


def digest_of(messages: Sequence[Message]) -> str:
    return hashlib.blake2b(msgspec.json.encode(messages), digest_size=8).hexdigest()


def carried(earlier: tuple[Exchange, ...], new: tuple[Exchange, ...]) -> tuple[Exchange, ...]:
    """The exchanges that later runs can still need. What a window or a summary has left behind is only in the log."""
    kept = earlier + new
    for agent, last in {each.agent: each for each in new if each.last_turns or each.cuts}.items():
        own = [exchange for exchange in kept if exchange.agent == agent]
        own = (
            own[-last.last_turns :]
            if last.last_turns
            else [Exchange(agent, tuple(messages_of(own)), holder=holder_of(own))]
        )
        kept = (*(exchange for exchange in kept if exchange.agent != agent), *own)
    return kept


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
    return digest.translate(_ID_LETTERS).decode()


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
    messages: list[Message] = []
    cuts = []
    for event in events:
        if isinstance(event, Summarized):
            cuts.append(Cut(len(messages), event.text, event.kept, event.digest))
        elif message := message_of(event):
            messages.append(message)
            if calls := message.calls:
                messages.append(results_of(calls, returned))
    return Exchange(agent, tuple(messages), prompt.last_turns, handed=not prompt.content, cuts=tuple(cuts))


def _sendable(call: ToolCall) -> ToolCall:
    """Providers refuse a history with malformed arguments. The model sees what it wrote in the call's error."""
    try:
        _parse_object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return replace(call, arguments="{}")
    return call
