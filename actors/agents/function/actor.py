"""An agent that is a user's function."""

from collections.abc import Awaitable
from typing import Any

from ....topology import specs
from ....topology.errors import ShapeError
from ....topology.functions.signatures import is_async
from ....topology.values import NULL, decode
from ...kernel.pool import Slot
from ...log.folds.branch import Outcome
from ...session.messages import Unlogged
from ..agent import AgentActor
from ..branch import outcome_of
from .context import Context
from .execution import Execution


class FunctionActor(AgentActor[specs.Function]):
    def attempt(self) -> Awaitable[Outcome]:
        shape = self.run.config.topology.inputs.get(self.me.agent)
        try:
            input = decode(self.me.input) if shape is None else shape.decode_input(self.me.input)
        except ShapeError as error:
            raise ShapeError(f"its input does not fit the function's annotation: {error}") from None
        return self._execute(input, None) if is_async(self.spec.run) else self._on_a_thread(input)

    def _execute(self, input: object, slot: Slot | None) -> Awaitable[Outcome]:
        execution = Execution(self, self.state, self.history)
        ctx = Context(execution, self.me.agent, self)
        return execution.execute(self.spec.run, (ctx, input), slot, FunctionActor._finish)

    async def _on_a_thread(self, input: object) -> Outcome:
        self.holds_thread = True
        async with self.kernel.pool.slot() as slot:
            return await self._execute(input, slot)

    async def _finish(self, value: Any, effects: int, merged: tuple[tuple[int, int], ...]) -> Outcome:
        if self.spec.calls:
            await self.stop_children()
        readers = self.run.config.topology.readers
        output = NULL if value is None else readers.encode_output(self.me.agent, value, "what the function returned")
        if self.parent is self.run.session and self.run.takes_unlogged and not merged and self._ends_at_once():
            return Unlogged(end=self.completion(self.final(output), effects))
        return outcome_of(await self.finish(self.final(output), effects, merged=merged))

    def _ends_at_once(self) -> bool:
        """Whether nothing is left to wait for, to time, or to record in a span, between its end and `Terminated`."""
        return not (self.stopping or self._tasks or self.clock or self.run.trace)
