"""Reads a node as a string, a number, a boolean, a keyword, a duration, a part of a schedule, or arbitrary JSON."""

import contextlib
import math
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

from ..cron import find_zone, next_tick
from ..durations import DURATION_RULE, seconds_of
from ..entity_keys import entity_key
from ..errors import NotJSON
from ..frozen import FrozenDict, freeze
from ..values import decode, encode
from ..wording import closest, listing
from .nodes import BAD, MAX_DEPTH, TOO_DEEP, Node, Path, Report

_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_LARGEST = 2**63 - 1


def read_string(node: Node, path: Path, report: Report) -> Any:
    value = node.value
    if value is not None and node.spelling is not None:
        value = node.spelling
    if not isinstance(value, str):
        hint = "; put it in quotes" if isinstance(value, int | float) else ""
        return report.add(node, path, f"expected text, not {node.describe()}{hint}")
    try:
        # YAML does not combine an escaped surrogate pair, such as an emoji's, into one character. This does.
        return value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        return report.add(node, path, "the text holds half of a surrogate pair, which is not a character")


def read_bool(node: Node, path: Path, report: Report) -> Any:
    value = _BOOLEAN_WORDS.get((node.spelling or "").lower(), node.value)
    if isinstance(value, bool):
        return value
    return report.add(node, path, f"expected true or false, not {node.describe()}")


def read_number(node: Node, path: Path, report: Report, *, whole: bool) -> Any:
    value = node.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        if _LARGEST < abs(value) < math.inf:
            return report.add(node, path, "the number is too large")
        if math.isfinite(value) and (not whole or value == int(value)):
            return int(value) if whole or isinstance(value, int) else float(value)
    quoted = isinstance(value, str) and value.replace(".", "", 1).isdecimal()
    hint = "; leave out the quotes" if quoted else ""
    return report.add(node, path, f"expected {'a whole number' if whole else 'a number'}, not {node.describe()}{hint}")


def read_choice(node: Node, path: Path, report: Report, choices: Collection[str], *others: str) -> Any:
    """Read one of `choices`, in any case. `others` describes what else the caller accepts, for the error message."""
    word = node.value if isinstance(node.value, str) else ""
    if word.lower() in choices:
        return word.lower()
    hint = f"; did you mean {match!r}?" if (match := closest(word, choices)) else ""
    given = node.describe().removeprefix("the text ")
    return report.add(node, path, f"expected {listing([*choices, *others], 'or')}, not {given}{hint}")


def read_duration(node: Node, path: Path, report: Report) -> Any:
    """Read a length of time as seconds."""
    value = node.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = read_number(node, path, report, whole=False)
    if value is BAD:
        return BAD
    if isinstance(value, int | float | str | timedelta) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            seconds = seconds_of(value)
            return seconds if seconds > 0 else report.add(node, path, f"must be above 0, not {seconds:g} seconds")
    return report.add(node, path, f"expected {DURATION_RULE}, not {node.describe()}")


def read_entity_key(node: Node, path: Path, report: Report) -> Any:
    """Read a key as it is typed, so that YAML's `007` is not 7."""
    is_text = isinstance(node.value, str) or node.spelling is not None
    value = read_string(node, path, report) if is_text else node.value
    return entity_key(value) if _passes(entity_key, value, node, path, report) else BAD


def read_cron(node: Node, path: Path, report: Report) -> Any:
    line = read_string(node, path, report)
    return line if _passes(lambda cron: next_tick(cron, "UTC", 0), line, node, path, report) else BAD


def read_timezone(node: Node, path: Path, report: Report) -> Any:
    name = read_string(node, path, report)
    return name if _passes(find_zone, name, node, path, report) else BAD


def _passes(check: Callable[[Any], object], value: Any, node: Node, path: Path, report: Report) -> bool:
    """Whether `check` accepts the value. Its `ValueError` is reported."""
    if value is BAD:
        return False
    try:
        check(value)
    except ValueError as error:
        report.add(node, path, str(error))
        return False
    return True


def read_json(node: Node, path: Path, report: Report) -> Any:
    """Read an untyped value, such as an entry of `params`, as frozen JSON data."""
    if len(path) > MAX_DEPTH:
        return report.add(node, path[:4], TOO_DEEP)
    if node.line is not None:  # Read a file's value item by item, so that each mistake gets its own line number.
        if (members := node.members()) is not None:
            record = {key: read_json(item, (*path, key), report) for key, item in members.items()}
            return BAD if BAD in record.values() else FrozenDict(record)
        if (items := node.items()) is not None:
            array = tuple(read_json(item, (*path, index), report) for index, item in enumerate(items))
            return BAD if BAD in array else array
    if (truth := _BOOLEAN_WORDS.get((node.spelling or "").lower())) is not None:
        advice = f'write {str(truth).lower()}, or "{node.spelling}" in quotes'
        return report.add(node, path, f"{node.spelling} could be text or a truth value here; {advice}")
    if isinstance(node.value, str):
        return read_string(node, path, report)
    value = node.value
    if isinstance(value, dict):  # indentation.py leaves nodes in a Python mapping when it moves a key out of it.
        value = {key: item.value if isinstance(item, Node) else item for key, item in value.items()}
    try:
        return freeze(decode(encode(value, "it")))
    except NotJSON as error:
        return report.add(node, path, str(error))
    except RecursionError:
        return report.add(node, path, TOO_DEEP)
