"""Puts the guard, the routes and the handling of errors together as one ASGI app."""

from collections.abc import Sequence
from functools import partial
from urllib.parse import unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send

from ...topology.errors import TellaskError
from ..tracing.host import continuing
from ..viewer.page import served_page
from .body import BodyLimits, Exchange
from .caller import Caller
from .chat_api import routes as chat_routes
from .documents import Error, Health, Refusal
from .guard import Guard, asks_for_page
from .metrics import route as metrics
from .openapi import API, describe
from .operation import Operation, json_response
from .problems import Problem
from .routes.sessions import TIMELINE
from .service import Service


class Web:
    def __init__(self, service: Service, guard: Guard, max_body_bytes: int, more_routes: Sequence[BaseRoute]) -> None:
        async def operate(operation: Operation, request: Request) -> Response:
            has_tenant = operation.handler is not metrics.metrics
            caller = await Caller.of(service, request) if has_tenant else Caller(service, request, None)
            try:
                return await operation.respond(caller, request)
            except TellaskError as error:
                raise caller.explain(error) from None

        async def health(request: Request) -> Response:
            return json_response(Health())

        async def ready(request: Request) -> Response:
            await service.system.info("ready")
            return json_response(Health())

        async def openapi(request: Request) -> Response:
            return json_response(describe(service, request.scope.get("root_path", "")))

        fixed = {"/": _timeline_page, "/health": health, "/ready": ready, "/openapi.json": openapi}
        api = [Route(each.path, partial(operate, each), methods=[each.method]) for each in (*API, TIMELINE)]
        self._router = Router([*api, *(Route(*each) for each in fixed.items()), *more_routes], False)
        self._guard = guard
        self._limits = BodyLimits(max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # "app" makes the router raise for 404 and 405. Emptying the host's handlers lets every error reach us.
        scope = {"app": self, **scope, "starlette.exception_handlers": ({}, {})}
        if asks_for_page(scope):  # A host may pass its prefix on with no slash after it.
            scope["path"] = f"{scope.get('root_path', '')}/"
        # Before the guard, so that it judges the same path as the router.
        scope["path"] = _with_ids_escaped(scope)
        exchange = Exchange(self._limits, scope, receive, send)
        try:
            request = Request(scope)
            with continuing(request.headers):
                self._guard.admit(request, self._router.routes)
                await self._router(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            problem = Problem.of(error)
            if not exchange.has_answered:
                response = json_response(_refusal(problem, scope), problem.status)
                response.headers.update(problem.headers)
                await response(scope, receive, exchange.send)


def _refusal(problem: Problem, scope: Scope) -> object:
    if scope["path"].removeprefix(scope.get("root_path", "")).startswith(chat_routes.PREFIX):
        return chat_routes.error_document(problem)
    return Refusal(Error(problem.type, problem.message, problem.branch))


async def _timeline_page(request: Request) -> Response:
    """The page holds no data: it calls the API, and so is under the same rules as any client."""
    page, policy = served_page()
    headers = {
        # In a frame, another site could lure a click onto Approve.
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
    return HTMLResponse(page, headers=headers)


def _with_ids_escaped(scope: Scope) -> str:
    """A server decodes the path, after which a `/` in a session's id or an entity's key would look like its end."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    own = path.removeprefix(root) if path.startswith(f"{root}/") else path
    if not own.startswith(("/sessions/", "/entities/")):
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
