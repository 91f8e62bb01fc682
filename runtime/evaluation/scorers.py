"""What a scorer is given, what it may give, and the default one."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, SupportsFloat

from ...actors.errors import Refused
from ...topology.errors import TellaskError
from ...topology.functions.callables import signature
from ...topology.records import attributes, is_record
from ...topology.wording import listing
from .plan import Plan

PARAMETERS = ("output", "expected", "input", "state", "deps")
MAX_SCORE = 1e100
"""So that no sum of squares overflows."""

_KINDS = {bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "an object", str: "text"}


class NoScore(TellaskError):
    """A scorer gave something that is no score, or two values cannot be compared."""


class Scorer(NamedTuple):
    """A function, and those of `PARAMETERS` that it takes. It gets them by name, so that none can be swapped."""

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    needs_expected: bool

    @classmethod
    def of(cls, function: object) -> "Scorer":
        if not callable(function) or (found := signature(function)) is None:
            raise Refused(f"a scorer must be a function or the name of an agent, not {function!r:.80}")
        named = {n: p for n, p in found.parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        taken = {n: p for n, p in named.items() if n in PARAMETERS and p.kind is not p.POSITIONAL_ONLY}
        if "output" not in taken or any(p.default is p.empty for n, p in named.items() if n not in taken):
            raise Refused(
                f"a scorer's parameters name what it gets: `output`, and any of {listing(PARAMETERS[1:])}; "
                f"this one has ({', '.join(found.parameters)})"
            )
        return cls(function, tuple(taken), "expected" in taken and taken["expected"].default is found.empty)

    def score(self, values: Mapping[str, object]) -> Any:
        """The verdict, or an awaitable that gives it."""
        given = self.function(**{name: values[name] for name in self.parameters if name in values})
        return _awaited_verdict(given) if inspect.isawaitable(given) else verdict_of(given)


async def _awaited_verdict(given: Awaitable[object]) -> dict[str, Any]:
    return verdict_of(await given)


def verdict_of(given: object) -> dict[str, Any]:
    """The `score` and any `reason` in what a scorer gave."""
    members = attributes(given) if is_record(type(given)) else given
    score, reason = (members.get("score"), members.get("reason")) if isinstance(members, Mapping) else (given, None)
    with suppress(OverflowError):
        if isinstance(score, SupportsFloat) and not isinstance(score, str) and abs(float(score)) < MAX_SCORE:
            return {"score": float(score), "reason": None if reason is None else str(reason)}
    raise NoScore(f"the scorer gave {given!r:.200}, not a boolean, a finite number, or an object with a `score`")


def equality(plan: Plan, output: object, expected: object) -> bool:
    """Text is never equal to a number or an object. To score that 0 would hide that the file has the wrong type."""
    text, other = (expected, output) if isinstance(expected, str) else (output, expected)
    if isinstance(text, str) and not isinstance(other, str) and (other is not None or expected in ("", "null")):
        advice = "give a scorer, or give the agent an `output` type"
        if text is expected:
            parse = "parse_json=['expected']" if plan.from_python else "--parse-json expected"
            advice = f"give {parse} to read that text as JSON, or give a scorer"
        kinds = [_KINDS.get(type(each), "null") for each in (output, expected)]
        raise NoScore(f"the output is {kinds[0]} and `expected` is {kinds[1]}; {advice}")
    return bool(canonical(output) == canonical(expected))


def canonical(value: object) -> object:
    """A form in which decoded JSON is equal as JSON: the order of keys does not count, 1.0 is 1, and true is not."""
    if isinstance(value, dict):
        return {key: canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [canonical(each) for each in value]
    if isinstance(value, bool):
        return (str(value),)
    return int(value) if isinstance(value, float) and value.is_integer() else value
