"""A Python function in place of a template or an expression. Its parameters name the variables that it reads."""

import functools
import inspect
import types
import typing
from collections import abc
from typing import Any, Literal

import msgspec

from ..errors import ShapeError, TemplateError
from ..functions.callables import bound_keywords, layers, resolve_annotation, signature
from ..functions.shapes import Shape, shape_of
from ..functions.signatures import is_async, skipped_safeguards
from ..rules import VARIABLES
from ..views import ordinary

_PLAIN = (Any, object, str, int, float, bool, types.NoneType, dict, list, abc.Mapping, abc.Sequence, abc.Iterable)


class PureFunction:
    """What a topology keeps in place of the function. Raises `TemplateError` if the function cannot be one."""

    def __init__(self, function: abc.Callable[..., Any]) -> None:
        self._function = function
        self._name = next(
            getattr(each, "__name__", type(each).__name__)
            for each in layers(function)
            if not isinstance(each, functools.partial)
        )
        if reason := skipped_safeguards(function):
            raise TemplateError(reason)
        if is_async(function) or inspect.isasyncgenfunction(function) or (found := signature(function)) is None:
            raise TemplateError(f"{self._name} must be a plain Python function, and not async: it may run again")
        fixed = bound_keywords(function)
        self._shapes: dict[str, Shape | None] = {}
        for name, parameter in found.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TemplateError(
                    f"{self._name} is given the variables that its parameters name, such as (input, state), "
                    f"but {name!r} is {parameter.kind.description}"
                )
            if name not in fixed and (name in VARIABLES or parameter.default is parameter.empty):
                self._shapes[name] = _shape_to_convert(parameter.annotation, function)
        self.names = dict.fromkeys(self._shapes, 1)

    @classmethod
    def of(cls, function: abc.Callable[..., Any]) -> "PureFunction":
        return function if isinstance(function, cls) else cls(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._function == (other._function if isinstance(other, PureFunction) else other)

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return PureFunction, (self._function,)

    def __repr__(self) -> str:
        return f"{self._name.strip('<>')}({', '.join(self.names)})"

    def render(self, variables: abc.Mapping[str, Any]) -> str:
        if not isinstance(text := self._call(variables), str):
            raise TemplateError(f"{self} must return text, not {type(text).__name__}")
        return str.__str__(text)

    def evaluate(self, variables: abc.Mapping[str, Any]) -> Any:
        value = self._call(variables)
        return (
            list(value)
            if isinstance(value, abc.Iterator | abc.KeysView | abc.ItemsView | abc.ValuesView | range)
            else value
        )

    def _call(self, variables: abc.Mapping[str, Any]) -> Any:
        value = self._function(**{name: self._argument(name, variables) for name in self._shapes})
        if inspect.iscoroutine(value):  # As a condition it would always be true.
            value.close()
            raise TemplateError(f"{self} returned a coroutine; it must be a plain function")
        return value

    def _argument(self, name: str, variables: abc.Mapping[str, Any]) -> Any:
        if name not in variables:
            raise TemplateError(f"{self} reads {name!r}, which is undefined here")
        if (shape := self._shapes[name]) is None:
            return variables[name]
        value = dict(variables[name]) if name == "state" else variables[name]
        try:
            return shape.decode(msgspec.json.encode(value, enc_hook=ordinary))
        except ShapeError as error:
            raise ShapeError(f"{name!r} does not fit its annotation in {self}: {error}") from None


def _shape_to_convert(annotation: Any, function: abc.Callable[..., Any]) -> Shape | None:
    """None if a view is of this type as it is, and so needs no copy."""
    try:
        annotation = resolve_annotation(annotation, function)
        return None if _is_plain(annotation, set()) else shape_of(annotation)
    except Exception:  # For example, the annotation uses a name that is imported only for type checkers.
        return None


def _is_plain(annotation: Any, seen: set[object]) -> bool:
    origin = typing.get_origin(annotation) or annotation
    if origin is Literal or annotation in seen:
        return True
    if typing.is_typeddict(annotation):
        return all(_is_plain(each, seen | {annotation}) for each in typing.get_type_hints(annotation).values())
    arguments = typing.get_args(annotation)
    if origin in (dict, abc.Mapping) and arguments and arguments[0] not in (str, Any):
        return False
    return origin in (*_PLAIN, typing.Union, types.UnionType) and all(_is_plain(each, seen) for each in arguments)
