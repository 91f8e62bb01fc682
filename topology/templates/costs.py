"""What Jinja's operators, filters and methods cost.

Most give a result about as large as their operands, which is measured afterwards. The few that can give a far larger
one, such as `'x' * n`, are estimated beforehand.
"""

import math
import operator
import re
import string
from collections.abc import Callable, Mapping, MappingView, Sized
from contextlib import suppress
from typing import Any

from ..views import ITEM_SIZE, ordinary, size_of
from .budget import CHARACTERS_PER_STEP, built, require_digits, require_size, spend

CALL_STEPS = 20
MACRO_STEPS = 150
FILTERED_ITEM_STEPS = 5
CONSTANT_TIME = frozenset(["count", "d", "default", "first", "get", "last", "length"])
"""The filters and methods that give a part of their operand, or its length, without going through it."""

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
    "in": lambda item, items: item in items,
    "notin": lambda item, items: item not in items,
}
_BY_CHARACTER = frozenset(
    [
        "batch",
        "groupby",
        "list",
        "map",
        "max",
        "min",
        "reject",
        "rejectattr",
        "select",
        "selectattr",
        "slice",
        "sort",
        "striptags",
        "sum",
        "title",
        "unique",
        "urlencode",
        "urlize",
        "wordcount",
        "wordwrap",
    ]
)
"""The filters that go through a text in Python, and not at the speed of a copy."""
_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?([-+ #*.\d]*)")


def compare(left: Any, name: str, right: Any) -> Any:
    if name in ("in", "notin"):
        spend_on_search(right)
    elif isinstance(left, Sized) and isinstance(right, Sized):
        spend_on_search(min(left, right, key=len))
        if name not in ("eq", "ne"):
            left, right = ordinary(left), ordinary(right)
    return _COMPARISONS[name](left, right)


def spend_on_search(items: object) -> None:
    if isinstance(items, Sized) and not isinstance(items, Mapping):
        spend(len(items) // (CHARACTERS_PER_STEP if isinstance(items, str) else ITEM_SIZE))


def calculate(function: Callable[[Any, Any], Any], symbol: str, left: Any, right: Any) -> Any:
    left, right, size = ordinary(left), ordinary(right), None
    if symbol == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        require_digits(min(right, 10**9) * math.log10(abs(left)))
    elif symbol == "%" and isinstance(left, str):
        require_size(_percent_size(left, *(right if isinstance(right, tuple) else (right,))))
    elif symbol == "+" and isinstance(left, Sized) and isinstance(right, Sized):
        require_size(size := size_of(left) + size_of(right))
    elif symbol == "*":
        items, times = (right, left) if isinstance(left, int) else (left, right)
        if isinstance(items, Sized) and isinstance(times, int):
            require_size(size := size_of(items) * max(times, 0))
    return built(function(left, right), size)


def spend_on_filter(name: str, value: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    if not isinstance(value, str):
        spend(CALL_STEPS + FILTERED_ITEM_STEPS * _length(value))
    else:
        spend(CALL_STEPS + len(value) // (1 if name in _BY_CHARACTER else CHARACTERS_PER_STEP))
    _estimate(_FILTERS.get(name), value, args, kwargs)


def spend_on_method(name: str, owner: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    for operand in (owner, *args):
        spend(len(operand) // CHARACTERS_PER_STEP if isinstance(operand, str) else _length(operand) // ITEM_SIZE)
    if isinstance(owner, str | bytes | int):
        _estimate(_METHODS.get(name), owner, args, kwargs)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple | dict | set | range | MappingView) else 0


def _estimate(size: Callable[..., int] | None, value: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    if size is not None:
        with suppress(TypeError, ValueError, AttributeError):  # The operation itself says what is wrong with them.
            require_size(size(value, *args, **kwargs))


def _padded_size(text: str, width: int = 0, fill: str = " ") -> int:
    return width


def _replaced_size(text: str, old: Any, new: Any, count: int | None = None) -> int:
    found = text.count(old if isinstance(old, str | bytes) else str(old))  # type: ignore[arg-type]
    return len(text) + (found if count is None or count < 0 else min(found, count)) * (size_of(new) - size_of(old))


def _indented_size(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    return len(text) + (text.count("\n") + 1) * (len(width) if isinstance(width, str) else width)


def _wrapped_size(
    text: str, width: int = 79, break_long_words: bool = True, wrapstring: str | None = None, **_: object
) -> int:
    return len(text) + (2 * len(text) // max(width, 1) + text.count("\n")) * len(wrapstring or "")


def _json_size(value: Any, indent: int | str | None = None) -> int:
    width = len(indent) if isinstance(indent, str) else indent or 0
    return width * (size_of(value) // ITEM_SIZE + 1) if width > ITEM_SIZE else 0


def _split_size(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    return ITEM_SIZE * (text.count(sep or " ") if maxsplit < 0 else 0)


def _percent_size(text: str, /, *args: Any, **kwargs: Any) -> int:
    return _formatted_size(_PERCENT_FIELD.findall(text), [*args, *kwargs.values()])


def _braces_size(text: str, /, *args: Any, **kwargs: Any) -> int:
    fields = [spec or "" for _, name, spec, _ in string.Formatter().parse(text) if name is not None]
    return _formatted_size(fields, [*args, *kwargs.values()])


def _formatted_size(fields: list[str], values: list[Any]) -> int:
    """Any field may hold the largest value. Its width is written in it, or is one of the values."""
    widths = [int(digits) for field in fields for digits in re.findall(r"\d+", field)]
    if any("*" in field or "{" in field for field in fields):
        widths += (abs(value) for value in values if isinstance(value, int))
    return sum(widths) + len(fields) * max(map(size_of, values), default=0)


def _rounded_size(number: Any, precision: int = 0, method: str = "") -> int:
    require_digits(abs(precision))
    return 0


def _sum_size(items: Any, attribute: object = None, start: Any = 0) -> int:
    """Adding up lists copies the sum so far for each."""
    if isinstance(start, Sized):
        spend(len(items) * sum(map(_length, items)) * ITEM_SIZE // (2 * CHARACTERS_PER_STEP))
    return 0


_FILTERS: dict[str, Any] = {
    "batch": lambda items, linecount, fill_with=None: 0 if fill_with is None else ITEM_SIZE * linecount,
    "center": _padded_size,
    "format": _percent_size,
    "indent": _indented_size,
    "replace": _replaced_size,
    "round": _rounded_size,
    "slice": lambda items, slices, fill_with=None: ITEM_SIZE**2 * slices,
    "sum": _sum_size,
    "tojson": _json_size,
    "wordwrap": _wrapped_size,
}
_METHODS: dict[str, Any] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded_size),
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "format": _braces_size,
    "format_map": lambda text, values: _braces_size(text, **values),
    "join": lambda text, items: len(text) * len(items) + size_of(items),
    "replace": _replaced_size,
    "rsplit": _split_size,
    "split": _split_size,
    "to_bytes": lambda number, length=1, *_, **__: length,
    "translate": lambda text, table: len(text) * max(map(size_of, table.values()), default=0),
}
