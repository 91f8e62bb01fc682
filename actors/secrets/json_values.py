"""Masks the strings and keys of users' JSON. Its shape, its numbers and its files stay as they are."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from ...topology.values import Json, decode
from .text import MASK, Matcher, numbered_mask

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BASE64 = r"[A-Za-z0-9+/\r\n]{32,}+={0,2}\s*+"
_FILE = re.compile(_BASE64)
_DATA_URL = re.compile(rf"data:[\w.+-]++/[\w.+-]++;base64,{_BASE64}")
_FILE_TYPES = ("image", "document", "file")


class JsonMasker:
    """Each method gives its own argument if that holds no secret."""

    def __init__(self, matcher: Matcher) -> None:
        self._mask = matcher.mask
        self._has_patterns = bool(matcher.patterns)
        self._encoded_forms = [json.dumps(form, ensure_ascii=False)[1:-1].encode() for form in matcher.forms]
        self.file = Matcher(matcher.forms, ()).mask
        """For base64, in which a pattern would match by chance."""

    def value(self, value: Json) -> Json:
        if not self._has_patterns:
            data = bytes(value)
            if not any(form in data for form in (*self._encoded_forms, b"\\u", b"\\/")):
                return value
        plain = decode(value)
        return value if (masked := self._plain(plain)) is plain else Json(msgspec.json.encode(masked))

    def arguments(self, text: str) -> str:
        """A call's arguments as a model wrote them. They may be no JSON, or hide a secret under a repeated key."""
        try:
            plain = decode(Json(text))
            masked = self._plain(plain)
        except (msgspec.DecodeError, RecursionError):
            return MASK if self.is_in_strings(text := self._mask(text)) else text
        return msgspec.json.encode(masked).decode() if self.is_in_strings(text) else text

    def url(self, url: str) -> str:
        return self.file(url) if url.startswith("data:") and _DATA_URL.fullmatch(url) else self._mask(url)

    def is_in_strings(self, text: str) -> bool:
        """Whether any string of this JSON text holds a secret. The text need not be valid."""
        return any(self._mask(each) is not each for each in _strings_in(text))

    def _plain(self, value: Any) -> Any:
        if type(value) is str:
            return self.url(value)
        if type(value) is list:
            items = [self._plain(each) for each in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        return self._object(value) if type(value) is dict else value

    def _object(self, value: dict[str, Any]) -> dict[str, Any]:
        masked, is_same, number, is_file = dict[str, Any](), True, 1, _is_file(value)
        for key, member in value.items():
            if is_file and key in ("type", "media_type", "data") and isinstance(member, str):
                name, new = key, self.file(member)
            else:
                name, new = self._mask(key), self._plain(member)
            while name is not key and (name in value or name in masked):
                name = numbered_mask(number := number + 1)
            is_same = is_same and name is key and new is member
            masked[name] = new
        return value if is_same else masked


def _is_file(value: dict[str, Any]) -> bool:
    data = value.get("data")
    return isinstance(data, str) and value.get("type") in _FILE_TYPES and _FILE.fullmatch(data) is not None


def _strings_in(text: str) -> Iterator[str]:
    for literal in _STRING.findall(text):
        decoded = literal[1:]
        with suppress(ValueError):
            decoded = json.loads(literal, strict=False)
        yield decoded
