"""Runs, agents, requests and tool calls in the words of OpenTelemetry's GenAI conventions. Pure.

The `of_` functions give nothing that a user or a model wrote. The others give content.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import msgspec

from ...actors.log.addresses import Address
from ...actors.log.events import ToolCalled, ToolReturned
from ...actors.ports.model import (
    Content,
    Document,
    Image,
    Media,
    Part,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Usage,
)
from ...topology.specs import Agent
from ...topology.values import NULL

Attributes: TypeAlias = dict[str, str | int | float | tuple[str, ...]]

_PARAMS: dict[str, tuple[str, type[int] | type[float]]] = {
    "temperature": ("temperature", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "frequency_penalty": ("frequency_penalty", float),
    "presence_penalty": ("presence_penalty", float),
    "seed": ("seed", int),
    "max_tokens": ("max_tokens", int),
    "max_completion_tokens": ("max_tokens", int),
    "max_output_tokens": ("max_tokens", int),
}


def of_run(topology: str, session: str) -> Attributes:
    # Newer conventions name a workflow as they do an agent.
    found: Attributes = {"gen_ai.workflow.name": topology, "gen_ai.agent.name": topology} if topology else {}
    if address := Address.of(session):
        found["tellask.entity"] = address.entity
    return found


def of_agent(name: str, spec: Agent, branch: str, attempt: int) -> Attributes:
    found: Attributes = {
        "gen_ai.agent.name": name,
        "tellask.kind": spec.kind,
        "tellask.branch": branch,
        "tellask.attempt": attempt,
    }
    if spec.description:
        found["gen_ai.agent.description"] = spec.description
    return found


def of_request(provider: str, model: str, request: Request, attempt: int) -> Attributes:
    found: Attributes = {
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.agent.name": request.agent,
        "gen_ai.output.type": "text" if request.output_schema_json == NULL else "json",
        "tellask.branch": request.branch,
        "tellask.attempt": attempt,
        "tellask.purpose": request.purpose,
    }
    for param, value in request.params.items():
        if param in _PARAMS and isinstance(value, int | float):
            name, kind = _PARAMS[param]
            found[f"gen_ai.request.{name}"] = kind(value)
    return found


def of_usage(usage: Usage) -> Attributes:
    """A model that reports nothing has not said that it used nothing."""
    found: Attributes = {"tellask.cost": usage.cost} if usage.cost else {}
    if usage.total_tokens:
        found |= {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}
    parts = {
        "cache_read.input_tokens": usage.cached_tokens,
        "cache_creation.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.reasoning_tokens,
    }
    return found | {f"gen_ai.usage.{name}": count for name, count in parts.items() if count}


def of_reply(reply: Reply) -> Attributes:
    return {"gen_ai.response.finish_reasons": (_finish_reason(reply),), **of_usage(reply.usage)}


def of_tool(agent: str, definition: ToolDefinition, call: ToolCalled) -> Attributes:
    return {
        "gen_ai.tool.name": call.tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": definition.description,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.agent.name": agent,
        "tellask.branch": call.branch,
    }


def prompt(request: Request) -> Attributes:
    messages = [{"role": message.role, "parts": _parts(message.content)} for message in request.messages]
    found: Attributes = {"gen_ai.input.messages": _json(messages)}
    if request.instruction:
        found["gen_ai.system_instructions"] = _json(_parts([Text(request.instruction)]))
    if request.tools:
        tools = [{"type": "function", **msgspec.json.decode(_json(tool))} for tool in request.tools]
        found["gen_ai.tool.definitions"] = _json(tools)
    return found


def answer(reply: Reply) -> Attributes:
    message = {"role": "assistant", "parts": _parts(reply.content), "finish_reason": _finish_reason(reply)}
    return {"gen_ai.output.messages": _json([message])}


def arguments(call: ToolCalled) -> Attributes:
    return {"gen_ai.tool.call.arguments": bytes(call.args_json).decode()}


def result(returned: ToolReturned) -> Attributes:
    told = _response(returned.content)
    return {"gen_ai.tool.call.result": told if isinstance(told, str) else _json(told)}


def _finish_reason(reply: Reply) -> str:
    if reply.finish == "stop" and any(isinstance(part, ToolCall) for part in reply.content):
        return "tool_call"
    return "content_filter" if reply.finish == "refusal" else reply.finish


def _parts(content: Iterable[Part]) -> list[dict[str, Any]]:
    """Opaque parts and the bytes of files are left out: they are large, and nobody reads them in a trace."""
    parts: list[dict[str, Any]] = []
    for part in content:
        match part:
            case Text():
                parts.append({"type": "text", "content": part.text})
            case Image() | Document():
                parts.append(_media(part))
            case ToolCall():
                parts.append({"type": "tool_call", "id": part.id or None, "name": part.name, "arguments": _value(part)})
            case ToolResult():
                parts.append({"type": "tool_call_response", "id": part.id, "response": _response(part.content)})
    return parts


def _media(part: Media) -> dict[str, Any]:
    modality = "image" if isinstance(part, Image) else "document"
    if part.url:
        return {"type": "uri", "modality": modality, "uri": part.url}
    return {"type": "blob", "modality": modality, "mime_type": part.media_type, "content": ""}


def _response(content: tuple[Content, ...]) -> str | list[dict[str, Any]]:
    texts = [part.text for part in content if isinstance(part, Text)]
    return "".join(texts) if len(texts) == len(content) else _parts(content)


def _value(call: ToolCall) -> Any:
    try:
        return msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return call.arguments


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
