"""Users' values as A2A parts, and back. Pure."""

import base64
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec
from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict

from ....actors.log.content import without_media
from ....actors.ports.model import Document, Image, Media
from ....topology.values import Json, decode
from ..protobuf_json import restored


def parts_of(content: Json) -> list[Part]:
    rest, media = without_media(content, pdf_files=False)
    value = decode(rest)
    if media and value in ("[image 1]", "[document 1]"):
        return [_file_part(media[0])]
    first = Part(text=value) if isinstance(value, str) else ParseDict({"data": value}, Part())
    return [first, *map(_file_part, media)]


def value_of(groups: Iterable[Iterable[Part]]) -> Any:
    """The content of some artifacts or messages: their joined text, their only value, or else a list."""
    values: list[Any] = []
    for parts in groups:
        for is_text, run in groupby(parts, lambda part: part.HasField("text")):
            alike = list(run)
            # A stream appends each chunk of a text as a part of its own.
            values += ["".join(part.text for part in alike)] if is_text else map(_value, alike)
    if values and all(isinstance(value, str) for value in values):
        return "\n\n".join(values)
    return values[0] if len(values) == 1 else values or None


def _file_part(media: Media) -> Part:
    name = media.name if isinstance(media, Document) else None
    media_type, data = media.media_type, media.data
    head, _, inline = (media.url or "").partition(";base64,")
    if inline and head.lower().startswith("data:"):
        media_type, data = head[len("data:") :], inline
    if data:  # An image's data need not be padded.
        return Part(raw=base64.b64decode(f"{data}=="), media_type=media_type, filename=name)
    return Part(url=media.url, media_type=media_type or "image/*", filename=name)


def _value(part: Part) -> Any:
    if part.HasField("data"):
        return restored(MessageToDict(part.data))
    data = base64.b64encode(part.raw).decode()
    if part.media_type.startswith("image/") and (data or part.url):
        return msgspec.to_builtins(Image(part.media_type, data) if data else Image(url=part.url))
    fields = {"type": "file", "name": part.filename, "media_type": part.media_type, "url": part.url, "data": data}
    return {key: value for key, value in fields.items() if value}
