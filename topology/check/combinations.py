"""The checks on keys of one spec that must agree with each other."""

from typing import Any

from ..frozen import FrozenDict
from ..load.nodes import BAD, Node, Path, Report
from ..specs import Loop, McpServer, Memory, ModelSpec, Parallel, Retry, Spec, StateKey

_DEFAULT_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "append": ("a list", (tuple,)),
    "sum": ("a number", (int, float)),
    "merge": ("a mapping", (FrozenDict,)),
}


class KeyCombinations:
    """Checks the values that were read for one spec. A value is `BAD` if it was already reported as wrong."""

    def __init__(self, values: dict[str, Any], node: Node, members: dict[str, Node], path: Path, report: Report):
        self._values = {key: value for key, value in values.items() if value is not None or key == "default"}
        self._node = node
        self._members = members
        self._path = path
        self._report = report

    def check(self, cls: type[Spec]) -> None:
        if cls is StateKey:
            self._check_default()
        elif cls is Parallel:
            self._check_quorum()
        elif cls is Loop and self._values.get("on_exhausted") == "fail" and "until" not in self._values:
            self._refuse("on_exhausted", "with no 'until', the loop would run all its rounds and then always fail")
        elif cls is Retry:
            self._check_backoff()
        elif cls is Memory:
            self._one_of("last_turns", "summarize_after_tokens", "; to keep every turn, write memory: true")
        elif cls is McpServer:
            self._check_transport()
        elif cls is ModelSpec and self._values.get("provider") == "anthropic" and "protocol" in self._values:
            self._refuse("protocol", "this chooses between OpenAI's protocols, and 'anthropic' speaks only Messages")

    def _check_default(self) -> None:
        reducer, default = self._values.get("reduce"), self._values.get("default", BAD)
        if isinstance(reducer, str) and reducer in _DEFAULT_TYPES and default is not BAD:
            wanted, classes = _DEFAULT_TYPES[reducer]
            if type(default) not in classes:
                self._refuse("default", f"{reducer!r} needs {wanted} here, not {self._members['default'].describe()}")

    def _check_quorum(self) -> None:
        join, branches = self._values.get("join"), self._values.get("branches")
        if isinstance(join, int) and isinstance(branches, tuple) and join > len(branches):
            count = "is only 1 branch" if len(branches) == 1 else f"are only {len(branches)} branches"
            self._refuse("join", f"a quorum of {join} cannot be reached: there {count}")

    def _check_backoff(self) -> None:
        usual = Retry()
        first, most = self._values.get("backoff", usual.backoff), self._values.get("max_backoff", usual.max_backoff)
        # The default 'backoff' may exceed 'max_backoff': the user may have lowered the cap to shorten it.
        if BAD not in (first, most) and first != usual.backoff and first > most:
            self._refuse("backoff", f"no wait is longer than 'max_backoff', which is {most:g}; raise that too")

    def _check_transport(self) -> None:
        match self._one_of("command", "url"):
            case "command":
                if self._values["command"] == ():
                    self._refuse("command", "it is empty, but needs at least the program")
                if "headers" in self._values:
                    self._refuse("headers", "this goes with 'url'; a command takes 'env'")
            case "url":
                if "env" in self._values:
                    self._refuse("env", "this goes with 'command'; a url takes 'headers'")
                if "cwd" in self._values:
                    self._refuse("cwd", "this goes with 'command', not with 'url'")

    def _one_of(self, first: str, second: str, hint: str = "") -> str | None:
        """Return whichever of the two keys is given. Report a mistake if neither is, or both are."""
        given = [key for key in (first, second) if key in self._values]
        if len(given) == 1:
            return given[0]
        if not given:
            # A `BAD` value may be a misspelling of one of the two keys, and that has been reported already.
            if not any(value is BAD for value in self._values.values()):
                self._report.add(self._node, self._path, f"it needs {first!r} or {second!r}{hint}")
        elif all(key in self._members for key in given):
            self._report.add(self._members[second], self._path, f"give {first!r} or {second!r}, not both")
        return None

    def _refuse(self, key: str, message: str) -> None:
        if self._values[key] is not BAD:
            self._report.add(self._members[key], (*self._path, key), message)
