"""One model turn. Each try gets a permit, logs `model_called` and sends the request. Retries and fallback are here."""

import asyncio
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import astuple, replace

from ...errors import ModelError
from ...kernel.actor import ask, tell
from ...kernel.future import Future
from ...log.events import (
    ModelAnswer,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    ReasoningToken,
    Streamed,
    Summarized,
    Token,
)
from ...log.failure import Failed, Failure
from ...ports.model import Reasoning, Reply, Request, Text, ToolCall, Usage
from ...ports.reuse import TakeAnswer
from ...ports.tracing import NO_SPAN
from ...services.limiter import (
    MAX_RETRY_AFTER_SECONDS,
    AcquirePermit,
    Grant,
    ReleasePermit,
    ReplyStarted,
    RequestFailed,
)
from ...session.messages import Append, Held
from ..activation import BoundModel
from ..agent import AgentActor
from ..branch import is_teardown
from ..hooks import Hooks
from . import per_model
from .request_keys import KEY_CHARACTERS, RequestKeys
from .tokens import Tokens

T = TypeVar("T", Reply, Usage, Reasoning)

_CANCELLED = Failure("Cancelled", "the request was cancelled")
_NO_USAGE = Usage()
_DECODERS: dict[type, msgspec.json.Decoder[Any]] = {
    kind: msgspec.json.Decoder(kind) for kind in (Reply, Usage, Reasoning)
}


class Overflow(Exception):
    """The request was too long, as this logged event says."""

    def __init__(self, event: ModelFailed) -> None:
        self.event = event


