"""One model turn: a permit, a logged intent and a request, again and again until it succeeds or may not be retried."""

import asyncio
from typing import TypeVar

import msgspec
from msgspec.structs import astuple, replace

from ..conversation import BYTES_PER_TOKEN, estimate_tokens
from ..errors import ModelError
from ..events import ModelCalled, ModelFailed, Token
from ..failure import Failed, Failure
from ..kernel.actor import ask, tell
from ..kernel.future import Future
from ..limiter import MAX_RETRY_AFTER_SECONDS, Permit, Release, Setback
from ..model import Reply, Request, Usage
from ..scene import Binding
from ..session.messages import Append, Held
from ..tracing import NO_SPAN
from .branch import BranchActor, is_teardown
from .hooks import Hooks

T = TypeVar("T", Reply, Usage)

_CANCELLED = Failure("Cancelled", "the request was cancelled")


class ModelCall:
    def __init__(self, actor: BranchActor, binding: Binding, request: Request, ordinal: int) -> None:
        self._actor = actor
        self._binding = binding
        self._request = request
        self._ordinal = ordinal
        self._known = Usage()
        self._tries = 0
        self._streams = True
        self._span = NO_SPAN

    async def run(self) -> Reply:
        """The reply, as the system's hooks leave it."""
        try:
            reply = await self._between_hooks()
            self._known = reply.usage
            self._span.record(reply)
            return reply
        finally:
            self._end_span()

    def _end_span(self) -> None:
        if self._span is not NO_SPAN:
            self._span.record(self._priced(self._known))
            self._span.end()
            self._span = NO_SPAN

    async def _between_hooks(self) -> Reply:
        hooks = Hooks(self._actor, self._request.agent)
        before = await hooks.before_model(self._request)
        # Streamed text would get past a hook that is there to change it.
        self._streams = not hooks.has("after_model")
        if isinstance(before, Reply):
            reply, self._streams = checked_copy(before, Reply), False
        else:
            self._request = before
            reply = await self._send()
        if self._streams:
            return reply
        self._known, self._streams = reply.usage, True
        try:
            reply = replace(checked_copy(await hooks.after_model(self._request, reply), Reply), usage=reply.usage)
        except asyncio.CancelledError:
            self._note_cancelled()
            raise
        except Exception as error:
            failure = Failure.of(error, self._actor.path)
            self._span.record(failure)
            await self._actor.log(self._failed(failure, retrying=False))
            raise Failed(failure) from None
        self._report(reply.text)
        return reply

    def _note_cancelled(self) -> None:
        if self._actor.actor_ref.is_alive():
            ask(self._actor.scene.log, self._failed(_CANCELLED, retrying=False))

    async def _send(self) -> Reply:
        actor, scene, quota = self._actor, self._actor.scene, self._binding.quota
        estimate = _estimate(self._request) if quota.tpm else 0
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
        self._tries += 1
        if actor.scene.trace is not None:
            self._span = actor.scene.trace.request(self._binding.label, self._request, self._tries)
        try:
            with self._span:
                reply = checked_copy(await self._binding.model.respond(self._request, self._report), Reply)
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            if isinstance(error, asyncio.CancelledError) and is_teardown(error):
                self._note_cancelled()
                raise
            failure, seconds = Failure.of(error, actor.path), None
            self._span.record(failure)
            self._end_span()
            if isinstance(error, ModelError) and error.retryable:
                seconds = await ask(actor.scene.limiter, Setback(actor.actor_ref, error.throttled, error.retry_after))
                if seconds is None:
                    failure = replace(failure, message=failure.message + self._why_not_again(error))
            await actor.log(self._failed(failure, retrying=seconds is not None))
            if seconds is None:
                raise Failed(failure) from None
            await asyncio.sleep(seconds)
            return None
        return replace(reply, usage=self._priced(self._known if reply.usage == Usage() else reply.usage))

    def _why_not_again(self, error: ModelError) -> str:
        if (wait := error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            return f" (it asks for a wait of {wait:,.0f} s, and tellask waits {MAX_RETRY_AFTER_SECONDS:g} s at most)"
        return f" (gave up after {self._tries} tries)" if self._tries > 1 else ""

    def _report(self, progress: str | Usage | None) -> None:
        actor = self._actor
        if isinstance(progress, str):
            if progress and self._streams and self._request.purpose == "turn" and not actor.stopping:
                token = Token(run=actor.scene.run, branch=actor.path, agent=self._request.agent, text=progress)
                tell(actor.scene.log, token)
        elif isinstance(progress, Usage):
            self._known = checked_copy(progress, Usage)
        elif progress is not None:
            raise ModelError(f"the model reported a {type(progress).__name__}, which is neither text nor a Usage")

    def _failed(self, failure: Failure, *, retrying: bool) -> Append:
        run, branch, usage = self._actor.scene.run, self._actor.path, self._priced(self._known)
        return Append(
            ModelFailed(run=run, branch=branch, ordinal=self._ordinal, error=failure, usage=usage, retrying=retrying)
        )

    def _priced(self, usage: Usage) -> Usage:
        price = self._binding.price
        cost = (usage.input_tokens * price.input + usage.output_tokens * price.output) / 1_000_000
        return replace(usage, cost=cost or usage.cost)


def _estimate(request: Request) -> int:
    """For pacing under `tpm`, until the reply says what the request really took."""
    return len(msgspec.json.encode(replace(request, messages=()))) // BYTES_PER_TOKEN + estimate_tokens(
        request.messages
    )


def checked_copy(value: object, kind: type[T]) -> T:
    """A model may be anyone's code, and what it gives goes into the log: pass it through JSON, as a reader will."""
    try:
        if not isinstance(value, kind):
            raise TypeError(f"it is a {type(value).__name__}")
        copy = msgspec.json.decode(msgspec.json.format(msgspec.json.encode(value), indent=-1), type=kind)
        if min(astuple(copy.usage if isinstance(copy, Reply) else copy)) < 0:
            raise ValueError("a count is negative")
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ModelError(f"the model did not give a valid {kind.__name__}: {error}") from None
    return copy
