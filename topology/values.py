"""Users' values as JSON. Actors pass them encoded, so nothing mutable is shared and each reader decodes a copy."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import msgspec

from .errors import NotJSON

Json: TypeAlias = msgspec.Raw
"""One immutable JSON value, compact and on a single line."""

NULL = Json(b"null")
EMPTY_OBJECT = Json(b"{}")

MAX_DEPTH = 200
"""The deepest nesting allowed. It is far below Python's recursion limit, so a stored value can always be decoded."""

MAX_BYTES = 256 << 20
"""The largest value allowed. An event holds at most two values, so it stays below databases' limit of 1 GB."""

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SCALARS = frozenset({str, int, bool, type(None)})
_dump = msgspec.json.Encoder().encode
_load = msgspec.json.Decoder().decode


def encode(value: object, what: str = "the value") -> Json:
    """Encode plain data, Structs, dataclasses and Pydantic models. `what` names the value in a `NotJSON` error."""
    try:
        data = _dump(value)
        # A value that survives a round trip is plain JSON. That check runs in C, so most values skip `_plain`.
        kinds = map(type, value.values()) if type(value) is dict else (type(value),)
        plain = _SCALARS.issuperset(kinds) or _load(data) == value
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        plain = False
    try:
        if not plain:
            data = _dump(_plain(value, ""))
        if len(data) > 2 * MAX_DEPTH:
            require_size(len(data), what)
            if nested_deeper(data, MAX_DEPTH):
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        return Json(data)
    except NotJSON:
        raise
    except RecursionError:
        raise NotJSON(f"{what} is not JSON: it contains itself, or is nested too deeply") from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise NotJSON(f"{what} is not JSON: {error}") from None


def require_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise NotJSON(f"{what} has {size:,} bytes as JSON, and the limit is {MAX_BYTES >> 20} MiB; pass a reference")


def decode(value: Json) -> Any:
    """A plain copy of the value."""
    return _load(value)


def array(items: Iterable[Json]) -> Json:
    """A JSON array of already encoded items."""
    return Json(_dump(list(items)))


def record(members: Mapping[str, Json]) -> Json:
    """A JSON object of already encoded members."""
    return Json(_dump(dict(members)))


def same(a: Json, b: Json) -> bool:
    """Whether two values are equal as JSON: the order of keys does not count, and `true` is not `1`."""
    return a == b or msgspec.json.encode(_load(a), order="sorted") == msgspec.json.encode(_load(b), order="sorted")


def as_text(value: Json) -> str:
    """A string as it is, and any other value as its JSON."""
    data = bytes(value)
    return str(_load(data)) if data.startswith(b'"') else data.decode()


def nested_deeper(data: bytes, depth: int) -> bool:
    """Whether JSON text is nested more than `depth` levels. Takes linear time, even if the text is malformed."""
    if data.count(b"[") + data.count(b"{") <= depth:
        return False
    between_strings = b"".join(data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = between_strings.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), _NOT_BRACKETS)
    return max(accumulate(memoryview(steps).cast("b")), default=0) > depth


def _plain(value: object, path: str) -> object:
    """Reduce a value to plain data, refusing what msgspec would change silently (NaN to null, bytes to base64)."""
    at = f" at {path}" if path else ""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise TypeError(f"JSON has no {value}{at}")
        return float(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview):
        return [_plain(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, set | frozenset):
        raise TypeError(f"a set{at} has no order; use sorted(...)")
    if isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"bytes{at} are not text; decode them, or use base64")

    def convert(other: Any) -> object:
        if hasattr(other, "model_dump") and not isinstance(other, type):
            return other.model_dump(mode="json", by_alias=True)
        for base in (str, int, float):
            if isinstance(other, base):
                return base(other)
        raise TypeError(f"it holds an object of type {type(other).__name__}{at}")

    return _plain(msgspec.to_builtins(value, enc_hook=convert), path)
