"""Gives a topology's agents models and tools that only pass each request on to the stubs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from types import MappingProxyType

from ...actors.agents.activation import Binding, BoundModel
from ...actors.agents.function.context import Context
from ...actors.log.events import ApprovalRequested, ToolCalled
from ...actors.ports.model import Reply, Report, Request, ToolDefinition
from ...actors.ports.tool import Tool
from ...actors.services.limiter import Quota
from ...topology.functions.tool_names import ASK_PREFIX, TELL_PREFIX, McpReference, safe_name
from ...topology.specs import LLM, McpServer, McpTool, ModelSpec, Price
from ...topology.topology import Topology
from ...topology.values import EMPTY_OBJECT
from ..resources import fallback_chain
from ..tools.function import FunctionTool
from .stubs import FAULTS_PER_TURN, Stubs

_UNDECLARED = ModelSpec(provider="openai", name="recorded")


def stub_bindings(
    topology: Topology, used: Collection[ToolCalled | ApprovalRequested], stubs: Callable[[], Stubs]
) -> MappingProxyType[str, Binding]:
    """`used` are the recorded calls of tools, and `stubs` gives those of the session's current run."""
    bindings, by_name = {}, dict[str, _Model]()
    for name, agent in topology.agents.items():
        if isinstance(agent, LLM):
            models = []
            for each in fallback_chain(agent.model, lambda name: topology.models.get(name, _UNDECLARED).fallback):
                spec, model = (
                    topology.models.get(each, _UNDECLARED),
                    by_name.setdefault(each, _Model(stubs, len(by_name))),
                )
                retries = max(spec.max_retries, FAULTS_PER_TURN)
                quota = Quota(model.bucket, spec.max_concurrency, retries, spec.rpm, spec.tpm)
                # With a zero price the recorded cost is kept, even if the recorded run used another model.
                models.append(BoundModel("recorded", model, quota, Price(), EMPTY_OBJECT))
            bindings[name] = Binding(tuple(models), MappingProxyType(_tools_of(name, agent, topology, used, stubs)))
    last = {binding.models[-1].model for binding in bindings.values()}
    for model in by_name.values():
        model.may_go_down = model not in last
    return MappingProxyType(bindings)


def _tools_of(
    name: str,
    agent: LLM,
    topology: Topology,
    used: Collection[ToolCalled | ApprovalRequested],
    stubs: Callable[[], Stubs],
) -> dict[str, Tool]:
    tools: dict[str, Tool] = {
        real.definition.name: _Tool(stubs, real.definition, real.idempotent, real.max_output, real.polls, real)
        for real in map(FunctionTool, topology.tools[name])
    }
    if len(tools) < len(agent.tools):  # No MCP server is started, so its tools are known only from the log.
        approved = {event.tool for event in used if isinstance(event, ApprovalRequested)}
        servers = [topology.mcp[each.server] for each in map(McpReference.parse, agent.tools) if each]
        edges = {*agent.calls, *(ASK_PREFIX + each for each in agent.asks), *(TELL_PREFIX + e for e in agent.tells)}
        for unknown in sorted({event.tool for event in used if not getattr(event, "client", False)} - {*tools, *edges}):
            tools[unknown] = _mcp_tool(unknown, unknown in approved, servers, stubs)
    return tools


def _mcp_tool(name: str, needs_approval: bool, servers: list[McpServer], stubs: Callable[[], Stubs]) -> Tool:
    # The log does not name a tool's server. Assume the first that has options for the tool, or else the first.
    known = ((each, own) for each in servers for key, own in (each.tools or {}).items() if safe_name(key) == name)
    server, own = next(known, (servers[0], McpTool()))
    max_output, polls = own.max_output or server.max_output, server.polls if own.polls is None else own.polls
    return _Tool(stubs, ToolDefinition(name, "", EMPTY_OBJECT), False, max_output, polls, None, lambda: needs_approval)


class _Model:
    """The stub of one of the topology's models. The limiter tracks each by its `bucket`."""

    may_go_down = False
    """Whether an outage may be injected, which is so only if every agent that uses the model has a fallback."""

    def __init__(self, stubs: Callable[[], Stubs], bucket: int) -> None:
        self._stubs = stubs
        self.bucket = bucket

    async def respond(self, request: Request, report: Report) -> Reply:
        return await self._stubs().respond(request, report, self.may_go_down)


@dataclass(eq=False)
class _Tool:
    """A stub of a tool. It checks arguments and asks for approval as the real tool does, but never runs that tool."""

    stubs: Callable[[], Stubs]
    definition: ToolDefinition
    idempotent: bool
    max_output: int | None
    polls: bool
    real: Tool | None
    """None for an MCP server's tool. No server runs in a simulation, so any arguments are accepted."""
    needs_approval: Callable[[], bool] = lambda: False
    timeout, is_async = None, True

    def bind(self, arguments: str) -> "_Tool":
        return replace(self, needs_approval=self.real.bind(arguments).needs_approval) if self.real else self

    async def run(self, ctx: Context) -> object:
        return await self.stubs().run_tool(ctx, self)
