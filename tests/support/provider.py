"""A mock provider: a real HTTP server on loopback that speaks Chat Completions, Responses and Messages.

    def respond(request):
        return "It is 3." if request.results else Answer(calls=[Call("add", {"a": 1, "b": 2})])

    with Provider(respond) as provider:
        spec = provider.spec("anthropic")

Like a real provider, it answers 400 to a conversation that is not well formed, before the test's function sees it.
"""

import asyncio
import base64
import json
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from aiohttp import web

from tellask.topology.specs import ModelSpec

PROTOCOLS = ("openai", "responses", "anthropic")
"""`openai` stands for Chat Completions."""
SIGNATURE = "c2lnbmVk+/=="
IMAGE_MAGIC = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8", "image/webp": b"RIFF"}
NOT_IN_RESPONSES = {
    *("frequency_penalty", "logit_bias", "logprobs", "max_completion_tokens", "max_tokens", "messages", "n"),
    *("presence_penalty", "reasoning_effort", "response_format", "seed", "stop", "verbosity", "web_search_options"),
}


@dataclass
class Received:
    """One request. `body` is as it came; the properties read it alike for all protocols."""

    number: int
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    time: float = field(default_factory=time.monotonic)

    @property
    def protocol(self) -> str:
        route = self.path.partition("?")[0].rpartition("/")[2]
        return {"messages": "anthropic", "responses": "responses"}.get(route, "openai")

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The items of Responses are given as Chat Completions has them."""
        return _as_chat(self.body) if self.protocol == "responses" else self.body["messages"]

    @property
    def instruction(self) -> str:
        given = [{"role": "system", "content": self.body.get("system")}, *self.messages]
        return "".join(block["text"] for m in given if m["role"] == "system" for block in _blocks(m))

    @property
    def prompt(self) -> str:
        """The last text from the user."""
        return [b["text"] for m in self.messages if m["role"] == "user" for b in _blocks(m) if b["type"] == "text"][-1]

    @property
    def tools(self) -> list[str]:
        return [tool.get("function", tool).get("name", tool.get("type")) for tool in self.body.get("tools", ())]

    @property
    def calls(self) -> list[tuple[str, Any]]:
        """The name and arguments of each tool call in the conversation."""
        return [(b["name"], b["input"]) for m in self.messages for b in _blocks(m) if b["type"] == "tool_use"]

    @property
    def results(self) -> list[str]:
        """The text of each tool result in the conversation."""
        results = [b for m in self.messages for b in _blocks(m) if b["type"] == "tool_result"]
        return ["".join(part.get("text", "") for part in _parts(result)) for result in results]

    @property
    def images(self) -> list[bytes | str]:
        """The content or the address of each image in the conversation, those in tool results included."""
        return self._files("image", "image_url")

    @property
    def documents(self) -> list[bytes | str]:
        return self._files("document", "file")

    def _files(self, *kinds: str) -> list[bytes | str]:
        blocks = [b for m in self.messages for b in _blocks(m)]
        parts = [part for b in blocks for part in (_parts(b) if b["type"] == "tool_result" else [b])]
        sources = [_source(part) for part in parts if part["type"] in kinds]
        return [source["url"] if source["type"] == "url" else base64.b64decode(source["data"]) for source in sources]


@dataclass
class Call:
    """A tool call. Arguments that are a string are sent as they are, valid or not."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass
class Answer:
    """A well-formed stream in the request's protocol. `finish` is stop, length, refusal or a provider's own word."""

    text: str = ""
    _: KW_ONLY
    calls: Sequence[Call] = ()
    thinking: str = ""
    finish: str | None = None
    input_tokens: int = 10
    output_tokens: int = 5
    cached_tokens: int = 0
    """How many of `input_tokens` came from the cache."""
    written_tokens: int = 0
    """How many went into it."""
    reasoning_tokens: int = 0
    signature: str = SIGNATURE
    piece: int = 8
    """How many characters each delta holds."""

    def chunks(self, protocol: str) -> list[bytes]:
        """One for each event."""
        events = {"anthropic": _messages_events, "responses": _responses_events, "openai": _chat_events}[protocol]
        return [event(data) for data in events(self)]

    def pieces(self, text: str) -> list[str]:
        return [text[start : start + self.piece] for start in range(0, len(text), self.piece)]


@dataclass
class Raw:
    """A 200 whose body is these chunks. Bytes go as they are, and anything else as the data of one event."""

    items: Sequence[Any]
    content_type: str = "text/event-stream"

    def chunks(self, protocol: str) -> list[bytes]:
        return [item if isinstance(item, bytes) else event(item) for item in self.items]


