"""An agent that stands for a remote one. It is a script of steps and waits, so it replays as a function does."""

from typing import Any, cast

from ...topology import specs
from ...topology.values import Json, encode
from ..log.events import StepFinished
from ..ports.remote import Remote, RemoteError, RemoteStatus
from .activation import Outcome
from .agent import AgentActor
from .branch import outcome_of
from .function.context import Context
from .function.execution import Execution


class RemoteActor(AgentActor[specs.A2A]):
    async def attempt(self) -> Outcome:
        execution = Execution(self, self.state, self.history, self.me.agent, cast(AgentActor[Any], self))
        return await execution.run(self._converse, (), None, RemoteActor._finish)

    async def _finish(self, value: Any, effects: int, merged: object) -> Outcome:
        return outcome_of(await self.finish(self.final(encode(value, "the remote agent's output")), effects))

    @property
    def _remote(self) -> Remote:
        return self.run.config.remotes[self.me.agent]

    async def _converse(self, ctx: Context) -> Any:
        ctx._ordinal = self.history.inherited  # What comes before belongs to tasks that earlier attempts gave up.
        progress = await self._send(ctx, self.me.input, None)
        while True:
            match progress.state:
                case "working":
                    progress = await self._follow(ctx, progress)
                case "asking":
                    await ctx.emit({"question": progress.content})
                    answer = await ctx.receive()
                    progress = await self._send(ctx, answer.data_json, progress)
                case "completed":
                    return progress.content
                case "blocked" | "failed":
                    raise RemoteError(progress.content)

    async def _send(self, ctx: Context, content: Json, question: RemoteStatus | None) -> RemoteStatus:
        async def a2a_send(content: Json) -> RemoteStatus:
            return await self._remote.send(ctx.idempotency_key, content, question)

        return await ctx.step(a2a_send, content)

    async def _follow(self, ctx: Context, progress: RemoteStatus) -> RemoteStatus:
        """The wait comes before the step that records its end, since a pause would have to sit out a step."""
        found: RemoteStatus | RemoteError = progress
        recorded = self.history.effects[ctx._ordinal : ctx._ordinal + 1]
        if self.run.config.step_override is None and StepFinished not in map(type, recorded):
            try:
                found = await self._remote.follow(progress)
            except RemoteError as error:
                found = error

        async def a2a_follow() -> RemoteStatus:
            if isinstance(found, RemoteError):
                raise found
            return found

        return await ctx.step(a2a_follow)
