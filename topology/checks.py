"""The checks that need the whole topology: names, cycles, the root, and what each template can see."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from . import templates
from .errors import TemplateError
from .nodes import Node, Report
from .reader import Reading, Use
from .rules import Role
from .specs import LLM, Function, Loop, Parallel
from .wording import excerpt, listing, suggest

_EVERYWHERE = ("input", "task", "state")
_MOST_HINTS = 50
"""Each hint is a search of all the names, which a generated topology may have thousands of."""


class Checks:
    """Works from what could be read, so that a mistake in one key hides none in another."""

    def __init__(self, reading: Reading, report: Report) -> None:
        self._kinds = reading.kinds
        self._uses = reading.uses
        self._report = report
        self._children: dict[str, list[Use]] = defaultdict(list)

    def run(self, top: dict[str, Node], document: Node) -> str | None:
        """Report what is wrong, and give the root's name."""
        self._check_names()
        self._check_repeats()
        self._check_cycles()
        self._check_models(top.get("models"))
        self._check_templates()
        return self._root(top.get("agents", document))

    def _with(self, *roles: Role) -> Iterator[Use]:
        return (use for use in self._uses if use.role in roles)

    def _check_names(self) -> None:
        for use in self._with(Role.CHILD, Role.LISTENER, Role.ROOT):
            if use.value not in self._kinds:
                self._report.whole &= use.role is Role.LISTENER
                if self._kinds:
                    others = (name for name in self._kinds if use.path[1:2] != (name,))
                    hint = suggest(use.value, others, "agents") if len(self._report.problems) < _MOST_HINTS else ""
                    self._report.add(use.node, use.path, f"there is no agent {excerpt(use.value)}{hint}")
            elif use.role is Role.CHILD:
                self._children[use.agent].append(use)
            elif use.role is Role.LISTENER and (cls := self._kinds[use.value]) not in (Function, LLM, None):
                assert cls is not None
                message = f"{use.value!r} is a {cls.kind}, but only function and llm agents can be told"
                self._report.add(use.node, use.path, message)

    def _check_repeats(self) -> None:
        seen: set[tuple[str, str]] = set()
        for use in self._with(Role.CHILD, Role.TOOL):
            if use.role is Role.TOOL:
                name = use.value.name
                message = f"there are two tools named {name!r}; drop one, or rename it with @tool(name=...)"
            elif self._kinds[use.agent] is Parallel:
                name = use.value
                message = f"{name!r} is a branch twice, but the output has one key for each name; use a map"
            else:
                continue
            if (use.agent, name) in seen:
                self._report.add(use.node, use.path, message)
            seen.add((use.agent, name))

    def _check_cycles(self) -> None:
        done: set[str] = set()
        for start in self._kinds:
            # The agents on the way down, each with the children that it has left. A long chain needs no recursion.
            trail = {start: iter(self._children[start])} if start not in done else {}
            while trail:
                use = next(trail[next(reversed(trail))], None)
                if use is None:
                    done.add(trail.popitem()[0])
                elif use.value in trail:
                    names = list(trail)
                    cycle = " -> ".join([*names[names.index(use.value) :], use.value])
                    self._report.whole = False
                    self._report.add(use.node, use.path, f"this makes a cycle, {cycle}; to repeat an agent, use a loop")
                elif use.value not in done:
                    trail[use.value] = iter(self._children[use.value])

    def _check_models(self, models: Node | None) -> None:
        declared = [str(name) for name in (models and models.members()) or ()]
        for use in self._with(Role.MODEL):
            if declared and use.value not in (*declared, "default"):
                hint = suggest(use.value, declared, "models")
                self._report.add(use.node, use.path, f"there is no model {excerpt(use.value)} under 'models'{hint}")

    def _check_templates(self) -> None:
        looped = self._below(name for name, cls in self._kinds.items() if cls is Loop)
        for use in self._with(Role.TEMPLATE, Role.EXPRESSION):
            key, expression = use.path[-1], use.role is Role.EXPRESSION
            try:
                used = templates.names(use.value, expression=expression)
            except TemplateError as error:
                self._report.add(use.node, use.path, str(error), use.node.line_of(error.line))
                continue
            available = [*_EVERYWHERE]
            if key in ("until", "result"):
                available.append("output")
            if key == "until" or use.agent in looped:
                available.append("round")
            for name in sorted(used.difference(available)):
                if name != "round" or self._report.whole or Loop not in self._kinds.values():
                    line = use.node.line_of(templates.line_of(name, use.value, expression=expression))
                    self._report.add(use.node, use.path, _unavailable(name, available), line)

    def _below(self, parents: Iterable[str]) -> set[str]:
        found: set[str] = set()
        waiting = list(parents)
        while waiting:
            children = {use.value for use in self._children[waiting.pop()]} - found
            found |= children
            waiting.extend(children)
        return found

    def _root(self, agents: Node) -> str | None:
        if given := next(self._with(Role.ROOT), None):
            return str(given.value)
        run = {use.value for use in self._with(Role.CHILD)}
        free = [name for name in self._kinds if name not in run]
        if len(free) == 1:
            return free[0]
        if "main" in self._kinds:
            return "main"
        if self._report.whole and free:
            self._report.add(agents, (), f"'root' is missing, and it could be {listing(map(repr, free), 'or')}")
        return None


def _unavailable(name: str, available: list[str]) -> str:
    if name == "round":
        return "'round' is available only in an agent that is inside a loop"
    if name == "output":
        return "'output' is available only in 'until' and 'result'; what the step before gave is 'input'"
    hint = suggest(name, available) or f"; there are {listing(available)}, so perhaps state.{name} or input.{name}"
    return f"unknown name {name!r}{hint}"
