"""The checks on keys of one spec that must agree with each other."""

from collections.abc import Iterator
from typing import Any

from ..frozen import FrozenDict
from ..load.nodes import BAD, Node, Path, Report
from ..specs import Entity, Loop, Map, McpServer, Memory, ModelSpec, Parallel, Retry, Spec, StateKey

_DEFAULT_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "append": ("a list", (tuple,)),
    "sum": ("a number", (int, float)),
    "merge": ("a mapping", (FrozenDict,)),
}
_EXACTLY_ONE: dict[type[Spec], tuple[str, str, str]] = {
    Memory: ("last_turns", "summarize_after_tokens", "; to keep every turn, write memory: true"),
    McpServer: ("command", "url", ""),
}
"""The specs that need exactly one of two keys, with a hint for when both are missing."""


def check_combinations(
    cls: type[Spec], values: dict[str, Any], node: Node, members: dict[str, Node], path: Path, report: Report
) -> None:
    """Check the values that were read for one spec. A value is `BAD` if it was already reported as wrong."""
    values = {key: value for key, value in values.items() if value is not None or key == "default"}
    if cls in _EXACTLY_ONE:
        first, second, hint = _EXACTLY_ONE[cls]
        if first in values and second in values:
            if first in members and second in members:
                report.add(members[second], path, f"give {first!r} or {second!r}, not both")
            return
        # A `BAD` value may be a misspelling of one of the two keys, and that has been reported already.
        if first not in values and second not in values and BAD not in values.values():
            report.add(node, path, f"it needs {first!r} or {second!r}{hint}")
    for key, message in _conflicts(cls, values, members):
        if values.get(key, BAD) is not BAD:
            report.add(members[key], (*path, key), message)


def _conflicts(cls: type[Spec], values: dict[str, Any], members: dict[str, Node]) -> Iterator[tuple[str, str]]:
    """Yield (key, message) for each key that is a mistake if it is given, because of the spec's other values."""
    if cls is StateKey:
        reducer, default = values.get("reduce"), values.get("default", BAD)
        if isinstance(reducer, str) and reducer in _DEFAULT_TYPES and default is not BAD:
            wanted, classes = _DEFAULT_TYPES[reducer]
            if type(default) not in classes:
                yield "default", f"{reducer!r} needs {wanted} here, not {members['default'].describe()}"
    elif cls is Parallel:
        join, branches = values.get("join"), values.get("branches")
        if isinstance(join, int) and isinstance(branches, tuple) and join > len(branches):
            count = "is only 1 branch" if len(branches) == 1 else f"are only {len(branches)} branches"
            yield "join", f"a quorum of {join} cannot be reached: there {count}"
    elif cls is Map:
        yield from _map_conflicts(values)
    elif cls is Retry:
        usual = Retry()
        first, most = values.get("backoff", usual.backoff), values.get("max_backoff", usual.max_backoff)
        # The default 'backoff' may exceed 'max_backoff': the user may have lowered the cap to shorten it.
        if BAD not in (first, most) and first != usual.backoff and first > most:
            yield "backoff", f"no wait is longer than 'max_backoff', which is {most:g}; raise that too"
    elif cls is Loop and values.get("on_exhausted") == "fail" and "until" not in values:
        yield "on_exhausted", "with no 'until', the loop would run all its rounds and then always fail"
    elif cls is Entity and "key" in values and values.get("any_key") is True:
        yield "any_key", "'key' decides which entity a caller reaches, so no model could choose one; keep one of them"
    elif cls is McpServer and "command" in values:
        if values["command"] == ():
            yield "command", "it is empty, but needs at least the program"
        yield "headers", "this goes with 'url'; a command takes 'env'"
    elif cls is McpServer and "url" in values:
        yield "env", "this goes with 'command'; a url takes 'headers'"
        yield "cwd", "this goes with 'command', not with 'url'"
    elif cls is ModelSpec and values.get("provider") == "anthropic":
        yield "protocol", "this chooses between OpenAI's protocols, and 'anthropic' speaks only Messages"


def _map_conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if values.get("isolate") is not True:
        yield "task", "this goes with 'isolate: true'"
    if "source" not in values and "sink" not in values:
        if values.get("isolate") is True:
            yield "isolate", "this goes with 'source' or 'sink'"
        return
    if values.get("join", "all") not in ("all", "settled"):
        yield "join", "a map with a 'source' or a 'sink' runs every item, so its join is 'all' or 'settled'"
    if "source" in values and values.get("over", "input") != "input":
        yield "over", "give 'over' or 'source', not both"
    if "sink" not in values and values.get("collect", True) is True:
        yield "source", "such a map keeps no results; give it a 'sink', or write 'collect: false' to drop them"
