"""`GET /metrics`, and who may read it. Its figures are those of the whole server, so it belongs to no tenant."""

from starlette.requests import Request
from starlette.responses import Response

from ...hosting import call_host
from ..caller import Caller
from ..operation import RESPONSE_HEADERS, Operation, route
from ..problems import Problem
from ..verdicts import admits

OPERATIONS: list[Operation] = []


@route(OPERATIONS, "GET", "/metrics", media_type="text/plain")
async def metrics(caller: Caller, request: Request) -> Response:
    """The figures of this process and of its store, in Prometheus's text format."""
    service = caller.service
    if service.authorize_metrics is not None:
        if not admits("authorize_metrics", await call_host(service.authorize_metrics, request), service.guard_mistakes):
            raise Problem(403, "you may not read the metrics here")
    elif service.tenant_of is not None or service.authorize is not None:
        # `authorize` is not asked: one that was written for sessions may allow every action that it does not know.
        raise Problem(
            403, "the metrics are those of the whole server; the app's `authorize_metrics` says who gets them"
        )
    return Response(
        await service.metrics(), headers=RESPONSE_HEADERS, media_type="text/plain; version=0.0.4; charset=utf-8"
    )
