"""Puts the guard, the routes and the handling of errors together as one ASGI app."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from urllib.parse import unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Message, Receive, Scope, Send

from ...topology.errors import TellaskError
from ..tracing.host import continuing
from .caller import Caller
from .documents import Error, Health, Refusal
from .guard import Guard
from .openapi import describe
from .pages import asks_for_page, timeline
from .problems import Problem
from .routes import OPERATIONS, PAGE_OPERATIONS, Operation, json_response
from .service import Service


class Web:
    def __init__(
        self,
        service: Service,
        guard: Guard,
        caller_of: Callable[[Request], Awaitable[Caller]],
        more_routes: Sequence[BaseRoute],
        *,
        bearer: bool,
    ) -> None:
        self._service = service
        self._guard = guard
        self._caller_of = caller_of
        self._bearer = bearer
        operations = OPERATIONS + PAGE_OPERATIONS
        routes = [Route(each.path, partial(self._operate, each), methods=[each.method]) for each in operations]
        fixed = {"/": timeline, "/health": self._health, "/ready": self._ready, "/openapi.json": self._describe}
        self._router = Router([*routes, *(Route(*each) for each in fixed.items()), *more_routes], False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def answer(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        # With an "app" the router raises its 404 and 405. Without the host's handlers, errors come back here.
        scope = {"app": self, **scope, "starlette.exception_handlers": ({}, {})}
        if asks_for_page(scope):  # A host may pass its prefix on with no slash after it.
            scope["path"] = f"{scope.get('root_path', '')}/"
        # Before the guard, so that it judges the same path as the router.
        scope["path"] = _with_session_escaped(scope)
        try:
            request = Request(scope, receive)
            with continuing(request.headers):
                await self._router(scope, await self._guard.admit(request, self._router.routes), answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            problem = Problem.of(error)
            if not begun:
                response = json_response(Refusal(Error(problem.type, problem.message)), problem.status)
                response.headers.update(problem.headers)
                await response(scope, receive, send)

    async def _operate(self, operation: Operation, request: Request) -> Response:
        caller = await self._caller_of(request)
        try:
            return await operation.respond(caller, request)
        except TellaskError as error:
            raise caller.explain(error) from None

    async def _health(self, request: Request) -> Response:
        return json_response(Health())

    async def _ready(self, request: Request) -> Response:
        await self._service.system.info("ready")
        return json_response(Health())

    async def _describe(self, request: Request) -> Response:
        base = request.scope.get("root_path", "")
        return json_response(describe(self._service.topologies, base, bearer=self._bearer))


def _with_session_escaped(scope: Scope) -> str:
    """A server decodes the path, after which a `/` in a session's id would look like the end of the id."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    own = path.removeprefix(root) if path.startswith(f"{root}/") else path
    if not own.startswith("/sessions/"):
        return path
    raw = (scope.get("raw_path") or b"").partition(b"?")[0].decode(errors="replace")
    # The raw path may or may not have a mount's prefix, so it is matched from its end.
    segments, length = [], 0
    for segment in map(unquote, reversed(raw.split("/"))):
        if length < len(own):
            segments.append(segment)
            length += len(segment) + 1
    segments = ["", *reversed(segments)]
    if "/".join(segments) != own:  # The host has rewritten the path.
        segments = own.split("/")
    return path.removesuffix(own) + "/".join(each.replace("%", "%25").replace("/", "%2F") for each in segments)
