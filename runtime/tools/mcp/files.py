"""Base64 files in a tool's result: what each one is, and whether a model can take it."""

import base64
import re
from typing import Self

from ....actors.message import Frozen
from ....actors.ports.model import IMAGE_SIGNATURES, PDF, Content, Document, Image, Text

_SIGNATURES = {
    **IMAGE_SIGNATURES,
    PDF: rb"%PDF-",
    "application/zip": rb"PK\x03\x04",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]\x00",
    "audio/ogg": rb"OggS",
    "audio/flac": rb"fLaC",
}
_DATA_URL = re.compile(r"data:([^,;]*+)[^,]*;base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]++[=\r\n]*")

SHORTEST_UNLABELLED = 64
"""In characters. A shorter string can look like a file by chance, and costs little to pass on."""


class File(Frozen, frozen=True):
    data: str
    """As the server wrote it."""
    declared_type: str | None = None
    label: str = "file"

    @classmethod
    def in_string(cls, value: str, declared_type: str | None = None) -> Self | None:
        """The file that the whole string holds. Base64 alone proves nothing: a cursor or a key may be just that."""
        if url := _DATA_URL.match(value):
            value, declared_type = value[url.end() :], url[1] or "unknown"
        if len(value) < SHORTEST_UNLABELLED or not _is_base64(value):
            return None
        return cls(value, declared_type) if declared_type or _type_of(_decoded(value)) else None

    @property
    def is_plausible(self) -> bool:
        """Whether the data looks like a file. JSON in the form of a block may hold a URL or a git hash instead."""
        data = _payload(self.data)
        return _is_base64(data) and (len(data) > SHORTEST_UNLABELLED or _type_of(_decoded(data)) is not None)

    def part(self) -> Content:
        """The type is taken from the content, since servers guess it from a file's name.

        A wrong type is costly: a provider that refuses a file refuses every later request of that conversation.
        """
        content = _decoded(self.data)
        media_type = _type_of(content) or ""
        if media_type.startswith("image/"):
            return Image(media_type, base64.b64encode(content).decode())
        # A PDF may have other bytes before its header, but so may a text that only mentions one.
        if media_type == PDF or ((self.declared_type or "").lower().startswith(PDF) and b"%PDF-" in content[:1024]):
            return Document(PDF, base64.b64encode(content).decode())
        return Text(self.description())

    def description(self) -> str:
        media_type = _type_of(_decoded(self.data)) or (self.declared_type or "unknown").lower()
        size = len("".join(self.data.split()).rstrip("=")) * 3 // 4
        return f"[{self.label} of type {media_type}, {size} bytes, not shown]"


def short_uri(uri: str) -> str:
    """Cut a `data:` URI short, since it holds the whole file."""
    return f"{url[0]}..." if (url := _DATA_URL.match(uri)) else uri


def _payload(data: str) -> str:
    return data[url.end() :] if (url := _DATA_URL.match(data)) else data


def _is_base64(text: str) -> bool:
    """Wrapped base64 has lines of equal length, which tells it from a list of words."""
    return _BASE64.fullmatch(text) is not None and len(set(map(len, text.split()[:-1]))) <= 1


def _decoded(data: str) -> bytes:
    """Empty if it is not base64. Line ends, missing padding and the prefix of a `data:` URL are accepted."""
    data = "".join(_payload(data).split()).rstrip("=")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        return b""


def _type_of(content: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), None)
