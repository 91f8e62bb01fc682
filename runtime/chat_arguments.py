"""Checks the `history`, `instruction` and `tools` of `System.start`, and puts them in a form that providers take."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from ..actors.agents.llm.actor import NO_INPUT
from ..actors.errors import Refused
from ..actors.log.conversation import call_id, sendable
from ..actors.ports.model import Content, Message, Opaque, Text, ToolCall, ToolDefinition, ToolResult
from ..actors.session.messages import Chat
from ..topology.chat_agents import chat_agents
from ..topology.functions.tool_names import ASK_PREFIX, HANDOFF_PREFIX, NAME, NAME_RULE, TELL_PREFIX, safe_name
from ..topology.specs import LLM
from ..topology.topology import Topology
from ..topology.values import Json, decode, encode
from .arguments import text

GivenMessage: TypeAlias = Message | Mapping[str, Any]
GivenTool: TypeAlias = ToolDefinition | Mapping[str, Any]

MAX_CLIENT_TOOLS = 128

_PARTS = {"user": Content, "assistant": Text | Opaque | ToolCall, "tool": ToolResult}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_WHO = "an llm agent that is in no parallel, map or call, or that sets `memory`"


def checked_chat(topology: Topology, history: object, instruction: object, tools: object) -> Chat | None:
    if history is None and instruction is None and tools == ():
        return None
    agents = chat_agents(topology)
    messages = () if history is None else tuple(_whole_turns(_list(history, "`history`", _message)))
    words, definitions = text(instruction, "the instruction") or "", tuple(_list(tools, "`tools`", _tool))
    if messages and not agents.with_memory:
        raise Refused(f"no agent of {topology.name!r} would get the `history`; that needs {_WHO}, and not to false")
    if (words or definitions) and not agents.all:
        raise Refused(f"no agent of {topology.name!r} would get the `instruction` or `tools`; that needs {_WHO}")
    _check_names(topology, agents.all, [each.name for each in definitions])
    return Chat(messages, () if history is None else agents.with_memory, words, definitions)


def _list(given: object, what: str, convert: Any) -> list[Any]:
    if not isinstance(given, list | tuple):
        raise Refused(f"{what} must be a list, not {given!r:.80}")
    converted = []
    for number, item in enumerate(given, 1):
        try:
            converted.append(convert(item))
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            raise Refused(f"item {number} of {what} does not fit: {error}") from None
    return converted


def _json_of(given: object) -> Json:
    """Some of our structs hold encoded JSON, which `encode` refuses in a user's value."""
    return encode(msgspec.json.decode(msgspec.json.encode(given)), "it")


def _message(given: object) -> Message:
    """A struct's constructor checks no types, so it is passed through JSON as a dict is."""
    if isinstance(given, Mapping) and given.get("role") in ("system", "developer"):
        raise ValueError(f"give the text of a {given['role']} message as `instruction`")
    if isinstance(given, Mapping) and (unknown := given.keys() - {"role", "content"}):
        raise ValueError(f"a message has only `role` and `content`, and not {min(map(str, unknown))!r:.80}")
    if isinstance(given, Mapping) and isinstance(words := given.get("content"), str):
        given = {**given, "content": [Text(words)]}
    message = msgspec.json.decode(_json_of(given), type=Message)
    if wrong := [part for part in message.content if not isinstance(part, _PARTS[message.role])]:
        raise ValueError(f"a message of the {message.role} cannot hold a {type(wrong[0]).__name__}")
    return message


def _whole_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Begins with the user, and has each call's result right after it, under an id that every provider takes.

    Our own ids are replaced too: they are unique only in their session, and a run in another could make one again.
    """
    numbers = count()
    calls: dict[str, ToolCall] = {}
    results: dict[str, ToolResult] = {}
    if messages and messages[0].role != "user":
        yield Message("user", (Text(NO_INPUT),))
    for number, message in enumerate(messages, 1):
        for part in message.content if message.role == "tool" else ():
            assert isinstance(part, ToolResult)
            if part.id not in calls or part.id in results:
                raise Refused(f"item {number} of `history` has a result for {part.id!r:.80}, which no call awaits")
            results[part.id] = replace(part, id=calls[part.id].id, name=calls[part.id].name)
        if calls and len(results) == len(calls):
            yield Message("tool", tuple(results[id] for id in calls))
            calls, results = {}, {}
        if message.role == "tool":
            continue
        _require_answered(calls, results)
        parts = []
        for part in message.content:
            if isinstance(part, ToolCall):
                if part.id in calls:
                    raise Refused(f"item {number} of `history` has two calls with the id {part.id!r:.80}")
                id = call_id(0, "history", next(numbers), part)
                calls[part.id] = replace(sendable(part), id=id, name=safe_name(part.name))
                part = calls[part.id]
            if not isinstance(part, Text) or part.text.strip():
                parts.append(part)
        yield Message(message.role, tuple(parts) or ((Text(NO_INPUT),) if message.role == "user" else ()))
    _require_answered(calls, results)


def _require_answered(calls: Mapping[str, ToolCall], results: Mapping[str, ToolResult]) -> None:
    if unanswered := [id for id in calls if id not in results]:
        raise Refused(f"`history` lacks the result of the call {unanswered[0]!r:.80}, which must come right after it")


def _tool(given: object) -> ToolDefinition:
    if isinstance(given, Mapping):
        if unknown := given.keys() - {"name", "description", "parameters"}:
            raise ValueError(
                f"a tool has `name`, `description` and `parameters`, and not {min(map(str, unknown))!r:.80}"
            )
        given = {"description": "", **given, "parameters": given.get("parameters") or _NO_PARAMETERS}
    tool = msgspec.json.decode(_json_of(given), type=ToolDefinition)
    if not NAME.fullmatch(tool.name):
        raise ValueError(f"a tool's name must be {NAME_RULE}, not {tool.name!r:.80}")
    if not isinstance(schema := decode(tool.parameters_json), dict) or schema.get("type", "object") != "object":
        raise ValueError(f"the `parameters` of {tool.name} must be the JSON Schema of an object")
    return replace(tool, parameters_json=encode({"type": "object", **schema}))


def _check_names(topology: Topology, agents: Sequence[str], names: Sequence[str]) -> None:
    """An MCP server's tools are not known yet. A clash with one of those fails the agent."""
    if len(names) > MAX_CLIENT_TOOLS:
        raise Refused(f"a run takes at most {MAX_CLIENT_TOOLS} `tools`, not {len(names):,}")
    if twice := [name for name in names if names.count(name) > 1]:
        raise Refused(f"two of the `tools` have the name {twice[0]!r}")
    for agent in agents:
        spec = topology.agents[agent]
        assert isinstance(spec, LLM)
        own = {*(tool.name for tool in topology.tools[agent]), *spec.calls}
        for prefix, targets in {
            HANDOFF_PREFIX: spec.hands_off_to,
            ASK_PREFIX: spec.asks,
            TELL_PREFIX: spec.tells,
        }.items():
            own.update(prefix + target for target in targets)
        if taken := own.intersection(names):
            raise Refused(f"the agent {agent!r} has a tool named {min(taken)!r} already; give yours another name")
