"""JSON Schemas in the form that models follow best: written out in place, with `$ref` only for recursion."""

from pathlib import PurePath
from typing import Any

import msgspec

_DEFS = "#/$defs/"


def is_model(cls: object) -> bool:
    """Whether this is a Pydantic model. Pydantic is the user's dependency, so it is never imported here."""
    return isinstance(cls, type) and hasattr(cls, "model_validate_json") and hasattr(cls, "model_json_schema")


def schema_of(annotation: Any) -> dict[str, Any]:
    """The JSON Schema of a Python type. Raises `TypeError` if any part of the type has no JSON form."""
    definitions: dict[str, Any] = {}
    models: list[object] = []

    def custom(cls: Any) -> dict[str, Any]:
        if is_model(cls):
            if cls not in models:
                models.append(cls)
            # Two Pydantic models may use different classes of the same name, so each gets its own prefix.
            prefix = f"m{models.index(cls)}_"
            schema: dict[str, Any] = cls.model_json_schema(ref_template=_DEFS + prefix + "{model}")
            definitions.update({prefix + name: part for name, part in schema.pop("$defs", {}).items()})
            return schema
        if cls is object:
            return {"description": "Any JSON value."}
        if isinstance(cls, type) and issubclass(cls, PurePath):
            return {"type": "string"}
        raise TypeError(f"{getattr(cls, '__name__', None) or repr(cls)} has no JSON form")

    root = msgspec.json.schema(annotation, schema_hook=custom)
    definitions.update(root.pop("$defs", {}))
    return _inline(root, definitions)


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
