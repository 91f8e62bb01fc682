"""A server's tools as an llm agent sees them."""

import functools
import importlib.util
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ....actors.errors import AgentError, Cancelled, OutcomeUnknown, ToolError
from ....actors.kernel.actor import Ref, ask, tell
from ....actors.ports.model import Content, Image, Text, ToolDefinition
from ....topology.errors import ShapeError
from ....topology.functions.tool_names import McpReference, marked_name, safe_name
from ....topology.specs import LLM, McpServer, McpTool
from ....topology.topology import Topology
from ....topology.values import EMPTY_OBJECT, Json, decode
from ....topology.wording import suggest
from ...extras import missing_extra
from .address import Address
from .messages import CallTool, Fault, Listed, ListTools, Request, Returned, Warn

_SDK_VERSIONS = ((2, 4), (3, 0))


def sources_of(agent: LLM, topology: Topology, hub: Ref) -> tuple["McpSource", ...]:
    """One source for each server that the agent uses. Nothing is opened yet."""
    wanted: dict[str, list[str | None]] = {}
    for reference in filter(None, map(McpReference.parse, agent.tools)):
        wanted.setdefault(reference.server, []).append(reference.tool)
    if wanted:
        _require_sdk()
    return tuple(
        McpSource(hub, server, topology.mcp[server], [tool for tool in tools if tool is not None])
        for server, tools in wanted.items()
    )


def _require_sdk() -> None:
    if importlib.util.find_spec("mcp") is None or (version := _sdk_version()) is None:
        raise missing_extra("mcp", "an MCP tool", "the package `mcp` is not installed")
    oldest, too_new = _SDK_VERSIONS
    if not oldest <= tuple(int(part) for part in version.split(".")[:2] if part.isdecimal()) < too_new:
        raise missing_extra("mcp", "an MCP tool", f"version {version} of the package `mcp` does not fit")


@functools.cache
def _sdk_version() -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version("mcp")
    except importlib.metadata.PackageNotFoundError:
        return None


class McpSource:
    """The `named` tools of a server, or all of them if none is named."""

    def __init__(self, hub: Ref, server: str, spec: McpServer, named: Sequence[str]) -> None:
        self._hub = hub
        self._label = f"the MCP server {server!r}"
        self._spec = spec
        self._address = Address.of(server, spec)
        self._named = named

    async def tools(self) -> Sequence["_RemoteTool"]:
        try:
            offered: dict[str, Listed] = {tool.name: tool for tool in await self._ask(ListTools(self._address))}
        except Fault as fault:
            raise AgentError(f"{self._label} {fault}") from None
        # A misspelt `needs_approval` must not leave the real tool unguarded.
        for names, where in ((self._named, ""), (self._spec.tools or (), ", for which its `tools` sets options")):
            if missing := [name for name in names if name not in offered]:
                hint = suggest(missing[0], offered, "tools")
                raise AgentError(f"{self._label} has no tool {missing[0]!r}{where}{hint}")
        safe = {name: safe_name(name) for name in self._named or offered if self._can_call(offered[name])}
        takers = Counter(safe.values())
        safe |= {name: marked_name(name) for name, shown in safe.items() if shown != name and takers[shown] > 1}
        return [_RemoteTool(self, self._spec, offered[name], shown) for name, shown in safe.items()]

    async def call(self, tool: str, arguments: Json) -> list[Content]:
        try:
            returned: Returned = await self._ask(CallTool(self._address, tool, arguments))
        except Fault as fault:
            raise (OutcomeUnknown if fault.in_doubt else ToolError)(f"{self._label} {fault}") from None
        if returned.is_error:
            raise ToolError("\n".join(map(_in_words, returned.content)))
        return list(returned.content)

    def _can_call(self, tool: Listed) -> bool:
        """Raises if it cannot and the agent has named the tool."""
        if tool.needs_task:
            problem = f"{self._label} runs its tool {tool.name!r} only as an MCP task, which tellask does not support"
            if self._named:
                raise AgentError(f"{problem}; remove it from the agent's `tools`")
            tell(self._hub, Warn(f"{problem}, so the tool is left out"))
        return not tool.needs_task

    async def _ask(self, request: Request) -> Any:
        reply = ask(self._hub, request)
        try:
            return await reply
        finally:
            if not reply.done:
                reply.fail(Cancelled("the answer is no longer wanted"))


def _in_words(part: Content) -> str:
    if isinstance(part, Text):
        return part.text
    return f"[{'image' if isinstance(part, Image) else 'document'}, not shown]"


class _RemoteTool:
    def __init__(self, source: McpSource, spec: McpServer, listed: Listed, shown: str) -> None:
        own = (spec.tools or {}).get(listed.name, McpTool())
        self.source = source
        self.name = listed.name
        self.definition = ToolDefinition(shown, listed.description, listed.schema_json)
        self.idempotent = spec.idempotent if own.idempotent is None else own.idempotent
        self.needs_approval = spec.needs_approval if own.needs_approval is None else own.needs_approval
        self.timeout = spec.timeout if own.timeout is None else own.timeout
        self.max_output = spec.max_output if own.max_output is None else own.max_output
        self.polls = spec.polls if own.polls is None else own.polls

    def bind(self, arguments: str) -> "_RemoteCall":
        """Only the server can tell whether an object fits its schema."""
        # Models send nothing, or null, for a tool that they call with no arguments.
        data = EMPTY_OBJECT if arguments.strip() in ("", "null") else Json(arguments.encode())
        if not isinstance(decode(data), dict):
            raise ShapeError(f"wrong arguments for {self.definition.name}: they must be a JSON object")
        return _RemoteCall(self, data)


class _RemoteCall:
    is_async = True

    def __init__(self, tool: _RemoteTool, arguments: Json) -> None:
        self._tool = tool
        self._arguments = arguments

    def needs_approval(self) -> bool:
        return self._tool.needs_approval

    async def run(self, ctx: Any) -> list[Content]:
        return await self._tool.source.call(self._tool.name, self._arguments)
