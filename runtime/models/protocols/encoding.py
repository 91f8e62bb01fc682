"""What the encoders of all protocols share: a conversation that every provider accepts, and the use of `params`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ....actors.ports.model import (
    PDF,
    Content,
    Document,
    Image,
    Media,
    Message,
    Opaque,
    Part,
    Text,
    ToolCall,
    ToolResult,
)
from ....topology.functions.tool_names import MAX_NAME_LENGTH, NOT_IN_A_NAME
from ....topology.values import Json

BLANK = "(empty)"
"""The placeholder for empty text, where a provider requires some."""
PAUSED = Json(b'{"type":"paused"}')
"""Marks a reply that the model paused and must continue. It is that reply's last part, and is never sent."""

_BLANK_PROMPT = Message("user", (Text(BLANK),))
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_MEDIA_TYPES = frozenset({Image, Document})
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.+)", re.DOTALL)


def normalize(messages: Iterable[Message], protocol: str) -> list[Message]:
    """Normalize a conversation so that no message is empty and no role comes twice in a row.

    It never starts with an assistant message, and ends with one only if that reply was paused in this `protocol`.
    """
    kept: list[Message] = []
    paused = False
    for message in messages:
        if message.role == "assistant":
            if paused:
                message = Message("assistant", kept.pop().content[:-1] + message.content)
            paused = _is_paused(message, protocol)
            # Drop a message that has only reasoning: providers reject it.
            if ToolCall in map(type, message.content) or message.text.strip() or paused:
                kept += (_BLANK_PROMPT, message) if not kept or kept[-1].role == "assistant" else (message,)
        elif message.role == "tool":
            kept.append(message)
            paused = False
        elif parts := sendable(message.content):
            # The paused reply was never continued. Keep only its text, since a call to a provider's own tool is
            # rejected without its result.
            if paused:
                text, paused = kept.pop().text, False
                kept += [Message("assistant", (Text(text),))] if text.strip() else []
            if kept and kept[-1].role == "user":
                earlier = kept.pop().content
                gap = (Text("\n\n"),) if isinstance(earlier[-1], Text) and isinstance(parts[0], Text) else ()
                parts = sendable((*earlier, *gap, *parts))
            kept.append(Message("user", parts))
    if not kept or (kept[-1].role == "assistant" and not paused):
        kept.append(_BLANK_PROMPT)
    return kept


def _is_paused(message: Message, protocol: str) -> bool:
    last = message.content[-1] if message.content else None
    return type(last) is Opaque and last.protocol == protocol and last.data_json == PAUSED


def sendable(content: Sequence[Part]) -> tuple[Content, ...]:
    """The texts and files of `content` in order, with adjacent texts joined and blank texts dropped."""
    if len(content) == 1 and type(only := content[0]) is Text:
        return (only,) if only.text.strip() else ()
    parts: list[Content] = []
    for given in content:
        part = _media(given) if isinstance(given, Media) else given
        if isinstance(part, Text) and parts and isinstance(parts[-1], Text):
            parts[-1] = Text(parts[-1].text + part.text)
        elif isinstance(part, Content):
            parts.append(part)
    return tuple(part for part in parts if not isinstance(part, Text) or part.text.strip())


def _media(part: Media) -> Content:
    """Normalize a file, or replace it with a note. An unsupported file would fail every later request too."""
    media_type, data = part.media_type, part.data
    if part.url and (inline := _DATA_URL.fullmatch(part.url)):
        media_type, data = inline.groups()
    elif part.url:
        return (
            part
            if part.url.lower().startswith(("http://", "https://"))
            else Text(f"[{describe_file(part)}, not shown]")
        )
    media_type = str(media_type).lower().replace("image/jpg", "image/jpeg")
    data = "".join(str(data).split())  # `base64.encodebytes` and the `base64` command break their lines.
    if data and media_type in (_IMAGE_TYPES if isinstance(part, Image) else (PDF,)):
        return replace(part, media_type=media_type, data=data, url=None)
    return Text(f"[{type(part).__name__.lower()} of type {media_type}, not shown]")


def describe_file(part: Media) -> str:
    """Describe a file, for the note that replaces it in a request."""
    kind = " ".join(filter(None, ("document", part.name))) if isinstance(part, Document) else "image"
    return f"{kind} at {part.url[:100]}" if part.url else f"{kind} of type {part.media_type}"


def data_url(part: Media) -> str:
    return f"data:{part.media_type};base64,{part.data}"


def file_name(document: Document) -> str:
    """A name that ends in .pdf. OpenAI requires a file name, and infers the file's type from its suffix."""
    name = document.name or "document"
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def media_after_results(messages: Iterable[Message], *, errors_only: bool = False) -> Iterator[Message]:
    """Move files out of tool results into a user message after them, with a label that names each file's call."""
    for message in messages:
        if message.role != "tool" or not has_media([p for r in message.content for p in getattr(r, "content", ())]):
            yield message
            continue
        results: list[Part] = []
        moved: list[Part] = []
        for result in message.content:
            if isinstance(result, ToolResult) and has_media(result.content) and (result.is_error or not errors_only):
                parts, call = sendable(result.content), f"the call {result.id} to {call_name(result.name)}"
                for kind in (Image, Document):
                    for number, file in enumerate((part for part in parts if isinstance(part, kind)), 1):
                        moved += (Text(f"{kind.__name__} {number} of {call}:"), file)
                text = "\n".join(part.text for part in parts if isinstance(part, Text))
                follow = "files" if any(isinstance(part, Document) for part in parts) else "images"
                result = replace(result, content=(Text(text or f"(see the {follow} that follow)"),))
            results.append(result)
        yield Message("tool", tuple(results))
        if moved:
            yield Message("user", tuple(moved))


def has_media(content: Iterable[Part]) -> bool:
    return not _MEDIA_TYPES.isdisjoint(map(type, content))


def result_text(result: ToolResult) -> str:
    """The text of a tool result. OpenAI's protocols have no flag for a failed call, so "Error:" is prefixed."""
    text = result.text or BLANK
    return f"Error: {text}" if result.is_error and not text.lower().startswith("error") else text


def call_name(name: str) -> str:
    """Sanitize a tool's name. A model may invent a name that its provider then rejects in the history."""
    return NOT_IN_A_NAME.sub("_", name)[:MAX_NAME_LENGTH] or "_"


def overlay(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Merge `params` into a request body. A null removes a key, and `tools` is appended to the agent's tools."""
    for key, value in params.items():
        if value is None:
            body.pop(key, None)
        elif key == "tools" and isinstance(value, list):
            body[key] = [*body.get(key, ()), *value]
        else:
            body[key] = value
    if not body.get("tools"):
        # A model's params apply to all agents that use it, but these keys are errors in a request with no tools.
        for key in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(key, None)
    return body
