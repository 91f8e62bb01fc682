"""A server's tools as an llm agent sees them."""

import asyncio
import functools
import importlib.util
from collections import Counter
from collections.abc import Sequence
from uuid import uuid4

from ....actors.errors import AgentError, OutcomeUnknown, ToolError
from ....actors.kernel.actor import Ref, ask, tell
from ....actors.ports.model import Content, ToolDefinition
from ....topology.errors import ShapeError
from ....topology.functions.tool_names import McpReference, marked_name, safe_name
from ....topology.specs import LLM, McpServer, McpTool
from ....topology.topology import Topology
from ....topology.values import EMPTY_OBJECT, Json, decode
from ....topology.wording import suggest
from ...extras import missing_extra
from ..function import Call
from .address import Address
from .defaults import with_defaults
from .messages import CallTool, CancelCall, Fault, ListTools, ToolInfo, Warn

_SDK_VERSIONS = ((2, 4), (3, 0))


def sources_of(agent: LLM, topology: Topology, hub: Ref) -> tuple["McpSource", ...]:
    """One source for each server that the agent uses. Nothing is opened yet."""
    wanted: dict[str, list[str]] = {}
    for reference in filter(None, map(McpReference.parse, agent.tools)):
        wanted.setdefault(reference.server, []).extend([] if reference.tool is None else [reference.tool])
    if wanted:
        _require_sdk()
    return tuple(McpSource(hub, server, topology.mcp[server], named) for server, named in wanted.items())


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

    async def tools(self) -> Sequence["_ServerTool"]:
        try:
            offered = {tool.name: tool for tool in await ask(self._hub, ListTools(uuid4().hex, self._address))}
        except Fault as fault:
            raise AgentError(f"{self._label} {fault}") from None
        # A misspelt `needs_approval` must not leave the real tool unguarded.
        for names, where in ((self._named, ""), (self._spec.tools or (), ", for which its `tools` sets options")):
            if missing := [name for name in names if name not in offered]:
                hint = suggest(missing[0], offered, "tools")
                raise AgentError(f"{self._label} has no tool {missing[0]!r}{where}{hint}")
        safe = {name: safe_name(name) for name in self._named or offered if self._can_call(offered[name])}
        uses = Counter(safe.values())
        safe |= {name: marked_name(name) for name, shown in safe.items() if shown != name and uses[shown] > 1}
        return [_ServerTool(self, self._spec, offered[name], shown) for name, shown in safe.items()]

    async def call(self, tool: str, arguments: Json) -> list[Content]:
        request = CallTool(uuid4().hex, self._address, tool, arguments)
        try:
            return list(await ask(self._hub, request))
        except asyncio.CancelledError:
            tell(self._hub, CancelCall(request.id))
            raise
        except Fault as fault:
            raise (OutcomeUnknown if fault.in_doubt else ToolError)(f"{self._label} {fault}") from None

    def _can_call(self, tool: ToolInfo) -> bool:
        """A tool that cannot be called is an error if the agent names it, and otherwise only a warning."""
        if tool.needs_task:
            problem = f"{self._label} runs its tool {tool.name!r} only as an MCP task, which tellask does not support"
            if self._named:
                raise AgentError(f"{problem}; remove it from the agent's `tools`")
            tell(self._hub, Warn(f"{problem}, so the tool is left out"))
        return not tool.needs_task


class _ServerTool:
    def __init__(self, source: McpSource, spec: McpServer, info: ToolInfo, shown: str) -> None:
        own = (spec.tools or {}).get(info.name, McpTool())
        self._call = functools.partial(source.call, info.name)
        self.definition = ToolDefinition(shown, info.description, info.schema_json)
        self.idempotent = spec.idempotent if own.idempotent is None else own.idempotent
        self.needs_approval = spec.needs_approval if own.needs_approval is None else own.needs_approval
        self.timeout = spec.timeout if own.timeout is None else own.timeout
        self.max_output = spec.max_output if own.max_output is None else own.max_output
        self.polls = spec.polls if own.polls is None else own.polls

    def bind(self, arguments: str) -> Call:
        """Only the server can tell whether an object fits its schema."""
        # Models send nothing, or null, for a tool that they call with no arguments.
        data = EMPTY_OBJECT if arguments.strip() in ("", "null") else Json(arguments.encode())
        if not isinstance(decode(data), dict):
            raise ShapeError(f"wrong arguments for {self.definition.name}: they must be a JSON object")
        parameters = functools.partial(with_defaults, data, self.definition.parameters_json)
        return Call(True, lambda: self.needs_approval, lambda ctx: self._call(data), parameters)
