"""Passes a request's ASGI scope through the SDK to the handler, and turns failures there into A2A errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from a2a.server.context import ServerCallContext
from a2a.server.routes import ServerCallContextBuilder
from a2a.utils import errors
from starlette.requests import Request

from ...server.caller import Caller

CALLER = "tellask.caller"
HTTP_PROBLEM = "tellask.problem"
"""The scope's key for a failure that A2A has no code for. The route gives it as the HTTP status."""

_ERRORS: dict[int, type[errors.A2AError]] = {
    400: errors.InvalidParamsError,
    404: errors.TaskNotFoundError,
    409: errors.UnsupportedOperationError,
    500: errors.InternalError,
}


@contextmanager
def serving(context: ServerCallContext) -> Iterator[Caller]:
    """The SDK gives the client the text of any exception, so only its own `A2AError`s may reach it."""
    scope = context.state["scope"]
    if context.tenant:
        raise errors.InvalidParamsError("this agent's card names no tenant, so a request may not")
    try:
        yield scope[CALLER]
    except errors.A2AError:
        raise
    except Exception as error:
        problem = scope[CALLER].explain(error)
        if problem.status not in _ERRORS:
            scope[HTTP_PROBLEM] = problem
        raise _ERRORS.get(problem.status, errors.InternalError)(problem.message) from None


class ContextBuilder(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        return ServerCallContext(state={"headers": dict(request.headers), "scope": request.scope})
