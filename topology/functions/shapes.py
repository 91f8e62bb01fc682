"""Python types as seen from JSON: a schema to show a model, and a decoder for what comes back."""

import functools
import inspect
import re
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, Final

import msgspec

from ..errors import ShapeError
from ..values import Json
from .callables import innermost, resolve_annotation, signature
from .schemas import is_model, schema_of

_CACHE_SIZE = 1024


class Shape:
    """The JSON Schema and the decoder of a type: any that msgspec can decode, Pydantic models and paths included.

    Raises `ShapeError` for any other type. A `lenient` shape also takes "3" for 3 and "true" for true.
    """

    __slots__ = ("_annotation", "_decode", "schema")

    def __init__(self, annotation: Any, *, lenient: bool = False) -> None:
        try:
            self._decode = msgspec.json.Decoder(annotation, strict=not lenient, dec_hook=_decode_custom).decode
            self.schema: Final = Json(msgspec.json.encode(schema_of(annotation)))
        except Exception as error:  # Inspecting a type evaluates its annotations, which are the user's code.
            name = annotation.__name__ if isinstance(annotation, type | types.FunctionType) else repr(annotation)
            raise ShapeError(f"{name} cannot be decoded from JSON: {error}") from None
        self._annotation = annotation

    def decode(self, value: Json | bytes | str) -> Any:
        """Decode JSON text, or raise a `ShapeError` that says what is wrong and where."""
        try:
            return self._decode(value)
        except msgspec.ValidationError as error:
            raise ShapeError(str(error)) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ShapeError(f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
        except RecursionError:
            raise ShapeError("the JSON is nested too deeply") from None

    def __repr__(self) -> str:
        return f"Shape({self._annotation!r})"


def shape_of(annotation: Any) -> Shape | None:
    """The shape of an annotation, or None if it is missing, is `Any`, `object` or None, or cannot be decoded."""
    if any(annotation is blank for blank in (inspect.Parameter.empty, Any, object, None, types.NoneType)):
        return None
    return _cached_shape(annotation) if _is_hashable(annotation) else _usable_shape(annotation)


def annotation_shape(annotation: Any, fn: Callable[..., Any]) -> Shape | None:
    """The shape of one of the annotations of `fn`, which may be a string."""
    try:
        return shape_of(resolve_annotation(annotation, fn))
    except Exception:  # For example, the annotation uses a name that is imported only for type checkers.
        return None


# The cache of `returns`, keyed by (id of the function's globals, annotation) because the function itself may be a new
# closure on each call. The value keeps the globals alive, so that their id is not reused.
_return_shapes: dict[tuple[int, Any], tuple[Shape | None, object]] = {}


def returns(fn: Callable[..., Any]) -> Shape | None:
    """The shape of what a function is declared to return."""
    function = innermost(fn)
    if not isinstance(function, types.FunctionType):
        return None
    try:
        annotation = function.__annotations__.get("return")
    except NameError:  # Python 3.14 evaluates all of a function's annotations here.
        annotation = getattr(signature(function), "return_annotation", None)
    if annotation is None:
        return None
    enclosed = function.__code__.co_freevars
    if not _is_hashable(annotation) or (isinstance(annotation, str) and any(map(_words(annotation).count, enclosed))):
        return annotation_shape(annotation, function)
    key = (id(function.__globals__), annotation)
    if (entry := _return_shapes.get(key)) is None:
        if len(_return_shapes) >= _CACHE_SIZE:
            _return_shapes.clear()
        entry = _return_shapes[key] = (annotation_shape(annotation, function), function.__globals__)
    return entry[0]


@functools.lru_cache(_CACHE_SIZE)
def _words(annotation: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", annotation))


def _is_hashable(annotation: Any) -> bool:
    try:
        hash(annotation)
    except TypeError:
        return False
    return True


def _usable_shape(annotation: Any) -> Shape | None:
    try:
        return Shape(annotation)
    except ShapeError:
        return None


_cached_shape = functools.lru_cache(_CACHE_SIZE)(_usable_shape)


def _decode_custom(cls: Any, value: Any) -> Any:
    if is_model(cls):
        try:
            # A strict Pydantic model accepts a date or a tuple from JSON text, but not from decoded data.
            return cls.model_validate_json(msgspec.json.encode(value))
        except ValueError as error:
            if not hasattr(error, "errors"):
                raise
            faults = (f"{'.'.join(map(str, each['loc'])) or cls.__name__}: {each['msg']}" for each in error.errors())
            raise ValueError("; ".join(faults)) from None
    if issubclass(cls, PurePath):
        if not isinstance(value, str):
            raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
        return cls(value)
    return value
