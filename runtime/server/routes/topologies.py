"""What a client may know of a served topology: its drawing, and what its root and its entities take."""

from typing import Any

import msgspec
from msgspec import Struct

from ....actors.secrets.secrets import Secrets
from ....topology.export.drawing import DrawnEdge, DrawnNode, edges, nodes
from ....topology.specs import Entity, Loop, Map, Parallel, Sequence
from ....topology.topology import Topology
from ....topology.values import Json
from ..documents import PageSize, Seq, StrictInput


class TopologiesQuery(StrictInput, frozen=True, kw_only=True):
    offset: Seq = 0
    limit: PageSize = 100


class ServedEntity(Struct, frozen=True):
    name: str
    input_schema: Any


class ServedTopology(Struct, frozen=True, kw_only=True):
    """`root` is null if it has only entities. A schema is null unless a function's annotation gives one."""

    name: str
    root: str | None
    input_schema: Any
    entities: list[ServedEntity]
    nodes: list[DrawnNode]
    edges: list[DrawnEdge]

    @classmethod
    def of(cls, topology: Topology) -> "ServedTopology":
        return cls(
            name=topology.name,
            root=topology.root or None,
            input_schema=_input_schema(topology, topology.root) if topology.root else None,
            entities=[ServedEntity(name, _input_schema(topology, name)) for name in topology.entities],
            nodes=list(nodes(topology)),
            edges=list(edges(topology)),
        )

    def masked(self, secrets: Secrets) -> "ServedTopology":
        """A description, a condition or a default in a schema may have been made from the environment."""
        return msgspec.json.decode(secrets.mask(Json(msgspec.json.encode(self))), type=ServedTopology)


class TopologyPage(Struct, frozen=True):
    """`next` is the `offset` of the next page, if there is one."""

    topologies: list[ServedTopology]
    next: int | None


def _input_schema(topology: Topology, name: str) -> dict[str, Any] | None:
    """That of the function to which this agent always passes its input."""
    if shape := topology.inputs.get(name):
        return msgspec.json.decode(shape.schema, type=dict[str, Any])
    match agent := topology.agents[name]:
        case Sequence() | Loop():
            return _input_schema(topology, agent.children[0])
        case Entity():
            return _input_schema(topology, agent.agent)
        case Parallel():
            schemas = [schema for branch in agent.branches if (schema := _input_schema(topology, branch))]
            return schemas[0] if schemas and all(each == schemas[0] for each in schemas) else None
        case Map(over="input", source=None):
            item = _input_schema(topology, agent.agent) or {}
            shared = {"$defs": item.pop("$defs")} if "$defs" in item else {}  # References start at the top.
            return {"type": "array", "items": item, **shared}
    return None
