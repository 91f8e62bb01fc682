"""An entity that stands where an agent can. It asks the entity, and gives the answer as its output."""

from typing import Any

from ...topology import specs
from ...topology.values import decode, encode
from ..log.folds.branch import Outcome
from .agent import AgentActor
from .branch import outcome_of
from .function.context import Context
from .function.execution import Execution


class EntityActor(AgentActor[specs.Entity]):
    async def attempt(self) -> Outcome:
        execution = Execution(self, self.state, self.history)
        ctx = Context(execution, self.me.agent, None, self.input)
        return await execution.execute(self._ask, (ctx,), None, EntityActor._finish)

    async def _ask(self, ctx: Context) -> Any:
        return await ctx.ask(self.me.agent, decode(self.me.input))

    async def _finish(self, value: Any, effects: int, merged: object) -> Outcome:
        return outcome_of(await self.finish(self.final(encode(value)), effects))
