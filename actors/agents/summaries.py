"""Which part of a long conversation to summarise, and how to ask for that. Pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...topology.values import NULL
from ..conversation import estimate_tokens
from ..model import Message, Request, Text

INSTRUCTION = (
    "Summarise the conversation that you are given. Your summary will replace it, and the assistant will go on from "
    "the summary alone. Keep what the user asked for, each fact, name, number and decision that may still matter, what "
    "tools have done, and what is left to do. Be brief, and give only the summary."
)


def older_part(messages: Sequence[Message], threshold: int) -> int:
    """How many messages to summarise: none under the threshold, and then all but about half of it.

    The last message always stays, and a call stays with its results.
    """
    if estimate_tokens(messages) <= threshold:
        return 0
    cut, tokens = None, 0
    for position in reversed(range(len(messages))):
        tokens += estimate_tokens(messages[position : position + 1])
        if cut is not None and tokens > threshold // 2:
            break
        if messages[position].role != "tool":
            cut = position
    return cut if cut and cut > 1 else 0  # One message alone is a prompt, or the last summary.


def request_for(request: Request, older: Sequence[Message]) -> Request:
    lines = []
    for message in older:
        calls = "".join(f"\n(calls {call.name} with {call.arguments})" for call in message.calls)
        lines.append(f"{message.role}: {message.text}{calls}")
    transcript = Message("user", (Text("\n\n".join(lines)),))
    return replace(
        request, instruction=INSTRUCTION, messages=(transcript,), tools=(), output_schema_json=NULL, purpose="summary"
    )
