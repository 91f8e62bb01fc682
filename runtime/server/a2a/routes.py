"""The A2A routes."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.routing import BaseRoute

from ..caller import Caller
from ..service import Service


def a2a_routes(
    service: Service, caller_of: Callable[[Request], Awaitable[Caller]], *, url: str | None, bearer: bool
) -> list[BaseRoute]:
    return []
