"""Turns nodes into specs, guided by the specs' annotations. Files and Python's own specs take this one path."""

import pathlib
import re
import types
from collections import abc
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from .errors import BadModule, BadReference, ShapeError, SignatureError
from .frozen import FrozenDict
from .imports import resolve
from .keys import explain_unknown, hints_of, intended, keys_of, required_of
from .nodes import BAD, Node, Path, Report
from .rules import Form, Range, Role
from .scalars import read_bool, read_choice, read_json, read_number, read_string
from .shapes import Shape
from .signatures import NAME, ToolSignature, check_call, is_async
from .specs import KINDS, Agent, Outline, Spec, StateKey
from .wording import closest, excerpt, listing, suggest

_REDUCERS = ("append", "sum", "merge", "last")
_FOLDS_INTO: dict[str, tuple[str, tuple[type, ...]]] = {
    "append": ("a list", (tuple,)),
    "sum": ("a number", (int, float)),
    "merge": ("a mapping", (FrozenDict,)),
}
_IMPORTED = (Role.FUNCTION, Role.TOOL, Role.REDUCER, Role.TYPE)


class Use(NamedTuple):
    """A value with a role, kept for the checks that need the whole topology."""

    role: Role
    value: Any
    node: Node
    path: Path

    @property
    def agent(self) -> str:
        """The agent that has it, for a path of the form `agents.NAME.KEY`."""
        return str(self.path[1])


@dataclass
class Reading:
    """What could be read, even of specs that have mistakes."""

    uses: list[Use] = field(default_factory=list)
    kinds: dict[str, type[Agent] | None] = field(default_factory=dict)
    """Each declared agent, with None where its kind is a mistake."""


