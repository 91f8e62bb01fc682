"""Users' values as the parts of a message."""

import re
from typing import Any

import msgspec

from ...topology.values import Json, as_text, decode, encode
from ..ports.model import PDF, Content, Document, Image, Media, Text

_KINDS: dict[str, type[Media]] = {"image": Image, "document": Document}
_ADDRESS = re.compile(rf"https?://|data:image/|data:{PDF}", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]++={0,2}\s*")
_MAY_HOLD_MEDIA = re.compile(rb'"type":"(?:image|document|file)"')
_FLAT_OBJECT = re.compile(r'\{\s*+(?=")(?:"(?:[^"\\]++|\\.)*+"|[^{}"]++)*+\}')
_SHORTEST_FILE = 64
"""In characters of base64. Any word or number is base64 too, and may be a user's own data."""


def without_media(value: Json, *, pdf_files: bool = True) -> tuple[Json, tuple[Media, ...]]:
    """The value with `[image 1]`, `[document 1]` and so on in place of its images and documents, and those.

    With `pdf_files`, a PDF that came over A2A as a `file` is a document too. Its other keys stay, for templates.
    """
    if not _MAY_HOLD_MEDIA.search(value):
        return value, ()
    found: list[Media] = []
    counts = dict.fromkeys(_KINDS, 0)

    def strip(item: Any) -> Any:
        if isinstance(item, list):
            return [strip(each) for each in item]
        if not isinstance(item, dict):
            return item
        if media := _as_media(item):
            return attach(item["type"], media)
        if pdf_files and item.get("type") == "file":
            fields = {"media_type": item.get("media_type"), "data": item.get("data"), "name": item.get("filename")}
            if media := _as_media({"type": "document", **fields}):
                return item | {"data": attach("document", media)}
        return {key: strip(each) for key, each in item.items()}

    def attach(kind: str, media: Media) -> str:
        found.append(media)
        counts[kind] += 1
        return f"[{kind} {counts[kind]}]"

    return encode(strip(decode(value))), tuple(found)


def with_files_named(text: str) -> str:
    """Text for a model, with a note in place of the base64 of each file whose JSON it holds. No model can read that."""

    def named(match: re.Match[str]) -> str:
        try:
            item = msgspec.json.decode(match[0])
        except (msgspec.DecodeError, RecursionError):
            return match[0]
        data = item.get("data") if "media_type" in item else str(item.get("url")).partition(";base64,")[2]
        if item.get("type") not in (*_KINDS, "file") or not isinstance(data, str):
            return match[0]
        if len(data) < _SHORTEST_FILE or not _BASE64.fullmatch(data):
            return match[0]
        note = f"[{len(data.rstrip('=')) * 3 // 4} bytes, not shown]"
        return as_text(encode(item | {"data" if "media_type" in item else "url": note}))

    return _FLAT_OBJECT.sub(named, text) if '"media_type"' in text or ";base64," in text else text


def _as_media(item: dict[str, Any]) -> Media | None:
    """Users' own data can have this shape too, such as a page's block with a relative `url`. That stays data."""
    kind = _KINDS.get(str(item.get("type")))
    if kind is None or not item.keys() <= {"type", *kind.__struct_fields__}:
        return None
    if kind is Document and item.get("media_type") != PDF:
        return None
    try:
        media: Media = msgspec.convert(item, kind)
    except msgspec.ValidationError:
        return None
    return media if _ADDRESS.match(media.url or "") or _BASE64.fullmatch(media.data or "") else None


def parts_of(value: Json) -> tuple[Content, ...]:
    rest, media = without_media(value)
    return (Text(with_files_named(as_text(rest))), *media)


def parts_of_result(value: object) -> tuple[Content, ...]:
    """A tool may give its parts itself."""
    data = encode(value, "what the tool returned")
    if type(value) is str:
        return (Text(with_files_named(value)),)
    if isinstance(value, list | tuple) and value and all(isinstance(part, Content) for part in value):
        return msgspec.json.decode(data, type=tuple[Content, ...])
    return parts_of(data)
