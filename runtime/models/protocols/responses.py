"""The OpenAI Responses protocol. The server stores nothing: each request carries the whole conversation."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ....actors.errors import ModelError
from ....actors.ports.model import Document, Image, Message, Opaque, Part, Report, Request, Text, ToolCall, ToolResult
from ....topology.values import Json
from ..endpoints import Endpoint
from ..failures import stream_error
from ..quirks import CHAT_ONLY_PARAMS, MIN_OUTPUT_TOKENS, Fix
from .decoder import Decoded, Decoder, TokenDetails, finish_of, require_size, tool_call
from .encoding import PAUSED, call_name, data_url, file_name, has_media, normalize, overlay, result_text, sendable
from .schemas import tool_fields
from .surrogates import encode_joined, joined

PROTOCOL = "responses"

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_NESTED_PARAMS = {
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
    "response_format": ("text", "format"),
}
_CLIENT_CALLS = frozenset(
    {"apply_patch_call", "computer_call", "custom_tool_call", "local_shell_call", "mcp_approval_request", "shell_call"}
)
"""Types of item that the client would have to answer, unless the same reply holds their output."""


def supports(params: dict[str, Any]) -> bool:
    """Whether Responses has an equivalent for each of these Chat Completions params."""
    if any(params.get(key) not in (None, neutral) for key, neutral in CHAT_ONLY_PARAMS.items()):
        return False
    return not any(type(limit := params.get(key)) is int and limit < MIN_OUTPUT_TOKENS for key in _TOKEN_LIMITS)


def request_body(request: Request, endpoint: Endpoint, schema: Json | None, fixes: frozenset[Fix]) -> dict[str, Any]:
    """The body for one request. `schema`, if given, constrains the answer."""
    params = _translated(request.params)
    body: dict[str, Any] = {
        "model": endpoint.name,
        "input": [item for message in normalize(request.messages, PROTOCOL) for item in _items(message, fixes)],
        "stream": True,
        "store": False,
        # By default the server makes a tool strict, which makes its optional parameters required.
        "tools": [{"type": "function", **tool_fields(tool, fixes), "strict": False} for tool in request.tools],
    }
    if request.instruction.strip():
        _add_instruction(body, request, params)
    if Fix.NO_INCLUDE not in fixes and isinstance(given := params.get("include", []), list):
        params["include"] = list(dict.fromkeys([*map(str, given), "reasoning.encrypted_content"]))
    if isinstance(given := params.get("text", {}), dict):
        constraint = {"format": {"type": "json_schema", "name": "output", "strict": True, "schema": schema}}
        params["text"] = overlay({} if schema is None else constraint, given) or None
    return overlay(body, params)


def _add_instruction(body: dict[str, Any], request: Request, params: dict[str, Any]) -> None:
    part: dict[str, Any] = {"type": "input_text", "text": request.instruction}
    match params:
        case _ if request.cache != "none":
            # The server's default cache breakpoint is at the request's end, so another prompt could not share the
            # entry.
            part["prompt_cache_breakpoint"] = {"mode": "explicit"}
        case {"text": {"format": {"type": "json_object"}}}:
            pass  # JSON mode requires the word "JSON" in `input`, and does not look in `instructions`.
        case _:
            body["instructions"] = request.instruction
            return
    body["input"].insert(0, {"type": "message", "role": "developer", "content": [part]})


def _translated(params: dict[str, Any]) -> dict[str, Any]:
    """Translate Chat Completions params to this protocol's names. Unknown params pass through unchanged."""
    for key, neutral in CHAT_ONLY_PARAMS.items():
        if params.get(key) == neutral:
            params.pop(key, None)
    for key in reversed(_TOKEN_LIMITS):
        if (limit := params.pop(key, None)) is not None:
            params.setdefault("max_output_tokens", limit)
    for key, (outer, inner) in _NESTED_PARAMS.items():
        if key in params and isinstance(group := params.get(outer, {}), dict):
            value = _flat(params.pop(key))
            if value is not None or key == "response_format":
                params[outer] = {inner: value, **group}
    if isinstance(options := params.get("stream_options"), dict):
        options.pop("include_usage", None)
        params["stream_options"] = options or None
    if isinstance(tools := params.get("tools", []), list):
        search = params.pop("web_search_options", None)
        if isinstance(search, dict):
            tools.append({"type": "web_search", **{key: _flat(value) for key, value in search.items()}})
        if tools:
            params["tools"] = list(map(_flat, tools))
    if isinstance(choice := _flat(params.get("tool_choice")), dict):
        inner_tools = {"tools": list(map(_flat, choice["tools"]))} if isinstance(choice.get("tools"), list) else {}
        params["tool_choice"] = choice | inner_tools
    return params


