"""All that one activation of an llm agent offers its model: tools, agents to call, and agents to hand off to."""

from typing import Self

from ....topology import specs
from ....topology.functions.tool_names import HANDOFF_PREFIX
from ....topology.topology import Topology
from ....topology.values import encode
from ...errors import AgentError
from ...ports.model import ToolDefinition
from ...ports.tool import Tool
from ..activation import Binding
from .entity_tools import EntityTool
from .input_schema import input_schema
from .truncation import reader

_NO_PARAMETERS = encode({"type": "object", "properties": {}})
_ANY_INPUT = "The task for the agent, with all that it needs to know. It sees nothing else."


class Toolbox:
    def __init__(
        self,
        agent: str,
        spec: specs.LLM,
        topology: Topology,
        tools: list[Tool],
        client_tools: tuple[ToolDefinition, ...],
    ) -> None:
        self._agent = agent
        self._topology = topology
        self.tools = {tool.definition.name: tool for tool in tools}
        self.client_tools = {tool.name for tool in client_tools}
        self.calls = spec.calls
        self.handoffs = {HANDOFF_PREFIX + name: name for name in spec.hands_off_to}
        self.definitions = (
            *(tool.definition for tool in tools),
            *map(self._call_definition, spec.calls),
            *map(self._handoff_definition, spec.hands_off_to),
            *client_tools,
        )
        names = [definition.name for definition in self.definitions]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            if twice in self.client_tools:
                raise AgentError(f"it has a tool named {twice!r}, and so has the run's client")
            raise AgentError(f"it has two tools named {twice!r}; name only the tools that it needs from each server")
        self.reader = reader(names)
        """Offered besides `definitions`, once a result has been cut."""
        self.parameters = {each.name: each.parameters_json for each in (*self.definitions, self.reader)}
        self.limits_output = bool(spec.max_output) or any(tool.max_output for tool in tools)
        self.polling = {tool.definition.name for tool in tools if tool.polls}
        self._max_output = spec.max_output

    @classmethod
    async def open(
        cls,
        agent: str,
        spec: specs.LLM,
        topology: Topology,
        binding: Binding,
        entity: str | None,
        client_tools: tuple[ToolDefinition, ...],
    ) -> Self:
        """`entity` is the name of the one in which the agent runs."""
        tools = list(binding.tools.values())
        tools += (EntityTool(topology, name, entity, asks=True) for name in spec.asks)
        tools += (EntityTool(topology, name, entity, asks=False) for name in spec.tells)
        for source in binding.sources:
            tools += await source.tools()
        return cls(agent, spec, topology, tools, client_tools)

    def max_output(self, name: str) -> int | None:
        return (self.tools[name].max_output if name in self.tools else None) or self._max_output

    def refusal(self, name: str) -> str:
        offered = ", ".join(definition.name for definition in self.definitions) or "none"
        if name in self._topology.agents or name.removeprefix(HANDOFF_PREFIX) in self._topology.agents:
            return f"{self._agent} may not call {name!r}. It may call: {offered}."
        return f"There is no tool named {name!r}. The tools are: {offered}."

    def _call_definition(self, name: str) -> ToolDefinition:
        spec = self._topology.agents[name]
        schema, definitions = input_schema(self._topology, name, _ANY_INPUT)
        parameters = {"type": "object", "properties": {"input": schema}, "required": ["input"], **definitions}
        return ToolDefinition(
            name, spec.description or f"Ask the agent {name}, and get its answer.", encode(parameters)
        )

    def _handoff_definition(self, name: str) -> ToolDefinition:
        about = self._topology.agents[name].description or ""
        return ToolDefinition(
            HANDOFF_PREFIX + name, f"Hand the conversation over to {name}. {about}".strip(), _NO_PARAMETERS
        )
