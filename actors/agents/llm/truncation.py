"""Tool results that are too long to show whole: what the model sees of one, and the tool that reads the rest. Pure.

The conversation always holds a result whole. Only the copy that goes into a request is cut.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from ....topology.errors import ShapeError
from ....topology.functions.shapes import Shape
from ....topology.values import Json, decode, encode
from ...log.conversation import Truncation, results_in
from ...message import Frozen
from ...ports.model import Message, Text, ToolDefinition, ToolResult

SMALLEST_PAGE = 500
"""In characters, as are all sizes here."""
_AROUND_A_MATCH = 150
_MOST_LISTED = 20


class _Arguments(Frozen, frozen=True, forbid_unknown_fields=True):
    id: Annotated[str, Meta(description="The id of the result.")]
    offset: Annotated[int, Meta(ge=0, description="The character at which to start.")] = 0
    search: Annotated[str, Meta(description="Give only the lines that hold this text, in any case.")] = ""


_ARGUMENTS = Shape(_Arguments, lenient=True)
_PARAMETERS = encode({key: value for key, value in decode(_ARGUMENTS.schema).items() if key != "title"})


def reader(taken: Iterable[str]) -> ToolDefinition:
    """The tool that reads cut results, under a name that none of the agent's own tools has."""
    name, names = "read_result", set(taken)
    while name in names:
        name += "_"
    return ToolDefinition(name, "Read a page of a tool's result that was cut, or search it.", _PARAMETERS)


def shown(messages: Sequence[Message], truncations: Mapping[str, Truncation], reader: str) -> tuple[Message, ...]:
    """The conversation as the model gets it."""
    if not truncations:
        return tuple(messages)

    def cut(result: ToolResult) -> ToolResult:
        return _cut(truncations[result.id], reader) if result.id in truncations else result

    return tuple(Message("tool", tuple(map(cut, results_in([m])))) if m.role == "tool" else m for m in messages)


def ends_of(text: str, limit: int, advice: str = "") -> str:
    """The text's start and end, `limit` characters in all, around a note of what is missing."""
    if len(text) <= limit:
        return text
    start, end = limit - limit // 2, len(text) - limit // 2
    return f"{text[:start]}\n[Characters {start} to {end} of {len(text)} are not shown.{advice}]\n{text[end:]}"


def _cut(truncation: Truncation, reader: str) -> ToolResult:
    result, limit = truncation.result, truncation.limit
    text = ends_of(result.text, limit, f' To read or search them, call {reader} with the id "{result.id}".')
    media = tuple(part for part in result.content if not isinstance(part, Text))
    if media and not limit:
        text, media = f"{text}[Its {len(media)} images or documents do not fit the context, and are not shown.]", ()
    return replace(result, content=(Text(text), *media))


def read(cut: Iterable[Truncation], arguments: Json) -> str:
    """Answer a call to the reader, or raise a `ShapeError` that tells the model what to fix."""
    asked: _Arguments = _ARGUMENTS.decode(arguments)
    truncations = {each.result.id: each for each in cut}
    if asked.id not in truncations:
        known = [f"{id} (from {each.result.name})" for id, each in truncations.items()][-_MOST_LISTED:]
        raise ShapeError(f"no cut result has the id {asked.id!r:.80}; the ids are {', '.join(known)}")
    text, size = truncations[asked.id].result.text, max(truncations[asked.id].limit, SMALLEST_PAGE)
    if asked.search:
        return _search(text, asked.search, asked.offset, size)
    if asked.offset >= len(text):
        raise ShapeError(f"the offset is past the end; the result has {len(text)} characters")
    end = min(asked.offset + size, len(text))
    return f"[Characters {asked.offset} to {end} of {len(text)}]\n{text[asked.offset : end]}"


def _search(text: str, wanted: str, offset: int, size: int) -> str:
    """Plain text only: a model's regular expression could take for ever."""
    pattern, lines = re.compile(re.escape(wanted), re.IGNORECASE), list[str]()
    while match := pattern.search(text, min(offset, len(text))):
        low, high = max(0, match.start() - _AROUND_A_MATCH), match.end() + _AROUND_A_MATCH
        start = max(low, text.rfind("\n", low, match.start()) + 1)
        end = high if (line_end := text.find("\n", match.end(), high)) < 0 else line_end
        line = f"[At {start}] {text[start:end]}"
        size -= len(line) + 1
        if size < 0 and lines:
            return "\n".join([*lines, f"[There are more matches from the offset {match.start()} on.]"])
        lines.append(line)
        # A line that was shown to its end is done. In a longer one, each match gets its own surroundings.
        offset = match.end() if line_end < 0 else end
    return "\n".join(lines) or "[No match.]"
