"""Agents that say how far they have come, since a session otherwise never hears of an effect that is replayed."""

from collections.abc import Awaitable, Mapping
from typing import Any

from ...actors.agents.agent import AgentActor
from ...actors.agents.function.actor import FunctionActor
from ...actors.agents.function.context import Context
from ...actors.agents.function.execution import Execution
from ...actors.agents.llm.actor import LlmActor
from ...actors.kernel.actor import tell
from ...actors.kernel.pool import Slot
from ...actors.log.events import Event
from ...actors.log.folds.branch import Outcome
from ...actors.message import Frozen
from ...topology.specs import LLM, Function


class Reached(Frozen, frozen=True):
    """A function has begun the effect with this ordinal. `recorded` is what the log holds for it."""

    ordinal: int
    event: Event
    recorded: Event | None


class Ended(Frozen, frozen=True):
    """An llm agent's attempt has ended, after this many effects."""

    branch: str
    effects: int


class _ReportingExecution(Execution):
    __slots__ = ()

    def _match(self, event: Event) -> Event | None:
        recorded = super()._match(event)
        tell(self.actor.run.session, Reached(self.ordinal - 1, event, recorded))
        return recorded


class _ReportingFunctionActor(FunctionActor):
    def _execute(self, input: object, slot: Slot | None) -> Awaitable[Outcome]:
        execution = _ReportingExecution(self, self.state, self.history)
        ctx = Context(execution, self.me.agent, self)
        return execution.execute(self.spec.run, (ctx, input), slot, FunctionActor._finish)


class _ReportingLlmActor(LlmActor):
    async def attempt(self) -> Outcome:
        try:
            return await super().attempt()
        finally:
            transcript = getattr(self, "_transcript", None)  # There is none if a template has failed.
            tell(self.run.session, Ended(self.path, transcript.ordinal if transcript else 0))


REPORTING_ACTORS: Mapping[str, type[AgentActor[Any]]] = {
    Function.kind: _ReportingFunctionActor,
    LLM.kind: _ReportingLlmActor,
}
