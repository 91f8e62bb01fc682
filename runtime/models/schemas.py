"""The part of JSON Schema that every provider can enforce while its model writes.

The runtime validates each answer against the full schema, so bounds and patterns can be left out here. A shape
that some provider would refuse gets no constraint at all.
"""

from collections import Counter
from functools import lru_cache
from typing import Any

from ...topology.values import Json, decode, encode

# No higher than either vendor allows. The bound on depth also ends the walk of a recursive schema.
_MOST = {"properties": 100, "unions": 16, "choices": 250}
_MOST_LEVELS = 5
_MOST_REFERENCES = 20
_SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class _Unsupported(Exception):
    pass


@lru_cache(maxsize=256)
def portable(schema: bytes) -> Json | None:
    """A schema with references inlined and each object closed and wholly required, or None if there is none."""
    root = decode(Json(schema))
    try:
        result = _Rewriter(root).rewrite(root, 0, 0)
    except _Unsupported:
        return None
    return encode(result) if result.get("type") == "object" else None


class _Rewriter:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._used: Counter[str] = Counter()

    def rewrite(self, node: Any, level: int, references: int) -> dict[str, Any]:
        if not isinstance(node, dict) or level > _MOST_LEVELS or references > _MOST_REFERENCES:
            raise _Unsupported
        result: dict[str, Any]
        match node:
            case {"$ref": str(reference)} if reference.startswith("#/$defs/"):
                target = self._root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
                result = self.rewrite(target, level, references + 1)
            case {"anyOf": list(options)} | {"oneOf": list(options)}:
                self._use("unions", 1)
                result = {"anyOf": [self.rewrite(option, level, references) for option in options]}
            case {"enum": list(choices)}:
                result = self._choices(choices)
            case {"const": choice}:
                result = self._choices([choice])
            case {"type": "object", "properties": dict(fields)} if fields and not node.get("additionalProperties"):
                self._use("properties", len(fields))
                result = {
                    "type": "object",
                    "properties": {name: self.rewrite(field, level + 1, references) for name, field in fields.items()},
                    "required": list(fields),
                    "additionalProperties": False,
                }
            case {"type": "array", "items": items} if "prefixItems" not in node:
                result = {"type": "array", "items": self.rewrite(items, level + 1, references)}
            case {"type": str(kind)} if kind in _SCALAR_TYPES.values():
                result = {"type": kind}
            case _:
                raise _Unsupported
        if "description" in node:
            result["description"] = node["description"]
        return result

    def _choices(self, choices: list[Any]) -> dict[str, Any]:
        self._use("choices", len(choices))
        kinds = {_SCALAR_TYPES.get(type(choice)) for choice in choices}
        if len(kinds) != 1 or None in kinds:
            raise _Unsupported
        return {"type": kinds.pop(), "enum": choices}

    def _use(self, what: str, count: int) -> None:
        self._used[what] += count
        if self._used[what] > _MOST[what]:
            raise _Unsupported
