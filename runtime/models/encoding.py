"""What the encoders of both protocols share: a conversation that every provider accepts, and the use of `params`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ...actors.model import Image, Message, Part, Text, ToolResult
from ...topology.tool_names import LONGEST, NOT_IN_A_NAME

BLANK = "(empty)"
"""Stands in where a provider demands text and there is none."""

_BLANK_PROMPT = Message("user", (Text(BLANK),))
_IMAGE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_DATA_URL = re.compile(r"data:(image/[^;,]+);base64,(.+)", re.DOTALL)


def tidy(messages: Iterable[Message]) -> list[Message]:
    """The conversation with no empty message and no role twice in a row. The model neither opens nor closes it."""
    kept: list[Message] = []
    for message in messages:
        last = kept[-1].role if kept else None
        if message.role == "assistant":
            # Reasoning that led to nothing goes too: providers refuse a message that holds nothing else.
            if message.calls or message.text.strip():
                kept += (_BLANK_PROMPT, message) if last in (None, "assistant") else (message,)
        elif message.role == "tool":
            kept.append(message)
        elif parts := sendable(message.content):
            if last == "user":
                earlier = kept.pop().content
                gap = (Text("\n\n"),) if isinstance(earlier[-1], Text) and isinstance(parts[0], Text) else ()
                parts = sendable((*earlier, *gap, *parts))
            kept.append(Message("user", parts))
    if not kept or kept[-1].role == "assistant":
        kept.append(_BLANK_PROMPT)
    return kept


def sendable(content: Iterable[Part]) -> tuple[Text | Image, ...]:
    """Texts and images in their order, with neighbouring texts joined and blank ones left out."""
    parts: list[Text | Image] = []
    for given in content:
        part = _image(given) if isinstance(given, Image) else given
        if isinstance(part, Text) and parts and isinstance(parts[-1], Text):
            parts[-1] = Text(parts[-1].text + part.text)
        elif isinstance(part, Text | Image):
            parts.append(part)
    return tuple(part for part in parts if isinstance(part, Image) or part.text.strip())


def _image(image: Image) -> Text | Image:
    """One image that a provider cannot take would have every later request of its conversation refused."""
    if image.url and (inline := _DATA_URL.fullmatch(image.url)):
        image = Image(*inline.groups())
    if image.url:
        fetchable = image.url.lower().startswith(("http://", "https://"))
        return image if fetchable else Text(f"[image at {image.url[:100]}, not shown]")
    media_type = str(image.media_type).lower().replace("image/jpg", "image/jpeg")
    data = "".join(str(image.data).split())  # `base64.encodebytes` and the `base64` command break their lines.
    if data and media_type in _IMAGE_TYPES:
        return Image(media_type, data)
    return Text(f"[image of type {media_type}, not shown]")


def images_after_results(messages: Iterable[Message], *, errors_only: bool = False) -> Iterator[Message]:
    """Move tool results' images to a user message that follows all of the turn's results, and names the calls."""
    for message in messages:
        if message.role != "tool":
            yield message
            continue
        results: list[Part] = []
        moved: list[Part] = []
        for result in message.content:
            if isinstance(result, ToolResult) and has_images(result.content) and (result.is_error or not errors_only):
                parts = sendable(result.content)
                for number, image in enumerate((part for part in parts if isinstance(part, Image)), 1):
                    moved += (Text(f"Image {number} of the call {result.id} to {call_name(result.name)}:"), image)
                text = "\n".join(part.text for part in parts if isinstance(part, Text))
                result = replace(result, content=(Text(text or "(see the images that follow)"),))
            results.append(result)
        yield Message("tool", tuple(results))
        if moved:
            yield Message("user", tuple(moved))


def has_images(content: Iterable[Part]) -> bool:
    return any(isinstance(part, Image) for part in content)


def call_name(name: str) -> str:
    """A model may make up a tool name that its provider then refuses to see in the history."""
    return NOT_IN_A_NAME.sub("_", name)[:LONGEST] or "_"


def overlay(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Lay `params` over a body. A null removes a key, and `tools` (a provider's own) adds to the agent's."""
    for key, value in params.items():
        if value is None:
            body.pop(key, None)
        elif key == "tools" and isinstance(value, list):
            body[key] = [*body.get(key, ()), *value]
        else:
            body[key] = value
    if not body.get("tools"):
        # A model's params reach all of its agents, and these are errors in a request that has no tools.
        for key in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(key, None)
    return body
