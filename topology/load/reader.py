"""Turns nodes into specs, guided by the specs' annotations. Specs built in Python are validated the same way."""

import itertools
import pathlib
import re
import types
from collections import abc
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from ..check import digraphs
from ..check.combinations import check_combinations
from ..errors import BadModule, BadReference, ShapeError, SignatureError, TemplateError
from ..frozen import FrozenDict
from ..functions.shapes import Shape
from ..functions.signatures import ToolSignature, check_call, is_async, skipped_safeguards
from ..functions.tool_names import NAME, NAME_RULE, McpReference
from ..rules import RUNS_AN_AGENT, OneOrMore, Range, Regex, Role
from ..specs import KINDS, SECRET_KEYS, Agent, Edge, McpServer, ReducerName, Schedule, Spec, TopologySpec, split_chain
from ..templates.pure import PureFunction
from ..wording import closest, excerpt, explain_cycle, listing, suggest
from .imports import resolve
from .keys import explain_unknown, fields_of, intended, keys_of, required_of
from .nodes import BAD, Node, Path, Report
from .scalars import (
    read_bool,
    read_choice,
    read_cron,
    read_duration,
    read_entity_key,
    read_json,
    read_number,
    read_string,
    read_timezone,
)

_REDUCERS = get_args(ReducerName)
_IMPORTED = (Role.FUNCTION, Role.SOURCE, Role.SINK, Role.TOOL, Role.REDUCER, Role.TYPE)
_SCALAR_READERS = {
    Role.DURATION: read_duration,
    Role.ENTITY_KEY: read_entity_key,
    Role.CRON: read_cron,
    Role.TIMEZONE: read_timezone,
}


class Use(NamedTuple):
    """One occurrence of a value that has a `Role`, such as an agent's name. Kept for the whole-topology checks."""

    role: Role
    value: Any
    node: Node
    path: Path

    @property
    def agent(self) -> str:
        """The name of the agent whose spec holds this value. `path` must start with `agents.NAME`."""
        return str(self.path[1])


