"""A model as a worker sees it. The driver makes the request, so keys and model objects are never sent."""

from uuid import uuid4

from ...actors.errors import ModelError
from ...actors.kernel.actor import Ref, ask, tell
from ...actors.log.failure import Failed
from ...actors.message import Frozen
from ...actors.ports.model import Reply, Report, Request
from .messages import CallModel, EndModelCall, ModelFailure


class ReadModelOutput(Frozen, frozen=True):
    """To an endpoint. Answered with the `value` of the call's next `Response`."""

    call: str


class RelayedModel:
    def __init__(self, agent: str, position: int, endpoint: Ref | None = None) -> None:
        self._agent = agent
        self._position = position
        self._endpoint = endpoint

    async def respond(self, request: Request, report: Report) -> Reply:
        endpoint, call = self._endpoint, uuid4().hex
        assert endpoint is not None
        tell(endpoint, CallModel(call, self._agent, self._position, request))
        try:
            while not isinstance(item := await ask(endpoint, ReadModelOutput(call)), Reply | ModelFailure):
                report(item)
        finally:
            tell(endpoint, EndModelCall(call))
        if isinstance(item, Reply):
            return item
        if not any(value for _, value in item.retry_hints):
            raise Failed(item.failure)
        error = ModelError(item.failure.message)
        vars(error).update(item.retry_hints)
        raise error
