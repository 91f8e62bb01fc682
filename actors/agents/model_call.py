"""One model turn: a permit, a logged intent and a request, again and again until it succeeds or may not be retried."""

import asyncio

import msgspec
from msgspec.structs import replace

from ..errors import ModelError
from ..events import ModelCalled, ModelFailed, Token
from ..failure import Failed, Failure
from ..kernel.actor import ask, tell
from ..kernel.future import Future
from ..limiter import Permit, Release, Setback
from ..model import Reply, Request, Usage
from ..scene import Binding
from ..session.messages import Append, Held
from .branch import BranchActor

BYTES_PER_TOKEN = 4
"""Only for pacing under `tpm`, until the reply says what the request really took."""

_CANCELLED = Failure("Cancelled", "the request was cancelled")


class ModelCall:
    def __init__(self, actor: BranchActor, binding: Binding, request: Request, ordinal: int) -> None:
        self._actor = actor
        self._binding = binding
        self._request = request
        self._ordinal = ordinal
        self._known = Usage()

    async def run(self) -> Reply:
        actor, scene, quota = self._actor, self._actor.scene, self._binding.quota
        estimate = len(msgspec.json.encode(self._request)) // BYTES_PER_TOKEN if quota.tpm else 0
        called = ModelCalled(run=scene.run, branch=actor.path, ordinal=self._ordinal, model=self._binding.label)
        reply = None
        try:
            while reply is None:
                # The permit comes first, so that a pause or a spent budget also stops the calls that queue for one.
                await ask(scene.limiter, Permit(actor.actor_ref, quota, estimate))
                if isinstance(await actor.log(Append(called)), Held):
                    break
                reply = await self._try()
        finally:
            tell(scene.limiter, Release(actor.actor_ref, reply.usage.total_tokens if reply else None))
        return reply or await Future[Reply]()  # Held: the run is halting, and will stop this agent.

    async def _try(self) -> Reply | None:
        actor = self._actor
        self._known = Usage()
        try:
            reply = _checked(await self._binding.model.respond(self._request, self._report))
        except asyncio.CancelledError:
            if actor.actor_ref.is_alive():
                ask(actor.scene.log, self._failed(_CANCELLED, retrying=False))
            raise
        except Exception as error:
            failure, seconds = Failure.of(error, actor.path), None
            if isinstance(error, ModelError) and error.retryable:
                seconds = await ask(actor.scene.limiter, Setback(actor.actor_ref, error.throttled, error.retry_after))
            await actor.log(self._failed(failure, retrying=seconds is not None))
            if seconds is None:
                raise Failed(failure) from None
            await asyncio.sleep(seconds)
            return None
        return replace(reply, usage=self._priced(reply.usage if reply.usage.total_tokens else self._known))

    def _report(self, progress: str | Usage) -> None:
        actor = self._actor
        if isinstance(progress, Usage):
            self._known = progress
        elif progress and not actor.stopping:
            tell(
                actor.scene.log, Token(run=actor.scene.run, branch=actor.path, agent=self._request.agent, text=progress)
            )

    def _failed(self, failure: Failure, *, retrying: bool) -> Append:
        run, branch, usage = self._actor.scene.run, self._actor.path, self._priced(self._known)
        return Append(
            ModelFailed(run=run, branch=branch, ordinal=self._ordinal, error=failure, usage=usage, retrying=retrying)
        )

    def _priced(self, usage: Usage) -> Usage:
        price = self._binding.price
        cost = (usage.input_tokens * price.input + usage.output_tokens * price.output) / 1_000_000
        return replace(usage, cost=cost or usage.cost)


def _checked(reply: object) -> Reply:
    """A model may be anyone's code, and what it returns goes into the log: pass it through JSON, as a reader will."""
    try:
        if isinstance(reply, Reply):
            return _decode_reply(msgspec.json.format(msgspec.json.encode(reply), indent=-1))
        problem = f"it is a {type(reply).__name__}"
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        problem = str(error)
    raise ModelError(f"the model did not return a valid Reply: {problem}")


_decode_reply = msgspec.json.Decoder(Reply).decode
