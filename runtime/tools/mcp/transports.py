"""The two ways to reach a server, and what each can tell about a failure."""

import os
import shutil
import sysconfig
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
from anyio.abc import ObjectReceiveStream
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ....actors.message import Frozen
from .address import Address
from .stderr import Stderr


class HttpResponse(Frozen, frozen=True):
    """What the SDK's errors leave out of an HTTP response."""

    status: int = 200
    reason: str = ""
    """For a 4xx status, the message of its JSON-RPC error, or else its whole body."""


responses: ContextVar[list[HttpResponse]] = ContextVar("responses")
"""Collects the responses to the current task's requests."""


def last_response() -> HttpResponse:
    return (responses.get() or [HttpResponse()])[-1]


@asynccontextmanager
async def over_stdio(address: Address, stderr: Stderr, on_end: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    program, *arguments = address.command
    env = dict(address.env)
    parameters = StdioServerParameters(command=_find_program(program, env), args=arguments, env=env, cwd=address.cwd)
    async with stdio_client(parameters, stderr.sink) as (reader, writer):
        stderr.sink.close()
        yield _WatchedStream(reader, on_end), writer


async def over_http(address: Address, stack: AsyncExitStack) -> Any:
    # No read timeout and no limit on connections: tools have their own timeouts, and agents limit their calls.
    client = httpx2.AsyncClient(
        headers=list(address.headers),
        timeout=httpx2.Timeout(address.connect_timeout, read=None),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        event_hooks={"response": [_record_response]},
    )
    await stack.enter_async_context(client)
    # By default, a network error in one request would end all the others, and an event over 1 MB would be refused.
    return streamable_http_client(
        address.url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=None
    )


def was_never_sent(error: Exception) -> bool:
    """Whether a request could not connect. Resuming a response can fail with the same causes, so the text decides."""
    no_socket = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    return no_socket and str(error).startswith("HTTP request failed")


async def _record_response(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        reason = await _reason(response) if response.is_client_error else ""
        responses.get([]).append(HttpResponse(response.status_code, reason))


async def _reason(response: httpx2.Response) -> str:
    try:
        await response.aread()
    except httpx2.RequestError:
        return ""
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text


def _find_program(program: str, env: dict[str, str]) -> str:
    """A server that is installed beside tellask is found even if that environment has not been activated."""
    if os.path.dirname(program) or shutil.which(program, path=env.get("PATH")):
        return program
    return shutil.which(program, path=sysconfig.get_path("scripts")) or program


class _WatchedStream(ObjectReceiveStream[Any]):
    """A read stream that calls back when it ends. The SDK tells only a pending request, and there may be none."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    async def receive(self) -> Any:
        return await self._stream.receive()

    async def aclose(self) -> None:
        self._on_end()
        await self._stream.aclose()