def _flat(value: Any) -> Any:
    """Flatten Chat Completions' `{"type": "x", "x": {...}}` to this protocol's `{"type": "x", ...}`."""
    match value:
        case {"type": str(kind)} if isinstance(value.get(kind), dict):
            return {key: each for key, each in value.items() if key != kind} | value[kind]
    return value


def _items(message: Message, fixes: frozenset[Fix]) -> Iterator[dict[str, Any]]:
    if message.role == "user":
        yield {"type": "message", "role": "user", "content": _content(message.content)}
    elif message.role == "assistant":
        yield from _assistant_items(message.content, fixes)
    else:
        for result in message.content:
            if isinstance(result, ToolResult):
                yield {"type": "function_call_output", "call_id": result.id, "output": _output(result)}


def _output(result: ToolResult) -> str | list[dict[str, Any]]:
    if not has_media(result.content):
        return result_text(result)
    return _content(sendable((Text("Error: "), *result.content) if result.is_error else result.content))


def _content(content: Sequence[Part]) -> str | list[dict[str, Any]]:
    if not has_media(content):
        return "".join(part.text for part in content if isinstance(part, Text))
    parts: list[dict[str, Any]] = []
    for part in content:
        match part:
            case Text():
                parts.append({"type": "input_text", "text": part.text})
            case Image():
                parts.append({"type": "input_image", "image_url": part.url or data_url(part), "detail": "auto"})
            case Document(url=url) if url:
                parts.append({"type": "input_file", "file_url": url})
            case Document():
                parts.append({"type": "input_file", "filename": file_name(part), "file_data": data_url(part)})
    return parts


def _assistant_items(content: Iterable[Part], fixes: frozenset[Fix]) -> list[dict[str, Any]]:
    """Encode an assistant message. Item ids are left out, or the server would require the reasoning before each."""
    items: list[dict[str, Any]] = []
    phase: dict[str, Any] = {}
    for part in content:
        match part:
            case Text(text) if text.strip():
                items.append({"type": "message", "role": "assistant", "content": text, **phase})
                phase = {}
            case ToolCall():
                call = {"call_id": part.id, "name": call_name(part.name), "arguments": part.arguments or "{}"}
                items.append({"type": "function_call", **call})
            case Opaque() if part.protocol == PROTOCOL and part.data_json != PAUSED:
                item = part.data
                if item.get("type") == "phase":
                    phase = {"phase": item["phase"]}
                elif item.get("type") == "reasoning":
                    # Skip reasoning that has no content: the server would look it up by id, but stores nothing.
                    items += [item] * bool(item.get("encrypted_content") or item.get("content"))
                elif item.get("type") == "message" or Fix.NO_HOSTED_CALLS not in fixes:
                    items.append(item)
    while items and items[-1].get("type") == "reasoning":  # The server rejects reasoning that no item follows.
        items.pop()
    return items


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: _Usage | None = None
    incomplete_details: dict[str, Any] | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    error: Any = None


_EVENT, _RESPONSE = msgspec.json.Decoder(_Event), msgspec.json.Decoder(_Response)


