"""Some servers cut text in the middle of an emoji, and send each half as a JSON escape, which msgspec refuses."""

import json
from collections.abc import Iterable

from ....topology.errors import NotJSON
from ....topology.values import Json, encode


def joined(pieces: Iterable[str]) -> str:
    """Halves that meet become their character, and a lone one becomes U+FFFD."""
    text = "".join(pieces)
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encode_joined(value: object) -> Json:
    try:
        return encode(value)
    except NotJSON:
        return encode(json.loads(joined([json.dumps(value, ensure_ascii=False)])))


def arguments_text(value: object) -> str:
    """A tool call's arguments, or a piece of them, as JSON text. Some servers send an object in place of the text."""
    return value if isinstance(value, str) else bytes(encode_joined(value)).decode()
