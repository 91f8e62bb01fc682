"""A model as a worker sees it. The driver makes the request, so keys and model objects never travel."""

from ...actors.errors import ModelError
from ...actors.failure import Failed
from ...actors.kernel.actor import Ref, ask, tell
from ...actors.message import Foreign, Frozen
from ...actors.model import Reply, Report, Request
from .messages import ModelFault, Respond


class Consult(Frozen, frozen=True):
    """To an outpost: send this, and give what is streamed to `report`, which also names the request."""

    question: Respond
    report: Foreign


class Withdraw(Frozen, frozen=True):
    """The `Consult` with this `report` is over, answered or not."""

    report: Foreign


class RelayedModel:
    def __init__(self, agent: str, outpost: Ref | None = None) -> None:
        self.agent = agent
        self._outpost = outpost

    async def respond(self, request: Request, report: Report) -> Reply:
        assert self._outpost is not None
        try:
            answer: Reply | ModelFault = await ask(self._outpost, Consult(Respond(self.agent, request), report))
        finally:
            tell(self._outpost, Withdraw(report))
        if isinstance(answer, Reply):
            return answer
        if not answer.retryable:
            raise Failed(answer.failure)
        raise ModelError(
            answer.failure.message, retryable=True, throttled=answer.throttled, retry_after=answer.retry_after
        )