class ModelCall:
    """`models` are tried in order. A request that `continues` is likely to be a prefix of the next one."""

    def __init__(
        self,
        actor: AgentActor[Any],
        models: Sequence[BoundModel],
        keys: RequestKeys,
        request: Request,
        ordinal: int,
        *,
        continues: bool,
    ) -> None:
        self.answered_by = ""
        """The label of the model that gave the reply, unless a hook did."""
        self.request = ""
        self.reused = 0
        """This and `request` are for the fields of `ModelAnswer`."""
        self.masked = False
        self._keys = keys
        self._has_key = False
        self._actor = actor
        self._models = models
        self._model, self._position = models[0], 0
        self._request = request
        self._ordinal = ordinal
        self._continues = continues
        self._usage_so_far = _NO_USAGE
        self._tries = 0
        self._streams = True
        self._tokens: Tokens | None = None
        self._caching = False
        """Whether the limiter waits to hear that the reply has begun."""
        self._span = NO_SPAN

    async def run(self) -> Reply:
        """The reply, after any changes by hooks."""
        config = self._actor.run.config
        try:
            reply = await (self._between_hooks() if config.hooks else self._send())
            if config.secrets:
                reply = self._mask(reply)
            if self._tokens:
                self._tokens.end()
            if self._span is not NO_SPAN:
                self._usage_so_far = reply.usage
                self._span.record(reply)
            return reply
        finally:
            self._end_span()

    def _mask(self, reply: Reply) -> Reply:
        """A tool's name is the model's own text, unless it is one that was offered."""
        secrets = self._actor.secrets
        offered = {tool.name for tool in self._request.tools}
        content = tuple(
            replace(part, name=secrets.mask(part.name)) if type(part) is ToolCall and part.name not in offered else part
            for part in secrets.mask(reply.content)
        )
        self.masked |= content != reply.content
        return replace(reply, content=content)

    def _end_span(self) -> None:
        if self._span is not NO_SPAN:
            self._span.record(per_model.priced(self._usage_so_far, self._model.price))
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
        if self._actor.secrets:
            reply = self._mask(reply)
        self._usage_so_far, self._streams = reply.usage, True
        try:
            changed = replace(checked_copy(await hooks.after_model(self._request, reply), Reply), usage=reply.usage)
        except asyncio.CancelledError:
            self._note_cancelled()
            raise
        except Exception as error:
            failure = Failure.of(error, self._actor.path)
            self._span.record(failure)
            await self._actor.ask_session(Append(replace(self._failed(failure), reused=self.reused)))
            raise Failed(failure) from None
        if changed != reply:  # The log will not have what the model said, and a later run may have other hooks.
            self.request = ""
        self._report(changed.text)
        return changed

    def _note_cancelled(self) -> None:
        if self._actor.actor_ref.is_alive():
            ask(self._actor.run.session, Append(self._failed(_CANCELLED)))

    async def _send(self) -> Reply:
        self._has_key = self._keys.update(self._request)
        if self._has_key and (index := self._actor.run.answers):
            take = TakeAnswer(self._keys.candidates(), self._actor.me.lineage, self._actor.path, self._ordinal)
            if recorded := await ask(index, take):
                return await self._reuse(recorded)
        for position, model in enumerate(self._models):
            self._model, self._position, self._tries = model, position, 0
            if reply := await self._send_to(model):
                self.answered_by, self.request = model.label, self._key_of(reply)
                return reply
        raise AssertionError("the last model has no fallback, so it answers or raises")

    async def _reuse(self, recorded: ModelAnswer) -> Reply:
        self.request, self.reused = recorded.request[:KEY_CHARACTERS] + self._actor.me.lineage, recorded.seq
        if isinstance(recorded, ModelFailed):
            await self._overflow(replace(recorded.error, branch=self._actor.path))
        assert isinstance(recorded, ModelReplied | Summarized)
        reply = (
            Reply(recorded.content, recorded.finish)
            if isinstance(recorded, ModelReplied)
            else Reply((Text(recorded.text),))
        )
        self.answered_by = recorded.model
        self._report(reply.text)
        return reply

    async def _overflow(self, failure: Failure) -> NoReturn:
        """The same request would be too long again, so this answer can be reused as a reply can."""
        event = replace(self._failed(failure, overflow=True), request=self.request, reused=self.reused)
        await self._actor.ask_session(Append(event))
        raise Overflow(event) from None

    def _key_of(self, reply: Reply | None) -> str:
        key = self._keys.of_answer(self._position, reply) if self._has_key else ""
        return key and key + self._actor.me.lineage

    async def _send_to(self, model: BoundModel) -> Reply | None:
        """None if the next model is to take over."""
        limiter, holder = self._actor.run.limiter, self._actor.actor_ref
        request = per_model.request_for(self._request, model, self._models[0])
        if model.cache and self._continues:
            request = replace(request, cache="conversation")
        permit = AcquirePermit(
            holder,
            model.quota,
            per_model.estimate(request) if model.quota.tpm else 0,
            has_fallback=model is not self._models[-1],
            prefixes=per_model.cacheable_prefixes(request) if model.cache else (),
            caches=self._continues,
        )
        outcome: Reply | Held | float | None = None
        try:
            # The permit comes first, so that a pause or a spent budget also stops the calls that queue for one.
            while (grant := await ask(limiter, permit)) != "down":
                if type(outcome := await self._use_permit(request, grant)) is not float:
                    break
                await asyncio.sleep(outcome)
        finally:
            self._caching = False
            tell(limiter, ReleasePermit(holder, outcome.usage.total_tokens if type(outcome) is Reply else None))
        if type(outcome) is Held:
            await Future[None]()  # The run is halting, and will stop this agent.
        return outcome if type(outcome) is Reply else None

    async def _use_permit(self, request: Request, grant: Grant) -> Reply | Held | float | None:
        """The reply, or the seconds to wait before another permit, or None if the next model is to take over."""
        actor = self._actor
        if grant == "go and cache" and request.cache == "none":
            request = replace(request, cache="instruction")
        called = ModelCalled(run=actor.run.id, branch=actor.path, ordinal=self._ordinal, model=self._model.label)
        while type(answer := await actor.ask_session(Append(called))) is not Held:
            self._usage_so_far, self._caching = _NO_USAGE, grant == "go and cache"
            self._tries += 1
            try:
                if (trace := actor.run.trace) is None:
                    given = await self._model.model.respond(request, self._report)
                else:
                    self._span = actor.request_span = trace.request(self._model.label, request, self._tries)
                    with self._span:
                        given = await self._model.model.respond(request, self._report)
                reply = checked_copy(given, Reply)
            except (Exception, asyncio.CancelledError, SystemExit) as error:
                self._caching = False
                self._tokens = None  # What it held back may be the start of a secret. The next try starts over.
                if isinstance(error, asyncio.CancelledError) and is_teardown(error):
                    self._note_cancelled()
                    raise
                failure = Failure.of(error, actor.path)
                self._span.record(failure)
                self._end_span()
                cause = error if isinstance(error, ModelError) else ModelError("")
                if not cause.adapted:
                    return await self._after_failure(failure, cause)
                # The adapted request uses up no retry: it is sent at once, even under `max_retries: 0`.
                await actor.ask_session(Append(self._failed(failure, retrying=True)))
            else:
                usage = self._usage_so_far if reply.usage == _NO_USAGE else reply.usage
                return per_model.signed(reply, self._model, usage)
        return answer

    async def _after_failure(self, failure: Failure, error: ModelError) -> float | None:
        actor = self._actor
        if error.overflow:
            self.request = self._key_of(None)
            await self._overflow(failure)
        seconds, retrying = None, False
        if error.retryable or error.unavailable:
            report = RequestFailed(actor.actor_ref, error.throttled, error.retry_after, error.unavailable)
            seconds = await ask(actor.run.limiter, report)
            retrying = seconds is not None or self._model is not self._models[-1]
            if seconds is None:
                failure = replace(failure, message=failure.message + self._why_not_again(error))
        if not retrying and self._model is not self._models[0]:
            failure = replace(failure, message=f"{failure.message} (as the fallback of {self._models[0].label})")
        await actor.ask_session(Append(self._failed(failure, retrying=retrying)))
        if not retrying:
            raise Failed(failure) from None
        return None if seconds is None else float(seconds)

    def _why_not_again(self, error: ModelError) -> str:
        if (wait := error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            return f" (it asks for a wait of {wait:,.0f} s, and tellask waits {MAX_RETRY_AFTER_SECONDS:g} s at most)"
        return f" (gave up after {self._tries} tries)" if self._tries > 1 else ""

    def _report(self, item: str | Reasoning | Usage | None) -> None:
        if self._caching:
            self._caching = False
            tell(self._actor.run.limiter, ReplyStarted(self._actor.actor_ref))
        if isinstance(item, str):
            self._stream(Token, item)
        elif isinstance(item, Usage):
            self._usage_so_far = checked_copy(item, Usage)
        elif isinstance(item, Reasoning):
            self._stream(ReasoningToken, checked_copy(item, Reasoning).text)
        elif item is not None:
            raise ModelError(f"the model reported a {type(item).__name__}, which is neither text nor a Usage")

    def _stream(self, kind: type[Streamed], text: str) -> None:
        if text and self._streams and self._request.purpose == "turn":
            if self._tokens is None:
                self._tokens = Tokens(self._actor, self._request.agent)
            self._tokens.add(kind, text)

    def _failed(self, failure: Failure, *, retrying: bool = False, overflow: bool = False) -> ModelFailed:
        return ModelFailed(
            run=self._actor.run.id,
            branch=self._actor.path,
            ordinal=self._ordinal,
            error=failure,
            usage=per_model.priced(self._usage_so_far, self._model.price),
            retrying=retrying,
            overflow=overflow,
        )


def checked_copy(value: object, kind: type[T]) -> T:
    """Round-trip a model's value through JSON. A model may be user code, and the log must be able to read it back."""
    try:
        if not isinstance(value, kind):
            raise TypeError(f"it is a {type(value).__name__}")
        copy: T = _DECODERS[kind].decode(msgspec.json.format(msgspec.json.encode(value), indent=-1))
        if type(usage := getattr(copy, "usage", copy)) is Usage and min(astuple(usage)) < 0:
            raise ValueError("a count is negative")
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ModelError(f"the model did not give a valid {kind.__name__}: {error}") from None
    return copy
