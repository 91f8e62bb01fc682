"""Turns a request into the input and the options of a run. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....actors.log.events import RunStarted
from ....actors.ports.model import Content, Message, Text, ToolCall, ToolResult
from ....actors.secrets.secrets import Secrets
from ....topology.chat_agents import chat_agents
from ....topology.topology import Topology
from ..adapters.content import document_of, image_of, input_of
from ..problems import Problem
from .documents import ChatFile, ChatImage, ChatMessage, ChatRefusal, ChatRequest, ChatText
from .waiting import without_reference

_HONOURED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
}
"""Any other value of these fields promises a form of reply that a topology would not keep to."""
_SYSTEM = ("system", "developer")


class Start(NamedTuple):
    input: object
    options: dict[str, Any]
    ignored: list[str]
    """What no agent of the topology would get."""


def ignored_fields(fields: Mapping[str, object]) -> list[str]:
    """Those that a topology decides for itself, such as `temperature`. Raises for those that cannot be ignored."""
    for name, values in _HONOURED.items():
        if fields.get(name) not in (None, *values):
            allowed = " or ".join(map(repr, values))
            raise Problem(400, f"`{name}` can only be {allowed} here, since the topology decides the form of its reply")
    known = {*ChatRequest.__struct_fields__, *_HONOURED}
    return [name for name, value in fields.items() if name not in known and value is not None]


def turns_of(request: ChatRequest) -> list[ChatMessage]:
    turns = [message for message in request.messages if message.role not in _SYSTEM]
    if not turns or turns[-1].role == "assistant":
        raise Problem(400, "the last message must be the user's, or a tool's result")
    return turns


def new_run(request: ChatRequest, topology: Topology) -> Start:
    *earlier, last = turns_of(request)
    agents = chat_agents(topology)
    options = {"history": list(_history(earlier)), "instruction": _instruction(request), "tools": _tools(request)}
    takers = {"history": agents.with_memory, "instruction": agents.all, "tools": agents.all}
    given = {name: value for name, value in options.items() if value}
    taken = {name: value for name, value in given.items() if takers[name]}
    return Start(input_of(parts_of(last)), taken, [name for name in given if name not in taken])


def changed_since(started: RunStarted, request: ChatRequest, secrets: Secrets) -> list[str]:
    """A run keeps the instruction and the tools that it started with, so a request that goes on with it has no say."""
    is_same = {
        "instruction": secrets.mask(_instruction(request)) == started.instruction,
        "tools": {tool["name"] for tool in _tools(request)} == {tool.name for tool in started.tools},
    }
    return [name for name in is_same if not is_same[name]]


def _instruction(request: ChatRequest) -> str:
    return "\n\n".join(text_of(message) for message in request.messages if message.role in _SYSTEM)


def _tools(request: ChatRequest) -> list[dict[str, Any]]:
    functions = [] if request.tool_choice == "none" else [tool.function for tool in request.tools or ()]
    return [{"name": f.name, "description": f.description or "", "parameters": f.parameters} for f in functions]


def parts_of(message: ChatMessage) -> tuple[Content, ...]:
    content = message.content or ""
    return (Text(content),) if isinstance(content, str) else tuple(map(_part, content))


def text_of(message: ChatMessage) -> str:
    if not isinstance(text := input_of(parts_of(message)), str):
        raise Problem(400, f"this message of the {message.role} can hold only text")
    return text


def _part(part: ChatText | ChatRefusal | ChatImage | ChatFile) -> Content:
    match part:
        case ChatText(text) | ChatRefusal(text):
            return Text(text)
        case ChatImage(image):
            return image_of(image if isinstance(image, str) else image.url)
    if not part.file.file_data:
        raise Problem(400, "a file needs `file_data`, since this server keeps no uploads")
    return document_of(part.file.file_data, part.file.filename)


def _history(messages: Sequence[ChatMessage]) -> Iterator[Message]:
    for message in messages:
        if message.role == "assistant":
            calls = (
                ToolCall(each.function.name, each.function.arguments, each.id) for each in message.tool_calls or ()
            )
            yield Message("assistant", (Text(without_reference(text_of(message))), *calls))
        elif message.role == "tool":
            yield Message("tool", (ToolResult(message.tool_call_id or "", "", parts_of(message)),))
        else:
            yield Message("user", parts_of(message))