class ResponsesDecoder(Decoder):
    """Decodes Responses. A reply is complete once the response has completed, or has said why it is incomplete.

    Deltas are only for display. The reply is built from the finished items, since only those have all their reasoning.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._items: list[dict[str, Any]] = []
        self._item_bytes = self._calls_begun = 0
        self._open_text: list[str] = []
        """The text of the unfinished message. It is kept in case the token limit cuts that message off."""

    def _read_event(self, data: bytes) -> None:
        if data.startswith(b"[DONE]"):  # Gateways send this even after a failure, so it means nothing.
            return
        event = self._decode(_EVENT, data)
        if event.error or event.type == "error":
            raise stream_error(data)
        match event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta" if isinstance(event.delta, str):
                self._open_text.append(event.delta)
                self._show(event.delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta" if isinstance(event.delta, str):
                self._show(event.delta, reasoning=True)
            case "reasoning_summary_part.done":
                self._show("\n\n", reasoning=True)
            case "output_item.done" if event.item:
                self._item_bytes += len(data)
                require_size(self._item_bytes)
                self._items.append(event.item)
                if _text_of(event.item):
                    self._open_text.clear()
                self._grow(0)
            case "output_item.added" if event.item and event.item.get("type") == "function_call":
                self._calls_begun += 1
            case "completed" | "incomplete" | "failed" as status if event.response:
                self._end(event.response, status)
            case _ if event.delta:
                self._grow(len(str(event.delta)))

    def _read_body(self, body: bytes) -> bool:
        response = self._decode(_RESPONSE, body)
        if response.output is None and not response.error:
            return False
        self._end(response, "completed")
        for item in self._items:
            self._show(_text_of(item))
        return True

    def _end(self, response: _Response, status: str) -> None:
        if usage := response.usage:
            input, output = usage.input_tokens_details or TokenDetails(), usage.output_tokens_details or TokenDetails()
            details = (input.cached_tokens, output.reasoning_tokens, input.cache_write_tokens)
            self._count(usage.input_tokens or 0, usage.output_tokens or 0, *details)
        status = response.status or status
        if response.error or status == "failed":
            raise stream_error(bytes(encode_joined({"error": response.error or "the response failed"})))
        if status == "incomplete":
            self._reason = str((response.incomplete_details or {}).get("reason") or "max_output_tokens")
        if status != "completed" and (not self._reason or finish_of(self._reason) == "stop"):
            raise ModelError(f"the response did not complete: {self._reason or status}")
        self._reason = self._reason or "stop"
        if len(response.output or ()) > len(self._items):
            self._items, self._open_text = response.output or [], []
        calls = sum(item.get("type") == "function_call" for item in self._items)
        if status == "completed" and calls < self._calls_begun:
            raise ModelError("the response ended in the middle of a tool call", retryable=True)
        self.done = True

    def _reply(self) -> Decoded | None:
        if not self.done:
            return None
        self._refuse_client_calls()
        phases = {str(item.get("phase")) for item in self._items if _text_of(item)}
        parts = [part for item in self._items for part in _parts(item, answered=phases != {"commentary"})]
        if self._open_text:
            parts.append(Text(joined(self._open_text)))
        finish = finish_of(self._reason)
        if any(part.get("refusal") for item in self._items for part in _message_parts(item)):
            finish = "refusal"
        elif finish == "stop" and phases == {"commentary"} and not any(isinstance(part, ToolCall) for part in parts):
            finish = "pause"  # The model has only said what it is about to do, so it must be asked to continue.
            parts.append(Opaque(PROTOCOL, PAUSED))
        return tuple(parts), finish

    def _refuse_client_calls(self) -> None:
        answered = {str(item.get("call_id")) for item in self._items if str(item.get("type")).endswith("_output")}
        for item in self._items:
            if str(item.get("type")) in _CLIENT_CALLS and str(item.get("call_id")) not in answered:
                raise ModelError(
                    f"the reply holds a {item['type']}, which tellask cannot answer; "
                    "the `tools` in params must be ones that the provider runs without asking"
                )


def _parts(item: dict[str, Any], *, answered: bool) -> Iterator[Text | Opaque | ToolCall]:
    match item:
        case {"type": "function_call"}:
            yield tool_call(item.get("name"), item.get("arguments"), item.get("call_id"))
        case {"type": "message", "phase": "commentary"} if answered:
            # Commentary is sent back to the model in later requests, but is not part of the answer.
            remark = {"type": "message", "role": "assistant", "content": _text_of(item), "phase": "commentary"}
            yield Opaque(PROTOCOL, encode_joined(remark))
        case {"type": "message"}:
            if text := _text_of(item):
                if item.get("phase"):
                    yield Opaque(PROTOCOL, encode_joined({"type": "phase", "phase": item["phase"]}))
                yield Text(text)
        case _:
            yield Opaque(PROTOCOL, encode_joined({key: value for key, value in item.items() if value is not None}))


def _message_parts(item: dict[str, Any]) -> list[dict[str, Any]]:
    match item:
        case {"type": "message", "content": list(parts)}:
            return [part for part in parts if isinstance(part, dict)]
    return []


def _text_of(item: dict[str, Any]) -> str:
    return joined(str(part.get("text") or part.get("refusal") or "") for part in _message_parts(item))
