"""A model as a worker sees it. The driver makes the request, so keys and model objects never travel."""

from ...actors.errors import ModelError
from ...actors.kernel.actor import Ref, ask, tell
from ...actors.log.failure import Failed
from ...actors.message import Foreign, Frozen
from ...actors.ports.model import Reply, Report, Request
from .messages import ModelFault, Respond


class Consult(Frozen, frozen=True):
    """To an outpost: send this, and give what is streamed to `report`, which also names the request."""

    question: Respond
    report: Foreign


class Withdraw(Frozen, frozen=True):
    """The `Consult` with this `report` is over, answered or not."""

    report: Foreign


class RelayedModel:
    def __init__(self, agent: str, position: int, outpost: Ref | None = None) -> None:
        self.agent = agent
        self.position = position
        self._outpost = outpost

    async def respond(self, request: Request, report: Report) -> Reply:
        assert self._outpost is not None
        question = Respond(self.agent, self.position, request)
        try:
            answer: Reply | ModelFault = await ask(self._outpost, Consult(question, report))
        finally:
            tell(self._outpost, Withdraw(report))
        if isinstance(answer, Reply):
            return answer
        if not any(value for _, value in answer.attributes):
            raise Failed(answer.failure)
        error = ModelError(answer.failure.message)
        vars(error).update(answer.attributes)
        raise error
