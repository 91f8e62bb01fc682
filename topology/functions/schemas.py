"""JSON Schemas in the form that models follow best: written out in place, with `$ref` only for recursion."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import inspect

from ..records import is_model

_DEFS = "#/$defs/"
_FORMATS: dict[type, str] = {inspect.DateTimeType: "date-time", inspect.TimeType: "time"}


class StandIn(type):
    """A class that takes the place of a type in an annotation, so that msgspec calls our hooks for that part."""

    decode: Callable[[Any], Any]
    schema: dict[str, Any]

    @classmethod
    def of(cls, decode: Callable[[Any], Any], schema: dict[str, Any]) -> "StandIn":
        return cls("StandIn", (), {"decode": decode, "schema": schema})

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks what a hook returns.


def schema_of(annotation: Any) -> dict[str, Any]:
    """The JSON Schema of a Python type. Raises `TypeError` if any part of the type has no JSON form."""
    definitions: dict[str, Any] = {}
    classes: list[object] = []

    def custom(cls: Any) -> dict[str, Any]:
        if isinstance(cls, StandIn) or is_model(cls):
            if cls not in classes:
                classes.append(cls)
            # Two of these may use different classes of the same name, so each gets its own prefix.
            prefix, reference = f"m{classes.index(cls)}_", f'"$ref":"{_DEFS}'
            text = msgspec.json.encode(cls.schema if isinstance(cls, StandIn) else cls.model_json_schema()).decode()
            schema: dict[str, Any] = msgspec.json.decode(text.replace(reference, reference + prefix))
            definitions.update({prefix + name: part for name, part in schema.pop("$defs", {}).items()})
            return schema or custom(object)
        if cls is object:
            return {"description": "Any JSON value."}
        if isinstance(cls, type) and issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(f"{getattr(cls, '__name__', None) or repr(cls)} has no JSON form")

    root = msgspec.json.schema(annotation, schema_hook=custom)
    _add_formats(inspect.type_info(annotation), root, dict(root.get("$defs", {})))
    definitions.update(root.pop("$defs", {}))
    return _inline(root, definitions)


def _add_formats(kind: Any, schema: Any, unvisited: dict[str, Any]) -> None:
    """msgspec shows a datetime or a time as a bare string, unless it must have a time zone."""
    if not isinstance(schema, dict):
        return
    parts: list[tuple[Any, Any]] = []
    if isinstance(kind, inspect.Metadata):
        parts = [(kind.type, schema)]
    elif isinstance(kind, inspect.UnionType):
        parts = [(member, schema) for member in kind.types]
    elif "anyOf" in schema:
        parts = [(kind, option) for option in schema["anyOf"]]
    elif "$ref" in schema:
        name = schema["$ref"].removeprefix(_DEFS)
        title = unvisited.get(name, {}).get("title", "").partition("[")[0]
        if hasattr(kind, "fields") and title == kind.cls.__name__:
            parts = [(kind, unvisited.pop(name))]
    elif type(kind) in _FORMATS and schema.get("type") == "string" and kind.tz is None:
        schema.setdefault("format", _FORMATS[type(kind)])
    elif hasattr(kind, "fields") and "properties" in schema:
        parts = [(field.type, schema["properties"].get(field.encode_name)) for field in kind.fields]
    elif hasattr(kind, "fields") or hasattr(kind, "item_types"):
        kinds = [field.type for field in kind.fields] if hasattr(kind, "fields") else kind.item_types
        parts = list(zip(reversed(kinds), reversed(schema.get("prefixItems", [])), strict=False))  # A tag is first.
    elif hasattr(kind, "item_type"):
        parts = [(kind.item_type, schema.get("items"))]
    elif hasattr(kind, "value_type"):
        parts = [(kind.value_type, schema.get("additionalProperties"))]
    for part in parts:
        _add_formats(*part, unvisited)


def _inline(root: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    recursive: list[str] = []

    def expand(part: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [expand(item, inside) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(part.get("propertyName"), str):  # Drop a discriminator's `mapping`: its targets get inlined.
            return {"propertyName": part["propertyName"]}
        expanded = {key: expand(value, inside) for key, value in part.items()}
        reference = part.get("$ref")
        if not isinstance(reference, str) or (name := reference.removeprefix(_DEFS)) not in definitions:
            return expanded
        if name in inside and name not in recursive:
            recursive.append(name)
        if name in recursive:
            return expanded
        del expanded["$ref"]
        return expand(definitions[name], (*inside, name)) | expanded

    schema: dict[str, Any] = expand(root, ())
    for name in recursive:  # `expand` may append to this list during the loop.
        schema.setdefault("$defs", {})[name] = expand(definitions[name], (name,))
    return schema
