"""Python types as seen from JSON: a schema to show a model, a decoder, and an encoder whose work comes back equal."""

import functools
import inspect
import re
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import msgspec

from ..errors import NotJSON, ShapeError
from ..records import pydantic_fields
from ..values import TOO_DEEP, Json, decode, encode
from .aliases import move_keys
from .callables import innermost, resolve_annotation, signature
from .decoders import Decoders
from .hints import has_fields, reachable
from .round_trip import difference

_CACHE_SIZE = 1024


class Shape:
    """The JSON Schema and the decoder of a type. Raises `ShapeError` if it has none. `Decoders` has the options."""

    __slots__ = ("_decode", "_has_aliases", "annotation", "schema")

    def __init__(self, annotation: Any, *, lenient: bool = False, keep_keys: bool = False) -> None:
        try:
            self._decode, schema = Decoders(lenient, keep_keys).of(annotation)
            self.schema: Final = Json(msgspec.json.encode(schema))
            infos = [i for part in reachable(annotation, into_pydantic=True) for i in pydantic_fields(part).values()]
        except Exception as error:  # Inspecting a type evaluates its annotations, which are the user's code.
            name = annotation.__name__ if isinstance(annotation, type | types.FunctionType) else repr(annotation)
            raise ShapeError(f"{name} cannot be decoded from JSON: {error}") from None
        self._has_aliases = any(info.validation_alias != info.serialization_alias for info in infos)
        self.annotation = annotation

    def decode(self, value: Json | bytes | str) -> Any:
        """Decode JSON text, or raise a `ShapeError` that says what is wrong and where."""
        try:
            return self._decode(value)
        except msgspec.ValidationError as error:
            raise ShapeError(str(error)) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ShapeError(f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
        except RecursionError:
            raise ShapeError(f"the JSON is {TOO_DEEP}") from None

    def decode_input(self, value: Json) -> Any:
        """As `decode`, for JSON that a model of this type may have written while nobody knew who would read it."""
        decoded = self.decode(value)
        data = decode(value) if self._has_aliases else None
        while data is not None and move_keys(decoded, data, unset_only=True):
            decoded = self.decode(encode(data))
        return decoded

    def encode(self, value: object, what: str) -> Json:
        """JSON from which `decode` gives an equal value. Raises `NotJSON` if there is none.

        Raises `ShapeError` if the value does not fit the type.
        """
        with suppress(NotJSON, ShapeError):
            return self._checked(value, encode(value, what, typed=True), what)
        data = decode(encode(value, what, typed=True, for_validation=True))
        move_keys(value, data)
        return self._checked(value, encode(data, what), what)

    def _checked(self, value: object, data: Json, what: str) -> Json:
        back = self.decode(data)
        with suppress(Exception):  # A shortcut for plain data. Any other `==` is the user's, and may raise.
            if decode(data) == value == back:
                return data
        try:
            found = difference(value, back, self.annotation)
        except RecursionError:
            raise NotJSON(f"{what} contains itself, or is {TOO_DEEP}") from None
        if found:
            raise NotJSON(f"{what} would not come back from the log as it is: {found}")
        return data

    def __repr__(self) -> str:
        return f"Shape({self.annotation!r})"


class _Undecodable(Shape):
    """A step's type that names a record, but cannot be decoded. Values come back as plain data, so none may hold it."""

    __slots__ = ("_reason",)

    def __init__(self, annotation: Any, reason: str) -> None:
        super().__init__(Any)
        self.annotation, self._reason = annotation, reason

    def encode(self, value: object, what: str) -> Json:
        data = encode(value, what)
        if difference(value, decode(data), self.annotation):
            raise NotJSON(f"{what} would come back from the log as plain data, since {self._reason}")
        return data


def shape_of(annotation: Any, *, of_result: bool = False) -> Shape | None:
    """The shape of an annotation, or None if it is missing, is `Any`, `object` or None, or cannot be decoded."""
    if any(annotation is blank for blank in (inspect.Parameter.empty, Any, object, None, types.NoneType)):
        return None
    # `Cat | Dog` equals `Dog | Cat`, and so the key also has the repr.
    return (_cached_shape if _is_hashable(annotation) else _usable_shape)(annotation, repr(annotation), of_result)


def annotation_shape(annotation: Any, fn: Callable[..., Any], *, of_result: bool = False) -> Shape | None:
    """The shape of one of the annotations of `fn`, which may be a string."""
    try:
        return shape_of(resolve_annotation(annotation, fn), of_result=of_result)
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
        return annotation_shape(annotation, function, of_result=True)
    key = (id(function.__globals__), annotation)
    if (entry := _return_shapes.get(key)) is None:
        if len(_return_shapes) >= _CACHE_SIZE:
            _return_shapes.clear()
        entry = _return_shapes[key] = (annotation_shape(annotation, function, of_result=True), function.__globals__)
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


def _usable_shape(annotation: Any, _: str, of_result: bool) -> Shape | None:
    try:
        return Shape(annotation, keep_keys=of_result)
    except ShapeError as error:
        names_a_record = of_result and any(map(has_fields, reachable(annotation)))
        return _Undecodable(annotation, str(error)) if names_a_record else None


_cached_shape = functools.lru_cache(_CACHE_SIZE)(_usable_shape)
