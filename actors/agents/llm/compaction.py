"""How a conversation is kept short enough to send: which results to cut, and which turns to summarise. Pure.

Each function takes the messages as the model is shown them, so with the results that are cut already in that form.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from ....topology.values import NULL
from ...log.conversation import BYTES_PER_TOKEN, Truncation, estimate_tokens, media_tokens, results_in
from ...message import Frozen
from ...ports.model import Message, Request, Text, ToolResult
from .truncation import SMALLEST_PAGE, ends_of

PREVIEW_CHARACTERS = 16_000
"""How much of a result is shown when no `max_output` says."""
SMALLEST_SUMMARY_TOKENS = 200
"""If a request to summarise so little is refused, the conversation is not what makes it too long."""

Limits: TypeAlias = tuple[tuple[str, int], ...]
"""How many characters to show, by the id of a call."""


class Summary(Frozen, frozen=True):
    """Summarise the first `count` messages, from at most so many characters of them."""

    count: int
    characters: int | None = None


INSTRUCTION = (
    "Summarise the conversation that you are given. Your summary will replace it, and the assistant will go on from "
    "the summary alone. Keep what the user asked for, each fact, name, number and decision that may still matter, what "
    "tools have done, the ids of results that were cut, and what is left to do. Be brief, and give only the summary."
)


def planned_limits(
    messages: Sequence[Message],
    cut: Mapping[str, Truncation],
    max_output: Callable[[str], int | None],
    threshold: int | None,
    reader: str,
) -> Limits:
    """The new limits that `max_output`, by a tool's name, and `summarize_after_tokens` ask for."""
    limits = []
    for result in results_in(messages):
        if result.name == reader:  # A page is no longer than the limit of the result that it is from.
            continue
        length = _shown_length(result, cut)
        limit = min(length, max_output(result.name) or length)
        if threshold and limit > threshold * BYTES_PER_TOKEN:
            limit = min(limit, max(SMALLEST_PAGE, min(threshold, PREVIEW_CHARACTERS)))
        if limit < length:
            limits.append((result.id, limit))
    return tuple(limits)


def planned_summary(messages: Sequence[Message], threshold: int) -> Summary | None:
    """None under the threshold, and then all but about half of it. One message alone is a prompt, or a summary."""
    if estimate_tokens(messages) <= threshold or (count := _older_part(messages, threshold // 2)) < 2:
        return None
    return Summary(count)


def after_overflow(
    messages: Sequence[Message], cut: Mapping[str, Truncation], overflows: int, *, just_summarised: bool
) -> Summary | Limits | None:
    """The next step, when that many requests in a row were too long. The model's window is not known.

    What loses least comes first: a cut result can still be read, and a summarised turn cannot.
    """
    results = list(results_in(messages))
    if long := tuple((r.id, PREVIEW_CHARACTERS) for r in results if _shown_length(r, cut) > PREVIEW_CHARACTERS):
        return long
    total = estimate_tokens(messages)
    count = _older_part(messages, total // 4)
    older = estimate_tokens(messages[:count])
    if (count < 2 or older < total // 4) and (limits := _halved(results, cut)):
        return limits
    if not count or (count == 1 and (just_summarised or older < total // 4)):
        # The model's own latest turn can be what does not fit. A prompt that has yet to be answered is kept whole.
        if messages[-1].role == "user" or total < SMALLEST_SUMMARY_TOKENS:
            return None
        count, older = len(messages), total
    if overflows == 1:
        return Summary(count)
    # Each refusal after the first was that of a request for a summary.
    if (tokens := older >> (overflows - 1)) < SMALLEST_SUMMARY_TOKENS:
        return None
    if count < len(messages):
        count = _leading_part(messages[: count + 1], tokens)
    return Summary(count, tokens * BYTES_PER_TOKEN)


def request_for(request: Request, messages: Sequence[Message], summary: Summary) -> Request:
    lines = []
    for message in messages[: summary.count]:
        calls = "".join(f"\n(calls {call.name} with {call.arguments})" for call in message.calls)
        lines.append(f"{message.role}: {message.text}{calls}")
    text = "\n\n".join(lines)
    transcript = Message("user", (Text(ends_of(text, summary.characters or len(text))),))
    return replace(
        request, instruction=INSTRUCTION, messages=(transcript,), tools=(), output_schema_json=NULL, purpose="summary"
    )


def _shown_length(result: ToolResult, cut: Mapping[str, Truncation]) -> int:
    return cut[result.id].limit if result.id in cut else len(result.text)


def _halved(results: list[ToolResult], cut: Mapping[str, Truncation]) -> Limits:
    """Halve the longest results, or leave out the results' images and documents if those take more room."""
    lengths = {result.id: _shown_length(result, cut) for result in results}
    media = {r.id: sum(media_tokens(part) for part in r.content if not isinstance(part, Text)) for r in results}
    limit = max(SMALLEST_PAGE, max(lengths.values(), default=0) // 2)
    longest = tuple((id, limit) for id, length in lengths.items() if length > limit)
    if longest and sum(lengths.values()) > sum(media.values()) * BYTES_PER_TOKEN:
        return longest
    return tuple((id, 0) for id, tokens in media.items() if tokens)


def _older_part(messages: Sequence[Message], kept_tokens: int) -> int:
    """How many messages come before the latest so many tokens. The last one stays, and a call with its results."""
    count, tokens = None, 0
    for position in reversed(range(len(messages))):
        tokens += estimate_tokens(messages[position : position + 1])
        if count is not None and tokens > kept_tokens:
            break
        if messages[position].role != "tool":
            count = position
    return count or 0


def _leading_part(messages: Sequence[Message], tokens: int) -> int:
    """How many messages make up the first so many tokens. It is two or more if it can be, so that it shortens."""
    count = 0
    for position in range(1, len(messages)):
        tokens -= estimate_tokens(messages[position - 1 : position])
        if tokens < 0 and count >= 2:
            break
        if messages[position].role != "tool":
            count = position
    return count
