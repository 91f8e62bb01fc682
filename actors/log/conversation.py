"""Conversations, derived from events. Whatever happened, each tool call gets exactly one result."""

import hashlib
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from ...topology.persistent import PersistentMap
from ...topology.values import as_text
from ..message import Frozen
from ..ports.model import Content, Document, Media, Message, Text, ToolCall, ToolResult
from .content import with_files_named
from .events import (
    AnswerRejected,
    Event,
    MessageReceived,
    ModelReplied,
    Nudged,
    Prompted,
    RunStarted,
    Summarized,
    ToolCalled,
    ToolReturned,
    Truncated,
)

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
BASE64_PER_DOCUMENT_TOKEN = 32

OUTCOME_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
NEVER_RAN = (Text("The call was cancelled before it ran."),)

_ID_LETTERS = ((string.ascii_letters + string.digits) * 5).encode()[:256]
_parse_object = msgspec.json.Decoder(dict).decode


class SummaryPoint(Frozen, frozen=True):
    """After `at` of an exchange's messages, a summary replaced all of the conversation but its last `kept`."""

    at: int
    text: str
    kept: int
    digest: str


class Truncation(Frozen, frozen=True):
    """The model is shown `limit` characters of this result. At 0, it is not shown its images and documents either."""

    result: ToolResult
    limit: int


class Exchange(Frozen, frozen=True, omit_defaults=True):
    """One activation's part of an agent's conversation: its prompt, and all that followed."""

    agent: str
    messages: tuple[Message, ...] = ()
    last_turns: int | None = None
    holder: str | None = None
    """The agent that the conversation was last handed to."""
    handed: bool = False
    """Whether the agent got the conversation by a handoff, so that this continues its parent's exchange."""
    summaries: tuple[SummaryPoint, ...] = msgspec.field(name="cuts", default=())
    limits: tuple[tuple[str, int], ...] = ()
    """The limits from its `truncated` events, in order. They may apply to results in earlier exchanges."""

    def then(self, later: "Exchange") -> "Exchange":
        summaries = tuple(replace(summary, at=summary.at + len(self.messages)) for summary in later.summaries)
        messages, limits = self.messages + later.messages, self.limits + later.limits
        return replace(self, messages=messages, summaries=self.summaries + summaries, limits=limits)


class _Link(Frozen, frozen=True):
    exchange: Exchange
    earlier: "_Link | None"


class Exchanges(Frozen, frozen=True):
    """All the exchanges that a branch sees. Adding one, or reading an agent's last few, does not touch the others."""

    first: tuple[Exchange, ...] = ()
    added: PersistentMap[str, _Link] = PersistentMap()

    def then(self, exchanges: Iterable[Exchange]) -> "Exchanges":
        added = self.added
        for exchange in exchanges:
            added = added.updated([(exchange.agent, _Link(exchange, added.get(exchange.agent)))])
        return self if added is self.added else Exchanges(self.first, added)

    def newest_first(self, agent: str) -> Iterator[Exchange]:
        yield from _follow(self.added.get(agent))
        yield from (exchange for exchange in reversed(self.first) if exchange.agent == agent)

    def flattened(self) -> "Exchanges":
        """The same in a form that can be pickled."""
        added = (exchange for _, link in self.added.items() for exchange in reversed(list(_follow(link))))
        return Exchanges((*self.first, *added))


def _follow(link: _Link | None) -> Iterator[Exchange]:
    while link is not None:
        yield link.exchange
        link = link.earlier


def messages_of(exchanges: Iterable[Exchange]) -> list[Message]:
    """The conversation that these exchanges make up. A summary is used only if the messages match its digest."""
    messages: list[Message] = []
    for exchange in exchanges:
        done = 0
        for summary in exchange.summaries:
            messages += exchange.messages[done : summary.at]
            done = summary.at
            if digest_of(messages) == summary.digest:
                messages = _summarised(messages, summary.text, summary.kept)
        messages += exchange.messages[done:]
    return messages


def results_in(messages: Iterable[Message]) -> Iterator[ToolResult]:
    for message in messages:
        if message.role == "tool":
            yield from (part for part in message.content if isinstance(part, ToolResult))


def truncations_in(messages: Iterable[Message], limits: Iterable[tuple[str, int]]) -> tuple[Truncation, ...]:
    latest = dict(limits)
    return tuple(Truncation(r, latest[r.id]) for r in results_in(messages) if r.id in latest) if latest else ()


def limits_of(exchanges: Iterable[Exchange]) -> Iterator[tuple[str, int]]:
    return (limit for exchange in exchanges for limit in exchange.limits)


def holder_of(newest_first: Iterable[Exchange]) -> str | None:
    """The agent that had the conversation last. An exchange with no reply in it does not count."""
    return next((each.holder for each in newest_first if each.holder or len(each.messages) > 1), None)


def _summarised(messages: Sequence[Message], summary: str, kept: int) -> list[Message]:
    opening = Message("user", (Text(f"A summary of the conversation so far:\n{summary}"),))
    return [opening, *messages[max(0, len(messages) - kept) :]]


def digest_of(messages: Sequence[Message]) -> str:
    return hashlib.blake2b(msgspec.json.encode(messages), digest_size=8).hexdigest()


def carried(earlier: tuple[Exchange, ...], new: tuple[Exchange, ...]) -> tuple[Exchange, ...]:
    """The exchanges that later runs need. Those outside `last_turns`, or replaced by a summary, are dropped."""
    kept = earlier + new
    for agent, last in {each.agent: each for each in new if each.last_turns or each.summaries}.items():
        own = [exchange for exchange in kept if exchange.agent == agent]
        own = own[-last.last_turns :] if last.last_turns else [_collapsed(agent, own)]
        kept = (*(exchange for exchange in kept if exchange.agent != agent), *own)
    return kept


