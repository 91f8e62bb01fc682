"""Repairs two mistakes that models make in JSON, where the schema leaves no doubt about what was meant.

A model may send a list or an object as a string that holds its JSON, or send null to mean "use the default". A value
that the schema allows is never changed.
"""

import re
from contextlib import suppress
from typing import Any

from msgspec import DecodeError

from ..errors import NotJSON
from ..values import Json, decode, encode

_MAY_NEED_REPAIR = re.compile(rb'null|"(?:\s|\\[nrt])*[\[{]')
_TYPES: dict[type, str] = {str: "string", list: "array", dict: "object", type(None): "null"}
_MAX_REFERENCES = 8
"""The longest chain of `$ref`s that is followed, since a third party's schema may refer to itself."""


def repaired(value: Json, schema: Json) -> Json:
    if _MAY_NEED_REPAIR.search(value):
        root = decode(schema)
        with suppress(NotJSON, RecursionError):  # The JSON inside a string was nested too deeply.
            return encode(_repair(decode(value), root, root))
    return value


def resolve_ref(reference: str, root: Any) -> Any:
    """What a `$ref` within a schema points at, or None."""
    target = root if reference.startswith("#") else None
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def alternatives(schema: Any, root: Any, references: int = 0) -> list[dict[str, Any]]:
    """Expand unions and `$ref`s into a list of plain schemas. What is not understood becomes `{}`, which allows all."""
    match schema:
        case {"$ref": str(path)} if references < _MAX_REFERENCES:
            return alternatives(resolve_ref(path, root), root, references + 1)
        case {"anyOf": list(options)} | {"oneOf": list(options)} if "properties" not in schema:
            return [each for option in options for each in alternatives(option, root, references)]
    return [schema if isinstance(schema, dict) else {}]


def _repair(value: Any, schema: Any, root: Any) -> Any:
    if type(value) not in _TYPES:
        return value
    fitting = allowing(value, schema, root)
    if isinstance(value, str) and not fitting:
        with suppress(DecodeError):
            parsed = decode(Json(value))
            if isinstance(parsed, list | dict) and allowing(parsed, schema, root):
                return _repair(parsed, schema, root)
    match value, fitting:
        case list(), [{"prefixItems": list(parts)}] if len(parts) == len(value):
            return [_repair(item, part, root) for item, part in zip(value, parts, strict=True)]
        case list(), [only] if "prefixItems" not in only:
            return [_repair(item, only.get("items"), root) for item in value]
        case dict(), [only]:
            return _repair_fields(value, only, root)
    return value


def _repair_fields(value: dict[str, Any], schema: dict[str, Any], root: Any) -> dict[str, Any]:
    fields, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(fields, dict) or not isinstance(required, list):
        return value
    return {
        key: _repair(item, fields.get(key, schema.get("additionalProperties")), root)
        for key, item in value.items()
        if item is not None or key in required or allowing(None, fields.get(key), root)
    }


def allowing(value: Any, schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema's alternatives that allow a value of this type."""

    def allows(option: dict[str, Any]) -> bool:
        match option:
            case {"nullable": True} if value is None:
                return True
            case {"type": str(name)}:
                return name == _TYPES[type(value)]
            case {"type": list(names)}:
                return _TYPES[type(value)] in names
            case {"enum": list(choices)}:
                return type(value) in map(type, choices)
        return True

    return list(filter(allows, alternatives(schema, root)))
