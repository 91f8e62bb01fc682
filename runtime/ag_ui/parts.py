"""The content of AG-UI's messages as ours, and ours as AG-UI's."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from ...actors.ports.model import PDF, Content, Image, Text, ToolCall
from ...actors.secrets.secrets import Secrets
from ...topology.values import decode, encode
from ..server.adapters.content import document_of, image_of
from ..server.problems import Problem
from .documents import MessageCall, MessagePart, PartSource, ThreadMessage


def content_of(message: ThreadMessage, warn: Callable[[str], None]) -> tuple[Content, ...]:
    """Leaves out, with a warning, each part that no model can be given. The protocol forbids refusing it."""
    if isinstance(message.content, dict):
        raise Problem(400, f"the content of the message {message.id!r:.80} must be text or a list of parts")
    if not isinstance(message.content, list):
        return (Text(message.content),) if message.content else ()
    found = []
    for part in message.content:
        try:
            found.append(_content(part))
        except Problem as problem:
            warn(f"a part of the message {message.id!r:.80} was left out: {problem.message}")
    return tuple(found)


def _content(part: MessagePart) -> Content:
    if part.type == "text":
        return Text(part.text or "")
    if part.type not in ("image", "document"):
        raise Problem(400, f"agents take text, images and documents, and not {part.type!r:.40}")
    if (source := part.source) is None or source.type not in ("data", "url"):
        raise Problem(400, "its source must have the type `data` or `url`")
    if part.type == "image":
        return image_of(source.value)
    if source.type == "url" and source.mime_type not in (None, PDF):
        raise Problem(400, f"a document must be a PDF, and not {source.mime_type!r:.80}")
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return document_of(source.value, name if isinstance(name, str) else None)


def masked(message: ThreadMessage, secrets: Secrets) -> ThreadMessage:
    """A snapshot gives a client its own messages back, so they are masked as they come in. Their ids stay."""

    def mask(value: Any) -> Any:
        return value and decode(secrets.mask(encode(value)))

    def mask_part(part: MessagePart) -> MessagePart:
        if (source := part.source) and source.type != "data":
            source = replace(source, value=mask(source.value))
        return replace(part, text=mask(part.text), source=source, metadata=mask(part.metadata))

    def mask_call(call: MessageCall) -> MessageCall:
        function = replace(call.function, arguments=secrets.mask(ToolCall("", call.function.arguments)).arguments)
        return replace(call, function=function, metadata=mask(call.metadata))

    content = message.content
    return replace(
        message,
        content=list(map(mask_part, content)) if isinstance(content, list) else mask(content),
        name=mask(message.name),
        error=mask(message.error),
        tool_calls=message.tool_calls and list(map(mask_call, message.tool_calls)),
        metadata=mask(message.metadata),
    )


def wire_content(content: Sequence[Content]) -> str | list[MessagePart]:
    if all(isinstance(part, Text) for part in content):
        return text_of(content)
    return [_wire_part(part) for part in content]


def _wire_part(part: Content) -> MessagePart:
    if isinstance(part, Text):
        return MessagePart(type="text", text=part.text)
    source = PartSource(
        type="url" if part.url else "data", value=part.url or part.data or "", mime_type=part.media_type
    )
    if isinstance(part, Image):
        return MessagePart(type="image", source=source)
    return MessagePart(type="document", source=source, metadata={"filename": part.name} if part.name else None)


def text_of(content: Sequence[object]) -> str:
    return "".join(part.text for part in content if isinstance(part, Text))