def with_history(exchanges: tuple[Exchange, ...], started: RunStarted) -> tuple[Exchange, ...]:
    """A run's `history` replaces its agents' exchanges. It is cut at each prompt, so that `last_turns` applies."""
    if not started.history_for:
        return exchanges
    history = started.history
    starts = [index for index, message in enumerate(history) if message.role == "user"]
    turns = [history[start:end] for start, end in pairwise([*starts, len(history)])]
    kept = [exchange for exchange in exchanges if exchange.agent not in started.history_for]
    return (*kept, *(Exchange(agent, turn) for agent in started.history_for for turn in turns))


def with_edit_noted(intent: Event | None, content: tuple[Content, ...]) -> tuple[Content, ...]:
    """The conversation keeps the call as the model made it, so its result has to say what really ran."""
    if not (isinstance(intent, ToolCalled) and intent.edited):
        return content
    return (
        Text(f"A person edited this call before approving it. Its arguments were: {as_text(intent.args_json)}\n"),
        *content,
    )


def _collapsed(agent: str, exchanges: Sequence[Exchange]) -> Exchange:
    messages = tuple(messages_of(exchanges))
    limits = tuple((each.result.id, each.limit) for each in truncations_in(messages, limits_of(exchanges)))
    return Exchange(agent, messages, holder=holder_of(reversed(exchanges)), limits=limits)


def estimate_tokens(messages: Iterable[Message]) -> int:
    """A rough count that needs no tokenizer, and is the same for every provider."""
    parts = [part for message in messages for part in message.content]
    parts += [inner for part in parts if isinstance(part, ToolResult) for inner in part.content]
    size = sum(len(msgspec.json.encode(part)) for part in parts if not isinstance(part, ToolResult | Media))
    return size // BYTES_PER_TOKEN + sum(media_tokens(part) for part in parts if isinstance(part, Media))


def media_tokens(part: Media) -> int:
    return TOKENS_PER_IMAGE + (len(part.data or "") // BASE64_PER_DOCUMENT_TOKEN if isinstance(part, Document) else 0)


def call_id(run_number: int, branch: str, index: int, call: ToolCall) -> str:
    """An id that is the same under every schedule. Nine letters and digits is a form that every provider takes.

    It covers the tool and the arguments, so that an approval can never reach a call other than the one it was for.
    """
    identity = f"{run_number}/{branch}#{index}/{call.name}/{call.arguments}"
    digest = hashlib.blake2b(identity.encode(), digest_size=9).digest()
    return digest.translate(_ID_LETTERS).decode()


def message_of(event: Event) -> Message | None:
    """What an llm agent's event adds to its conversation."""
    if type(event) is ModelReplied:
        return Message("assistant", tuple([sendable(p) if type(p) is ToolCall else p for p in event.content]))
    match event:
        case Prompted() if event.content:
            return Message("user", event.content)
        case AnswerRejected():
            text = f"That answer cannot be used: {event.reason}\nAnswer again, with only the corrected JSON."
        case Nudged():
            text = event.text
        case MessageReceived():
            sender = f"Message from {event.sender}: " if event.sender else ""
            text = sender + with_files_named(as_text(event.data_json))
        case _:
            return None
    return Message("user", (Text(text),))


class Conversation:
    """Folds the effects of one llm activation. A live agent and the session's record both use this.

    `messages` is what the next request holds. The other fields become the activation's `Exchange`.
    """

    def __init__(self, earlier: Iterable[Message] = (), truncations: Iterable[Truncation] = ()) -> None:
        self.messages = list(earlier)
        self.truncations = {each.result.id: each for each in truncations}
        """By call id. A result stays here, and can be read, after a summary has replaced its message."""
        self.added: list[Message] = []
        self.summaries: list[SummaryPoint] = []
        self.limits: list[tuple[str, int]] = []

    def apply(self, event: Event) -> None:
        if message := message_of(event):
            self._add(message)
        elif isinstance(event, Summarized):
            self.summaries.append(SummaryPoint(len(self.added), event.text, event.kept, event.digest))
            self.messages = _summarised(self.messages, event.text, event.kept)
        elif isinstance(event, Truncated):
            self.limits += event.limits
            self.truncations |= {each.result.id: each for each in truncations_in(self.messages, event.limits)}

    def add_results(self, calls: Iterable[ToolCall], returned: Mapping[str, ToolReturned]) -> None:
        """Answer a turn's calls. A call that is missing from `returned` never ran."""
        results = []
        for call in calls:
            event = returned.get(call.id)
            content, failed = (event.content, event.status != "ok") if event else (NEVER_RAN, True)
            results.append(ToolResult(call.id, call.name, content, failed))
        self._add(Message("tool", tuple(results)))

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self.added.append(message)


def exchange_of(
    agent: str, prompt: Prompted, events: Iterable[Event], returned: Mapping[str, ToolReturned]
) -> Exchange:
    """What an llm agent's effects, of which the prompt is the first, add to its memory."""
    folded = Conversation()
    for event in events:
        folded.apply(event)
        if isinstance(event, ModelReplied) and (calls := folded.messages[-1].calls):
            folded.add_results(calls, returned)
    messages, summaries, limits = tuple(folded.added), tuple(folded.summaries), tuple(folded.limits)
    return Exchange(agent, messages, prompt.last_turns, handed=not prompt.content, summaries=summaries, limits=limits)


def sendable(call: ToolCall) -> ToolCall:
    """Providers refuse a history with malformed arguments. The model sees what it wrote in the call's error."""
    try:
        _parse_object(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return replace(call, arguments="{}")
    return call
