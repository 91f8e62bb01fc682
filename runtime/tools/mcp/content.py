"""The SDK's tools and results, in the forms that a model takes."""

from mcp import types

from ....actors.model import Image, Text
from ....topology.values import as_text, encode
from .messages import Listed

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""What providers take. One image of another type would have every later request of its conversation refused."""


def listed(tool: types.Tool) -> Listed:
    """The tool's annotations are left out: they are the server's own claims, and decide nothing."""
    schema = {"type": "object", "properties": {}} | tool.input_schema
    return Listed(tool.name, tool.description or tool.title or "", encode(schema, f"the schema of {tool.name}"))


def parts_of(result: types.CallToolResult) -> tuple[Text | Image, ...]:
    """At least one part, with neighbouring texts joined by a line end."""
    found = [_part(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) and block.text.strip() for block in result.content)
    if not has_text and result.structured_content is not None:
        found.insert(0, Text(as_text(encode(result.structured_content, "the structured content"))))
    parts: list[Text | Image] = []
    for part in found:
        if isinstance(part, Text) and parts and isinstance(last := parts[-1], Text):
            parts[-1] = Text(f"{last.text}\n{part.text}")
        elif isinstance(part, Image) or part.text.strip():
            parts.append(part)
    return tuple(parts) or (Text("[no content]"),)


def _part(block: types.ContentBlock) -> Text | Image:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent():
            return _binary("image", block.mime_type, block.data)
        case types.AudioContent():
            return _binary("audio", block.mime_type, block.data)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return Text(f"[link to the resource {block.name}, {block.uri}{about}]")
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return Text(f"[resource {resource.uri}]\n{resource.text}")
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _binary(f"resource {blob.uri}", blob.mime_type, blob.blob)
    return Text(f"[{block.type}, not shown]")


def _binary(what: str, media_type: str | None, data: str) -> Text | Image:
    media_type = (media_type or "unknown").lower().replace("image/jpg", "image/jpeg")
    if media_type in _IMAGE_TYPES and data:
        return Image(media_type, data)
    return Text(f"[{what} of type {media_type}, {len(data.rstrip('=')) * 3 // 4} bytes, not shown]")
