"""Users' values as the parts of a message."""

from typing import Any

import msgspec

from ..topology.values import Json, as_text, decode, encode
from .model import Image, Text

_IMAGE_KEYS = {"type", *Image.__struct_fields__}


def without_images(value: Json) -> tuple[Json, tuple[Image, ...]]:
    """The value with `[image 1]` and so on in place of its images, and those images."""
    if b'"type":"image"' not in bytes(value):
        return value, ()
    images: list[Image] = []

    def strip(item: Any) -> Any:
        if isinstance(item, list):
            return [strip(each) for each in item]
        if not isinstance(item, dict):
            return item
        if item.get("type") == "image" and item.keys() <= _IMAGE_KEYS:
            try:
                images.append(msgspec.convert(item, Image))
            except msgspec.ValidationError:
                return item
            return f"[image {len(images)}]"
        return {key: strip(each) for key, each in item.items()}

    return encode(strip(decode(value))), tuple(images)


def parts_of(value: Json) -> tuple[Text | Image, ...]:
    rest, images = without_images(value)
    return (Text(as_text(rest)), *images)


def parts_of_result(value: object) -> tuple[Text | Image, ...]:
    """A tool may give its parts itself."""
    data = encode(value, "what the tool returned")
    if isinstance(value, list | tuple) and value and all(isinstance(part, Text | Image) for part in value):
        return msgspec.json.decode(data, type=tuple[Text | Image, ...])
    return parts_of(data)