@dataclass
class Status:
    """An error, in the shape that all protocols share, unless `body` gives another."""

    code: int
    message: str = "it went wrong"
    _: KW_ONLY
    type: str = "error"
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None


@dataclass
class Broken:
    """Drops the connection after so many chunks, or with no `answer` before any byte."""

    answer: Answer | Raw | None = None
    after: int = 2


class Gate:
    """Any thread may open it, once or more."""

    def __init__(self) -> None:
        self._opened: Future[None] = Future()

    @property
    def is_open(self) -> bool:
        return self._opened.done()

    def open(self) -> None:
        if not self.is_open:
            self._opened.set_result(None)

    async def passed(self) -> None:
        loop, opened = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(opened.set)

        self._opened.add_done_callback(wake)
        await opened.wait()


@dataclass
class Held:
    """Sends so many chunks, and the rest once the gate opens. With `after=None` the status line waits too.

    Only then may `answer` be any response, such as another `Held`.
    """

    answer: "Response"
    gate: Gate = field(default_factory=Gate)
    after: int | None = 1


Response = str | Answer | Raw | Status | Broken | Held


def provider_of(protocol: str) -> str:
    return "openai" if protocol == "responses" else protocol


def model_spec(protocol: str, /, **options: Any) -> ModelSpec:
    chosen = {"protocol": "responses"} if protocol == "responses" else {}
    return ModelSpec(**{"provider": provider_of(protocol), "name": "mock", **chosen, **options})


