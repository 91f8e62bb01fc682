"""Validates arguments of the public API, on the caller's thread, before anything reaches an actor."""

from ..actors.errors import Refused
from ..topology.values import encode

MAX_ID_LENGTH = 512


def identifier(value: object, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH or not value.isprintable():
        raise Refused(f"{what} must be 1 to {MAX_ID_LENGTH} printable characters, not {value!r:.80}")
    return value


def text(value: object, what: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise Refused(f"{what} must be text, not {value!r:.80}")
    encode(value, what)
    return value


def count(value: object, what: str, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise Refused(f"{what} must be a whole number, {least} or more, not {value!r:.80}")
    return value


def seconds(value: object, what: str) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise Refused(f"{what} must be a number of seconds, not {value!r:.80}")
    return value
