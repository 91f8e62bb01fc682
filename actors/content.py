"""Users' values as the parts of a message."""

import re
from typing import Any

import msgspec

from ..topology.values import Json, as_text, decode, encode
from .model import Image, Text

_IMAGE_KEYS = {"type", *Image.__struct_fields__}
_ADDRESS = re.compile(r"https?://|data:image/", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]++={0,2}\s*")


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
        if image := _as_image(item):
            images.append(image)
            return f"[image {len(images)}]"
        return {key: strip(each) for key, each in item.items()}

    return encode(strip(decode(value))), tuple(images)


def _as_image(item: dict[str, Any]) -> Image | None:
    """Users' own data can have this shape too, such as a page's block with a relative `url`. That stays data."""
    if item.get("type") != "image" or not item.keys() <= _IMAGE_KEYS:
        return None
    try:
        image = msgspec.convert(item, Image)
    except msgspec.ValidationError:
        return None
    return image if _ADDRESS.match(image.url or "") or _BASE64.fullmatch(image.data or "") else None


def parts_of(value: Json) -> tuple[Text | Image, ...]:
    rest, images = without_images(value)
    return (Text(as_text(rest)), *images)


def parts_of_result(value: object) -> tuple[Text | Image, ...]:
    """A tool may give its parts itself."""
    data = encode(value, "what the tool returned")
    if isinstance(value, list | tuple) and value and all(isinstance(part, Text | Image) for part in value):
        return msgspec.json.decode(data, type=tuple[Text | Image, ...])
    return parts_of(data)
