"""A model's final text as an agent's output. What surrounds the answer is dropped only if that leaves no doubt."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError

from ....topology.errors import NotJSON, ShapeError
from ....topology.functions.aliases import move_keys
from ....topology.functions.repair import repaired
from ....topology.functions.shapes import Shape
from ....topology.values import MAX_DEPTH, TOO_DEEP, Json, decode, encode, nested_deeper, same

_THINK_START = re.compile(r"\s*<think>")
_THINK_END = "</think>"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_JSON_BLOCK = re.compile(r"^```json$(.*?)^```", re.DOTALL | re.IGNORECASE | re.MULTILINE)
_JSON_START = re.compile(r"""\{\s*+(?:["'}#]|/[/*]|\w+\s*:)|\[\s*+(?:["'\[\]{\d-]|true|false|null)""")
"""It also takes what only tries to be JSON, so that no part of that passes for the answer."""
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_HAS_KEYS = re.compile(r"[\[\s]*+\{\s*+[^}]")
_CITATION = re.compile(r"\[\d+\]")
_LINE_START = re.compile(r"(?:^|\n|```(?:json)?)[ \t`*]*\Z")
_AFTER_A_COLON = re.compile(r":[ \t`*]*\Z")
_LINE_END = re.compile(r"[ \t\r`*.]*+(?:\n|\Z)")


def without_thinking(text: str, *, cut_off: bool) -> str:
    """The text after an opening `<think>` block, in which servers with no field for reasoning leave it."""
    if not _THINK_START.match(text):
        return text
    _, closed, rest = text.partition(_THINK_END)
    return rest.lstrip() if closed or cut_off else text


def output_of(text: str, shape: Shape | None, write: Callable[[object], Json], *, cut_off: bool) -> Json:
    return encode(text) if shape is None else _written(_answer_in(text, shape, cut_off), write)


class _Answer(NamedTuple):
    given: Json
    value: object


def _written(answer: _Answer, write: Callable[[object], Json] = encode) -> Json:
    try:
        return write(answer.value)
    except NotJSON:  # It has no one form as JSON, or none that the next agent would read as equal.
        return encode(decode(answer.given))


def _answer_in(text: str, shape: Shape, cut_off: bool) -> _Answer:
    with suppress(ShapeError):
        return _fitted(text, shape)
    # Some chat templates put the opening tag in the prompt. A tag that can be part of the answer stays.
    if (_THINK_START.match(text) or _THINK_END in text) and not _fits_as_text(text, shape):
        text = _after_thinking(text)
    # Models leave the quotes off an answer that is a single string, and put a code fence or a sentence around others.
    fenced, values = _JSON_BLOCK.findall(text) or _FENCED.findall(text), list(_values_in(text))
    for reading in (text, *(fenced if len(fenced) == 1 and len(values) < 2 else ()), encode(text.strip())):
        with suppress(ShapeError):
            return _fitted(reading, shape)
    if values and not cut_off:  # A sentence that was cut off may have been about to take its value back.
        return _only_fit(values, shape)
    return _fitted(fenced[0] if len(fenced) == 1 and not values else text, shape)


def _fits_as_text(text: str, shape: Shape) -> bool:
    try:
        shape.decode(encode(text))
    except ShapeError:
        return False
    return True


def _after_thinking(text: str) -> str:
    before, closed, after = text.partition(_THINK_END)
    if not closed:
        raise ShapeError("it ends inside its <think> block")
    return text if any(start < len(before) < end <= len(text) for start, end in _json_spans(text)) else after


def _only_fit(readings: list[str], shape: Shape) -> _Answer:
    fitting: list[_Answer] = []
    misfits: list[tuple[str, ShapeError]] = []
    for reading in readings:
        try:
            fitting.append(_fitted_whole(reading, shape))
        except ShapeError as error:
            misfits.append((reading, error))
    if not fitting:
        raise max(misfits, key=lambda misfit: len(misfit[0]))[1]
    if not all(same(_written(fitting[0]), _written(other)) for other in fitting[1:]):
        raise ShapeError("it holds several different values that fit")
    # The one that fits may be only an example, beside an answer that has a mistake.
    value = decode(_written(fitting[0]))
    for reading, fault in misfits:
        if any(key in reading for key in value) if isinstance(value, dict) else reading.startswith("["):
            raise fault
    return fitting[0]


def _fitted_whole(reading: str, shape: Shape) -> _Answer:
    """Any object that a sentence quotes fits a type whose fields have defaults, if its own keys are ignored."""
    fitted = _fitted(reading, shape)
    given, kept = decode(Json(reading)), decode(_written(fitted))
    move_keys(fitted.value, kept)
    if isinstance(given, dict) and isinstance(kept, dict) and (unknown := [key for key in given if key not in kept]):
        raise ShapeError(f"the object in it has the unknown field {unknown[0]!r:.80}")
    return fitted


def _values_in(text: str) -> Iterator[str]:
    """A list of plain values can also be a citation, a range or an index, so it counts only if it is set apart."""
    for start, end in _json_spans(text):
        before = (max(0, start - 20), start)
        introduced = _AFTER_A_COLON.search(text, *before) and not _CITATION.fullmatch(text, start, end)
        set_apart = (introduced or _LINE_START.search(text, *before)) and _LINE_END.match(text, end)
        if set_apart or _HAS_KEYS.match(text, start):
            yield text[start:end]


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    """Each outermost list or object. One that is never closed reaches past the end, so that no part of it counts."""
    end = 0
    while opening := _JSON_START.search(text, end):
        depth, end = 0, len(text) + 1
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                end = token.end()
                break
        yield opening.start(), end


def _fitted(reading: str | Json, shape: Shape) -> _Answer:
    data = Json(reading) if isinstance(reading, str) else reading
    if nested_deeper(bytes(data), MAX_DEPTH):
        raise ShapeError(f"it is {TOO_DEEP}")
    try:
        value = shape.decode(data)
    except ShapeError as error:
        try:
            data = repaired(data, shape.schema)
        except DecodeError:
            raise error from None
        value = shape.decode(data)
    return _Answer(data, value)
