"""A checked, immutable set of agents, with the models, servers, state and limits that they run under."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from msgspec.structs import asdict

from .check.isolation import check_isolation
from .check.whole_topology import Checks
from .frozen import FrozenDict
from .functions.readers import Readers
from .functions.shapes import Shape
from .functions.signatures import ToolSignature, input_shape
from .load.indentation import move_misplaced_keys
from .load.nodes import Node, Report
from .load.reader import Reader
from .rules import Role
from .specs import Agent, Entity, Limits, McpServer, ModelSpec, Schedule, StateKey, TopologySpec, traits_of

_NONE: Mapping[str, Any] = FrozenDict()
_NO_LIMITS = Limits()


class Topology:
    """A validated set of agents. The constructor raises `TopologyError`, which lists every mistake that it finds.

    If `root` is left out, it is the only agent that no other runs, calls or hands off to, or else the one named `main`.
    A topology that has only entities and their handlers needs none.
    """

    name: str
    root: str
    """The agent that a run starts with. Empty if the topology has only entities and their handlers."""
    agents: Mapping[str, Agent]
    models: Mapping[str, ModelSpec]
    mcp: Mapping[str, McpServer]
    state: Mapping[str, StateKey]
    limits: Limits
    schedules: Mapping[str, Schedule]
    entities: Mapping[str, Entity]
    """Those of `agents` that are entities."""
    tools: Mapping[str, tuple[ToolSignature, ...]]
    """The function tools of every llm agent."""
    outputs: Mapping[str, Shape]
    """The shape of the answer, for each llm agent that has an `output`."""
    inputs: Mapping[str, Shape]
    """The shape of the input, for each function agent that gives it a usable annotation."""
    readers: Readers

    def __init__(
        self,
        *,
        name: str = "topology",
        root: str | None = None,
        agents: Mapping[str, Agent],
        models: Mapping[str, ModelSpec] = _NONE,
        mcp: Mapping[str, McpServer] = _NONE,
        state: Mapping[str, StateKey] = _NONE,
        limits: Limits = _NO_LIMITS,
        schedules: Mapping[str, Schedule] = _NONE,
    ) -> None:
        spec = TopologySpec(
            name=name,
            root=None if root == "" else root,
            agents=agents,
            models=models,
            mcp=mcp,
            state=state,
            limits=limits,
            schedules=schedules,
        )
        vars(self).update(vars(from_document(Node(asdict(spec)), Report(), None)))

    def replace(self, **changes: Any) -> Self:
        """A copy with the given constructor arguments changed. The copy is validated again."""
        return type(self)(**{key: getattr(self, key) for key in TopologySpec.__struct_fields__} | changes)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a topology cannot be changed; use topology.replace(...)")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        root = f"root {self.root!r}" if self.root else "no root"
        return f"<Topology {self.name!r}: {root}, {len(self.agents)} agents>"


def from_document(document: Node, report: Report, folder: Path | None) -> Topology:
    """Validate a parsed document and build its topology. Modules that it names are looked for in `folder` first."""
    document = move_misplaced_keys(document, report)
    reader = Reader(report, folder)
    spec = reader.read(document, TopologySpec, ())
    root = Checks(reader, report).run(document)
    report.raise_if_any()
    check_isolation(spec, reader.uses, report)
    report.raise_if_any()

    tools: dict[str, list[ToolSignature]] = {
        name: [] for name, agent in spec.agents.items() if traits_of(agent.kind).converses
    }
    outputs, inputs = {}, {}
    for use in reader.uses:
        if use.role is Role.TOOL:
            tools.setdefault(use.agent, []).append(use.value)
        elif use.role is Role.TYPE:
            outputs[use.agent] = use.value
        elif use.role is Role.FUNCTION and (shape := input_shape(use.value)):
            inputs[use.agent] = shape
    topology = Topology.__new__(Topology)
    vars(topology).update(
        asdict(spec),
        root=root,
        entities=FrozenDict({name: agent for name, agent in spec.agents.items() if isinstance(agent, Entity)}),
        tools=FrozenDict({name: tuple(signatures) for name, signatures in tools.items()}),
        outputs=FrozenDict(outputs),
        inputs=FrozenDict(inputs),
        readers=Readers(spec.agents, inputs),
    )
    return topology
