"""Says which fields of a message are masked. A field is, unless its annotation rules that out."""

from functools import cache
from types import MappingProxyType, NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from ..message import NAME, Frozen, Identifier


class Fields(NamedTuple):
    masked: tuple[str, ...]
    identifiers: tuple[tuple[str, Identifier], ...]


@cache
def fields_of(kind: type[Frozen]) -> Fields:
    hints = get_type_hints(kind, include_extras=True)
    leaves = {name: _leaves(hints[name]) for name in kind.__struct_fields__}
    return Fields(
        tuple(name for name, found in leaves.items() if any(map(_may_hold_text, found))),
        tuple((name, each) for name, found in leaves.items() for each in found if isinstance(each, Identifier)),
    )


def _leaves(hint: Any) -> list[Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return []
    if origin is Annotated:
        return [each for each in arguments[1:] if each is NAME or isinstance(each, Identifier)] or _leaves(arguments[0])
    inner = arguments[1:] if origin is MappingProxyType else arguments
    return [leaf for each in inner for leaf in _leaves(each)] if inner else [hint]


def _may_hold_text(leaf: Any) -> bool:
    return not (leaf is NAME or isinstance(leaf, Identifier) or leaf in (int, float, bool, NoneType, ...))
