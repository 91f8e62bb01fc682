"""The two ways to reach a server, and what each can tell about a failure."""

import os
import shutil
import sysconfig
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Self

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ....actors.message import Frozen
from .address import Address
from .stderr import Stderr


class Answer(Frozen, frozen=True):
    """What the SDK's errors leave out of an HTTP response."""

    status: int = 200
    reason: str = ""
    """Of a 4xx status: the message of its JSON-RPC error, or else its whole body."""


answers: ContextVar[list[Answer]] = ContextVar("answers")
"""Collects the answers to the current task's requests."""


def last_answer() -> Answer:
    return (answers.get() or [Answer()])[-1]


@asynccontextmanager
async def over_stdio(address: Address, stderr: Stderr, ended: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    program, *arguments = address.spec.command or ()
    env = dict(address.env)
    parameters = StdioServerParameters(command=_find(program, env), args=arguments, env=env, cwd=address.spec.cwd)
    async with stdio_client(parameters, stderr.sink) as (reader, writer):
        stderr.sink.close()
        yield _Watched(reader, ended), writer


def http_client(address: Address) -> httpx2.AsyncClient:
    # A call may be silent for as long as its tool's timeout allows, and agents bound how many run at once.
    return httpx2.AsyncClient(
        headers=list(address.headers),
        timeout=httpx2.Timeout(address.spec.connect_timeout, read=None),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        event_hooks={"response": [_note_answer]},
    )


def over_http(address: Address, client: httpx2.AsyncClient) -> Any:
    # By default one request's network error would end all the others, and so would an image of a megabyte its own.
    return streamable_http_client(
        address.url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=None
    )


def was_never_sent(error: Exception) -> bool:
    """Whether a request failed for want of a socket. The same causes can end an attempt to resume its answer."""
    no_socket = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
    return no_socket and str(error).startswith("HTTP request failed")


async def _note_answer(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        reason = await _reason(response) if response.is_client_error else ""
        answers.get([]).append(Answer(response.status_code, reason))


async def _reason(response: httpx2.Response) -> str:
    try:
        await response.aread()
    except httpx2.RequestError:
        return ""
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.text


def _find(program: str, env: dict[str, str]) -> str:
    """A server that is installed beside tellask is found even if that environment has not been activated."""
    if os.path.dirname(program) or shutil.which(program, path=env.get("PATH")):
        return program
    return shutil.which(program, path=sysconfig.get_path("scripts")) or program


class _Watched:
    """A read stream that tells when it has ended. The SDK says so only to a request, and there may be none."""

    def __init__(self, stream: Any, ended: Callable[[], None]) -> None:
        self._stream = stream
        self._ended = ended
        self.receive = stream.receive

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._ended()
        await self._stream.aclose()
