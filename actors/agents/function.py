"""An agent that is a user's function."""

from contextlib import nullcontext

from ...topology import specs
from ...topology.errors import ShapeError
from ...topology.signatures import is_async
from ...topology.values import decode, encode
from ..scene import Outcome
from .agent import AgentActor
from .branch import outcome_of
from .script import Script


class FunctionActor(AgentActor[specs.Function]):
    async def attempt(self) -> Outcome:
        run, shape = self.spec.run, self.scene.launch.topology.inputs.get(self.me.agent)
        try:
            input = decode(self.me.input) if shape is None else shape.decode(self.me.input)
        except ShapeError as error:
            raise ShapeError(f"its input does not fit the function's annotation: {error}") from None
        async with nullcontext() if is_async(run) else self.kernel.pool.place() as place:
            value, effects, merged = await Script(self).run(
                lambda ctx: run(ctx, input),
                place=place,
                state=self.state,
                past=self.past,
                agent=self.me.agent,
                caller=self,
            )
        if self.spec.calls:
            await self.dismiss_children()
        _, past = await self.conclude(encode(value, "what the function returned"), effects, merged=merged)
        return outcome_of(past)