class Provider:
    """Serves a function of the request, or else the given responses in turn, the last of them for ever.

    The function runs on the server's loop, one request at a time, and must not block. If it raises, the request
    gets a 400 and leaving the `with` block raises the error.
    """

    def __init__(self, *script: Response | Callable[[Received], Response]) -> None:
        self.url = ""
        self.requests: list[Received] = []
        self.rejections: list[str] = []
        """Why each malformed conversation was refused."""
        self.active = 0
        """Requests now open, counting the one that the function is looking at."""
        self.peak = 0
        self.disconnects = 0
        """Requests that the client gave up on."""
        self.connections: set[int] = set()
        """The client port of each connection."""
        self._script = script
        self._errors: list[Exception] = []
        self._changed = threading.Condition()
        self._stop = Gate()
        self._started: Future[str] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="provider", daemon=True)

    def __enter__(self) -> "Provider":
        self._thread.start()
        self.url = self._started.result(timeout=30)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.open()
        self._thread.join(timeout=30)
        if self._errors:
            raise self._errors[0]

    def spec(self, provider: str = "openai", **options: Any) -> ModelSpec:
        """A model at this server."""
        return model_spec(provider, **{"base_url": self.url, **options})

    def wait_until(self, condition: Callable[[], object], timeout: float = 30) -> None:
        """Block until a condition on this server's records is true. From a loop, use `asyncio.to_thread`."""
        with self._changed:
            assert self._changed.wait_for(condition, timeout), "the provider never reached the awaited state"

    async def _serve(self) -> None:
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        self._started.set_result(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await self._stop.passed()
        await runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        try:
            body = json.loads(await http.content.read())
        except ValueError:
            self.rejections.append("the body is not JSON")
            return await _send(Status(400, self.rejections[-1], type="invalid_request_error"), "", http)
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Received(len(self.requests), http.raw_path, headers, body)
        self.connections.add(http.transport.get_extra_info("peername")[1])
        self.active += 1
        self.peak = max(self.peak, self.active)
        self.requests.append(request)
        self._notify()
        try:
            return await _send(self._choose(request), request.protocol, http)
        except (asyncio.CancelledError, ConnectionError):
            self.disconnects += 1
            raise asyncio.CancelledError from None
        finally:
            self.active -= 1
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _choose(self, request: Received) -> Response:
        if not request.path.partition("?")[0].endswith(("/v1/messages", "/chat/completions", "/responses")):
            return Status(404, f"no route for {request.path}", type="not_found_error")
        try:
            if fault := fault_in(request):
                self.rejections.append(fault)
                return Status(400, fault, type="invalid_request_error")
            step = self._script[min(request.number, len(self._script) - 1)]
            return step(request) if callable(step) else step
        except Exception as error:
            self._errors.append(error)
            return Status(400, f"the mock failed: {error!r}")


async def _send(response: Response, protocol: str, http: web.BaseRequest) -> web.StreamResponse:
    while isinstance(response, Held) and response.after is None:
        await response.gate.passed()
        response = response.answer
    if isinstance(response, Status):
        error = {"type": "error", "error": {"type": response.type, "message": response.message}}
        body = json.dumps(error).encode() if response.body is None else response.body
        return web.Response(status=response.code, headers=response.headers, body=body, content_type="application/json")
    if isinstance(response, str):
        response = Answer(response)
    answer, after = (response.answer, response.after) if isinstance(response, Broken | Held) else (response, None)

    stream = web.StreamResponse(headers={"content-type": getattr(answer, "content_type", "text/event-stream")})
    chunks = answer.chunks(protocol) if answer else []
    if answer:
        await stream.prepare(http)
    for chunk in chunks[:after]:
        await stream.write(chunk)
    if isinstance(response, Broken):
        http.transport.close()
    elif isinstance(response, Held):
        await response.gate.passed()
        for chunk in chunks[after:]:
            await stream.write(chunk)
    return stream


def event(data: Any) -> bytes:
    """One server-sent event, named by its `type` if it has one."""
    name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    return f"{name}data: {text}\n\n".encode(errors="backslashreplace")  # Half of a character goes as its escape.


def chat_chunk(finish: str | None = None, **delta: Any) -> dict[str, Any]:
    """One Chat Completions chunk."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock", "choices": [choice]}


def _chat_events(answer: Answer) -> list[Any]:
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
    if answer.thinking:  # as OpenRouter sends it
        parts = [*({"text": piece} for piece in answer.pieces(answer.thinking)), {"signature": answer.signature}]
        deltas += ({"reasoning_details": [{"type": "reasoning.text", "index": 0, **part}]} for part in parts)
    deltas += ({"content": piece} for piece in answer.pieces(answer.text))
    for index, call in enumerate(answer.calls):
        opening = {"id": f"call_{index}", "type": "function", "function": {"name": call.name, "arguments": ""}}
        parts = [opening, *({"function": {"arguments": piece}} for piece in answer.pieces(call.text))]
        deltas += ({"tool_calls": [{"index": index, **part}]} for part in parts)
    finish = answer.finish or ("tool_calls" if answer.calls else "stop")
    usage = {
        "prompt_tokens": answer.input_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": answer.written_tokens},
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
    return [
        *(chat_chunk(**delta) for delta in deltas),
        chat_chunk("content_filter" if finish == "refusal" else finish),
        {**chat_chunk(), "choices": [], "usage": usage},
        "[DONE]",
    ]


def _messages_events(answer: Answer) -> list[Any]:
    def deltas(kind: str, key: str, text: str) -> list[dict[str, str]]:
        return [{"type": kind, key: piece} for piece in answer.pieces(text)]

    blocks = []
    if answer.thinking:
        signature = {"type": "signature_delta", "signature": answer.signature}
        opening = {"type": "thinking", "thinking": "", "signature": ""}
        blocks.append((opening, [*deltas("thinking_delta", "thinking", answer.thinking), signature]))
    if answer.text:
        blocks.append(({"type": "text", "text": ""}, deltas("text_delta", "text", answer.text)))
    for index, call in enumerate(answer.calls):
        opening = {"type": "tool_use", "id": f"call_{index}", "name": call.name, "input": {}}
        blocks.append((opening, deltas("input_json_delta", "partial_json", call.text)))

    usage = {
        "input_tokens": answer.input_tokens - answer.cached_tokens - answer.written_tokens,
        "cache_creation_input_tokens": answer.written_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "output_tokens": min(1, answer.output_tokens),
    }
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage}
    events: list[Any] = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (opening, changes) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += ({"type": "content_block_delta", "index": index, "delta": delta} for delta in changes)
        events.append({"type": "content_block_stop", "index": index})
    finish = answer.finish or ("tool_use" if answer.calls else "stop")
    stop = {"stop_reason": {"stop": "end_turn", "length": "max_tokens"}.get(finish, finish)}
    totals = {
        "output_tokens": answer.output_tokens,
        "output_tokens_details": {"thinking_tokens": answer.reasoning_tokens},
    }
    return [*events, {"type": "message_delta", "delta": stop, "usage": totals}, {"type": "message_stop"}]


def responses_ending(*output: Any, status: str = "completed", **fields: Any) -> dict[str, Any]:
    """The last event of a Responses stream."""
    response = {"id": "resp_1", "object": "response", "model": "mock", "status": status, "output": output, **fields}
    return {"type": f"response.{status}", "response": response}


def _responses_events(answer: Answer) -> list[Any]:
    """Each item opens empty, is streamed, and is given again whole, as is all of the output at the end."""
    events: list[Any] = [responses_ending(status="in_progress") | {"type": "response.created"}]
    output: list[dict[str, Any]] = []

    def add(opening: dict[str, Any], inner: list[dict[str, Any]], **whole: Any) -> None:
        place = {"output_index": len(output)}
        output.append(opening | whole)
        events.append({"type": "response.output_item.added", "item": opening, **place})
        events.extend({"item_id": opening["id"], **place, **each} for each in inner)
        events.append({"type": "response.output_item.done", "item": output[-1], **place})

    def deltas(kind: str, text: str, **place: Any) -> list[dict[str, Any]]:
        return [{"type": f"response.{kind}.delta", "delta": piece, **place} for piece in answer.pieces(text)]

    if answer.thinking:
        inner = deltas("reasoning_summary_text", answer.thinking, summary_index=0)
        summary = [{"type": "summary_text", "text": answer.thinking}]
        add(
            {"type": "reasoning", "id": "rs_1", "summary": []},
            inner,
            summary=summary,
            encrypted_content=answer.signature,
        )
    if answer.text:
        part = {"type": "output_text", "text": "", "annotations": []}
        inner = [{"type": "response.content_part.added", "content_index": 0, "part": part}]
        inner += deltas("output_text", answer.text, content_index=0, logprobs=[])
        opening = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
        add(opening, inner, status="completed", content=[part | {"text": answer.text}])
    for index, call in enumerate(answer.calls):
        opening = {"type": "function_call", "id": f"fc_{index}", "call_id": f"call_{index}", "name": call.name}
        add(opening | {"arguments": ""}, deltas("function_call_arguments", call.text), arguments=call.text)

    usage = {
        "input_tokens": answer.input_tokens,
        "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": answer.written_tokens},
        "output_tokens": answer.output_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.input_tokens + answer.output_tokens,
    }
    reason = {"stop": None, "length": "max_output_tokens", "refusal": "content_filter"}.get(
        answer.finish, answer.finish
    )
    why = {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {}
    events.append(responses_ending(*output, usage=usage, **why))
    return [each | {"sequence_number": number} for number, each in enumerate(events)]


def _as_chat(body: dict[str, Any]) -> list[dict[str, Any]]:
    def content(given: Any) -> Any:
        return given if isinstance(given, str) else list(map(part, given))

    def part(given: dict[str, Any]) -> dict[str, Any]:
        return {
            "input_text": {"type": "text", "text": given.get("text")},
            "input_image": {"type": "image_url", "image_url": {"url": given.get("image_url")}},
            "input_file": {"type": "file", "file": given},
        }[given["type"]]

    messages = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    for item in body["input"]:
        if item["type"] == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content(item["output"])})
        elif item.get("role") in ("user", "developer"):
            messages.append({"role": item["role"].replace("developer", "system"), "content": content(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if item["type"] == "function_call":
                messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": item})
            elif item["type"] == "message":
                messages[-1]["content"] += item["content"]
    return messages


def _blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A message of either protocol as Messages blocks. Arguments that are not JSON become None."""
    content = message.get("content")
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
    blocks = [{"type": "text", "text": content}] if content and isinstance(content, str) else list(content or ())
    for call in message.get("tool_calls", ()):
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": None})
        with suppress(ValueError):
            blocks[-1]["input"] = json.loads(call["function"]["arguments"])
    return blocks


def _parts(result: dict[str, Any]) -> list[dict[str, Any]]:
    content = result["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _source(image: dict[str, Any]) -> dict[str, Any]:
    """An image or a document of any protocol as a Messages source."""
    match image:
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}} | {"file": {"file_url": str(url)}}:
            if inline := re.fullmatch(r"data:([^;]*);base64,(.*)", url, re.DOTALL):
                return {"type": "base64", "media_type": inline[1], "data": inline[2]}
            return {"type": "url", "url": url}
        case {"type": "image" | "document", "source": dict(source)}:
            return source
    return {}


