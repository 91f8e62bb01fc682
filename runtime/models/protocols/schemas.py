"""JSON Schemas in the forms that every provider takes: to constrain an answer, and to describe a tool.

Answers and arguments are validated against the full schema afterwards, so what a provider would refuse can be left
out here.
"""

import re
from collections import Counter
from functools import lru_cache
from typing import Any

from ....actors.ports.model import ToolDefinition
from ....topology.functions.repair import resolve_ref
from ....topology.values import Json, decode, encode
from ..quirks import Fix

# Limits that both OpenAI and Anthropic allow. The limit on depth also stops the walk of a recursive schema.
_MAX = {"properties": 100, "unions": 16, "choices": 250}
_MAX_LEVELS = 5
_MAX_REFERENCES = 20
_SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "propertyNames")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANY_TYPE = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "object")]}


class _Unsupported(Exception):
    pass


@lru_cache(maxsize=256)
def strict_schema(schema: bytes) -> Json | None:
    """Rewrite a schema for strict mode: no `$ref`, no extra or optional properties. None if that is impossible."""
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
        if not isinstance(node, dict) or level > _MAX_LEVELS or references > _MAX_REFERENCES:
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
        if self._used[what] > _MAX[what]:
            raise _Unsupported


def tool_fields(tool: ToolDefinition, fixes: frozenset[Fix], schema_key: str = "parameters") -> dict[str, Any]:
    """A tool's definition, with a schema that providers accept. One rejected schema would fail every request."""
    schema = _tool_schema(bytes(tool.parameters_json), Fix.TYPED_ITEMS in fixes)
    return {"name": tool.name, "description": tool.description, schema_key: schema}


@lru_cache(maxsize=1024)
def _tool_schema(schema: bytes, typed_items: bool) -> Json:
    root = decode(Json(schema))
    root = _one_object(root) if any(key in root for key in _NOT_AT_THE_ROOT) else root
    root = root | {"type": "object", "properties": root.get("properties", {})}
    _fix_subschemas(root, _ANY_TYPE if typed_items else {})
    return encode(root)


def _one_object(root: dict[str, Any]) -> dict[str, Any]:
    """Merge a union at the root into one object with all its fields. The description lists the valid combinations."""
    forms: dict[str, list[Any]] = {}
    groups = _required_sets(root, root, forms, 0)
    merged = {key: value for key, value in root.items() if key not in _NOT_AT_THE_ROOT}
    merged["properties"] = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    merged["required"] = [name for name in groups[0] if all(name in group for group in groups)]
    if len(listed := list(dict.fromkeys(f"({', '.join(group)})" for group in groups))) > 1:
        hint = f"Give one of these sets of arguments: {' or '.join(listed)}."
        merged["description"] = f"{root.get('description', '')} {hint}".strip()
    text = bytes(encode(merged)).decode()
    if moved := [key for key in _NOT_AT_THE_ROOT if f'"$ref":"#/{key}/' in text]:  # Keep what a `$ref` points to.
        merged["$defs"] = {**root.get("$defs", {}), "root": {key: root[key] for key in moved if key in root}}
        text = re.sub(
            rf'"\$ref":"#/(?=(?:{"|".join(moved)})/)', '"$ref":"#/$defs/root/', bytes(encode(merged)).decode()
        )
    return dict(decode(Json(text)))


def _required_sets(node: Any, root: Any, forms: dict[str, list[Any]], depth: int) -> list[list[str]]:
    """For each alternative of a schema, its required fields. Also collects each field's schemas in `forms`."""
    if not isinstance(node, dict) or depth > _MAX_LEVELS:
        return [[]]

    def parts(key: str) -> list[list[list[str]]]:
        given = node[key] if isinstance(node.get(key), list) else []
        return [_required_sets(each, root, forms, depth + 1) for each in given]

    for name, form in node["properties"].items() if isinstance(node.get("properties"), dict) else ():
        forms[name] = forms.get(name, []) + [form] * (form not in forms.get(name, ()))
    factors = [*parts("allOf"), *([group for each in parts(key) for group in each] for key in ("anyOf", "oneOf"))]
    if isinstance(node.get("$ref"), str):
        factors.append(_required_sets(resolve_ref(node["$ref"], root), root, forms, depth + 1))
    groups = [list(map(str, node["required"])) if isinstance(node.get("required"), list) else []]
    for factor in filter(None, factors):
        if len(groups) * len(factor) > _MAX["unions"]:  # Too many combinations: keep the fields that all require.
            factor = [[name for name in factor[0] if all(name in each for each in factor)]]
        groups = [list(dict.fromkeys(group + more)) for group in groups for more in factor]
    return groups


def _fix_subschemas(node: Any, any_item: dict[str, Any]) -> None:
    """Give each array its `items`, and drop each pattern that providers cannot compile."""
    if isinstance(node, list):
        for each in node:
            _fix_subschemas(each, any_item)
    if not isinstance(node, dict):
        return
    for key in _HOLD_SCHEMAS:
        _fix_subschemas(node.get(key), any_item)
    for key in _HOLD_NAMED_SCHEMAS:
        _fix_subschemas(list(node[key].values()) if isinstance(node.get(key), dict) else None, any_item)
    if isinstance(node.get("items"), list):  # Older drafts of JSON Schema write a tuple this way.
        node["prefixItems"] = node.pop("items")
    kinds = node.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]) and node.get("items") in (None, True, False, {}):
        node["items"] = {"anyOf": node["prefixItems"]} if node.get("prefixItems") else any_item
    if isinstance(node.get("pattern"), str):
        try:
            re.compile(node["pattern"])
        except (re.error, RecursionError, OverflowError):
            del node["pattern"]
