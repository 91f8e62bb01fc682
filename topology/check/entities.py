"""The checks on entities: what may name one, and where the key of each message comes from."""

from collections.abc import Iterator
from contextlib import suppress

from .. import templates
from ..errors import ShapeError, TemplateError
from ..functions.signatures import input_shape
from ..functions.tool_names import NAME, NAME_RULE
from ..load.nodes import Node, Report
from ..load.reader import Reader, Use
from ..rules import RUNS_AN_AGENT, Role
from ..specs import traits_of
from ..values import encode
from ..wording import excerpt, suggest
from . import digraphs

_ONLY_AS_AGENT = ("retry", "timeout", "save_as", "result", "placement")
_ROOT = ""
"""Stands for the root's run among the names of entities."""


class EntityChecks:
    """`runs` leads from each agent to those that it runs, calls or hands off to, which share its session."""

    def __init__(self, reader: Reader, report: Report, runs: digraphs.Successors) -> None:
        self._reader = reader
        self._report = report
        self._runs = runs
        self._entities = {
            name: reader.agent_keys.get(name, {})
            for name, cls in reader.kinds.items()
            if cls and traits_of(cls.kind).entity
        }
        self._handlers = {use.agent: use for use in self._with(Role.HANDLER) if use.value in reader.kinds}

    def hosted(self) -> set[str]:
        """The entities, their handlers, and all that those run."""
        handlers = [use.value for use in self._handlers.values()]
        return {*self._entities, *digraphs.reachable(self._runs, handlers, set(handlers))}

    def can_stand_as_agent(self, name: str) -> bool:
        return name not in self._entities or self.has_key(name)

    def has_key(self, name: str) -> bool:
        return "key" in self._entities.get(name, ())

    def run(self, root: str | None, schedules: Node | None) -> None:
        self._check_targets()
        self._check_schedules(schedules)
        self._check_keyless()
        self._check_handler_cycles()
        self._check_models_calls()
        if self._report.structure_known and root is not None:
            self._check_ignored_keys(root)
            self._check_models_edges(root)

    def _with(self, *roles: Role) -> Iterator[Use]:
        return (use for use in self._reader.uses if use.role in roles)

    def _check_targets(self) -> None:
        for use in self._with(Role.ASKED, Role.TOLD, Role.SCHEDULED):
            name = use.value
            if name not in self._reader.kinds:
                hint = suggest(name, self._entities, "entities") or "; declare one with 'kind: entity'"
                self._report.add(use.node, use.path, f"there is no entity {excerpt(name)}{hint}")
            elif name not in self._entities and (cls := self._reader.kinds[name]):
                if owner := next((entity for entity, each in self._handlers.items() if each.value == name), None):
                    advice = f"it handles the messages of {owner!r}, so name that"
                else:
                    advice = f"to give it a mailbox, add an agent {{kind: entity, agent: {name}}} and name that"
                    advice += "" if use.role is Role.SCHEDULED else "; to run it in this run, list it under 'calls'"
                self._report.add(use.node, use.path, f"{name!r} is of kind {cls.kind}, not an entity; {advice}")

    def _check_schedules(self, schedules: Node | None) -> None:
        functions = {use.agent: use.value for use in self._with(Role.FUNCTION)}
        for name, node in ((schedules and schedules.members()) or {}).items():
            if isinstance(name, str) and not NAME.fullmatch(name):
                self._report.add(node, ("schedules",), f"{excerpt(name)} cannot name a schedule: use {NAME_RULE}")
            schedule = self._reader.schedules.get(name)
            handler = self._handlers.get(schedule.entity) if schedule else None
            if schedule and handler and handler.value in functions and (shape := input_shape(functions[handler.value])):
                try:
                    shape.decode(encode(schedule.message))
                except ShapeError as error:
                    message = f"it does not fit the annotation of the handler {handler.value!r}: {error}"
                    self._report.add(
                        (node.members() or {}).get("message", node), ("schedules", name, "message"), message
                    )

    def _check_keyless(self) -> None:
        for use in self._with(*RUNS_AN_AGENT):
            if not self.can_stand_as_agent(use.value):
                other = {
                    Role.CALLEE: ", or list it under 'asks'",
                    Role.ROOT: ", or leave out 'root': a topology of entities needs none",
                }.get(use.role, "")
                message = (
                    f"the entity {use.value!r} has no 'key', so nothing says which {use.value} to ask here; "
                    f"give it one, such as 'key: input.id'{other}"
                )
                self._report.add(use.node, use.path, message)

    def _check_handler_cycles(self) -> None:
        pairs = ((name, use.value) for name, use in self._handlers.items() if self.can_stand_as_agent(use.value))
        for cycle in digraphs.cycles(digraphs.successors(pairs)):
            use = self._handlers[cycle[-2]]
            message = f"these entities only pass a message on, {' -> '.join(cycle)}; name an agent that handles it"
            self._report.add(use.node, use.path, message)

    def _check_ignored_keys(self, root: str) -> None:
        standing = {root, *(use.value for use in self._with(*RUNS_AN_AGENT))}
        for name, keys in self._entities.items():
            handler = f" {self._handlers[name].value!r}" if name in self._handlers else ""
            for key in () if name in standing else _ONLY_AS_AGENT:
                if key in keys:
                    message = (
                        f"this applies only where an entity stands in an agent's place, and {name!r} stands in none; "
                        f"to apply it to each message, move it to the handler{handler}"
                    )
                    self._report.add(keys[key], ("agents", name, key), message)

    def _check_models_calls(self) -> None:
        """The input of an agent that a model calls is the model's, and so would be a key that is made from it."""
        keys = {use.agent: use.value for use in self._with(Role.EXPRESSION) if use.path[-1] == "key"}
        for use in self._with(Role.CALLEE):
            cls = self._reader.kinds[use.agent]
            if cls and traits_of(cls.kind).converses and use.value in keys:
                with suppress(TemplateError):  # That is reported with the other templates.
                    if "input" in templates.names(keys[use.value], expression=True):
                        message = (
                            f"the key of {use.value!r} reads 'input', which the model would write; list it under "
                            f"'asks', where that is the input of {use.agent!r}"
                        )
                        self._report.add(use.node, use.path, message)

    def _check_models_edges(self, root: str) -> None:
        """A model chooses a key only under `any_key`, since a user could talk it into choosing another user's."""
        origins = self._origins(root)
        for use in self._with(Role.ASKED, Role.TOLD):
            cls, name = self._reader.kinds[use.agent], use.value
            if cls is None or not traits_of(cls.kind).converses or name not in self._entities:
                continue
            if self._entities[name].keys() & {"key", "any_key"} or origins[use.agent] == [name]:
                continue
            origin = next((each for each in origins[use.agent] if each != name), None)
            if origin is None:
                where = f"does not run inside {name!r}"
            else:
                start = f"in a run of the root {root!r}" if origin == _ROOT else f"inside the entity {origin!r}"
                where = f"can run {start}, where it has no {name} key of its own"
            message = (
                f"nothing says which {name} the model reaches: {use.agent!r} {where}; give {name!r} a 'key', such as "
                f"'key: task.user', or 'any_key: true' if the model, and so whoever talks to it, may choose any {name}"
            )
            self._report.add(use.node, use.path, message)

    def _origins(self, root: str) -> dict[str, list[str]]:
        """For each agent, the entities (or `_ROOT`) in whose runs it can be. Two at most, which keeps this linear."""
        starts = {_ROOT: root} if root in self._runs else {}
        starts |= {name: use.value for name, use in self._handlers.items()}
        origins: dict[str, list[str]] = {name: [] for name in self._runs}
        for origin, start in starts.items():
            waiting = [start]
            while waiting:
                found = origins[name := waiting.pop()]
                if origin not in found and len(found) < 2:
                    found.append(origin)
                    waiting += self._runs[name]
        return origins
