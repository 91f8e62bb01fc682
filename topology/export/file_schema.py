"""The JSON Schema of topology files, for editors. It is made from the specs, so it cannot fall behind them."""

import inspect
import types
from collections import abc
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ..durations import DURATION
from ..load.keys import fields_of, required_of
from ..rules import OneOrMore, Range, Role
from ..specs import KINDS, Agent, Spec, TopologySpec

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
_REFERENCE = {"type": "string", "pattern": r"^[^:]+:[^:]+$", "description": "module:name"}
_DURATION = {
    "anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string", "pattern": f"^{DURATION.pattern}$"}]
}


def file_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # The newest draft that all editors support.
        "title": "A tellask topology",
        **_spec(TopologySpec, definitions),
        "patternProperties": {"^x-": {}},
        "definitions": definitions,
    }


def _schema(hint: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated and Role.DURATION in arguments:
        return dict(_DURATION)
    if origin is Annotated and (Role.TEMPLATE in arguments or Role.EXPRESSION in arguments):
        return {"type": "string"}
    if origin is Annotated:
        schema: dict[str, Any] = dict(_REFERENCE) if Role.TYPE in arguments else _schema(arguments[0], definitions)
        for rule in arguments[1:]:
            if isinstance(rule, Range):
                schema["exclusiveMinimum" if rule.open else "minimum"] = rule.low
                schema |= {} if rule.high is None else {"maximum": rule.high}
            elif isinstance(rule, OneOrMore):
                schema = {"anyOf": [schema["items"], schema]}
        return schema
    if origin in (Union, types.UnionType):
        return {"anyOf": [_schema(option, definitions) for option in arguments]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is abc.Callable:
        return dict(_REFERENCE)
    if origin is abc.Sequence:
        return {"type": "array", "items": _schema(arguments[0], definitions)}
    if origin is abc.Mapping:
        return {"type": "object", "additionalProperties": _schema(arguments[1], definitions)}
    if hint is Any:
        return {}
    if hint in _SCALARS:
        return {"type": _SCALARS[hint]}
    if hint.__name__ not in definitions:
        definitions[hint.__name__] = _agent(definitions) if hint is Agent else _spec(hint, definitions)
    return {"$ref": f"#/definitions/{hint.__name__}"}


def _agent(definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema of any agent. With `if`/`then`, an editor offers and checks only the keys of the given `kind`."""
    return {
        "type": "object",
        "properties": {"kind": {"enum": list(KINDS)}},
        "required": ["kind"],
        "allOf": [
            {"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": _schema(cls, definitions)}
            for kind, cls in KINDS.items()
        ],
    }


def _spec(cls: type[Spec], definitions: dict[str, Any]) -> dict[str, Any]:
    properties: dict[str, Any] = {"kind": {"const": cls.kind}} if issubclass(cls, Agent) else {}
    for key, field in fields_of(cls).items():
        schema = properties[key] = _schema(field.type, definitions)
        if isinstance(field.default, str | int | float):
            schema["default"] = field.default
    return {
        "type": "object",
        "description": inspect.cleandoc(cls.__doc__ or ""),
        "properties": properties,
        "required": list(required_of(cls)),
        "additionalProperties": False,
    }
