"""The values that a server's tool will run with, as far as its schema tells."""

from typing import Any

from msgspec import UNSET

from ....topology.functions.repair import allowing, alternatives
from ....topology.values import Json, decode


def with_defaults(arguments: Json, schema: Json) -> dict[str, Any]:
    """Each parameter that the schema declares. One that has neither a value nor a default is `UNSET`."""
    root = decode(schema)
    filled = _filled(decode(arguments), root, root)
    return {name: filled.get(name, UNSET) for option in alternatives(root, root) for name in _properties(option)}


def _filled(value: Any, schema: Any, root: Any) -> Any:
    match value, allowing(value, schema, root) if isinstance(value, list | dict) else ():
        case list(), [only]:
            return [_filled(item, only.get("items"), root) for item in value]
        case dict(), [only]:
            fields = _properties(only)
            defaults = {key: f["default"] for key, f in fields.items() if isinstance(f, dict) and "default" in f}
            others = only.get("additionalProperties")
            return defaults | {key: _filled(item, fields.get(key, others), root) for key, item in value.items()}
    return value


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}
