"""Reads JSON and JSON Lines. It uses the standard library, since msgspec gives no lines and misses a repeated key."""

import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ...topology.errors import UnreadableFile
from ...topology.load.json_errors import explain
from ...topology.values import MAX_DEPTH, nested_deeper
from ...topology.wording import excerpt

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*+:)?|[\[\]{}]'
    r"|(?P<number>NaN|-?Infinity|-?[0-9]+(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?))"
)


def json_lines(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
    """The number and the value of each line that is not empty."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, json_value(line.rstrip("\r\n"), number)


def json_value(text: str, line: int | None = None) -> object:
    """The value of a whole file whose lines end in `\\n`, or of the given line of a JSON Lines file."""
    try:
        if len(text) > MAX_DEPTH and nested_deeper(text.encode(), MAX_DEPTH):
            _refuse_first_fault(text, line)
        value = _decode(text)
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
        return value
    except json.JSONDecodeError as error:
        plain = explain(error)
        cause = plain.msg
        if cause == "extra data":
            advice = "put each on its own line" if line else "for one value a line, give --input-format jsonl"
            cause = (
                f"a second value follows the first; {advice}"
                if text[error.pos] not in ",:]}"
                else "text follows the value"
            )
        if line and (error.pos == len(text) or text[error.pos :].strip() == ","):
            cause += "; JSON Lines has a whole value on each line, so for one over many lines give --input-format json"
        raise UnreadableFile(f"line {line or plain.lineno}, column {plain.colno}: not valid JSON: {cause}") from None
    except ValueError:
        _refuse_first_fault(text, line)
        raise


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError("a number is not finite")
    return number


_decode = json.JSONDecoder(object_pairs_hook=_members, parse_float=_finite, parse_constant=_finite).decode


def _refuse_first_fault(text: str, line: int | None) -> None:
    """Find what the parser takes but a log cannot hold. The parser's hooks are not told where they are."""
    for position, cause in _faults(text):
        number = line or text.count("\n", 0, position) + 1
        raise UnreadableFile(f"line {number}: {cause}") from None


def _faults(text: str) -> Iterator[tuple[int, str]]:
    keys: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                yield token.start(), f"it is nested more than {MAX_DEPTH} deep"
        elif token[0] in ("]", "}"):
            del keys[-1:]
        elif number := token["number"]:
            if token["fraction"] is None:
                yield token.start(), f"JSON has no {number}"
            elif math.isinf(float(number)) if token["fraction"] else 0 < sys.get_int_max_str_digits() < len(number):
                yield token.start(), f"the number {excerpt(number)} is too large"
        else:
            try:
                string = json.loads(token["string"])
            except ValueError:
                return  # The parser stops here at the latest, and says why.
            if _SURROGATE.search(string):
                yield token.start(), "the text holds half of a surrogate pair, which is not a character"
            if token["colon"] and keys:
                if string in keys[-1]:
                    yield token.start(), f"an object has the key {excerpt(string)} twice; keep one"
                keys[-1].add(string)
