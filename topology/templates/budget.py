"""The limits on one evaluation. Work is counted and never timed, so a replay ends just as the live run did.

A step is one node of the template, one item of a list that it goes through, or some characters that it copies.
"""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..views import ITEM_SIZE, View, size_of

T = TypeVar("T")

MAX_STEPS = 20_000_000
MAX_SIZE = 100_000_000
"""In characters, for each text, list or object that is built, and for all that is printed."""
MAX_DIGITS = 4300
"""Python itself prints no longer number."""

CHARACTERS_PER_STEP = 256


class OverLimit(Exception):
    pass


class _Spent:
    steps = printed = 0


_spent: contextvars.ContextVar[_Spent] = contextvars.ContextVar("tellask_template")
"""Unset while a template compiles. So `spend` raises then, which keeps Jinja from computing constants early."""


def within_limits(evaluate: Callable[..., T], *arguments: object) -> T:
    token = _spent.set(_Spent())
    try:
        return evaluate(*arguments)
    finally:
        _spent.reset(token)


def spend(steps: int) -> None:
    spent = _spent.get()
    spent.steps += steps
    if spent.steps > MAX_STEPS:
        raise OverLimit(f"it takes more than the limit of {MAX_STEPS:,} steps; do this work in a function agent")


def require_size(size: int) -> None:
    if size > MAX_SIZE:
        raise OverLimit(f"it builds a value of more than the limit of {MAX_SIZE:,} characters")


def require_digits(digits: float) -> None:
    if digits > MAX_DIGITS:
        raise OverLimit(f"it computes a number of more than the limit of {MAX_DIGITS:,} digits")


def printed(text: str) -> str:
    spent = _spent.get()
    spent.printed += len(text)
    require_size(spent.printed)
    return text


def joined(pieces: Iterable[str], separator: str = "") -> str:
    kept, size = [], -len(separator)
    for piece in pieces:
        size += len(piece) + len(separator)
        if size > MAX_SIZE:
            require_size(size)
        kept.append(piece)
    spend(size // CHARACTERS_PER_STEP + 1)
    return separator.join(kept)


class _List(View, list[Any]):
    pass


class _Tuple(View, tuple[Any, ...]):
    pass


class _Dict(View, dict[Any, Any]):
    pass


_SIZED: dict[type, Any] = {list: _List, tuple: _Tuple, dict: _Dict}
"""These remember their size. So `[a, a]` is cheap to measure, though it may stand for billions of items."""
for _plain, _sized in _SIZED.items():
    _sized.__name__ = _plain.__name__  # For error messages.


def built(value: Any, size: int | None = None) -> Any:
    """Count a value that the template has made. An iterator becomes a list."""
    if isinstance(value, str):
        require_size(len(value))
        spend(len(value) // CHARACTERS_PER_STEP)
    elif isinstance(value, int):
        require_digits(value.bit_length() * 0.301)
    elif type(value) in _SIZED:
        spend(len(value) if size is None else len(value) * ITEM_SIZE // CHARACTERS_PER_STEP)
        value = _SIZED[type(value)](value)
        value._size = size
        require_size(size_of(value))
    elif isinstance(value, Iterator):
        items, size = [], 0
        for item in value:
            size += ITEM_SIZE + size_of(item)
            require_size(size)
            items.append(item)
        return built(items, size)
    return value
