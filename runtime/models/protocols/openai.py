"""The OpenAI Chat Completions protocol, as OpenAI and the servers that imitate it speak it."""

from typing import Any

import msgspec
from msgspec import Struct

from ....actors.ports.model import Document, Image, Message, Opaque, Report, Request, Text, ToolCall, ToolResult
from ....topology.values import Json
from .. import quirks
from ..endpoints import Endpoint
from ..failures import stream_error
from ..quirks import Fix
from .calls import PROTOCOL, CallAssembler, Fragment
from .decoder import Decoded, Decoder, TokenDetails, finish_of
from .encoding import (
    BLANK,
    call_name,
    data_url,
    describe_file,
    file_name,
    has_media,
    media_after_results,
    normalize,
    overlay,
    result_text,
)
from .schemas import tool_fields
from .surrogates import encode_joined, joined

_REFUSED_FIELDS = {
    Fix.NO_REASONING_CONTENT: "reasoning_content",
    Fix.NO_REASONING_DETAILS: "reasoning_details",
    Fix.NO_REASONING_FIELD: "reasoning",
}


def request_body(request: Request, endpoint: Endpoint, schema: Json | None, fixes: frozenset[Fix]) -> dict[str, Any]:
    """The body for one request. `schema`, if given, constrains the answer."""
    messages = _messages(request, endpoint)
    _fix_reasoning([message for message in messages if message["role"] == "assistant"], fixes)
    if request.cache != "none" and quirks.TAKES_CACHE_CONTROL.search(endpoint.name):
        _mark_cache(messages, whole=request.cache == "conversation")
    body: dict[str, Any] = {
        "model": endpoint.name,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": tool_fields(tool, fixes)} for tool in request.tools],
    }
    if schema is not None:
        constraint = {"name": "output", "strict": True, "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": constraint}
    overlay(body, request.params)
    if not body.get("stream"):
        body.pop("stream_options", None)
    # OpenAI's reasoning models reject `max_tokens`, but many other servers know only that name.
    if "max_tokens" in body and (endpoint.official or Fix.NEW_TOKEN_PARAM in fixes):
        body.setdefault("max_completion_tokens", body.pop("max_tokens"))
    return body


def _messages(request: Request, endpoint: Endpoint) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    if request.instruction.strip():
        sent.append({"role": "system", "content": request.instruction})
    # A tool message can hold only text, so its files move to a user message.
    for message in normalize(media_after_results(request.messages), PROTOCOL):
        if message.role == "assistant":
            sent.append(_assistant(message))
        elif message.role == "tool":
            sent += [
                {"role": "tool", "tool_call_id": part.id, "content": result_text(part)}
                for part in message.content
                if type(part) is ToolResult
            ]
        else:
            if sent and sent[-1]["role"] == "tool" and quirks.NO_USER_AFTER_TOOL.search(endpoint.name):
                sent.append({"role": "assistant", "content": BLANK})
            sent.append(_user(message))
    return sent


def _fix_reasoning(replies: list[dict[str, Any]], fixes: frozenset[Fix]) -> None:
    # Once any assistant message has `reasoning_content`, DeepSeek and Kimi require it on all of them.
    if Fix.BLANK_REASONING in fixes or any("reasoning_content" in reply for reply in replies):
        for reply in replies:
            reply["reasoning_content"] = reply.get("reasoning_content") or quirks.NO_REASONING
    for reply in replies if fixes else ():
        for fix in fixes.intersection(_REFUSED_FIELDS):
            reply.pop(_REFUSED_FIELDS[fix], None)
        if Fix.NO_SIGNATURE in fixes and "tool_calls" in reply:  # Gemini signs only a message's first call.
            reply["tool_calls"][0].setdefault("extra_content", quirks.NO_THOUGHT_SIGNATURE)


def _mark_cache(messages: list[dict[str, Any]], *, whole: bool) -> None:
    for message in messages:
        if message["role"] == "system" or (whole and message is messages[-1]):
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            message["content"][-1]["cache_control"] = {"type": "ephemeral"}