class Reader:
    """Every method gives the value that it read, or else reports why not and gives `BAD`."""

    def __init__(self, report: Report, folder: pathlib.Path | None) -> None:
        self.reading = Reading()
        self._report = report
        self._folder = folder
        self._bad_modules: set[str] = set()

    def read(self, node: Node, hint: Any, path: Path) -> Any:
        origin, args = get_origin(hint), get_args(hint)
        if node.value is BAD:
            return BAD
        if origin is Annotated:
            return self._annotated(node, args[0], args[1:], path)
        if origin in (Union, types.UnionType):
            return self._union(node, args, path)
        if origin is Literal:
            return read_choice(node, path, self._report, args)
        if origin is abc.Sequence:
            return self._list(node, args[0], path)
        if origin is abc.Mapping:
            return self._mapping(node, args[1], path)
        if hint is Any:
            return read_json(node, path, self._report)
        if hint is str:
            return read_string(node, path, self._report)
        if hint is bool:
            return read_bool(node, path, self._report)
        if hint in (int, float):
            return read_number(node, path, self._report, whole=hint is int)
        return self._agent(node, path) if hint is Agent else self._spec(node, hint, path)

    def _union(self, node: Node, options: tuple[Any, ...], path: Path) -> Any:
        if node.value is None and types.NoneType in options:
            return None
        first, *others = (option for option in options if option is not types.NoneType)
        # Where there is a choice, it is between a scalar and a spec.
        is_spec = isinstance(node.value, Spec | abc.Mapping)
        return self.read(node, others[0] if others and is_spec else first, path)

    def _annotated(self, node: Node, hint: Any, rules: tuple[Any, ...], path: Path) -> Any:
        if rules[0] in _IMPORTED:
            return self._imported(node, rules[0], path)
        value = self.read(node, hint, path)
        for rule in rules:
            if value is BAD:
                break
            if isinstance(rule, Role):
                self.reading.uses.append(Use(rule, value, node, path))
            elif isinstance(rule, Range) and value not in rule:
                value = self._report.add(node, path, f"must be {rule}, not {node.describe()}")
            elif isinstance(rule, Form) and not re.fullmatch(rule.pattern, value):
                value = self._report.add(node, path, f"expected {rule.wanted}")
        return value

    def _list(self, node: Node, hint: Any, path: Path) -> Any:
        items = [] if node.value is None else node.items()
        if items is None:
            fix = f"; write [{excerpt(node.value)}]" if isinstance(node.value, str) and "," not in node.value else ""
            return self._report.add(node, path, f"expected a list, not {node.describe()}{fix}")
        values = tuple(self.read(item, hint, (*path, index)) for index, item in enumerate(items))
        return BAD if any(value is BAD for value in values) else values

    def _mapping(self, node: Node, hint: Any, path: Path) -> Any:
        members = self._members(node, path, "a mapping")
        if members is None:
            return BAD
        values = {key: self.read(member, hint, (*path, key)) for key, member in members.items()}
        return BAD if any(value is BAD for value in values.values()) else FrozenDict(values)

    def _members(self, node: Node, path: Path, wanted: str) -> dict[str, Node] | None:
        members = {} if node.value is None else node.members()
        if members is None:
            self._report.add(node, path, f"expected {wanted}, not {node.describe()}")
            return None
        keys = {key: read_string(Node(key, member.line), path, self._report) for key, member in members.items()}
        return {keys[key]: member for key, member in members.items() if keys[key] is not BAD}

    def _agent(self, node: Node, path: Path) -> Any:
        name = str(path[-1])
        if not NAME.fullmatch(name):
            self._report.add(node, (), f"{excerpt(name)} cannot name an agent: use 1 to 64 letters, digits, _ and -")
        cls, node = self._kind(node, path)
        self.reading.kinds[name] = cls
        if cls is None:
            self._report.whole = False
            return BAD
        return self._spec(node, cls, path)

    def _kind(self, node: Node, path: Path) -> tuple[type[Agent] | None, Node]:
        """An agent's class, or a good guess that lets its other keys be checked, and its node without `kind`."""
        if cls := next((cls for cls in KINDS.values() if isinstance(node.value, cls)), None):
            return cls, node
        members = self._members(node, path, "an agent, with a 'kind'")
        if members is None:
            return None, node
        key = "kind" if "kind" in members else next((key for key in members if intended(key, ["kind"])), None)
        if key is None:
            fitting = [kind for kind, cls in KINDS.items() if set(required_of(cls)) <= set(members) <= {*keys_of(cls)}]
            kind = fitting[0] if members and len(fitting) == 1 else None
            hint = f"its keys are those of 'kind: {kind}'" if kind else f"the kinds are {listing(KINDS)}"
            self._report.add(node, path, f"'kind' is missing; {hint}")
        else:
            given = members.pop(key)
            if key == "kind":
                read_choice(given, (*path, key), self._report, KINDS)
            else:
                self._report.add(given, path, f"unknown key {excerpt(key)}; did you mean 'kind'?")
            kind = closest(given.value, KINDS) if isinstance(given.value, str) else None
        return KINDS.get(kind or ""), Node(members, node.line)

    def _spec(self, node: Node, cls: type[Spec], path: Path) -> Any:
        hints = hints_of(cls)
        members = _given(node.value, cls) if isinstance(node.value, cls) else None
        if members is None and (members := self._members(node, path, f"a mapping of {listing(hints)}")) is None:
            return BAD
        values = {}
        for key, member in members.items():
            if key in hints:
                values[key] = self.read(member, hints[key], (*path, key))
            elif cls is not Outline or not key.startswith("x-"):
                message, meant = explain_unknown(key, cls)
                self._report.add(member, path, message)
                if meant not in members:
                    values[meant or key] = BAD
        for key in required_of(cls):
            if key not in values:
                values[key] = self._report.add(node, path, f"{key!r} is missing")
            elif values[key] in ((), {}):
                values[key] = self._report.add(members[key], (*path, key), "it is empty, but needs at least one entry")
        if cls is StateKey:
            self._check_default(values, members, path)
        if bad := [key for key, value in values.items() if value is BAD]:
            if any(_links(hints.get(key)) for key in bad):
                self._report.whole = False
            return BAD
        return cls(**values)

    def _check_default(self, values: dict[str, Any], members: dict[str, Node], path: Path) -> None:
        reducer, default = values.get("reduce"), values.get("default", BAD)
        if isinstance(reducer, str) and reducer in _FOLDS_INTO and default is not BAD:
            wanted, classes = _FOLDS_INTO[reducer]
            if type(default) not in classes:
                node = members["default"]
                self._report.add(node, (*path, "default"), f"{reducer!r} needs {wanted} here, not {node.describe()}")

    def _imported(self, node: Node, role: Role, path: Path) -> Any:
        """A function or a type, given as itself or as `module:name`."""
        value = node.value
        if role is Role.TYPE and value is None:
            return None
        if role is Role.REDUCER and isinstance(value, str) and not re.search("[:.]", value):
            if value.lower() in _REDUCERS:
                return value.lower()
            expected = listing([*_REDUCERS, "module:name"], "or")
            return self._report.add(node, path, f"expected {expected}, not {excerpt(value)}{suggest(value, _REDUCERS)}")
        if not isinstance(value, str) and (node.line is not None or isinstance(value, list | abc.Mapping)):
            hint = "; leave no space after the colon" if node.line and len(node.members() or ()) == 1 else ""
            itself = "" if node.line else "a type or " if role is Role.TYPE else "a function or "
            return self._report.add(node, path, f"expected {itself}module:name, not {node.describe()}{hint}")
        if isinstance(value, str) and (value := self._resolve(node, path)) is BAD:
            return BAD
        try:
            self.reading.uses.append(Use(role, _prepare(value, role), node, path))
        except (ShapeError, SignatureError) as error:
            return self._report.add(node, path, str(error))
        return value

    def _resolve(self, node: Node, path: Path) -> Any:
        module = node.value.partition(":")[0]
        if module in self._bad_modules:
            return BAD
        try:
            return resolve(node.value, self._folder)
        except BadReference as error:
            if isinstance(error, BadModule):
                self._bad_modules.add(module)
            return self._report.add(node, path, str(error))


def _prepare(value: Any, role: Role) -> Any:
    """Check that an object can play its role, and give the form in which the runtime uses it."""
    if role is Role.TOOL:
        return ToolSignature.of(value)
    if role is Role.TYPE:
        return Shape(value)
    if role is Role.FUNCTION:
        check_call(value, "ctx", "input")
    else:
        check_call(value, "old", "x")
        if is_async(value):
            raise SignatureError("a reducer must be a plain function, not an async one")
    return value


def _given(spec: Spec, cls: type[Spec]) -> dict[str, Node]:
    values = {key: getattr(spec, key) for key in hints_of(cls)}
    return {key: Node(value) for key, value in values.items() if value is not msgspec.UNSET}


def _links(hint: Any) -> bool:
    """Whether a field of this type says which agents are run."""
    if isinstance(hint, type) and issubclass(hint, Spec):
        return any(map(_links, hints_of(hint).values())) and hint is not Agent
    return hint in (Role.CHILD, Role.ROOT) or any(map(_links, get_args(hint)))