class Reader:
    """Reads one topology. Each method returns the value that it read, or reports the mistake and returns `BAD`."""

    def __init__(self, report: Report, folder: pathlib.Path | None) -> None:
        self.uses: list[Use] = []
        """Every value with a role that could be read, even in specs that have mistakes."""
        self.kinds: dict[str, type[Agent] | None] = {}
        """The class of each declared agent, or None if its `kind` is wrong."""
        self.agent_keys: dict[str, dict[str, Node]] = {}
        """The keys that each agent sets to anything but null or false. A misspelt key has a `BAD` node."""
        self.schedules: dict[str, Schedule] = {}
        """Each schedule that could be read."""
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
        if others and get_origin(first) is Literal:  # A keyword or a number, as in `join`.
            if type(node.value) in (int, float) or (isinstance(node.value, str) and node.value.isdecimal()):
                return self.read(node, others[0], path)
            return read_choice(node, path, self._report, get_args(first), "a whole number")
        spec = next((each for each in others if isinstance(each, type) and issubclass(each, Spec)), None)  # `memory`
        return self.read(node, spec if spec and isinstance(node.value, Spec | abc.Mapping) else first, path)

    def _annotated(self, node: Node, hint: Any, rules: tuple[Any, ...], path: Path) -> Any:
        if rules[0] is Role.EDGES:
            return self._edges(node, path)
        if rules[0] in _SCALAR_READERS:
            return _SCALAR_READERS[rules[0]](node, path, self._report)
        if rules[0] is Role.TOOL and (reference := McpReference.parse(node.value)):
            return self._mcp_tool(node, reference, path)
        if rules[0] in _IMPORTED:
            return self._imported(node, rules[0], path)
        if rules[0] in (Role.TEMPLATE, Role.EXPRESSION) and callable(node.value):
            return self._pure_function(node, rules[0], path)
        if isinstance(rules[0], OneOrMore) and isinstance(node.value, str):
            name = self.read(node, get_args(hint)[0], path)
            return BAD if name is BAD else (name,)
        value = self.read(node, hint, path)
        for rule in rules:
            if value is BAD:
                break
            if isinstance(rule, Role):
                self.uses.append(Use(rule, value, node, path))
            elif isinstance(rule, Range) and value not in rule:
                value = self._report.add(node, path, f"must be {rule}, not {node.describe()}")
            elif isinstance(rule, Regex) and not re.fullmatch(rule.pattern, value):
                value = self._report.add(node, path, f"expected {rule.wanted}")
        return value

    def _pure_function(self, node: Node, role: Role, path: Path) -> Any:
        try:
            function = PureFunction.of(node.value)
        except TemplateError as error:
            return self._report.add(node, path, str(error))
        self.uses.append(Use(role, function, node, path))
        return function

    def _items(self, node: Node, path: Path) -> list[Node] | None:
        items = [] if node.value is None else node.items()
        if items is None:
            fix = ""
            if isinstance(node.value, str) and "," not in node.value:
                words = node.value.split() if path[-1] == "command" else [node.value]
                fix = f"; write [{', '.join(map(excerpt, words))}]"
            self._report.add(node, path, f"expected a list, not {node.describe()}{fix}")
        return items

    def _list(self, node: Node, hint: Any, path: Path) -> Any:
        if (items := self._items(node, path)) is None:
            return BAD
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
            given = "text" if isinstance(node.value, str) and path and path[-1] in SECRET_KEYS else node.describe()
            self._report.add(node, path, f"expected {wanted}, not {given}")
            return None
        keys = {key: read_string(Node(key, member.line), path, self._report) for key, member in members.items()}
        return {keys[key]: member for key, member in members.items() if keys[key] is not BAD}

    def _edges(self, node: Node, path: Path) -> Any:
        if (items := self._items(node, path)) is None:
            return BAD
        locations: dict[tuple[str, str], tuple[Node, Path]] = {}
        chains = [self._chain(item, (*path, index)) for index, item in enumerate(items)]
        for index, (item, chain) in enumerate(zip(items, chains, strict=True)):
            for edge in () if chain is BAD else chain:
                if (edge.source, edge.to) in locations:
                    advice = "keep one, and join any conditions with 'or'"
                    self._report.add(item, (*path, index), f"{edge.source} -> {edge.to} is an edge twice; {advice}")
                locations.setdefault((edge.source, edge.to), (item, (*path, index)))
        for cycle in digraphs.cycles(digraphs.successors(locations)):
            self._report.add(*locations[cycle[-2], cycle[-1]], explain_cycle(cycle))
        return BAD if any(chain is BAD for chain in chains) else tuple(itertools.chain(*chains))

    def _chain(self, node: Node, path: Path) -> Any:
        """Read one entry of `edges`, which is a mapping or a chain such as `a -> b -> c`, as a list of edges."""
        if isinstance(node.value, Edge | abc.Mapping):
            edge = self._spec(node, Edge, path)
            return BAD if edge is BAD else [edge]
        names = split_chain(node.value) if isinstance(node.value, str) else []
        if len(names) < 2 or not all(names):
            return self._report.add(node, path, f"expected 'a -> b' or {{from, to, when}}, not {node.describe()}")
        if any("," in name for name in names):
            return self._report.add(node, path, "an arrow joins two agents, not lists of them; write an edge for each")
        self.uses += (Use(Role.CHILD, name, node, path) for name in names)
        return [Edge(source=source, to=to) for source, to in itertools.pairwise(names)]

    def _mcp_tool(self, node: Node, reference: McpReference, path: Path) -> Any:
        if "" in reference:
            return self._report.add(node, path, f"expected mcp:server or mcp:server/tool, not {excerpt(node.value)}")
        self.uses.append(Use(Role.MCP_TOOL, reference, node, path))
        return node.value

    def _agent(self, node: Node, path: Path) -> Any:
        name = str(path[-1])
        if not NAME.fullmatch(name):
            self._report.add(node, (), f"{excerpt(name)} cannot name an agent: use {NAME_RULE}")
        cls, node = self._kind(node, path)
        self.kinds[name] = cls
        if cls is None:
            self._report.structure_known = False
            return BAD
        return self._spec(node, cls, path)

    def _kind(self, node: Node, path: Path) -> tuple[type[Agent] | None, Node]:
        """Return an agent's class, and its node without `kind`. A wrong kind is guessed, to check the other keys."""
        if cls := next((cls for cls in type(node.value).__mro__ if cls in KINDS.values()), None):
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
        fields = fields_of(cls)
        members = _members_of(node.value, cls) if isinstance(node.value, cls) else None
        if members is None and (members := self._members(node, path, f"a mapping of {listing(fields)}")) is None:
            return BAD
        values = {}
        for key, member in members.items():
            if key in fields:
                values[key] = self.read(member, fields[key].type, (*path, key))
            elif cls is not TopologySpec or not key.startswith("x-"):
                message, meant = explain_unknown(key, cls)
                self._report.add(member, path, message)
                if meant not in members:
                    values[meant or key] = BAD
        for key in required_of(cls):
            if key not in values:
                values[key] = self._report.add(node, path, f"{key!r} is missing")
            elif values[key] in ((), {}):
                values[key] = self._report.add(members[key], (*path, key), "it is empty, but needs at least one entry")
        check_combinations(cls, values, node, members, path, self._report)
        if issubclass(cls, Agent):
            given = (key for key, value in values.items() if value is not None and value is not False)
            self.agent_keys[str(path[-1])] = {key: members.get(key, Node(BAD)) for key in given}
        if bad := [key for key, value in values.items() if value is BAD]:
            if any(_names_agents(fields[key].type) for key in bad if key in fields):
                self._report.structure_known = False
            return BAD
        if cls is McpServer and self._folder is not None and values.get("command"):
            values["cwd"] = str(self._folder / (values.get("cwd") or ""))
        spec = cls(**{fields[key].name: value for key, value in values.items()})
        if isinstance(spec, Schedule):
            self.schedules[str(path[-1])] = spec
        return spec

    def _imported(self, node: Node, role: Role, path: Path) -> Any:
        """Read a function or a type, which is given either as the object or as `module:name`."""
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
            self.uses.append(Use(role, _prepare(value, role), node, path))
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
    """Check that a function or type suits its role, and return it in the form that the runtime uses."""
    if role is Role.TOOL:
        return ToolSignature.of(value)
    if role is Role.TYPE:
        return Shape(value)
    if reason := skipped_safeguards(value):
        raise SignatureError(reason)
    if role is Role.FUNCTION:
        check_call(value, "ctx", "input")
    elif role is Role.SOURCE:
        check_call(value, "ctx", "input", yields=True)
    elif role is Role.SINK:
        check_call(value, "ctx", "result")
    else:
        check_call(value, "old", "x")
        if is_async(value):
            raise SignatureError("a reducer must be a plain function, not an async one")
    return value


def _members_of(spec: Spec, cls: type[Spec]) -> dict[str, Node]:
    values = {key: getattr(spec, field.name) for key, field in fields_of(cls).items()}
    return {key: Node(value) for key, value in values.items() if value is not msgspec.UNSET}


def _names_agents(hint: Any) -> bool:
    """Whether a field of this type names agents to run, so that a mistake in it hides the topology's structure."""
    if isinstance(hint, type) and issubclass(hint, Spec):
        return any(_names_agents(field.type) for field in fields_of(hint).values()) and hint is not Agent
    return hint in RUNS_AN_AGENT or any(map(_names_agents, get_args(hint)))
