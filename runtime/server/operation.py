"""One route of the API. Its annotations say what it takes and gives, both to the server and to its description."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints
from urllib.parse import unquote

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from .body import json_text
from .caller import Caller
from .documents import StrictInput
from .problems import Problem

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

RESPONSE_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


class Operation(NamedTuple):
    method: str
    path: str
    status: int
    handler: Callable[..., Awaitable[Any]]
    types: dict[str, Any]
    media_type: str = "text/event-stream"
    """That of a `Response` that the handler makes itself."""

    @property
    def returns(self) -> tuple[Any, ...]:
        return get_args(self.types["return"]) or (self.types["return"],)

    async def respond(self, caller: Caller, request: Request) -> Response:
        kind = self.types.get("query", StrictInput)
        # Unknown parameters may be for the host's `tenant` or `authorize`, since an EventSource can set no header.
        given, is_strict = request.query_params.items(), not caller.has_host_rules
        ours = {name: value for name, value in given if is_strict or name in kind.__struct_fields__}
        query = convert(ours, kind, "the query")
        try:
            body = msgspec.json.decode(await json_text(request) or b"{}", type=self.types.get("body", StrictInput))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Problem(400, f"the body does not fit: {error}") from None
        session = unquote(request.path_params.get("session", ""))
        arguments = {"session": session, "request": request, "query": query, "body": body}
        work = self.handler(caller, **{name: value for name, value in arguments.items() if name in self.types})
        answer = await (while_connected(request, work) if getattr(query, "wait", False) else work)
        if answer is None:
            return Response(status_code=self.status)
        return answer if isinstance(answer, Response) else json_response(answer, self.status)


def json_response(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, RESPONSE_HEADERS, "application/json")


def route(operations: list[Operation], method: str, path: str, status: int = 200, **more: str) -> Callable[[F], F]:
    def add(handler: F) -> F:
        operations.append(Operation(method, path, status, handler, get_type_hints(handler), **more))
        return handler

    return add


async def while_connected(request: Request, work: Awaitable[Any]) -> Any:
    """Stops waiting if the client disconnects. A run that its session has accepted still runs."""
    answer, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


def convert(value: object, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise Problem(400, f"{what} does not fit: {error}") from None