def _fault_in_part(part: dict[str, Any], protocol: str, *, may_be_image: bool) -> str | None:
    if part["type"] == "text":
        return "a text block is blank" if protocol == "anthropic" and not part["text"].strip() else None
    if part["type"] in ("document", "file"):
        return _fault_in_document(part, protocol) if may_be_image else "a document is not allowed here"
    if part["type"] not in ("image", "image_url"):
        return None
    if part["type"] != ("image" if protocol == "anthropic" else "image_url"):
        return f"there is no part of type {part['type']}"
    if not may_be_image:
        return "an image is not allowed here"
    match _source(part):
        case {"type": "url", "url": str(url)}:
            return None if url.lower().startswith(("http://", "https://")) else "an image's URL cannot be fetched"
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            if media_type not in IMAGE_MAGIC:
                return f"{media_type} is not a supported type of image"
            try:
                content = base64.b64decode(data, validate=True)
            except ValueError:
                return "an image's data is not base64"
            return None if content.startswith(IMAGE_MAGIC[media_type]) else f"an image's data is not {media_type}"
    return "an image has no source"


def _fault_in_document(part: dict[str, Any], protocol: str) -> str | None:
    if part["type"] != ("document" if protocol == "anthropic" else "file"):
        return f"there is no part of type {part['type']}"
    match _source(part):
        case {"type": "url"} if protocol != "openai":
            return None
        case {"media_type": "application/pdf", "data": str(data)} if base64.b64decode(data).startswith(b"%PDF"):
            return None if protocol == "anthropic" or part["file"].get("filename") else "a file has no filename"
    return "a document is not a PDF in a form that this protocol has"


