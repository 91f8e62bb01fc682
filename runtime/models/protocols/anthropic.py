"""The Anthropic Messages protocol."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from ....actors.errors import ModelError
from ....actors.ports.model import Document, Image, Opaque, Part, Report, Request, Text, ToolCall, ToolResult
from ....topology.values import Json
from .. import quirks
from ..endpoints import Endpoint
from ..failures import stream_error
from ..quirks import Fix
from .decoder import Decoded, Decoder, finish_of, tool_call
from .encoding import BLANK, PAUSED, call_name, has_media, media_after_results, normalize, overlay, sendable
from .schemas import tool_fields
from .surrogates import arguments_text, encode_joined, joined

PROTOCOL = "anthropic"

_CACHE_MARK = {"type": "ephemeral"}
_THINKING = ("thinking", "redacted_thinking")


def request_body(request: Request, endpoint: Endpoint, schema: Json | None, fixes: frozenset[Fix]) -> dict[str, Any]:
    """The body for one request. `schema`, if given, constrains the answer."""
    params, messages = request.params, _messages(request)
    body: dict[str, Any] = {
        "model": endpoint.name,
        "max_tokens": quirks.ANTHROPIC_MAX_TOKENS if endpoint.official else quirks.MESSAGES_MAX_TOKENS,
        "messages": messages,
        "stream": True,
        "tools": [tool_fields(tool, fixes, "input_schema") for tool in request.tools],
    }
    if request.instruction.strip():
        body["system"] = request.instruction
    # A request may have only four cache breakpoints, so add none if the user's params set any.
    if request.cache != "none" and b'"cache_control"' not in bytes(request.params_json):
        _mark_cache(body, whole=request.cache == "conversation")
    match params:
        case {"thinking": {"budget_tokens": int(budget)}}:  # The budget counts toward max_tokens, which must exceed it.
            body["max_tokens"] = max(body["max_tokens"], quirks.MESSAGES_MAX_TOKENS + budget)
    if fixes:
        _fix_thinking(params, messages, fixes)
    # The answer's schema goes in `output_config`, so merge it with the user's settings there, such as `effort`.
    if isinstance(given := params.get("output_config", {}), dict):
        config = overlay({} if schema is None else {"format": {"type": "json_schema", "schema": schema}}, given)
        params["output_config"] = config or None
    overlay(body, params)

    # The API rejects tool calls in the history unless tools are defined. So define those tools, and forbid their use.
    if "tools" not in body and (used := {call_name(call.name) for each in request.messages for call in each.calls}):
        body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in sorted(used)]
        body["tool_choice"] = {"type": "none"}
    return body


def _mark_cache(body: dict[str, Any], *, whole: bool) -> None:
    """Add cache breakpoints. The tools get their own, since agents with different instructions may share tools."""
    if body["tools"]:
        body["tools"][-1]["cache_control"] = _CACHE_MARK
    if "system" in body:
        body["system"] = [{"type": "text", "text": body["system"], "cache_control": _CACHE_MARK}]
    # Mark the last two user messages. The previous request's cache entry ends at the earlier one, and the provider
    # looks back only 20 blocks from a breakpoint to find an entry.
    for message in [each for each in body["messages"] if each["role"] == "user"][-2:] if whole else ():
        message["content"][-1]["cache_control"] = _CACHE_MARK


def _fix_thinking(params: dict[str, Any], messages: list[dict[str, Any]], fixes: frozenset[Fix]) -> None:
    def thinks(some: list[dict[str, Any]]) -> bool:
        return any(block.get("type") in _THINKING for message in some for block in message["content"])

    thinking = params.get("thinking") or {"type": "adaptive"}  # Thinking that was not requested is adaptive.
    if not isinstance(thinking, dict):
        return
    prompts = (n for n, m in enumerate(messages) if m["role"] == "user" and m["content"][0]["type"] != "tool_result")
    turn = messages[max(prompts, default=0) + 1 :]
    may_drop = Fix.DROP_BLOCK in fixes and Fix.NO_DROP_BLOCK not in fixes
    if Fix.NO_THINKING in fixes and thinking.get("type") == "enabled" and turn and not thinks(turn):
        params["thinking"] = None
    elif may_drop and thinking.get("type") in ("enabled", "adaptive") and thinks(messages):
        params["thinking"] = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}, **thinking}


def _messages(request: Request) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    # In this protocol a failed tool result can hold only text, so its files move to a user message.
    for message in normalize(media_after_results(request.messages, errors_only=True), PROTOCOL):
        role = "assistant" if message.role == "assistant" else "user"
        if sent and sent[-1]["role"] == role:
            sent[-1]["content"] += _blocks(message.content)
        elif blocks := _blocks(message.content):
            sent.append({"role": role, "content": blocks})
    if sent[-1]["role"] == "assistant" and (last := sent[-1]["content"][-1]).get("type") == "text":
        last["text"] = last["text"].rstrip()  # The API rejects a final assistant message that ends in white space.
    return sent


def _blocks(content: Iterable[Part]) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for part in content:
        match part:
            case Text(text) if text.strip():
                blocks.append({"type": "text", "text": text})
            case Image() | Document():
                inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
                source = {"type": "url", "url": part.url} if part.url else inline
                blocks.append({"type": "image" if isinstance(part, Image) else "document", "source": source})
                if isinstance(part, Document) and part.name:
                    blocks[-1]["title"] = part.name
            case Opaque() if part.protocol == PROTOCOL and part.data_json != PAUSED:
                blocks.append(part.data)
            case ToolCall():
                arguments = Json(part.arguments or "{}")
                blocks.append({"type": "tool_use", "id": part.id, "name": call_name(part.name), "input": arguments})
            case ToolResult():
                text = part.text if part.text.strip() else BLANK
                result = _blocks(sendable(part.content)) if has_media(part.content) else text
                blocks.append({"type": "tool_result", "tool_use_id": part.id, "content": result})
                if part.is_error:
                    blocks[-1]["is_error"] = True
    return blocks


class _OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _Message(Struct, gc=False):
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    stop_details: Any = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    message: _Message | None = None
    content_block: dict[str, Any] | None = None
    delta: dict[str, Any] | None = None
    usage: _Usage | None = None
    error: Any = None


_EVENT, _MESSAGE = msgspec.json.Decoder(_Event), msgspec.json.Decoder(_Message)
# The types of delta that append to a field. Any other delta, such as a signature's, replaces its fields.
_STREAMED_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


@dataclass(slots=True)
class _Block:
    fields: dict[str, Any]
    pieces: list[str] = field(default_factory=list)

    def part(self) -> Text | Opaque | ToolCall | None:
        fields, streamed = self.fields, joined(self.pieces)
        match fields.get("type"):
            case "text":
                return Text(streamed) if streamed else None
            case "tool_use":
                # A stream opens each call with an empty `input`, so the streamed pieces take precedence.
                return tool_call(fields.get("name"), streamed or fields.get("input"), fields.get("id"))
            case "thinking":
                fields["thinking"] = f"{fields.get('thinking') or ''}{streamed}"
            case _ if streamed:  # A call to a tool that the provider runs itself.
                try:
                    fields["input"] = msgspec.json.decode(streamed)
                except msgspec.DecodeError:
                    return None
        return Opaque(PROTOCOL, encode_joined(fields))


class MessagesDecoder(Decoder):
    """Decodes a Messages response. The reply is complete once it has a stop reason and `message_stop` has come."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._uncached_tokens = 0
        self._details: Any = None

    def _read_event(self, data: bytes) -> None:
        event = self._decode(_EVENT, data)
        if event.error or event.type == "error":
            raise stream_error(data)
        match event.type:
            case "content_block_delta" if event.delta:
                self._extend(event.index, event.delta)
            case "content_block_start" if event.content_block:
                self._start(event.index, event.content_block)
            case "message_start" if event.message:
                self._take_message(event.message)
            case "message_delta":
                self._take_usage(event.usage)
                self._reason = str((event.delta or {}).get("stop_reason") or self._reason)
                self._details = (event.delta or {}).get("stop_details") or self._details
            case "message_stop":
                self.done = True

    def _read_body(self, body: bytes) -> bool:
        message = self._decode(_MESSAGE, body)
        if message.error:
            raise stream_error(body)
        if message.content is None:
            return False
        self._take_message(message)
        self._reason = self._reason or "end_turn"
        self.done = True
        return True

    def _take_message(self, message: _Message) -> None:
        self._take_usage(message.usage)
        for index, fields in enumerate(message.content or ()):
            self._start(index, fields)
        self._reason, self._details = message.stop_reason or "", message.stop_details

    def _take_usage(self, usage: _Usage | None) -> None:
        """Update the token counts. Each is a running total, and a count that is absent keeps its earlier value."""
        if usage is None:
            return
        known, details = self._usage, usage.output_tokens_details or _OutputDetails()
        self._uncached_tokens = usage.input_tokens or self._uncached_tokens
        read = usage.cache_read_input_tokens or known.cached_tokens
        written = usage.cache_creation_input_tokens or known.cache_write_tokens
        output = usage.output_tokens or known.output_tokens
        reasoning = details.thinking_tokens or known.reasoning_tokens
        self._count(self._uncached_tokens + read + written, output, read, reasoning, written)

    def _start(self, index: int, fields: dict[str, Any]) -> None:
        # Always open a new block, since some servers give every block the same index.
        self._blocks.append(_Block(fields))
        self._by_index[index] = self._blocks[-1]
        if fields.get("type") == "text":
            self._grow(0)
            self._extend(index, {"type": "text_delta", "text": fields.get("text")})
        else:
            self._grow(len(str(fields)))

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        block = self._by_index.get(index)
        if block is None:
            raise ModelError(f"the stream adds to block {index}, which it never started", retryable=True)
        name = _STREAMED_FIELDS.get(str(delta.pop("type", "")))
        if name is None:
            block.fields |= delta
            self._grow(len(str(delta)))
        elif piece := delta.get(name):
            block.pieces.append(arguments_text(piece))
            if name in ("text", "thinking"):
                self._show(block.pieces[-1], reasoning=name == "thinking")
            else:
                self._grow(len(block.pieces[-1]))

    def _reply(self) -> Decoded | None:
        if not (self.done and self._reason):
            return None
        if self._reason == "schema_enforcement_failed":
            raise ModelError("the provider withdrew the reply, which did not fit its schema", retryable=True)
        finish = finish_of(self._reason)
        parts = [part for block in self._blocks if (part := block.part()) is not None]
        if finish == "pause":
            parts.append(Opaque(PROTOCOL, PAUSED))
        elif finish == "refusal" and (why := _explanation(self._details)):
            parts.append(Text(f" ({why})" if any(isinstance(part, Text) for part in parts) else why))
        return tuple(parts), finish


def _explanation(stop_details: Any) -> str:
    details = stop_details if isinstance(stop_details, dict) else {}
    return joined([": ".join(str(details[key]) for key in ("category", "explanation") if details.get(key))])