def _user(message: Message) -> dict[str, Any]:
    # Send a plain string if possible: some text-only servers reject a list of parts.
    if not has_media(message.content):
        return {"role": "user", "content": message.text}
    parts: list[dict[str, Any]] = []
    for part in message.content:
        match part:
            case Text():
                parts.append({"type": "text", "text": part.text})
            case Image():
                parts.append({"type": "image_url", "image_url": {"url": part.url or data_url(part)}})
            case Document(url=url) if url:  # This protocol cannot send a document by URL.
                parts.append({"type": "text", "text": f"[{describe_file(part)}, not shown]"})
            case Document():
                parts.append({"type": "file", "file": {"filename": file_name(part), "file_data": data_url(part)}})
    return {"role": "user", "content": parts}


def _assistant(message: Message) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": "assistant", "content": message.text or None}
    for part in message.content:
        if type(part) is Opaque:
            sent |= _opaque_fields(part)
        elif type(part) is ToolCall:
            function = {"name": call_name(part.name), "arguments": part.arguments or "{}"}
            call = {"id": part.id, "type": "function", "function": function, **_opaque_fields(part.opaque)}
            sent.setdefault("tool_calls", []).append(call)
    if isinstance(sent["content"], list) and message.text:  # Mistral's reasoning made `content` a list.
        sent["content"].append({"type": "text", "text": message.text})
    return sent


def _opaque_fields(part: Opaque | None) -> dict[str, Any]:
    return part.data if part is not None and part.protocol == PROTOCOL else {}


