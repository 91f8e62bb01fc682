"""The checks that need the whole topology: names, cycles, the root, and what each template can see."""

from collections.abc import Iterator

from .. import templates
from ..errors import TemplateError
from ..functions.tool_names import ASK_PREFIX, HANDOFF_PREFIX, MAX_NAME_LENGTH, NAME, NAME_RULE, TELL_PREFIX, safe_name
from ..load.nodes import Node, Report
from ..load.reader import Reader, Use
from ..rules import ALWAYS_AVAILABLE, RUNS_AN_AGENT, Role
from ..specs import KINDS, Graph, Loop, Parallel, traits_of
from ..wording import excerpt, explain_cycle, listing, suggest
from . import digraphs
from .entities import EntityChecks
from .key_expressions import mistake_in_key

_TOOL_PREFIXES = {Role.CALLEE: "", Role.HANDOFF: HANDOFF_PREFIX, Role.ASKED: ASK_PREFIX, Role.TOLD: TELL_PREFIX}
_MAX_HINTS = 50
"""After this many problems, "did you mean" hints stop: each searches all names, and there may be thousands."""


class Checks:
    """Checks whatever the reader could read, so that a mistake in one key does not hide mistakes in others."""

    def __init__(self, reader: Reader, report: Report) -> None:
        self._kinds = reader.kinds
        self._uses = reader.uses
        self._report = report
        self._children = self._graph(Role.CHILD)
        self._runs = self._graph(Role.CHILD, Role.CALLEE, Role.HANDOFF)
        self._entities = EntityChecks(reader, report, self._runs)

    def run(self, document: Node) -> str | None:
        """Report every mistake, and return the root's name: empty if none is needed, None if it is unknown."""
        top = document.members() or {}
        self._check_names()
        self._check_repeats()
        self._check_tool_names()
        self._check_cycles()
        self._check_models(top.get("models"))
        self._check_servers(top.get("mcp"))
        self._check_templates()
        root = self._root(top.get("agents", document))
        self._entities.run(root, top.get("schedules"))
        return root

    def _with(self, *roles: Role) -> Iterator[Use]:
        return (use for use in self._uses if use.role in roles)

    def _graph(self, *roles: Role) -> digraphs.Successors:
        pairs = ((use.agent, use.value) for use in self._with(*roles) if use.value in self._kinds)
        return digraphs.successors(pairs, self._kinds)

    def _check_names(self) -> None:
        for use in self._with(*RUNS_AN_AGENT, Role.LISTENER):
            if use.value not in self._kinds:
                self._report.structure_known &= use.role is Role.LISTENER
                if self._kinds:
                    others = (name for name in self._kinds if use.path[1:2] != (name,))
                    hint = suggest(use.value, others, "agents") if len(self._report.problems) < _MAX_HINTS else ""
                    self._report.add(use.node, use.path, f"there is no agent {excerpt(use.value)}{hint}")
            elif use.role is Role.HANDOFF and use.value == use.agent:
                self._report.add(use.node, use.path, f"{use.value!r} cannot hand off to itself")
            elif use.role is Role.LISTENER and (cls := self._kinds[use.value]) and not traits_of(cls.kind).leaf:
                leaves = listing(kind for kind in KINDS if traits_of(kind).leaf)
                message = f"{use.value!r} is a {cls.kind}, but only {leaves} agents can be told"
                self._report.add(use.node, use.path, message)

    def _check_repeats(self) -> None:
        seen: set[tuple[str, Role, object]] = set()
        for use in self._with(Role.CHILD, Role.CALLEE, Role.HANDOFF, Role.ASKED, Role.TOLD, Role.MCP_TOOL):
            if (use.agent, use.role, use.value) not in seen:
                seen.add((use.agent, use.role, use.value))
            elif use.role is not Role.CHILD:
                self._report.add(use.node, use.path, f"{excerpt(str(use.value))} is listed twice; keep one")
            elif self._kinds[use.agent] is Parallel:
                message = f"{use.value!r} is a branch twice, but the output has one key for each name; use a map"
                self._report.add(use.node, use.path, message)
        for use in self._with(Role.MCP_TOOL):
            if (whole := use.value._replace(tool=None)) != use.value and (use.agent, use.role, whole) in seen:
                self._report.add(use.node, use.path, f"{excerpt(str(whole))} gives this tool already; keep one")

    def _check_tool_names(self) -> None:
        taken: dict[tuple[str, str], Use] = {}
        for use in self._with(Role.TOOL, Role.MCP_TOOL, *_TOOL_PREFIXES):
            cls = self._kinds[use.agent]
            if cls is None or not traits_of(cls.kind).converses or (name := _tool_name(use)) is None:
                continue
            first = taken.setdefault((use.agent, name), use)
            is_repeat = first.role is use.role is not Role.TOOL and first.value == use.value
            if first is not use and not is_repeat:
                self._report.add(use.node, use.path, _clash(name, first, use))
            elif (prefix := _TOOL_PREFIXES.get(use.role)) and len(name) > MAX_NAME_LENGTH and use.value in self._kinds:
                limit, most = MAX_NAME_LENGTH, MAX_NAME_LENGTH - len(prefix)
                message = f"the tool {prefix}NAME may have {limit} characters; shorten this name to {most}"
                self._report.add(use.node, use.path, message)

    def _check_cycles(self) -> None:
        uses = {(use.agent, use.value): use for use in reversed(list(self._with(Role.CHILD)))}
        for cycle in digraphs.cycles(self._children):
            use = uses[cycle[-2], cycle[-1]]
            self._report.structure_known = False
            self._report.add(use.node, use.path, explain_cycle(cycle))

    def _check_models(self, models: Node | None) -> None:
        declared = [str(name) for name in (models and models.members()) or ()]
        for use in self._with(Role.MODEL, Role.FALLBACK):
            if use.role is Role.FALLBACK and use.value == use.path[1]:
                self._report.add(use.node, use.path, f"{excerpt(use.value)} cannot be its own fallback")
            elif declared and use.value not in (*declared, "default"):
                hint = suggest(use.value, declared, "models")
                self._report.add(use.node, use.path, f"there is no model {excerpt(use.value)} under 'models'{hint}")

    def _check_servers(self, servers: Node | None) -> None:
        declared = {str(name): node for name, node in ((servers and servers.members()) or {}).items()}
        for name, node in declared.items():
            if not NAME.fullmatch(name):
                message = f"{excerpt(name)} cannot name a server: use {NAME_RULE}"
                self._report.add(node, ("mcp",), message)
        for use in self._with(Role.MCP_TOOL):
            if (name := use.value.server) not in declared:
                head, tool = name.replace(":", ".").partition(".")[::2]
                meant = f"; did you mean 'mcp:{head}/{tool}'?" if head in declared else ""
                hint = meant or suggest(name, declared, "servers")
                self._report.add(use.node, use.path, f"there is no server {excerpt(name)} under 'mcp'{hint}")

    def _check_templates(self) -> None:
        looped = digraphs.reachable(self._children, (name for name, cls in self._kinds.items() if cls is Loop))
        for use in self._with(Role.TEMPLATE, Role.EXPRESSION):
            key, expression = use.path[-1], use.role is Role.EXPRESSION
            if key == "key":
                if mistake := mistake_in_key(use.value):
                    self._report.add(use.node, use.path, mistake)
                continue
            try:
                used = templates.names(use.value, expression=expression)
            except TemplateError as error:
                self._report.add(use.node, use.path, str(error), use.node.line_of(error.line))
                continue
            available = [*ALWAYS_AVAILABLE]
            if key in ("until", "result") or (key == "when" and self._kinds[use.agent] is Graph):
                available.append("output")
            if key == "until" or use.agent in looped:
                available.append("round")
            for name in sorted(set(used).difference(available)):
                if name != "round" or self._report.structure_known or Loop not in self._kinds.values():
                    line = use.node.line_of(templates.line_of(name, use.value, expression=expression))
                    self._report.add(use.node, use.path, _unavailable(name, available, use.value), line)

    def _root(self, agents: Node) -> str | None:
        if given := next(self._with(Role.ROOT), None):
            return str(given.value)
        hosted = self._entities.hosted()
        free = [name for name in digraphs.roots(self._runs) if name not in hosted]
        if len(free) == 1:
            return free[0]
        if hosted and not free:
            return "main" if self._entities.has_key("main") else ""
        if "main" in self._kinds and self._entities.can_stand_as_agent("main"):
            return "main"
        if self._report.structure_known and free:
            self._report.add(agents, (), f"'root' is missing, and it could be {listing(map(repr, free), 'or')}")
        return None


