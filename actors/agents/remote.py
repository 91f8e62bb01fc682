"""The a2a agent. It drives a remote task with `ctx.step` and `ctx.receive`, so it replays as a function does."""

from typing import Any, cast

from msgspec.structs import replace

from ...topology import specs
from ...topology.values import Json, encode
from ..log.events import StepFinished
from ..log.folds.branch import Outcome
from ..ports.remote import RemoteError, RemoteStatus
from .agent import AgentActor
from .branch import outcome_of
from .function.context import Context
from .function.execution import Execution


class RemoteActor(AgentActor[specs.A2A]):
    async def attempt(self) -> Outcome:
        execution = Execution(self, self.state, self.history)
        execution.ordinal = self.history.inherited  # Earlier ordinals belong to tasks that were abandoned.
        ctx = Context(execution, self.me.agent, cast(AgentActor[Any], self))
        return await execution.execute(self._converse, (ctx, execution), None, RemoteActor._finish)

    async def _finish(self, value: Any, effects: int, merged: object) -> Outcome:
        return outcome_of(await self.finish(self.final(encode(value, "the remote agent's output")), effects))

    async def _converse(self, ctx: Context, execution: Execution) -> Any:
        status = await self._send(ctx, self.me.input, None)
        while True:
            match status.state:
                case "working":
                    status = await self._follow(ctx, status, execution.ordinal)
                case "asking":
                    await ctx.emit({"question": status.content})
                    answer = await ctx.receive()
                    status = await self._send(ctx, answer.data_json, status)
                case "completed":
                    return status.content
                case "blocked" | "failed":
                    raise RemoteError(status.content)

    async def _send(self, ctx: Context, content: Json, question: RemoteStatus | None) -> RemoteStatus:
        async def a2a_send(content: Json) -> RemoteStatus:
            return self._checked(
                await self.run.config.remotes[self.me.agent].send(ctx.idempotency_key, content, question)
            )

        return await ctx.step(a2a_send, content)

    async def _follow(self, ctx: Context, status: RemoteStatus, ordinal: int) -> RemoteStatus:
        """Wait for the task outside a step, since a pause waits for running steps. A step then logs the status."""
        found: RemoteStatus | RemoteError = status
        recorded = self.history.effects[ordinal : ordinal + 1]
        if self.run.config.step_override is None and StepFinished not in map(type, recorded):
            try:
                found = await self.run.config.remotes[self.me.agent].follow(status)
            except RemoteError as error:
                found = error

        async def a2a_follow() -> RemoteStatus:
            if isinstance(found, RemoteError):
                raise found
            return self._checked(found)

        return await ctx.step(a2a_follow)

    def _checked(self, status: RemoteStatus) -> RemoteStatus:
        """With a mask in one of its ids, the task could not be followed or answered."""
        if self.secrets and self.secrets.are_in(encode(replace(status, content=None))):
            raise RemoteError("a secret is in the remote task's ids or its status, which cannot be masked")
        return status