class _ContentPart(Struct, gc=False):
    text: str | None = None
    thinking: "list[_ContentPart] | str | None" = None
    signature: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning: Any = None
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
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None  # Kimi


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)
_DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatDecoder(Decoder):
    """Decodes Chat Completions. Only a finish reason completes a reply: gateways send `[DONE]` after failures too."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._text: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        """Pieces of reasoning, keyed by the field they arrived in. Later requests return them in the same field."""
        self._details: list[tuple[dict[str, Any], list[str]]] = []
        self._thinking: list[tuple[dict[str, Any], list[str]]] = []
        """`_details` (OpenRouter) and `_thinking` (Mistral) list reasoning blocks as (other fields, text pieces)."""
        self._calls = CallAssembler()
        self._refused = False

    def _read_event(self, data: bytes) -> None:
        if data[:6] == b"[DONE]":
            self.done = True
        elif choice := self._choice(data):
            if choice.delta is not None:
                self._add(choice.delta)
            if choice.finish_reason:
                self._end(choice.finish_reason)

    def _read_body(self, body: bytes) -> bool:
        choice = self._choice(body)
        if choice is None or choice.message is None:
            return False
        for index, call in enumerate(choice.message.tool_calls or ()):
            call.index = index
        self._add(choice.message)
        self._end(choice.finish_reason or "stop")
        return True

    def _choice(self, data: bytes) -> _Choice | None:
        """Decode a chunk and return its first choice. Also records its token counts, and raises if it is an error."""
        chunk = self._decode(_CHUNK, data)
        if chunk.usage:
            self._take_usage(chunk.usage)
        if chunk.error:
            raise stream_error(data)
        for choice in chunk.choices or ():
            if choice.error:
                raise stream_error(bytes(encode_joined(choice.error)))
            if not choice.index:
                return choice
        return None

    def _take_usage(self, usage: _Usage) -> None:
        input, output = usage.prompt_tokens or 0, usage.completion_tokens or 0
        prompt = usage.prompt_tokens_details or TokenDetails()
        completion = usage.completion_tokens_details or TokenDetails()
        # Some providers count reasoning tokens only in the total.
        unlisted = max(0, (usage.total_tokens or 0) - input - output)
        cached = prompt.cached_tokens or usage.prompt_cache_hit_tokens or usage.cached_tokens
        reasoning = completion.reasoning_tokens or (unlisted if output else 0)
        self._count(input, output + unlisted, cached, reasoning, prompt.cache_write_tokens)

    def _end(self, reason: str) -> None:
        """Record the finish reason, and raise if it is a failure. A `stop` never replaces a more specific reason."""
        if not self._reason or self._reason in quirks.STOP_REASONS:
            self._reason = reason.lower()
        if self._reason not in quirks.FULL_CONTEXT_REASONS:  # An overflow is billed: await its usage, and raise later.
            finish_of(self._reason)

    def _add(self, delta: _Delta) -> None:
        if delta.reasoning_content is not None or delta.reasoning or delta.reasoning_details:
            self._add_reasoning(delta)
        text = delta.content
        if isinstance(text, list):
            for part in text:
                if part.thinking or part.signature:
                    self._add_thinking(part)
            text = "".join(part.text or "" for part in text)
        if delta.refusal:
            self._refused = True
            text = (text or "") + delta.refusal
        if text:
            self._text.append(text)
            self._show(text)
        if delta.tool_calls:
            for fragment in delta.tool_calls:
                self._grow(self._calls.add(fragment))

    def _add_reasoning(self, delta: _Delta) -> None:
        """Collect reasoning from every field, but report it from only one: some servers send the same text in two."""
        fields = {"reasoning_content": delta.reasoning_content, "reasoning": delta.reasoning}
        pieces = {name: piece for name, piece in fields.items() if isinstance(piece, str)}
        for name, piece in pieces.items():
            self._reasoning.setdefault(name, []).extend([piece] * bool(piece))
        details = "".join([self._add_detail(detail) for detail in delta.reasoning_details or ()])
        self._show(next(filter(None, pieces.values()), details), reasoning=True)

    def _add_detail(self, detail: dict[str, Any]) -> str:
        """Merge a piece into its block. A signature covers the whole text, so the block must be sent back whole."""
        last = self._details[-1][0] if self._details else {}
        key = _DETAIL_TEXTS.get(str(detail.get("type")))
        piece = str(detail.get(key) or "") if key else ""
        same_block = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key is None or not same_block or (last.get("signature") and piece):
            self._details.append((detail, []))
            self._grow(len(str(detail)))
        else:
            last |= {name: value for name, value in detail.items() if value or name not in last}
        self._details[-1][1].extend([piece] * bool(piece))
        return piece

    def _add_thinking(self, part: _ContentPart) -> None:
        inner = part.thinking or ""
        piece = inner if isinstance(inner, str) else "".join(each.text or "" for each in inner)
        if not self._thinking or (piece and "signature" in self._thinking[-1][0]):
            self._thinking.append(({"type": "thinking"}, []))
        fields, pieces = self._thinking[-1]
        pieces.extend([piece] * bool(piece))
        self._show(piece, reasoning=True)
        if part.signature:
            fields["signature"] = part.signature
            self._grow(len(part.signature))

    def _reply(self) -> Decoded | None:
        if not self._reason:
            return None
        finish = finish_of(self._reason)
        reasoning = self._reasoning_fields()
        content: list[Text | Opaque | ToolCall] = [Opaque(PROTOCOL, encode_joined(reasoning))] if reasoning else []
        if self._text:
            content.append(Text(joined(self._text)))
        return (*content, *self._calls.calls()), "refusal" if self._refused else finish

    def _reasoning_fields(self) -> dict[str, Any]:
        found: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            found.pop("reasoning", None)  # OpenRouter's `reasoning` only repeats the text of the details.
            found["reasoning_details"] = [
                fields | {_DETAIL_TEXTS[fields["type"]]: "".join(pieces)} if pieces else fields
                for fields, pieces in self._details
            ]
        if self._thinking:
            found["content"] = [
                fields | {"thinking": [{"type": "text", "text": "".join(pieces)}]} for fields, pieces in self._thinking
            ]
        return found