def _tool_name(use: Use) -> str | None:
    """The name that the model sees for a tool. None for `mcp:server`, whose tools only the running server knows."""
    if use.role is Role.MCP_TOOL:
        return None if use.value.tool is None else safe_name(use.value.tool)
    if use.role is Role.TOOL:
        return str(use.value.name)
    return f"{_TOOL_PREFIXES[use.role]}{use.value}"


def _clash(name: str, first: Use, second: Use) -> str:
    keys = first.path[2], second.path[2]
    origins = "" if keys[0] == keys[1] else f", from {keys[0]!r} and from {keys[1]!r}"
    if Role.TOOL in (first.role, second.role):
        advice = ", or rename the function with @tool(name=...)"
    else:
        advice = ", or rename the agent" if origins else ""
    return f"there are two tools named {name!r}{origins}; drop one{advice}"


def _unavailable(name: str, available: list[str], source: templates.Source) -> str:
    if name == "round":
        return "'round' is available only in an agent that is inside a loop"
    if name == "output":
        return (
            "'output' is available only in 'until', 'result' and an edge's 'when'; what the step before gave is 'input'"
        )
    if callable(source):
        return f"unknown parameter {name!r}; each names a variable to read, and there are {listing(available)}"
    hint = suggest(name, available) or f"; there are {listing(available)}, so perhaps state.{name} or input.{name}"
    return f"unknown name {name!r}{hint}"
