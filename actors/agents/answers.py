"""A model's final text as an agent's output. What surrounds the answer is dropped only if that leaves no doubt."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import DecodeError

from ...topology.errors import NotJSON, ShapeError
from ...topology.repair import repaired
from ...topology.shapes import Shape
from ...topology.values import Json, decode, encode, same

_THINK_START = re.compile(r"\s*<think>")
_THINK_END = "</think>"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_JSON_BLOCK = re.compile(r"^```json$(.*?)^```", re.DOTALL | re.IGNORECASE | re.MULTILINE)
_JSON_START = re.compile(r"""\{\s*+["'}]|\[\s*+(?:["'\[\]{\d-]|true|false|null)""")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_LIKE_PROSE = re.compile(r"\[\s*\d*\s*\]|\{\s*\}")
"""A citation or a check box, which is also JSON. It counts as a value only if it is set apart from the sentence."""
_AFTER_A_BREAK = re.compile(r"(?:^|[:\n])[ \t`*]*\Z")
_LINE_END = re.compile(r"[ \t\r`*.]*+(?:\n|\Z)")


def without_thinking(text: str, *, cut_off: bool) -> str:
    """The text after an opening `<think>` block, in which servers with no field for reasoning leave it."""
    if not _THINK_START.match(text):
        return text
    _, closed, rest = text.partition(_THINK_END)
    return rest.lstrip() if closed or cut_off else text


def output_of(text: str, shape: Shape | None) -> Json:
    if shape is None:
        return encode(text)
    with suppress(ShapeError):
        return _fitted(text, shape)
    if _THINK_START.match(text):
        raise ShapeError("it ends inside its <think> block")
    # Some chat templates put the opening tag in the prompt. One inside a JSON string is not such a tag.
    before, closed, after = text.partition(_THINK_END)
    if closed and not any(start < len(before) < end <= len(text) for start, end in _json_spans(text)):
        text = after
    # Models leave the quotes off an answer that is a single string, and put a code fence or a sentence around others.
    fenced, values = _JSON_BLOCK.findall(text) or _FENCED.findall(text), list(_values_in(text))
    for reading in (text, *(fenced if len(fenced) == 1 and len(values) < 2 else ()), encode(text.strip())):
        with suppress(ShapeError):
            return _fitted(reading, shape)
    return _only_fit(values or fenced or [text], shape)


def _only_fit(readings: list[str], shape: Shape) -> Json:
    fitting: list[Json] = []
    misfits: list[tuple[str, ShapeError]] = []
    for reading in readings:
        try:
            fitting.append(_fitted(reading, shape))
        except ShapeError as error:
            misfits.append((reading, error))
    if not fitting:
        raise max(misfits, key=lambda misfit: len(misfit[0]))[1]
    if not all(same(fitting[0], other) for other in fitting[1:]):
        raise ShapeError("it holds several different values that fit")
    # The one that fits may be only an example, beside an answer that has a mistake.
    value = decode(fitting[0])
    for reading, fault in misfits:
        if any(key in reading for key in value) if isinstance(value, dict) else reading.lstrip().startswith("["):
            raise fault
    return fitting[0]


def _values_in(text: str) -> Iterator[str]:
    for start, end in _json_spans(text):
        set_apart = _AFTER_A_BREAK.search(text, max(0, start - 20), start) and _LINE_END.match(text, end)
        if set_apart or not _LIKE_PROSE.fullmatch(text, start, end):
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


def _fitted(reading: str | Json, shape: Shape) -> Json:
    data = Json(reading) if isinstance(reading, str) else reading
    try:
        value = shape.decode(data)
    except ShapeError as error:
        try:
            data = repaired(data, shape.schema)
        except DecodeError:
            raise error from None
        value = shape.decode(data)
    try:
        return encode(value)
    except NotJSON:  # A set or bytes has no one form as JSON, so the model's own stands.
        return encode(decode(data))
