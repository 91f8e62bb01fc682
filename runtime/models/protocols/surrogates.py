"""Some servers cut text in the middle of an emoji, and send each half as a JSON escape, which msgspec refuses."""

import json
import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from ....topology.errors import NotJSON
from ....topology.values import Json, encode

T = TypeVar("T")

_ESCAPED_HALF = re.compile(rb"\\u[dD][89a-fA-F]")


def decode_halves(data: bytes, decoder: "msgspec.json.Decoder[T]", error: msgspec.DecodeError) -> T:
    """Read what msgspec refused with this error, if halves were the cause. They stay in the result's strings."""
    if not _ESCAPED_HALF.search(data):
        raise error
    try:
        value: T = msgspec.convert(json.loads(data), decoder.type)
    except ValueError:
        raise error from None
    return value


def joined(pieces: Iterable[str]) -> str:
    """Halves that meet become their character, and a lone one becomes U+FFFD."""
    text = "".join(pieces)
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encode_joined(value: object) -> Json:
    try:
        return encode(value)
    except NotJSON:
        return encode(json.loads(joined([json.dumps(value, ensure_ascii=False)])))