def _fault_in_schema(schema: Any, *, root: bool) -> str | None:
    if root and (schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}):
        return "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level"
    if isinstance(schema, dict) and schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
        return "array schema missing items"
    inner = schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    return next(filter(None, (_fault_in_schema(each, root=False) for each in inner)), None)


def _fault_in_responses(body: dict[str, Any]) -> str | None:
    if unknown := sorted(body.keys() & NOT_IN_RESPONSES):
        return f"Unknown parameter: '{unknown[0]}'."
    if "include_usage" in body.get("stream_options", ()):
        return "Unknown parameter: 'stream_options.include_usage'."
    for item, following in zip(body["input"], [*body["input"][1:], {"role": "user"}], strict=True):
        if item["type"] == "reasoning":
            if not (body.get("store", True) or item.get("encrypted_content")):
                return f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false."
            if following.get("role") == "user":
                return f"Item '{item['id']}' of type 'reasoning' was provided without its required following item."
        elif item["type"] in ("message", "function_call") and "id" in item:
            return f"Item '{item['id']}' was provided without its required 'reasoning' item."
    return None


def fault_in(request: Received) -> str | None:
    """Why a real provider would refuse this request, if it would."""
    strict = request.protocol == "anthropic"
    if request.protocol == "responses" and (fault := _fault_in_responses(request.body)):
        return fault
    last = request.messages[-1] if request.messages else {"role": "system"}
    goes_on = request.protocol == "responses" or any(block["type"] == "server_tool_use" for block in _blocks(last))
    if last["role"] == "system" or (last["role"] == "assistant" and not goes_on):
        return "the conversation must end with the user or a tool"
    for tool in request.body.get("tools", ()):
        schema = tool.get("input_schema") or tool.get("function", tool).get("parameters")
        if schema and (fault := _fault_in_schema(schema, root=True)):
            return f"Invalid schema for function: {fault}"
    if request.body.get("tools") == []:
        return "tools must not be empty"
    if strict and "max_tokens" not in request.body:
        return "max_tokens is required"
    if strict and request.calls and not request.tools:
        return "a conversation with tool calls must define tools"
    seen: set[str] = set()
    unanswered: set[str] = set()
    for message in request.messages:
        blocks = _blocks(message)
        if not blocks or blocks[-1]["type"] == "thinking":
            return f"a {message['role']} message has no content"
        if unanswered and blocks[0]["type"] != "tool_result":
            break
        for block in blocks:
            if unanswered and message["role"] == "user" and block["type"] != "tool_result":
                break
            if block["type"] == "tool_use":
                if not block["id"] or block["id"] in seen:
                    return f"the call id {block['id']!r} is empty or used twice"
                if not re.fullmatch(r"[A-Za-z0-9_-]+", block["name"]):
                    return f"the tool name {block['name']!r} is not valid"
                if not isinstance(block["input"], dict):
                    return f"the arguments of call {block['id']} are not a JSON object"
                seen.add(block["id"])
                unanswered.add(block["id"])
            elif block["type"] == "tool_result":
                if block["tool_use_id"] not in unanswered:
                    return f"the result for {block['tool_use_id']} answers no open call"
                unanswered.remove(block["tool_use_id"])
                for part in () if isinstance(block["content"], str) else block["content"]:
                    may_be_image = request.protocol != "openai" and not block.get("is_error")
                    if fault := _fault_in_part(part, request.protocol, may_be_image=may_be_image):
                        return fault
            elif fault := _fault_in_part(block, request.protocol, may_be_image=message["role"] == "user"):
                return fault
        if strict and unanswered and message["role"] == "user":
            break
    return f"the calls {sorted(unanswered)} have no result" if unanswered else None
