"""The Anthropic Messages protocol."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from ...actors.errors import ModelError
from ...actors.model import Finish, Image, Opaque, Part, Reply, Report, Request, Text, ToolCall, ToolResult, Usage
from ...topology.values import Json, encode
from .decoder import Decoder
from .encoding import BLANK, call_name, has_images, images_after_results, overlay, sendable, tidy
from .endpoints import Endpoint
from .failures import stream_error

PROTOCOL = "anthropic"

_DEFAULT_MAX_TOKENS = 8192
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


def request_body(request: Request, endpoint: Endpoint, schema: Json | None) -> dict[str, Any]:
    """The body for one request. `schema`, if given, constrains the answer."""
    params = request.params
    body: dict[str, Any] = {
        "model": endpoint.name,
        "max_tokens": _DEFAULT_MAX_TOKENS,
        "messages": _messages(request),
        "stream": True,
        "tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters_json}
            for tool in request.tools
        ],
    }
    if request.instruction.strip():
        body["system"] = request.instruction
    match params:
        case {"thinking": {"budget_tokens": int(budget)}}:  # it counts toward max_tokens, and must be less
            body["max_tokens"] += budget
    # The constraint shares its key with other settings, such as `effort`.
    if isinstance(given := params.get("output_config", {}), dict):
        config = overlay({} if schema is None else {"format": {"type": "json_schema", "schema": schema}}, given)
        params["output_config"] = config or None
    overlay(body, params)

    # A history with calls is refused unless tools are defined, so name those that it used, and forbid them.
    if "tools" not in body and (used := {call_name(call.name) for each in request.messages for call in each.calls}):
        body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in sorted(used)]
        body["tool_choice"] = {"type": "none"}
    return body


def _messages(request: Request) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    # A result that is an error can hold only text.
    for message in tidy(images_after_results(request.messages, errors_only=True)):
        role = "assistant" if message.role == "assistant" else "user"
        if sent and sent[-1]["role"] == role:
            sent[-1]["content"] += _blocks(message.content)
        else:
            sent.append({"role": role, "content": _blocks(message.content)})
    return sent


def _blocks(content: Iterable[Part]) -> list[Any]:
    blocks: list[Any] = []
    for part in content:
        match part:
            case Text(text) if text.strip():
                blocks.append({"type": "text", "text": text})
            case Image(url=url) if url:
                blocks.append({"type": "image", "source": {"type": "url", "url": url}})
            case Image(media_type, data):
                blocks.append({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}})
            case Opaque() if part.protocol == PROTOCOL:
                blocks.append(part.data_json)
            case ToolCall():
                arguments = Json(part.arguments or "{}")
                blocks.append({"type": "tool_use", "id": part.id, "name": call_name(part.name), "input": arguments})
            case ToolResult():
                text = part.text if part.text.strip() else BLANK
                result = _blocks(sendable(part.content)) if has_images(part.content) else text
                blocks.append({"type": "tool_result", "tool_use_id": part.id, "content": result})
                if part.is_error:
                    blocks[-1]["is_error"] = True
    return blocks


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None


class _Message(Struct, gc=False):
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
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


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_message = msgspec.json.Decoder(_Message).decode
# The deltas that add to a field. Any other sets its fields outright, as a signature's does.
_STREAMED_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


@dataclass(slots=True)
class _Block:
    fields: dict[str, Any]
    pieces: list[str] = field(default_factory=list)

    def part(self) -> Text | Opaque | ToolCall | None:
        fields, streamed = self.fields, "".join(self.pieces)
        match fields.get("type"):
            case "text":
                return Text(streamed) if streamed else None
            case "tool_use":
                if not fields.get("name"):
                    raise ModelError("the reply holds a tool call that has no name", retryable=True)
                # A stream opens each call with an empty object, which says nothing of its arguments.
                if not streamed and (given := fields.get("input")):
                    streamed = given if isinstance(given, str) else bytes(encode(given)).decode()
                return ToolCall(str(fields["name"]), streamed, str(fields.get("id") or ""))
            case "thinking":
                fields["thinking"] = f"{fields.get('thinking') or ''}{streamed}"
            case _ if streamed:  # a call to one of the provider's own tools
                try:
                    fields["input"] = msgspec.json.decode(streamed)
                except msgspec.DecodeError:
                    return None
        return Opaque(PROTOCOL, encode(fields))


class MessagesDecoder(Decoder):
    """A reply is whole once it has a stop reason and `message_stop` has come."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._counts: dict[str, int] = {}
        self._reason = ""

    def _read_event(self, data: bytes) -> None:
        event = _decode_event(data)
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
            case "message_stop":
                self.done = True

    def _read_body(self, body: bytes) -> bool:
        message = _decode_message(body)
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
        self._reason = message.stop_reason or ""

    def _take_usage(self, usage: _Usage | None) -> None:
        """Each count is the total so far, and one that is left out stands."""
        if usage is not None:
            self._counts |= {name: count for name, count in msgspec.structs.asdict(usage).items() if count}
            written = self._counts.get("output_tokens", 0)
            self._count(Usage(sum(self._counts.values()) - written, written))

    def _start(self, index: int, fields: dict[str, Any]) -> None:
        # A start always opens a new block, even from a server that gives them all one index.
        self._blocks.append(_Block(fields))
        self._by_index[index] = self._blocks[-1]
        if fields.get("type") == "text":
            self._extend(index, {"type": "text_delta", "text": fields.get("text")})

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        block = self._by_index.get(index)
        if block is None:
            raise ModelError(f"the stream adds to block {index}, which it never started", retryable=True)
        name = _STREAMED_FIELDS.get(str(delta.pop("type", "")))
        if name is None:
            block.fields |= delta
        elif piece := delta.get(name):
            block.pieces.append(piece if isinstance(piece, str) else bytes(encode(piece)).decode())
            if name == "text":
                self._report(block.pieces[-1])

    def _reply(self) -> Reply | None:
        if not (self.done and self._reason):
            return None
        if self._reason == "schema_enforcement_failed":
            raise ModelError("the provider withdrew the reply, which did not fit its schema", retryable=True)
        parts = tuple(part for block in self._blocks if (part := block.part()) is not None)
        return Reply(parts, _FINISHES.get(self._reason, "stop"), self._usage)
