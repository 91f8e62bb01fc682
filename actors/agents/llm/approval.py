"""Makes an approved call run with the values that it had when approval was asked for, or not at all.

The request logs each parameter's value, defaults included, with a checksum. Once it is approved, the model's arguments
are bound by today's code. Where a checksum differs, what the model left out is filled in from the logged values, and
the arguments are bound again. The call runs only if every checksum then matches:

    refund(amount: int, currency: str = "EUR")    The model gives {"amount": 500}, and "EUR" is logged.
    refund(amount: int, currency: str = "USD")    After a deploy, it is bound to {"amount": 500, "currency": "EUR"}.

What the model gave is never replaced, so no validator sees its own output.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import UNSET

from ....topology.errors import ShapeError
from ....topology.functions.bound_values import checksum, json_forms, members_of
from ....topology.records import is_model
from ....topology.values import NULL, Json, decode, encode
from ....topology.wording import listing
from ...ports.tool import BoundCall, ShowsValues, Tool


class Arguments(NamedTuple):
    """The fields of `approval_requested` and `tool_called` that say what a call runs with."""

    args_json: Json
    bound_json: Json = NULL
    digests: tuple[tuple[str, int], ...] | None = None


def to_approve(tool: Tool, args: Json, call: BoundCall) -> Arguments:
    if not isinstance(call, ShowsValues):
        return Arguments(args)
    values = call.parameters()
    forms, digests = json_forms(values), {name: checksum(value) for name, value in values.items()}
    while True:
        bound = encode(decode(args) | forms, "the call's arguments")
        *_, differing = _restore(tool, args, bound, digests)
        if not differing:
            return Arguments(args, bound, tuple(digests.items()))
        # Even this code cannot make these values again, as when `__post_init__` reads the clock. Such a parameter is
        # held to its schema, or the call could never run.
        forms = {name: form for name, form in forms.items() if name not in differing}
        digests |= {name: _schema_checksum(tool, name) for name in differing}


def bind_approved(tool: Tool, approved: Arguments) -> BoundCall:
    """Raises `ShapeError`, with the cause, if the tool can no longer be given what was approved."""
    if approved.digests is None:
        return tool.bind(bytes(approved.args_json).decode())
    return _restore_approved(tool, approved)[0]


def with_approved_defaults(tool: Tool, approved: Arguments, edited: Json) -> Json:
    """The edited arguments, with what has to be restored in the parameters that the edit has left as they were."""
    if approved.digests is None:
        return edited
    given, changed, restored = decode(approved.args_json), decode(edited), _restore_approved(tool, approved)[1]
    untouched = [name for name in restored if checksum(given.get(name, UNSET)) == checksum(changed.get(name, UNSET))]
    return encode(changed | {name: restored[name] for name in untouched})


def _restore_approved(tool: Tool, approved: Arguments) -> tuple[BoundCall, dict[str, Any]]:
    call, arguments, names = _restore(tool, approved.args_json, approved.bound_json, dict(approved.digests or ()))
    if names:
        raise ShapeError(f"the value or the type of {_listed(names)} differs, and the approved one cannot be restored")
    return call, arguments


def _restore(
    tool: Tool, args_json: Json, bound_json: Json, digests: Mapping[str, int]
) -> tuple[BoundCall, dict[str, Any], list[str]]:
    """The call that comes nearest to the logged values, its arguments, and the parameters in which it still differs."""
    given, bound = decode(args_json), decode(bound_json)
    required = decode(tool.definition.parameters_json).get("required") or ()
    arguments = given | {name: bound[name] for name in bound if name in required and name not in given}
    if not isinstance(call := _bind(tool, arguments), ShowsValues):
        return call, arguments, []
    values = first = call.parameters()
    if removed := digests.keys() - first.keys():
        raise ShapeError(f"it no longer takes {_listed(removed)}")
    if added := first.keys() - digests.keys():
        raise ShapeError(f"it now also takes {_listed(added)}")
    while names := [n for n, digest in digests.items() if checksum(values[n]) != digest != _schema_checksum(tool, n)]:
        filled = _filled(arguments, {name: bound[name] for name in names if name in bound}, json_forms(values))
        if filled == arguments:
            return call, arguments, names
        try:
            call = _bind(tool, arguments := filled)
        except ShapeError:
            return call, arguments, names
        assert isinstance(call, ShowsValues)
        values = call.parameters()
    if values is not first:
        _keep_unset(given, first, values)
    return call, arguments, []


def _bind(tool: Tool, arguments: dict[str, Any]) -> BoundCall:
    return tool.bind(bytes(encode(arguments)).decode())


def _filled(given: Any, approved: Any, today: Any) -> Any:
    """`given`, with the approved value of each member that it leaves out and that has another value today."""
    match given, approved, today:
        case dict(), dict(), dict():
            changed = {k: value for k, value in approved.items() if checksum(value) != checksum(today.get(k, UNSET))}
            return given | {
                key: _filled(given[key], value, today.get(key)) if key in given else value
                for key, value in changed.items()
            }
        case list(), list(), list() if len(given) == len(approved) == len(today):
            return list(map(_filled, given, approved, today))
    return given


def _keep_unset(given: Any, first: Any, restored: Any) -> None:
    """Pydantic counts a restored default as set, which would change what `exclude_unset` gives the tool."""
    if isinstance(given, dict) and type(first) is type(restored):
        if is_model(type(restored)):
            restored.model_fields_set.intersection_update(first.model_fields_set)
        before, after = members_of(first) or {}, members_of(restored) or {}
        for key, member in given.items():
            _keep_unset(member, before.get(key), after.get(key))
    elif isinstance(given, list) and isinstance(first, list | tuple) and isinstance(restored, list | tuple):
        for items in zip(given, first, restored, strict=False):
            _keep_unset(*items)


def _schema_checksum(tool: Tool, name: str) -> int:
    schema: Mapping[str, Any] = decode(tool.definition.parameters_json)
    properties = schema.get("properties")
    return checksum((name, properties.get(name) if isinstance(properties, dict) else None, schema.get("$defs")))


def _listed(names: Iterable[str]) -> str:
    return listing(map(repr, sorted(names)))
