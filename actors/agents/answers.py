"""A model's final text as an agent's output."""

import re
from contextlib import suppress

from ...topology.errors import NotJSON, ShapeError
from ...topology.shapes import Shape
from ...topology.values import Json, decode, encode

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_JSON_BLOCK = re.compile(r"^```json$(.*?)^```", re.DOTALL | re.IGNORECASE | re.MULTILINE)


def output_of(text: str, shape: Shape | None) -> Json:
    if shape is None:
        return encode(text)
    # Models put JSON in a code fence, and leave the quotes off an answer that is a single string.
    fenced = _JSON_BLOCK.findall(text)[-1:] or _FENCED.findall(text)
    for reading in (text, *fenced, encode(text.strip())):
        with suppress(ShapeError):
            return _fitted(reading, shape)
    return _fitted(fenced[0] if fenced else text, shape)


def _fitted(reading: str | Json, shape: Shape) -> Json:
    value = shape.decode(reading)
    try:
        return encode(value)
    except NotJSON:  # A set or bytes has no one form as JSON, so the model's own stands.
        return encode(decode(Json(reading) if isinstance(reading, str) else reading))
