"""Users' values as JSON. Actors pass them encoded, so nothing mutable is shared and each reader decodes a copy."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import isfinite
from typing import Any, TypeAlias

import msgspec

from .errors import NotJSON
from .plain import LARGEST, SMALLEST, Converter, NoJsonForm
from .records import attributes, is_record, pydantic_fields

Json: TypeAlias = msgspec.Raw
"""One immutable JSON value, compact and on a single line."""

NULL = Json(b"null")
EMPTY_OBJECT = Json(b"{}")

MAX_DEPTH = 200
"""The deepest nesting allowed. It is far below Python's recursion limit, so a stored value can always be decoded."""
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"

MAX_BYTES = 256 << 20
"""The largest value allowed. An event holds at most two values, so it stays below databases' limit of 1 GB."""

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_WORTH_KEEPING = 1000
_WORTH_WRITING = 1 << 20
_dump = msgspec.json.Encoder().encode
_load = msgspec.json.Decoder().decode


def encode(value: object, what: str = "the value", *, typed: bool = False, for_validation: bool = False) -> Json:
    """Encode plain data, records and the like. `what` names the value in a `NotJSON` error.

    A `typed` value will be decoded by an annotation, so it may hold sets and bytes. See `Converter`.
    """
    try:
        kind = type(value)
        is_quick = kind is str or (_is_small(value, 1) if kind is dict else _is_small((value,), 0))
        if not is_quick and not (meter := _Meter()).is_plain(value):
            value = Converter(meter.check_record, for_validation=for_validation).convert(value, typed)
            _Meter().is_plain(value)
        data = _dump(value)
    except RecursionError:
        raise NotJSON(f"{what} is not JSON: it contains itself, or is {TOO_DEEP}") from None
    except _TooLarge:
        raise NotJSON(
            f"{what} is too large as JSON, and the limit is {MAX_BYTES >> 20} MiB; pass a reference"
        ) from None
    except (NoJsonForm, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise NotJSON(f"{what} is not JSON: {error}") from None
    if len(data) > MAX_BYTES:
        require_size(len(data), what)
    return Json(data)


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


def _is_small(container: Any, depth: int) -> bool:
    """Whether this is plain data that is far from every limit. Most values are, and so skip `_Meter`."""
    if len(container) > 16 or depth > 3:
        return False
    if type(container) is dict:
        for key in container:
            if type(key) is not str:
                return False
        container = container.values()
    for item in container:
        if (kind := type(item)) is str:
            if len(item) > 16_000:
                return False
        elif kind is int or kind is float:
            if not -(2**64) < item < 2**64:
                return False
        elif not (item is None or kind is bool or ((kind is dict or kind is list) and _is_small(item, depth + 1))):
            return False
    return True


class _TooLarge(Exception):
    pass


class _Meter:
    """Checks a value's size and depth before it is written, in a time that grows only with its size in memory.

    That can be far smaller than its JSON, if it holds one object many times.
    """

    __slots__ = ("_in_records", "_plain", "_sizes")

    def __init__(self) -> None:
        self._plain, self._in_records = True, False
        self._sizes: dict[tuple[int, int], tuple[int, object]] = {}

    def is_plain(self, value: object) -> bool:
        """Whether the value is JSON as it stands. What is not plain data is not measured."""
        self._size((value,), 0)
        return self._plain

    def check_record(self, record: object) -> None:
        self._in_records = True
        self._size([record], 0)

    def _size(self, container: Any, depth: int) -> int:
        """A lower bound on the bytes of a list or a dict."""
        if depth > MAX_DEPTH:
            raise RecursionError
        if self._sizes and (known := self._sizes.get((id(container), depth))):
            size, unsure = known
            if unsure is container and self._plain and size < _WORTH_WRITING:
                # Numbers and escapes are longer than they were counted, and each repeat would multiply the error.
                self._sizes[id(container), depth] = (size := len(_dump(container))), [container]
            return size
        size, items = len(container), container
        if type(container) is dict:
            items = container.values()
            for key in container:
                if type(key) is str:
                    size += len(key)
                else:
                    self._plain = False
        for item in items:
            if (kind := type(item)) is str:
                size += len(item)
            elif kind is int and SMALLEST <= item <= LARGEST:
                size += 1
            elif kind is dict or kind is list or kind is tuple:
                size += self._size(item, depth + 1)
            elif item is None or kind is bool or (kind is float and isfinite(item)):
                size += 1
            else:
                self._plain = False
                if self._in_records and is_record(kind):
                    size += self._record_size(item, depth)
        if size > _WORTH_KEEPING:
            if size > MAX_BYTES:
                raise _TooLarge
            self._sizes[id(container), depth] = size, container
        return size

    def _record_size(self, record: object, depth: int) -> int:
        if (known := self._sizes.get((id(record), depth))) is None:
            infos = pydantic_fields(type(record))
            shown = [each for name, each in attributes(record).items() if name not in infos or not infos[name].exclude]
            known = self._sizes[id(record), depth] = self._size(shown, depth + 1), record
        return known[0]
