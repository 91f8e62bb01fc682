"""The llm agent: it asks a model and runs the model's calls, until the model answers or hands off."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ....topology import specs
from ....topology.errors import ShapeError
from ....topology.values import EMPTY_OBJECT, NULL, Json, as_text
from ....topology.views import SharedJson
from ...kernel.actor import Ref
from ...log.content import with_files_named, without_media
from ...log.conversation import call_id, digest_of, holder_of, limits_of, messages_of, truncations_in
from ...log.events import (
    AnswerRejected,
    HandedOff,
    MessageReceived,
    ModelFailed,
    ModelReplied,
    Nudged,
    Prompted,
    Summarized,
    Truncated,
)
from ...log.failure import Failed, Failure
from ...log.folds.branch import Outcome, returned_by_id
from ...log.folds.outcomes import merge
from ...ports.model import Content, Message, Reply, Request, Text, ToolCall
from ...session.messages import Append
from ..activation import Handoff
from ..agent import AgentActor
from ..branch import outcome_of
from . import compaction, stuck, truncation
from .answers import output_of, without_thinking
from .model_call import ModelCall, Overflow
from .request_keys import RequestKeys
from .tool_call import CallResult, CallSpec, ClientTool, ReadResult, Target, ToolCallActor, branch_of
from .toolbox import Toolbox
from .transcript import BETWEEN_TURNS, Transcript

NO_INPUT = "(no input)"
"""Providers refuse a conversation that does not open with some text from the user."""

_saw_no_messages = attrgetter("no_messages")


class LlmActor(AgentActor[specs.LLM]):
    async def attempt(self) -> Outcome:
        topology, binding = self.run.config.topology, self.run.config.bindings[self.me.agent]
        self._shape = topology.outputs.get(self.me.agent)
        self._exchanges = self.me.exchanges
        self._calls = 0
        self._models, self._keys = binding.models, RequestKeys(binding.models)
        self._no_messages = False
        chat = self.run.chat if self.run.chat and self.me.agent in self.run.chat.agents else None
        instruction, holder = await self._open(chat.instruction if chat else "")
        if holder is not None:
            return await self._hand_off(holder, ())
        entity = self.run.message.entity if self.run.message else None
        self._toolbox = await Toolbox.open(
            self.me.agent, self.spec, topology, binding, entity, chat.tools if chat else ()
        )
        request = Request(
            agent=self.me.agent,
            branch=self.path,
            instruction=instruction,
            messages=(),
            tools=self._toolbox.definitions,
            params_json=binding.models[0].params_json,
            output_schema_json=NULL if self._shape is None else self._shape.schema,
        )
        transcript, streaks, received = self._transcript, stuck.Streaks(), 0
        has_limits = self._handoff.summarize_after_tokens or self._toolbox.limits_output
        while True:
            if not self._no_messages:
                await transcript.take_messages()
            self._no_messages = False
            try:
                if has_limits or transcript.overflows or transcript.upcoming:
                    await self._compact(request)
                if received < transcript.received:
                    streaks, received = stuck.Streaks(), transcript.received
                if not isinstance(reply := transcript.upcoming, ModelReplied):
                    call = self._next_call(request, with_tools=streaks.turns < self.spec.max_turns)
                    reply = self._event_of(await call.run(), call)
            except Overflow as overflow:  # The next round shortens the conversation.
                transcript.add_live(overflow.event)
                continue
            await transcript.record(reply)
            if outcome := await self._take_turn(reply, streaks):
                return outcome

    async def _open(self, added_instruction: str) -> tuple[str, str | None]:
        """Log the prompt. Gives the instruction, and the agent that has this conversation, if that is another."""
        spec, me = self.spec, self.me
        text, media = without_media(me.input)
        input = self.input if text is me.input else SharedJson(text)
        instruction = with_files_named(self.render("instruction", spec.instruction, input)) if spec.instruction else ""
        if added_instruction:
            instruction = f"{instruction}\n\n{added_instruction}" if instruction else added_instruction
        if self._shape is not None:
            request_for_json = (
                f"Give your final answer as JSON alone, fitting this JSON Schema:\n{as_text(self._shape.schema)}"
            )
            instruction = f"{instruction}\n\n{request_for_json}" if instruction else request_for_json
        instruction = self.secrets.mask(instruction)
        memory = self._memory = spec.memory if isinstance(spec.memory, specs.Memory) else specs.Memory()
        holder = None
        content: tuple[Content, ...] = ()
        if handoff := me.handoff:
            threshold = memory.summarize_after_tokens or handoff.summarize_after_tokens
            self._handoff = replace(handoff, messages=(), truncations=(), summarize_after_tokens=threshold)
            messages, truncations = list(handoff.messages), handoff.truncations
        else:
            remembers = not me.concurrent if spec.memory is None else spec.memory is not False
            self._handoff = Handoff((), (), remembers, memory.summarize_after_tokens)
            earlier = list(islice(me.exchanges.newest_first(me.agent), memory.last_turns))[::-1] if remembers else []
            messages = messages_of(earlier)
            holder = holder_of(me.exchanges.newest_first(me.agent)) if earlier else None
            truncations = truncations_in(messages, limits_of(earlier))
            prompt = self.render("prompt", spec.prompt, input) if spec.prompt else "" if text == NULL else as_text(text)
            content = (Text(with_files_named(prompt) if prompt.strip() else NO_INPUT), *media)
        self._transcript = Transcript(
            self, self.history, messages, truncations, handoff.remembered if handoff else len(messages)
        )
        await self._record(
            Prompted,
            instruction=instruction,
            content=content,
            memory=self._handoff.remembers,
            last_turns=memory.last_turns,
        )
        if recorded := self._transcript.upcoming:
            return instruction, recorded.to if isinstance(recorded, HandedOff) else None
        return instruction, holder if holder and holder != me.agent and holder in self._reachable() else None

    def _reachable(self) -> list[str]:
        """The agents that a chain of handoffs can lead to, as the topology is now."""
        found = [self.me.agent]
        for name in found:
            targets = getattr(self.run.config.topology.agents[name], "hands_off_to", ())
            found += [target for target in targets if target not in found]
        return found

    async def _take_turn(self, reply: ModelReplied, streaks: stuck.Streaks) -> Outcome | None:
        """Act on one reply. Gives the agent's outcome if this was its last turn."""
        cut_off, paused = reply.finish == "length", reply.finish == "pause"
        calls = [part for part in reply.content if type(part) is ToolCall]
        needs_text = not calls or reply.finish == "refusal"
        text = without_thinking(self._transcript.messages[-1].text, cut_off=cut_off) if needs_text else ""
        empty = not (calls or paused or text.strip())
        # If the log shows that this answer was rejected or overtaken by a message, replay does not judge it again.
        if (
            (recorded := self._transcript.upcoming)
            and not calls
            and type(recorded) in (AnswerRejected, MessageReceived)
        ):
            streaks.judge(calls, empty=False, handoff_refused=False)
            if isinstance(recorded, AnswerRejected):
                streaks.rejections += 1
                await self._transcript.record(recorded)
            return None
        handoffs = self._toolbox.handoffs
        transfer = next((call for call in calls if call.name in handoffs), None) if handoffs else None
        target = transfer and handoffs[transfer.name]
        if target and self._handoff.holders.count(target) >= stuck.HOLDS_PER_AGENT:
            transfer = None
        if reply.finish == "refusal":
            raise self._rejection("ModelRefusal", f"the model refused to answer: {text}".rstrip(": "), reply)
        if cut_off and empty:  # Reasoning can take all of a reply's tokens.
            raise self._rejection(
                "TokenLimit", "the model reached its token limit before it answered; raise max_tokens", reply
            )
        if found := streaks.judge(calls, empty=empty, handoff_refused=bool(target and not transfer)):
            raise self._rejection(found.reason, found.message, reply)
        is_last = streaks.turns >= self.spec.max_turns + (self.spec.on_max_turns == "answer")
        if streaks.turns >= self.spec.max_turns and not transfer and (calls or paused or empty):
            if is_last:
                raise self._rejection("MaxTurns", f"it had no answer after max_turns: {self.spec.max_turns}", reply)
            await self._run_calls(calls, lambda *_: CallResult.of("denied", "The tool did not run: no turns are left."))
            await self._record(Nudged, text=stuck.LAST_NUDGE)
        elif calls:
            await self._run_calls(calls, partial(self._target_of, transfer), cut_off=cut_off)
            if target and transfer:
                return await self._hand_off(target, (self.me.agent,))
            polling = self._toolbox.polling and all(call.name in self._toolbox.polling for call in calls)
            if not polling and streaks.is_repeating(self._transcript.messages[-1]):
                await self._record(Nudged, text=stuck.REPEAT_NUDGE)
        elif empty:
            await self._record(Nudged, text=stuck.EMPTY_NUDGE)
        elif not paused:
            try:
                write = partial(self.run.config.topology.readers.encode_output, self.me.agent)
                return await self._answer(output_of(text, self._shape, write, cut_off=cut_off))
            except ShapeError as error:
                reason = f"it was cut off by the token limit ({error})" if cut_off else str(error)
            streaks.rejections += 1
            if streaks.rejections > stuck.MAX_REJECTIONS or is_last:
                raise self._rejection("InvalidOutput", f"its answer does not fit `output`: {reason}", reply)
            await self._record(AnswerRejected, reason=reason)
        return None

    async def _answer(self, output: Json) -> Outcome | None:
        """Finish, unless a message has come."""
        while not isinstance(self._transcript.upcoming, MessageReceived):
            history = await self.finish(self.final(output), self._transcript.ordinal, unless_messages=True)
            if history is not None:
                return outcome_of(history)
            if await self._transcript.take_messages():  # Another activation of this agent may have taken them.
                break
        return None

    def _next_call(self, request: Request, *, with_tools: bool) -> ModelCall:
        transcript = self._transcript
        tools = (*request.tools, self._toolbox.reader) if transcript.truncations else request.tools
        request = replace(
            request, messages=self._shown(), tools=tools if with_tools else (), remembered=transcript.remembered
        )
        # Under `last_turns` the oldest turn drops out with each run, so caching the conversation is useless.
        chats = len(request.messages) > 1 and self._handoff.remembers and not self._memory.last_turns
        continues = bool(request.tools) or chats
        return ModelCall(self, self._models, self._keys, request, transcript.ordinal, continues=continues)

    def _event_of(self, reply: Reply, call: ModelCall) -> ModelReplied:
        """The event for a new reply, in which each of its tool calls has an id."""
        content, index = list(reply.content), self._calls
        for position, part in enumerate(content):
            if type(part) is ToolCall:
                index += 1
                content[position] = replace(part, id=call_id(self.run.number, self.path, index, part))
        return ModelReplied(
            run=self.run.id,
            branch=self.path,
            ordinal=self._transcript.ordinal,
            content=tuple(content),
            finish=reply.finish,
            usage=reply.usage,
            model=call.answered_by,
            request=call.request,
            reused=call.reused,
            masked=call.masked,
        )

    def _shown(self) -> tuple[Message, ...]:
        return truncation.shown(self._transcript.messages, self._transcript.truncations, self._toolbox.reader.name)

    async def _compact(self, request: Request) -> None:
        """Cut results and summarise turns, as the log says or else as the next request needs."""
        transcript = self._transcript
        while True:
            if (recorded := transcript.upcoming) and type(recorded) in BETWEEN_TURNS:
                await transcript.record(recorded)
            elif recorded is not None or not (step := self._next_compaction()):
                return
            elif isinstance(step, compaction.Summary):
                await self._summarize(request, step)
            else:
                await self._record(Truncated, limits=step)
            await transcript.take_messages()

    def _next_compaction(self) -> compaction.Summary | compaction.Limits | None:
        transcript, toolbox, threshold = self._transcript, self._toolbox, self._handoff.summarize_after_tokens
        messages, cut, summarised = self._shown(), transcript.truncations, transcript.just_summarised
        if limits := compaction.planned_limits(messages, cut, toolbox.max_output, threshold, toolbox.reader.name):
            return limits
        if not transcript.overflows:
            return compaction.planned_summary(messages, threshold) if threshold and not summarised else None
        if step := compaction.after_overflow(messages, cut, len(transcript.overflows), just_summarised=summarised):
            return step
        cause = transcript.overflows[0].error
        advice = "no result or earlier turn is left to shorten, so shorten the prompt, the instruction or the tools"
        # The refusals are voided, so that a new attempt, perhaps on a larger model, asks again.
        raise Failed(
            replace(cause, message=f"{cause.message} ({advice})"), tuple(each.ordinal for each in transcript.overflows)
        )

    async def _summarize(self, request: Request, summary: compaction.Summary) -> None:
        request = compaction.request_for(request, self._shown(), summary)
        call = ModelCall(self, self._models, self._keys, request, self._transcript.ordinal, continues=False)
        reply, messages = await call.run(), self._transcript.messages
        text = without_thinking(reply.text, cut_off=reply.finish == "length")
        if reply.finish == "refusal" or not text.strip():
            failure = Failure("NoSummary", "the model gave no summary of the conversation", self.path)
            event = ModelFailed(**self._next_position(), error=failure, usage=reply.usage, reused=call.reused)
            await self.ask_session(Append(event))
            raise Failed(failure)
        kept, digest = len(messages) - summary.count, digest_of(messages)
        origin = {"model": call.answered_by, "request": call.request, "reused": call.reused, "masked": call.masked}
        await self._record(Summarized, text=text, kept=kept, usage=reply.usage, digest=digest, **origin)

    async def _run_calls(
        self, calls: list[ToolCall], target_of: Callable[[ToolCall, str, int], Target], *, cut_off: bool = False
    ) -> None:
        if not calls:
            return
        first, state = self._calls + 1, self.state.fork()
        self._calls += len(calls)

        is_new, key_scope = not self.history.effects, self.history.notes.key_scope

        def start() -> Iterator[Ref]:
            for index, call in enumerate(calls, first):
                path, shortened = branch_of(self.path, call, index), cut_off and index == self._calls
                target, parameters = target_of(call, path, index), self._toolbox.parameters.get(call.name, EMPTY_OBJECT)
                spec = CallSpec(
                    self.me.agent,
                    path,
                    index,
                    call,
                    shortened,
                    state,
                    target,
                    parameters,
                    is_new,
                    key_scope,
                    self.input,
                )
                yield ToolCallActor.start(self.kernel, self.actor_ref, self.run, spec)

        outcomes = [Outcome()] * len(calls)
        await self.supervise(start(), self.spec.max_concurrency, outcomes.__setitem__)
        if exchanges := merge(self.state, outcomes).exchanges:
            self._exchanges = self._exchanges.then(exchanges)
        self._transcript.add_results(calls, returned_by_id(outcomes))
        self._no_messages = is_new and all(map(_saw_no_messages, outcomes))

    def _target_of(self, transfer: ToolCall | None, call: ToolCall, path: str, index: int) -> Target:
        toolbox = self._toolbox
        if call.name in toolbox.tools:
            return toolbox.tools[call.name]
        if call.name in toolbox.client_tools:
            return ClientTool()
        if call.name == toolbox.reader.name and self._transcript.truncations:
            return ReadResult(tuple(self._transcript.truncations.values()))
        if call.name in toolbox.calls:
            return self.child(
                call.name, path, index, NULL, exchanges=self._exchanges, round=None, concurrent=True, call=call.id
            )
        if call.name not in toolbox.handoffs:
            return CallResult.of("invalid", toolbox.refusal(call.name))
        if transfer is None:
            return CallResult.of(
                "denied", "Not transferred: the conversation has been passed around enough. Answer it yourself."
            )
        target = toolbox.handoffs[transfer.name]
        if call is transfer:
            return CallResult.of("ok", f"Transferred to {target}.")
        return CallResult.of("denied", f"Not transferred: only the first transfer counts, which was to {target}.")

    async def _hand_off(self, target: str, holders: tuple[str, ...]) -> Outcome:
        event = HandedOff(**self._next_position(), to=target)
        await self._transcript.record(event)
        handoff = replace(
            self._handoff,
            messages=tuple(self._transcript.messages),
            holders=self._handoff.holders + holders,
            truncations=tuple(self._transcript.truncations.values()),
            remembered=self._transcript.remembered,
        )
        child = self.child(
            target, event.child, self._calls + 1, self.me.input, exchanges=self._exchanges, handoff=handoff
        )
        outcome = await self.run_child(child)
        if outcome.error:
            raise Failed(outcome.error, (event.ordinal,))
        self.state.apply(outcome.writes)
        return outcome_of(await self.finish(self.final(outcome.output), self._transcript.ordinal))

    async def _record(
        self, kind: type[Prompted | Nudged | AnswerRejected | Summarized | Truncated], **fields: Any
    ) -> None:
        await self._transcript.record(kind(**self._next_position(), **fields))

    def _next_position(self) -> dict[str, Any]:
        return {"run": self.run.id, "branch": self.path, "ordinal": self._transcript.ordinal}

    def _rejection(self, kind: str, message: str, reply: ModelReplied) -> Failed:
        """A failure that voids the reply, so that a new attempt asks the model again."""
        return Failed(Failure(kind, message, self.path), (reply.ordinal,))
