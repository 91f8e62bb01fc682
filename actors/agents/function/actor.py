"""An agent that is a user's function."""

from collections.abc import Awaitable
from typing import Any

from ....topology import specs
from ....topology.errors import ShapeError
from ....topology.functions.signatures import is_async
from ....topology.values import NULL, decode, encode
from ..activation import Outcome
from ..agent import AgentActor
from ..branch import outcome_of
from .execution import Execution


class FunctionActor(AgentActor[specs.Function]):
    def attempt(self) -> Awaitable[Outcome]:
        shape = self.run.config.topology.inputs.get(self.me.agent)
        try:
            input = decode(self.me.input) if shape is None else shape.decode(self.me.input)
        except ShapeError as error:
            raise ShapeError(f"its input does not fit the function's annotation: {error}") from None
        if is_async(self.spec.run):
            return self._execution().run(self.spec.run, (input,), None, FunctionActor._finish)
        return self._on_a_thread(input)

    def _execution(self) -> Execution:
        return Execution(self, self.state, self.history, self.me.agent, self)

    async def _on_a_thread(self, input: object) -> Outcome:
        async with self.kernel.pool.slot() as slot:
            return await self._execution().run(self.spec.run, (input,), slot, FunctionActor._finish)

    async def _finish(self, value: Any, effects: int, merged: tuple[tuple[int, int], ...]) -> Outcome:
        if self.spec.calls:
            await self.dismiss_children()
        output = NULL if value is None else encode(value, "what the function returned")
        return outcome_of(await self.finish(self.final(output), effects, merged=merged))
