"""Takes type annotations apart, and puts them together again."""

import collections.abc
import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from ..records import is_model, is_pydantic, is_record, pydantic_fields

_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


def class_of(hint: Any) -> Any:
    """`list` for `list[int]`, and a generic model for each of its parametrised classes."""
    generic = getattr(hint, "__pydantic_generic_metadata__", None) if isinstance(hint, type) else None
    return (generic and generic["origin"]) or get_origin(hint) or hint


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def is_typed_dict(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(hint: Any) -> bool:
    return is_record(cls := class_of(hint)) or is_typed_dict(cls) or is_named_tuple(cls)


def meaning(hint: Any) -> Any:
    """What a type alias, a `NewType`, a type variable or a qualifier such as `Required` stands for."""
    origin = get_origin(hint) or hint
    if type(origin).__name__ == "TypeAliasType":
        return meaning(_substituted(origin.__value__, dict(zip(origin.__type_params__, get_args(hint), strict=False))))
    if isinstance(hint, typing.NewType):
        return meaning(hint.__supertype__)
    if isinstance(hint, TypeVar):
        return meaning(hint.__bound__ or Any)
    if getattr(origin, "_name", None) in _QUALIFIERS:
        return meaning(get_args(hint)[0]) if get_args(hint) else Any
    return hint


def arguments(hint: Any) -> tuple[Any, ...]:
    """The types that a hint is made of, not counting fields."""
    origin = get_origin(hint)
    if origin in (Literal, type, collections.abc.Callable):
        return ()
    return get_args(hint)[:1] if origin is Annotated else get_args(hint)


def with_arguments(hint: Any, change: Callable[[Any], Any]) -> Any:
    """The hint with `change` applied to each of its arguments."""
    old = arguments(hint)
    new = tuple(each if each is ... else change(each) for each in old)
    if all(a is b for a, b in zip(old, new, strict=True)):
        return hint
    if get_origin(hint) is Annotated:
        return Annotated[(*new, *hint.__metadata__)]
    return Union[new] if is_union(hint) else get_origin(hint)[new]  # noqa: UP007


def options(hint: Any) -> list[Any]:
    """The members of a union, or else the one type, with no metadata."""
    hint = meaning(hint)
    if is_union(hint) or get_origin(hint) is Annotated:
        return [option for each in arguments(hint) for option in options(each)]
    return list(map(type, get_args(hint))) if get_origin(hint) is Literal else [hint]


def field_hints(hint: Any) -> dict[str, Any]:
    """The types of the fields of a record, a TypedDict or a NamedTuple, with any type arguments filled in."""
    cls = get_origin(hint) or hint
    bound = _type_arguments(hint)
    return {name: _substituted(each, bound) for name, each in _declared(cls).items()}


def reachable(*hints: Any, into_pydantic: bool = False) -> Iterator[Any]:
    """These hints and all that they are made of, fields included. It ends on recursive types too."""
    seen: list[Any] = []
    stack = list(hints)
    while stack:
        if (hint := stack.pop()) in seen:
            continue
        seen.append(hint)
        yield (hint := meaning(hint))
        stack += arguments(hint)
        if has_fields(hint) and (into_pydantic or not is_pydantic(class_of(hint))):
            stack += field_hints(hint).values()


@functools.lru_cache(1024)
def _declared(cls: Any) -> dict[str, Any]:
    if infos := pydantic_fields(cls):
        return {name: info.annotation for name, info in infos.items()}
    try:
        hints = {} if is_model(cls) else typing.get_type_hints(cls, include_extras=True)
    except Exception:  # The decoder reports an annotation that cannot be evaluated, if it needs that one.
        return {}
    if dataclasses.is_dataclass(cls):
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return {name: each for name, each in hints.items() if (get_origin(each) or each) is not typing.ClassVar}


def _type_arguments(hint: Any) -> dict[Any, Any]:
    """Also those that the class gives to its bases."""
    cls = get_origin(hint) or hint
    bound = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    for base in getattr(cls, "__orig_bases__", ()):
        if has_fields(base):
            bound = {name: _substituted(each, bound) for name, each in _type_arguments(base).items()} | bound
    return bound


def _substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    if not bound:
        return hint
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    return with_arguments(hint, lambda each: _substituted(each, bound))
