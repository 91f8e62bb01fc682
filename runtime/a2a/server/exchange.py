"""What the route and the handler share for one request, and how its failures become A2A errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from a2a.server.context import ServerCallContext
from a2a.server.routes import ServerCallContextBuilder
from a2a.utils import errors
from starlette.requests import Request

from ...server.caller import Caller
from ...server.problems import Problem

KEY = "tellask.exchange"

_ERRORS: dict[int, type[errors.A2AError]] = {
    400: errors.InvalidParamsError,
    404: errors.TaskNotFoundError,
    409: errors.UnsupportedOperationError,
    500: errors.InternalError,
}


class Exchange:
    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.refusal: Problem | None = None
        """A failure that A2A has no code for, and leaves to the HTTP status."""

    @classmethod
    @contextmanager
    def serving(cls, context: ServerCallContext) -> Iterator[Caller]:
        """The SDK gives the client the text of any exception, so only its own `A2AError`s may reach it."""
        exchange: Self = context.state[KEY]
        if context.tenant:
            raise errors.InvalidParamsError("this agent's card names no tenant, so a request may not")
        try:
            yield exchange.caller
        except errors.A2AError:
            raise
        except Exception as error:
            problem = exchange.caller.explain(error)
            if problem.status not in _ERRORS:
                exchange.refusal = problem
            raise _ERRORS.get(problem.status, errors.InternalError)(problem.message) from None


class ContextBuilder(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        return ServerCallContext(state={"headers": dict(request.headers), KEY: request.scope[KEY]})
