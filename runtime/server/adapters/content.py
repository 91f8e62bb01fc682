"""What the adapters for chat clients share: a message's parts as a run's input, and files as parts."""

import base64
import binascii
from collections.abc import Sequence

import msgspec

from ....actors.ports.model import Content, Document, Image, Text
from ..problems import Problem


def input_of(parts: Sequence[Content]) -> object:
    """Text alone is one text. With images or documents it is a list, as over A2A."""
    if all(isinstance(part, Text) for part in parts):
        return "\n".join(part.text for part in parts if isinstance(part, Text))
    values = [part.text if isinstance(part, Text) else msgspec.to_builtins(part) for part in parts]
    return values[0] if len(values) == 1 else values


def image_of(source: str) -> Image:
    """From an http(s) URL, which the model's provider fetches, a `data:` URL or base64."""
    try:
        return Image(url=source) if _is_remote(source) else Image.from_bytes(_content(source))
    except ValueError as error:
        raise Problem(400, f"an image cannot be read: {error}") from None


def document_of(source: str, name: str | None = None) -> Document:
    """From the same forms as an image."""
    try:
        return Document(url=source, name=name) if _is_remote(source) else Document.from_bytes(_content(source), name)
    except ValueError as error:
        raise Problem(400, f"a document cannot be read: {error}") from None


def _is_remote(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def _content(source: str) -> bytes:
    data = source.partition(",")[2] if source[:5].lower() == "data:" else source
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("it must be an http(s) URL, a data: URL in base64, or base64") from None
