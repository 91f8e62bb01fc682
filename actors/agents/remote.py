"""An agent that stands for a remote one. It is a script of steps and waits, so it replays as a function does."""

from typing import Any, cast

from ...topology import specs
from ...topology.values import Json, encode
from ..events import StepFinished
from ..remote import Progress, Remote, RemoteError
from ..scene import Outcome
from .agent import AgentActor
from .branch import outcome_of
from .context import Context
from .script import Script


class RemoteActor(AgentActor[specs.A2A]):
    async def attempt(self) -> Outcome:
        script = Script(self, self.state, self.past, self.me.agent, cast(AgentActor[Any], self))
        return await script.run(self._converse, (), None, RemoteActor._finish)

    async def _finish(self, value: Any, effects: int, merged: object) -> Outcome:
        return outcome_of(await self.conclude(self.final(encode(value, "the remote agent's output")), effects))

    @property
    def _remote(self) -> Remote:
        return self.scene.launch.remotes[self.me.agent]

    async def _converse(self, ctx: Context) -> Any:
        ctx._ordinal = self.past.inherited  # What comes before belongs to tasks that earlier attempts gave up.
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

    async def _send(self, ctx: Context, content: Json, question: Progress | None) -> Progress:
        async def a2a_send(content: Json) -> Progress:
            return await self._remote.send(ctx.idempotency_key, content, question)

        return await ctx.step(a2a_send, content)

    async def _follow(self, ctx: Context, progress: Progress) -> Progress:
        """The wait comes before the step that records its end, since a pause would have to sit out a step."""
        found: Progress | RemoteError = progress
        recorded = self.past.effects[ctx._ordinal : ctx._ordinal + 1]
        if self.scene.launch.stand_in is None and StepFinished not in map(type, recorded):
            try:
                found = await self._remote.follow(progress)
            except RemoteError as error:
                found = error

        async def a2a_follow() -> Progress:
            if isinstance(found, RemoteError):
                raise found
            return found

        return await ctx.step(a2a_follow)
