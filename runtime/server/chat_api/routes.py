"""The routes of the chat API."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ....actors.errors import StoreError, SystemClosed
from ....topology.topology import Topology
from ..adapters import pending_input
from ..caller import Caller
from ..operation import Operation, json_response, route, while_connected
from ..problems import Problem
from ..stream import HEADERS, KEEP_ALIVE_SECONDS
from .documents import (
    ChatChoice,
    ChatCompletion,
    ChatError,
    ChatFailure,
    ChatModel,
    ChatModelList,
    ChatReply,
    ChatRequest,
    ChatUsage,
)
from .reply import NO_RETRY
from .requests import ignored_fields
from .turns import Turn, begin

PREFIX = "/v1/"
OPERATIONS: list[Operation] = []
_route = partial(route, OPERATIONS)
_MAX_IGNORED_SHOWN = 30


def error_document(problem: Problem) -> ChatFailure:
    error = ChatError(problem.message, "invalid_request_error", None, problem.type)
    if problem.status == 429:
        return ChatFailure(replace(error, type="rate_limit_error"))
    return ChatFailure(replace(error, type="server_error") if problem.status >= 500 or problem.status == 422 else error)


@_route("GET", "/v1/models")
async def models(caller: Caller) -> ChatModelList:
    """List the topologies that the chat API can run."""
    return ChatModelList([ChatModel(name) for name in caller.service.startable])


@_route("GET", "/v1/models/{model:path}")
async def model(caller: Caller, request: Request) -> ChatModel:
    """Read one of those."""
    return ChatModel(_topology(caller, request.path_params["model"]).name)


@_route("POST", "/v1/chat/completions")
async def chat(caller: Caller, request: Request, body: ChatRequest) -> ChatCompletion | Response:
    """Run a topology on the last message, as OpenAI's Chat Completions. A reply that waits says how to answer it."""
    topology, ignored = _topology(caller, body.model), ignored_fields(msgspec.json.decode(await request.body()))
    turn = await begin(caller, topology, body, request.headers.get("idempotency-key"))
    reply, headers = turn.reply, {"Tellask-Session": turn.reply.session}
    if ignored := [*turn.ignored, *ignored]:
        headers["Tellask-Ignored"] = ", ".join(quote(name[:40]) for name in ignored[:_MAX_IGNORED_SHOWN])
    head: dict[str, Any] = {"id": f"chatcmpl-{reply.session}", "created": int(time.time()), "model": topology.name}
    if body.stream:
        chunks = _chunks(turn, head, with_usage=bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(chunks, headers=HEADERS | headers, media_type="text/event-stream")
    try:
        await while_connected(request, _await_end(turn))
    except Problem as problem:
        problem.headers = {**problem.headers, **headers}
        raise
    assert reply.finish is not None
    message = ChatReply("assistant", reply.content or (None if reply.calls else ""), None, reply.calls or None)
    response = json_response(
        ChatCompletion(**head, choices=[ChatChoice(message, reply.finish)], usage=ChatUsage.of(reply.usage))
    )
    response.headers.update(headers)
    return response


def _topology(caller: Caller, name: str) -> Topology:
    if (topology := caller.service.startable.get(name)) is None:
        served = ", ".join(caller.service.startable) or "none"
        raise Problem(404, f"there is no model {name!r:.80}; there are {served}", type="model_not_found")
    return topology


async def _texts(turn: Turn) -> AsyncGenerator[str, None]:
    """The reply's text as it comes. It is empty when there has been none for a while."""
    reply, clock = turn.reply, asyncio.get_running_loop().time
    if turn.events is None:
        yield reply.content
        return
    with turn.events, suppress(SystemClosed, StoreError):
        due = clock() + KEEP_ALIVE_SECONDS
        if text := reply.open():
            yield text
        while True:
            may_ask = reply.may_ask
            try:
                async with asyncio.timeout_at(clock() + pending_input.QUIET_SECONDS if may_ask else due):
                    page = await turn.events.page()
            except TimeoutError:
                text = reply.ask() if may_ask else ""
            else:
                if not page:
                    break
                text = "".join(reply.add(event) for event in page if not reply.finish)
            if text or clock() >= due:
                yield text
                due = clock() + KEEP_ALIVE_SECONDS
            if reply.finish:
                return
    raise Problem(503, f"the run was interrupted; it goes on in session {reply.session}", NO_RETRY, type="Interrupted")


async def _await_end(turn: Turn) -> None:
    async for _ in _texts(turn):
        pass


async def _chunks(turn: Turn, head: dict[str, Any], *, with_usage: bool) -> AsyncIterator[bytes]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def frame(document: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(document)

    def chunk(finish: str | None = None, **delta: object) -> bytes:
        return frame(head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]})

    yield chunk(role="assistant", content="")
    try:
        async with aclosing(_texts(turn)) as texts:
            async for text in texts:
                yield chunk(content=text) if text else b":\n\n"
    except Problem as problem:
        yield frame(error_document(problem))
        return
    if calls := turn.reply.calls:
        yield chunk(tool_calls=[{"index": index, **msgspec.to_builtins(call)} for index, call in enumerate(calls)])
    yield chunk(turn.reply.finish)
    if with_usage:
        yield frame(head | {"choices": [], "usage": ChatUsage.of(turn.reply.usage)})
    yield b"data: [DONE]\n\n"
