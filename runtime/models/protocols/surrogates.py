"""Repairs surrogate pairs. Some servers split an emoji into two JSON escapes, sent in different events."""

import json
from collections.abc import Iterable

from ....topology.errors import NotJSON
from ....topology.values import Json, encode


def joined(pieces: Iterable[str]) -> str:
    """Join pieces of text. A surrogate pair becomes its character, and a lone surrogate becomes U+FFFD."""
    text = "".join(pieces)
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def encode_joined(value: object) -> Json:
    """Encode a value as JSON, after repairing any surrogates in its strings as `joined` does."""
    try:
        return encode(value)
    except NotJSON:
        return encode(json.loads(joined([json.dumps(value, ensure_ascii=False)])))


def arguments_text(value: object) -> str:
    """A tool call's arguments, or a piece of them, as JSON text. Some servers send an object in place of the text."""
    return value if isinstance(value, str) else bytes(encode_joined(value)).decode()
