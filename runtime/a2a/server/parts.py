"""A2A's parts as tellask's JSON values, and the other way."""

import base64
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from a2a.types import Message, Part
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import MessageToDict, ParseDict

from ....actors.ports.model import PDF, Image
from ....topology.values import nested_deeper
from ..protobuf_json import EXACT_INTEGER, restored

TEXT, JSON = "text/plain", "application/json"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_MAX_DEPTH = 24
"""Protobuf reads 100 levels, and takes three for each level of JSON."""
_FILE_KEYS = {"type", "url", "data", "media_type", "filename"}


def value_of(message: Message, files: Sequence[str]) -> Any:
    """Text parts alone are one text. Otherwise one part is its value, and several are a list.

    `files` are the patterns of the media types that are taken besides text, data and images.
    """
    values = [_value(part, files) for part in message.parts]
    if all(part.HasField("text") for part in message.parts):
        return "\n".join(values)
    return values[0] if len(values) == 1 else values


def parts_of(value: Any) -> list[Part]:
    if isinstance(value, list) and any(_file_part(item) is not None for item in value):
        return [_part(item) for item in value]
    return [_part(value)]


def text_part(text: str) -> Part:
    return Part(text=text.encode(errors="replace").decode())  # Protobuf refuses a lone surrogate.


def is_json(media_type: str) -> bool:
    essence = _essence(media_type)
    return essence == JSON or essence.endswith("+json")


def _essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _value(part: Part, files: Sequence[str]) -> Any:
    media_type = _essence(part.media_type)
    match part.WhichOneof("content"):
        case None:
            raise InvalidParamsError("a part needs one of text, data, raw and url")
        case "text" if not media_type or media_type.startswith("text/") or is_json(media_type):
            return part.text
        case "data" if not media_type or is_json(media_type):
            try:
                return restored(MessageToDict(part.data))
            except ValueError:
                raise InvalidParamsError("a data part's numbers must be finite") from None
        case "url" if media_type in IMAGES:
            if not part.url.lower().startswith(("http://", "https://", "data:image/")):
                raise InvalidParamsError("an image's URL must start with https://, http:// or data:image/")
            return msgspec.to_builtins(Image(url=part.url))
        case "raw" | "url" as form if media_type not in IMAGES and any(fnmatchcase(media_type, each) for each in files):
            content = {"url": part.url} if form == "url" else {"data": base64.b64encode(part.raw).decode()}
            named = {"filename": part.filename} if part.filename else {}
            return {"type": "file", "media_type": media_type, **named, **content}
        case "raw" if not media_type or media_type in IMAGES:
            try:
                return msgspec.to_builtins(Image.from_bytes(part.raw))
            except ValueError as error:
                raise ContentTypeNotSupportedError(str(error)) from None
    raise ContentTypeNotSupportedError(
        f"this agent takes text parts, data parts, and files of the types {', '.join((*IMAGES, *files))}, "
        f"not this part of the type {media_type or 'unknown'!r:.80}"
    )


def _part(value: Any) -> Part:
    if isinstance(value, str):
        return text_part(value)
    if (file := _file_part(value)) is not None:
        return file
    written = json.dumps(value)
    if nested_deeper(written.encode(), _MAX_DEPTH) or not _fits_protobuf(value):
        return Part(text=written, media_type=JSON)
    return ParseDict({"data": value}, Part())


def _fits_protobuf(value: Any) -> bool:
    match value:
        case int():
            return abs(value) <= EXACT_INTEGER
        case str():
            return value.isascii() or value.encode(errors="replace").decode() == value
        case list():
            return all(map(_fits_protobuf, value))
        case dict():
            return all(map(_fits_protobuf, (*value, *value.values())))
    return True


def _file_part(value: Any) -> Part | None:
    """Users' own data can come close to this shape. Whatever does not fit it exactly stays data."""
    if isinstance(value, dict) and (value.get("type"), value.get("media_type")) == ("document", PDF):
        value = {"filename" if key == "name" else key: each for key, each in value.items()} | {"type": "file"}
    if not (isinstance(value, dict) and value.get("type") in ("image", "file") and value.keys() <= _FILE_KEYS):
        return None
    if not all(isinstance(each, str) for each in value.values()) or ("url" in value) == ("data" in value):
        return None
    try:
        part = Part(media_type=value.get("media_type"), filename=value.get("filename"))
        if "data" in value:
            part.raw = base64.b64decode("".join(value["data"].split()), validate=True)
        elif "://" in value["url"] or value["url"].startswith("data:"):
            part.url = value["url"]
        else:
            return None
    except ValueError:
        return None
    return part
