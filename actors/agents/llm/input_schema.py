"""The JSON Schema that a model is shown for the input of another agent."""

from typing import Any

from ....topology import specs
from ....topology.topology import Topology
from ....topology.values import decode


def input_schema(topology: Topology, agent: str, description: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema, and any `$defs` of it, which belong at the root of the schema that holds it.

    `description` is for an input that has no annotation.
    """
    spec, shape = topology.agents[agent], topology.inputs.get(agent)
    schema: dict[str, Any] = decode(shape.schema) if shape else {"description": description}
    if isinstance(spec, specs.LLM) and spec.prompt is None:
        schema["type"] = "string"
    return schema, {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
