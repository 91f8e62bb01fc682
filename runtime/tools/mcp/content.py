"""The SDK's tools and results, in the forms that a model takes.

A result can hold one file three times: as a block, in its structured content, and in a text block that serialises the
structured content. The model gets the file once, as a part or as a line that describes it. Each other copy becomes a
short reference, and a value that held nothing but copies is left out.
"""

from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
from mcp import types

from ....actors.ports.model import Content, Text
from ....topology.values import Json, as_text, decode, encode
from .files import SHORTEST_UNLABELLED, File, short_uri
from .messages import ToolInfo

_BLOCK_KEYS = {"type", "data", "blob", "resource", "uri", "mimeType", "mime_type", "annotations", "_meta", "meta"}


def tool_info(tool: types.Tool) -> ToolInfo:
    """The tool's annotations are left out, since they are the server's own claims and are not trusted."""
    schema = {"type": "object", "properties": {}} | tool.input_schema
    needs_task = tool.execution is not None and tool.execution.task_support == "required"
    description = tool.description or tool.title or ""
    return ToolInfo(tool.name, description, encode(schema, f"the schema of {tool.name}"), needs_task)


def parts_of(result: types.CallToolResult) -> tuple[Content, ...]:
    """At least one part, with neighbouring texts joined by a line end."""
    blocks = [_read(block) for block in result.content]
    files = _Files([block for block in blocks if isinstance(block, File)])
    # This comes first, because it finds the files that the texts may repeat.
    structured = files.strip(result.structured_content)
    found = [block.part() if isinstance(block, File) else Text(files.strip_text(block)) for block in blocks]
    has_text = any(
        isinstance(block, types.TextContent) and isinstance(part, Text) and part.text.strip()
        for block, part in zip(result.content, found, strict=True)
    )
    if not has_text and structured is not None:
        found.insert(0, Text(files.render(structured)))
    parts: list[Content] = []
    for part in found + [file.part() for file in files.without_block]:
        if isinstance(part, Text) and not part.text.strip():
            continue
        if isinstance(part, Text) and parts and isinstance(last := parts[-1], Text):
            parts[-1] = Text(f"{last.text}\n{part.text}")
        else:
            parts.append(part)
    return tuple(parts) or (Text("[no content]"),)


def _read(block: types.ContentBlock) -> str | File:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return File(block.data, block.mime_type, block.type)
        case types.ResourceLink():
            about = f": {block.description}" if block.description else ""
            return f"[link to the resource {block.name}, {short_uri(block.uri)}{about}]"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource {short_uri(resource.uri)}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return File(blob.blob, blob.mime_type, f"resource {short_uri(blob.uri)}")
    return f"[{block.type}, not shown]"


class _Files:
    """The files of one result."""

    def __init__(self, in_blocks: list[File]) -> None:
        self.without_block: list[File] = []
        """Files that have no content block, but appear in the form of one inside JSON."""
        self._references: dict[str, str] = {}
        """For each file that becomes a part of its own: its data, and the text that replaces copies of it."""
        self._descriptions: dict[str, str] = {}
        """The same for the other files, which are replaced by their descriptions."""
        self._count = 0
        for file in in_blocks:
            self._add_reference(file)

    def strip(self, value: Any, declared_type: str | None = None) -> Any:
        """The JSON value with a placeholder for each file."""
        if isinstance(value, list):
            return [self.strip(item) for item in value]
        if isinstance(value, dict):
            if (file := _file_of_block(value)) and (file.data in self._references or file.is_plausible):
                if file.data not in self._references:
                    self._add_reference(file)
                    self.without_block.append(file)
                return self._references[file.data]
            declared = _declared_type(value)
            return {key: self.strip(item, declared if key in ("data", "blob") else None) for key, item in value.items()}
        if not isinstance(value, str) or not value:
            return value
        if value in self._references:
            return self._references[value]
        if file := File.in_string(value, declared_type):
            return self._references.get(file.data) or self._descriptions.setdefault(file.data, file.description())
        return self._replace_copies(value)

    def strip_text(self, text: str) -> str:
        """In a result with no files a text is never changed: it may be a source file that the model will edit."""
        if not self._references and not self._descriptions:
            return text
        value: Any = text
        # Serialisers escape `/` and `+` in different ways, so a search of the text could miss a copy.
        with suppress(msgspec.DecodeError, RecursionError):
            value = decode(Json(text.encode()))
        stripped = self.strip(value)
        return text if stripped == value else self.render(stripped)

    def render(self, stripped: Any) -> str:
        return "" if self._holds_only_references(stripped) else as_text(encode(stripped, "the structured content"))

    def _add_reference(self, file: File) -> None:
        self._count += 1
        self._references.setdefault(file.data, f"[file {self._count} of this result]")

    def _replace_copies(self, text: str) -> str:
        if len(text) >= SHORTEST_UNLABELLED:
            for data, placeholder in chain(self._references.items(), self._descriptions.items()):
                if len(data) >= SHORTEST_UNLABELLED:
                    text = text.replace(data, placeholder)
        return text

    def _holds_only_references(self, value: Any) -> bool:
        """A single key is a wrapper, such as `content` or `result`. Several keys tell the files apart."""
        if isinstance(value, dict):
            return len(value) == 1 and self._holds_only_references(*value.values())
        if isinstance(value, list):
            return bool(value) and all(map(self._holds_only_references, value))
        return value in self._references.values()


def _file_of_block(value: dict[str, Any]) -> File | None:
    """The file, if the object is a binary block with no extra keys."""
    if value.keys() <= _BLOCK_KEYS:
        match value:
            case {"type": "image" | "audio" as kind, "data": str(data)} if declared := _declared_type(value):
                return File(data, declared, kind)
            case {"type": "resource", "resource": dict(resource)}:
                return _file_of_block(resource)
            case {"uri": str(uri), "blob": str(data)}:
                return File(data, _declared_type(value), f"resource {short_uri(uri)}")
    return None


def _declared_type(value: dict[str, Any]) -> str | None:
    declared = value.get("mimeType") or value.get("mime_type")
    return declared if isinstance(declared, str) else None
