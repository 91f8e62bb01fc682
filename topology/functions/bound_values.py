"""The values that a tool's parameters are bound to: a JSON form to log, and a checksum that also covers their types."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import UNSET

from ..errors import NotJSON
from ..records import is_model
from ..values import decode, encode

_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
_SCALARS = (str, int, float, bool, type(None))


def json_forms(values: Mapping[str, object]) -> dict[str, Any]:
    """Each of these values that has a JSON form, as plain data."""
    forms = {}
    for name, value in values.items():
        with suppress(RecursionError):
            if (form := _form(value)) is not UNSET:
                forms[name] = form
    return forms


def checksum(value: object) -> int:
    """The same in every process. 5 and 5.0 count as equal, and so do a list and a tuple."""
    try:
        return zlib.crc32(ascii(_typed(value)).encode())
    except RecursionError:  # It contains itself, so only its type is compared.
        return zlib.crc32(type(value).__name__.encode())


def members_of(value: Any, *, shown_only: bool = False) -> dict[str, Any] | None:
    """The members of a mapping, a Struct, a dataclass or a Pydantic model, by their keys in JSON.

    With `shown_only`, the fields that the class keeps out of its repr or its dumps are left out, as they may be secret.
    """
    if isinstance(value, Mapping):
        return {_key(key): member for key, member in value.items()}
    if isinstance(value, msgspec.Struct):
        return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, UNSET) for f in dataclasses.fields(value) if f.repr or not shown_only}
    if is_model(type(value)):
        return {
            alias if isinstance(alias := field.validation_alias, str) else name: getattr(value, name, UNSET)
            for name, field in type(value).model_fields.items()
            if (field.repr and not field.exclude) or not shown_only
        } | (value.model_extra or {})
    return None


def _form(value: object) -> Any:
    """Plain data that should decode to this value, or `UNSET`. Members that have no such form are left out."""
    if (members := members_of(value, shown_only=True)) is not None:
        forms = {key: _form(member) for key, member in members.items()}
        tag = value.__struct_config__ if isinstance(value, msgspec.Struct) else None
        tagged = {tag.tag_field: tag.tag} if tag and tag.tag_field else {}
        return tagged | {key: form for key, form in forms.items() if form is not UNSET}
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_form, value if isinstance(value, list | tuple) else sorted(value, key=checksum)))
        return UNSET if any(item is UNSET for item in items) else items
    with suppress(NotJSON):
        return decode(encode(msgspec.to_builtins(value) if isinstance(value, bytes | bytearray) else value))
    return UNSET


def _key(key: object) -> str:
    form = _form(key)
    return form if isinstance(form, str) else str(checksum(key) if form is UNSET else form)


def _typed(value: object) -> object:
    name = type(value).__name__
    if type(value) in _SCALARS:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if (members := members_of(value)) is not None:
        return "dict" if isinstance(value, Mapping) else name, [(key, _typed(members[key])) for key in sorted(members)]
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    if isinstance(value, set | frozenset):
        return "set", sorted(map(checksum, value))
    if (form := _form(value)) is not UNSET:
        return name, form
    if type(value).__repr__ is not object.__repr__:
        return name, _ADDRESS.sub("", repr(value))
    attributes = getattr(value, "__dict__", {})
    return name, sorted((key, each) for key, each in attributes.items() if key[0] != "_" and type(each) in _SCALARS)
