"""A tool's parameters, or a record's fields, as a Struct that msgspec can decode and describe."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, get_origin

import msgspec
from msgspec import NODEFAULT, UNSET

from ..errors import NotJSON
from ..values import decode, encode
from .hints import class_of, field_hints, is_named_tuple, is_typed_dict, meaning

_OF_A_FIELD = ("alias", "validation_alias", "serialization_alias", "default", "default_factory", "exclude", "repr")
"""What Pydantic's `Field` says of a field, and not of its type."""


class Field(NamedTuple):
    name: str
    key: str
    """Its name in JSON."""
    hint: Any
    default: Any = NODEFAULT
    """`UNSET` if it may be left out, and has no default to show."""
    make_default: Callable[[], Any] | None = None
    """For a default that Pydantic's `Field` gives, which Python knows nothing of."""


def is_field_info(value: object) -> bool:
    """Whether this is what `pydantic.Field(...)` gives."""
    return any(base.__name__ == "FieldInfo" and base.__module__ == "pydantic.fields" for base in type(value).__mro__)


def with_field_info(field: Field) -> Field:
    """Apply any `pydantic.Field` that stands in the annotation, or in place of the default."""
    hint = meaning(field.hint)
    if is_field_info(field.default):
        hint, field = Annotated[hint, field.default], field._replace(default=NODEFAULT)
    if get_origin(hint) is not Annotated or not any(map(is_field_info, hint.__metadata__)):
        return field
    for info in filter(is_field_info, hint.__metadata__):
        if isinstance(info.validation_alias, str):
            field = field._replace(key=info.validation_alias)
        if not info.is_required() and field.default is NODEFAULT:
            make = info.default_factory or (lambda info=info: copy.deepcopy(info.default))
            field = field._replace(default=UNSET if info.default_factory else info.default, make_default=make)
    metadata = (_of_the_type(each) if is_field_info(each) else each for each in hint.__metadata__)
    return field._replace(hint=Annotated[(hint.__origin__, *metadata)])


def _of_the_type(info: Any) -> Any:
    """Outside a model, Pydantic warns of the rest."""
    info, blank = copy.copy(info), type(info)()
    for name in _OF_A_FIELD:
        setattr(info, name, getattr(blank, name))
    info._attributes_set = {name: value for name, value in info._attributes_set.items() if name not in _OF_A_FIELD}
    return info


def fields_of(hint: Any) -> list[Field]:
    """Those of a dataclass, a Struct, an attrs class, a TypedDict or a NamedTuple."""
    cls, hints = class_of(hint), field_hints(hint)
    keys: dict[str, str] = {}
    if is_typed_dict(cls):
        defaults = {name: NODEFAULT if _is_required(cls, name, each) else UNSET for name, each in hints.items()}
    elif is_named_tuple(cls):
        defaults = {name: cls._field_defaults.get(name, NODEFAULT) for name in cls._fields}
    elif issubclass(cls, msgspec.Struct):
        keys = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        defaults = {f.name: _default(f.default, f.default_factory, NODEFAULT) for f in msgspec.structs.fields(cls)}
    elif dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        defaults = {f.name: _default(f.default, f.default_factory, dataclasses.MISSING, f.init) for f in fields}
    else:
        defaults = {f.name: NODEFAULT if repr(f.default) == "NOTHING" else UNSET for f in cls.__attrs_attrs__}
    return [Field(name, keys.get(name, name), hints.get(name, Any), default) for name, default in defaults.items()]


def _default(default: Any, factory: Any, missing: Any, init: bool = True) -> Any:
    return default if default is not missing else NODEFAULT if factory is missing and init else UNSET


def _is_required(cls: Any, name: str, hint: Any) -> bool:
    """`__required_keys__` overlooks a qualifier in an annotation that is a string."""
    qualifier = getattr(get_origin(hint), "_name", None)
    return qualifier == "Required" or (qualifier != "NotRequired" and name in cls.__required_keys__)


def struct_of(name: str, fields: Sequence[Field], **config: Any) -> Any:
    """Its fields are named p0, p1..., since not every name is legal. One that is left out is `UNSET`."""
    declared = [
        (f"p{index}", field.hint, NODEFAULT if field.default is NODEFAULT else UNSET)
        for index, field in enumerate(fields)
    ]
    keys = {f"p{index}": field.key for index, field in enumerate(fields)}
    return msgspec.defstruct(name, declared, rename=keys, kw_only=True, **config)


def given(fields: Sequence[Field], struct: Any) -> dict[str, Any]:
    """The keyword arguments that an instance of `struct_of(..., fields)` stands for."""
    values = {}
    for field, value in zip(fields, msgspec.structs.astuple(struct), strict=True):
        if value is UNSET and field.make_default:
            value = field.make_default()
        if value is not UNSET:
            values[field.name] = value
    return values


def show_defaults(schema: dict[str, Any], fields: Sequence[Field]) -> None:
    for field in fields if "properties" in schema else ():
        if field.default is not NODEFAULT and field.default is not UNSET:
            with suppress(NotJSON):
                schema["properties"][field.key]["default"] = decode(encode(field.default))
