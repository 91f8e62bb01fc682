"""The OpenAI Chat Completions protocol, as OpenAI and the servers that imitate it speak it."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from ...actors.errors import ModelError
from ...actors.model import Finish, Image, Message, Opaque, Reply, Report, Request, Text, ToolCall, ToolResult, Usage
from ...topology.values import Json, encode
from .calls import PROTOCOL, CallAssembler, Fragment
from .decoder import Decoder
from .encoding import BLANK, call_name, has_images, images_after_results, overlay, tidy
from .endpoints import Endpoint
from .failures import stream_error

_MISTRAL_MODEL = re.compile(r"[sx]tral", re.IGNORECASE)
_CUT_OFF = frozenset({"length", "max_tokens", "model_length"})
_FAILED = frozenset({"error", "abort", "insufficient_system_resource"})


def request_body(request: Request, endpoint: Endpoint, schema: Json | None) -> dict[str, Any]:
    """The body for one request. `schema`, if given, constrains the answer."""
    body: dict[str, Any] = {
        "model": endpoint.name,
        "messages": _messages(request, endpoint),
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [
            {
                "type": "function",
                "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json},
            }
            for tool in request.tools
        ],
    }
    if schema is not None:
        constraint = {"name": "output", "strict": True, "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": constraint}
    overlay(body, request.params)
    if not body.get("stream"):
        body.pop("stream_options", None)
    # OpenAI's reasoning models refuse the old name, and many other servers know no other.
    if "max_tokens" in body and endpoint.official:
        body.setdefault("max_completion_tokens", body.pop("max_tokens"))
    return body


def _messages(request: Request, endpoint: Endpoint) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    if request.instruction.strip():
        sent.append({"role": "system", "content": request.instruction})
    # A tool message can hold only text.
    for message in tidy(images_after_results(request.messages)):
        if message.role == "assistant":
            sent.append(_assistant(message))
        elif message.role == "tool":
            sent += (_result(part) for part in message.content if isinstance(part, ToolResult))
        else:
            # Mistral's models, wherever they are served, refuse a user message straight after a tool's.
            if sent and sent[-1]["role"] == "tool" and _MISTRAL_MODEL.search(endpoint.name):
                sent.append({"role": "assistant", "content": BLANK})
            sent.append(_user(message))
    # DeepSeek and Kimi, once they reason, demand the field on every message of theirs.
    if any("reasoning_content" in message for message in sent):
        for item in sent:
            if item["role"] == "assistant":
                item.setdefault("reasoning_content", "")
    return sent


def _user(message: Message) -> dict[str, Any]:
    # Some servers for text alone take no list of parts.
    if not has_images(message.content):
        return {"role": "user", "content": message.text}
    parts: list[dict[str, Any]] = []
    for part in message.content:
        if isinstance(part, Text):
            parts.append({"type": "text", "text": part.text})
        elif isinstance(part, Image):
            url = part.url or f"data:{part.media_type};base64,{part.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"role": "user", "content": parts}


def _assistant(message: Message) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": "assistant", "content": message.text or None}
    for part in message.content:
        if isinstance(part, Opaque):
            sent |= _own_fields(part)
        elif isinstance(part, ToolCall):
            function = {"name": call_name(part.name), "arguments": part.arguments or "{}"}
            call = {"id": part.id, "type": "function", "function": function, **_own_fields(part.opaque)}
            sent.setdefault("tool_calls", []).append(call)
    return sent


def _own_fields(part: Opaque | None) -> dict[str, Any]:
    return part.data if part is not None and part.protocol == PROTOCOL else {}


def _result(result: ToolResult) -> dict[str, Any]:
    text = result.text or BLANK
    # The protocol has no flag for a failed call, so the text has to say it.
    if result.is_error and not text.lower().startswith("error"):
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": result.id, "content": text}


class _ContentPart(Struct, gc=False):
    text: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[Fragment] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class ChatDecoder(Decoder):
    """A reply is whole once it has a finish reason. `[DONE]` proves nothing: gateways send it after a failure too."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._details: list[dict[str, Any]] = []
        self._calls = CallAssembler()
        self._refused = False
        self._reason = ""

    def _read_event(self, data: bytes) -> None:
        if data.startswith(b"[DONE]"):
            self.done = True
        elif choice := self._choice(data):
            self._add(choice.delta)
            self._reason = self._reason if self._reason in _CUT_OFF else (choice.finish_reason or self._reason).lower()
            self._check_reason()

    def _read_body(self, body: bytes) -> bool:
        choice = self._choice(body)
        if choice is None or choice.message is None:
            return False
        for index, call in enumerate(choice.message.tool_calls or ()):
            call.index = index
        self._add(choice.message)
        self._reason = (choice.finish_reason or "stop").lower()
        self._check_reason()
        return True

    def _choice(self, data: bytes) -> _Choice | None:
        """Count a chunk's usage, raise its error, and give its first choice."""
        chunk = _decode_chunk(data)
        if usage := chunk.usage:
            read = usage.prompt_tokens or 0
            # Some providers count reasoning in the total alone.
            self._count(Usage(read, max(usage.completion_tokens or 0, (usage.total_tokens or 0) - read)))
        if chunk.error:
            raise stream_error(data)
        for choice in chunk.choices or ():
            if choice.error:
                raise stream_error(msgspec.json.encode(choice.error))
            if not choice.index:
                return choice
        return None

    def _check_reason(self) -> None:
        if self._reason in _FAILED or "malformed_function_call" in self._reason:
            raise ModelError(f"the reply broke off with the finish reason {self._reason!r}", retryable=True)

    def _add(self, delta: _Delta | None) -> None:
        if delta is None:
            return
        text = delta.content
        if isinstance(text, list):
            text = "".join(part.text or "" for part in text)
        if delta.refusal:
            self._refused = True
            text = (text or "") + delta.refusal
        if text:
            self._text.append(text)
            self._report(text)
        if delta.reasoning_content is not None:
            self._reasoning.append(delta.reasoning_content)
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        for fragment in delta.tool_calls or ():
            self._calls.add(fragment)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """A signature covers a block's whole text, so the block's pieces must go back as one item."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
        same_block = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key is None or not same_block or (last.get("signature") and detail.get(key)):
            self._details.append(detail)
            return
        text = f"{last.get(key) or ''}{detail.get(key) or ''}"
        last |= {name: value for name, value in detail.items() if value or name not in last}
        last[key] = text

    def _reply(self) -> Reply | None:
        if not self._reason:
            return None
        reasoning: dict[str, Any] = {}
        if self._reasoning:
            reasoning["reasoning_content"] = "".join(self._reasoning)
        if self._details:
            reasoning["reasoning_details"] = self._details
        content: list[Text | Opaque | ToolCall] = [Opaque(PROTOCOL, encode(reasoning))] if reasoning else []
        if self._text:
            content.append(Text("".join(self._text)))
        finish: Finish = "stop"
        if self._refused or self._reason.startswith("content_filter"):
            finish = "refusal"
        elif self._reason in _CUT_OFF:
            finish = "length"
        return Reply((*content, *self._calls.calls()), finish, self._usage)
