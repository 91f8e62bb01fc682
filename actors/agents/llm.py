"""An agent that asks a model, and runs what that calls, until it answers or hands the conversation on."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ...topology import specs
from ...topology.errors import ShapeError
from ...topology.values import NULL, Json, as_text
from ..content import without_images
from ..conversation import call_id, digest_of, holder_of, messages_of, results_of
from ..events import AnswerRejected, HandedOff, MessageReceived, ModelFailed, ModelReplied, Nudged, Prompted, Summarized
from ..failure import Failed, Failure
from ..kernel.actor import Ref
from ..model import Image, Reply, Request, Text, ToolCall
from ..scene import Handover, Outcome, returned_by_id
from ..session.messages import Append
from . import stuck, summaries
from .agent import AgentActor
from .answers import output_of
from .branch import outcome_of
from .model_call import ModelCall
from .tool_call import Assignment, Target, ToolCallActor, Verdict, branch_of
from .toolbox import Toolbox
from .transcript import Transcript

NO_INPUT = "(no input)"
"""Providers refuse a conversation that does not open with some text from the user."""


class LlmActor(AgentActor[specs.LLM]):
    async def attempt(self) -> Outcome:
        topology, binding = self.scene.launch.topology, self.scene.launch.bindings[self.me.agent]
        self._shape = topology.outputs.get(self.me.agent)
        self._exchanges = self.me.exchanges
        self._calls = 0
        instruction, holder = await self._open()
        if holder is not None:
            return await self._hand_off(holder, ())
        self._toolbox = await Toolbox.open(self.me.agent, self.spec, topology, binding)
        request = Request(
            agent=self.me.agent,
            branch=self.path,
            instruction=instruction,
            messages=(),
            tools=self._toolbox.definitions,
            params_json=binding.params_json,
            output_schema_json=NULL if self._shape is None else self._shape.schema,
        )
        streaks, letters = stuck.Streaks(), 0
        while True:
            await self._transcript.read_mail()
            await self._summarize(request)
            if letters < self._transcript.letters:
                streaks, letters = stuck.Streaks(), self._transcript.letters
            if outcome := await self._take_turn(await self._ask(request), streaks):
                return outcome

    async def _open(self) -> tuple[str, str | None]:
        """Log the prompt. Gives the instruction, and the agent that has this conversation, if that is another."""
        spec, me = self.spec, self.me
        input, images = without_images(me.input)
        instruction = self.render("instruction", spec.instruction, input) if spec.instruction else ""
        if self._shape is not None:
            wish = f"Give your final answer as JSON alone, fitting this JSON Schema:\n{as_text(self._shape.schema)}"
            instruction = f"{instruction}\n\n{wish}" if instruction else wish
        memory = spec.memory if isinstance(spec.memory, specs.Memory) else specs.Memory()
        holder = None
        content: tuple[Text | Image, ...] = ()
        if handover := me.handover:
            threshold = memory.summarize_after_tokens or handover.summarize_after_tokens
            self._terms = replace(handover, messages=(), summarize_after_tokens=threshold)
            messages = list(handover.messages)
        else:
            remembers = not me.concurrent if spec.memory is None else spec.memory is not False
            self._terms = Handover((), (), remembers, memory.summarize_after_tokens)
            earlier = [exchange for exchange in me.exchanges if exchange.agent == me.agent] if remembers else []
            messages = messages_of(earlier[-(memory.last_turns or 0) :])
            holder = holder_of(earlier)
            prompt = (
                self.render("prompt", spec.prompt, input) if spec.prompt else "" if input == NULL else as_text(input)
            )
            content = (Text(prompt if prompt.strip() else NO_INPUT), *images)
        self._transcript = Transcript(self, self.past, messages)
        await self._record(
            Prompted,
            instruction=instruction,
            content=content,
            memory=self._terms.remembers,
            last_turns=memory.last_turns,
        )
        if recorded := self._transcript.upcoming:
            return instruction, recorded.to if isinstance(recorded, HandedOff) else None
        return instruction, holder if holder and holder != me.agent and holder in self._reachable() else None

    def _reachable(self) -> list[str]:
        """The agents that a chain of handoffs can lead to, as the topology is now."""
        found = [self.me.agent]
        for name in found:
            heirs = getattr(self.scene.launch.topology.agents[name], "hands_off_to", ())
            found += [heir for heir in heirs if heir not in found]
        return found

    async def _take_turn(self, reply: ModelReplied, streaks: stuck.Streaks) -> Outcome | None:
        """Act on one reply. There is an outcome if that was the last."""
        text, calls = self._transcript.messages[-1].text, [part for part in reply.content if isinstance(part, ToolCall)]
        transfer = next((call for call in calls if call.name in self._toolbox.handoffs), None)
        heir = transfer and self._toolbox.handoffs[transfer.name]
        if heir and self._terms.holders.count(heir) >= stuck.HOLDS_PER_AGENT:
            transfer = None
        if reply.finish == "refusal":
            raise self._rejection("ModelRefusal", f"the model refused to answer: {text}".rstrip(": "), reply)
        if reply.finish == "length" and not calls and not text.strip():  # Reasoning can take all of a reply's tokens.
            raise self._rejection(
                "TokenLimit", "the model reached its token limit before it answered; raise max_tokens", reply
            )
        if found := streaks.judge(text, calls, bool(heir and not transfer)):
            raise self._rejection(found.reason, found.message, reply)
        is_last = streaks.turns >= self.spec.max_turns
        if is_last and not transfer and (calls or not text.strip()):
            raise self._rejection("MaxTurns", f"it had no answer after max_turns: {self.spec.max_turns}", reply)
        if calls:
            await self._run_calls(calls, transfer, cut_off=reply.finish == "length")
            if heir and transfer:
                return await self._hand_off(heir, (self.me.agent,))
            if streaks.is_repeating(self._transcript.messages[-1]):
                await self._record(Nudged, text=stuck.REPEAT_NUDGE)
        elif not text.strip():
            await self._record(Nudged, text=stuck.EMPTY_NUDGE)
        else:
            try:
                return await self._answer(output_of(text, self._shape))
            except ShapeError as error:
                reason = f"it was cut off by the token limit ({error})" if reply.finish == "length" else str(error)
            streaks.rejections += 1
            if streaks.rejections > stuck.MAX_REJECTIONS or is_last:
                raise self._rejection("InvalidOutput", f"its answer does not fit `output`: {reason}", reply)
            await self._record(AnswerRejected, reason=reason)
        return None

    async def _answer(self, output: Json) -> Outcome | None:
        """Finish, unless a message has come."""
        while not isinstance(self._transcript.upcoming, MessageReceived):
            past = await self.conclude(self.final(output), self._transcript.ordinal, unless_mail=True)
            if past is not None:
                return outcome_of(past)
            if await self._transcript.read_mail():  # Another activation may have been quicker.
                break
        return None

    async def _ask(self, request: Request) -> ModelReplied:
        event = self._transcript.upcoming
        if not isinstance(event, ModelReplied):
            reply = await self._call_model(replace(request, messages=tuple(self._transcript.messages)))
            content, index = list(reply.content), self._calls
            for position, part in enumerate(content):
                if isinstance(part, ToolCall):
                    index += 1
                    content[position] = replace(part, id=call_id(self.scene.number, self.path, index, part))
            event = ModelReplied(**self._next_place(), content=tuple(content), finish=reply.finish, usage=reply.usage)
        await self._transcript.record(event)
        return event

    async def _summarize(self, request: Request) -> None:
        transcript, threshold = self._transcript, self._terms.summarize_after_tokens
        if isinstance(recorded := transcript.upcoming, Summarized):
            await transcript.record(recorded)
        elif recorded is None and threshold and (count := summaries.older_part(transcript.messages, threshold)):
            reply = await self._call_model(summaries.request_for(request, transcript.messages[:count]))
            if reply.finish == "refusal" or not reply.text.strip():
                failure = Failure("NoSummary", "the model gave no summary of the conversation", self.path)
                await self.log(Append(ModelFailed(**self._next_place(), error=failure, usage=reply.usage)))
                raise Failed(failure)
            kept, digest = len(transcript.messages) - count, digest_of(transcript.messages)
            await self._record(Summarized, text=reply.text, kept=kept, usage=reply.usage, digest=digest)
        else:
            return
        await transcript.read_mail()

    async def _call_model(self, request: Request) -> Reply:
        return await ModelCall(self, self.scene.launch.bindings[self.me.agent], request, self._transcript.ordinal).run()

    async def _run_calls(self, calls: list[ToolCall], transfer: ToolCall | None, *, cut_off: bool) -> None:
        first, state = self._calls + 1, self.state.fork()
        self._calls += len(calls)

        def start() -> Iterator[Ref]:
            for index, call in enumerate(calls, first):
                path = branch_of(self.path, call, index)
                target = self._target(call, path, index, transfer)
                job = Assignment(self.me.agent, path, index, call, cut_off and index == self._calls, state, target)
                yield ToolCallActor.start(self.kernel, self.actor_ref, self.scene, job)

        outcomes = [Outcome()] * len(calls)
        await self.supervise(start(), self.spec.max_concurrency, outcomes.__setitem__)
        self.state.join([outcome.writes for outcome in outcomes])
        self._exchanges += tuple(exchange for outcome in outcomes for exchange in outcome.exchanges)
        self._transcript.messages.append(results_of(calls, returned_by_id(outcomes)))

    def _target(self, call: ToolCall, path: str, index: int, transfer: ToolCall | None) -> Target:
        toolbox = self._toolbox
        if call.name in toolbox.tools:
            return toolbox.tools[call.name]
        if call.name in toolbox.calls:
            return self.child(
                call.name, path, index, NULL, exchanges=self._exchanges, round=None, concurrent=True, call=call.id
            )
        if call.name not in toolbox.handoffs:
            return Verdict.of("invalid", toolbox.refusal(call.name))
        if transfer is None:
            return Verdict.of(
                "denied", "Not transferred: the conversation has been passed around enough. Answer it yourself."
            )
        heir = toolbox.handoffs[transfer.name]
        if call is transfer:
            return Verdict.of("ok", f"Transferred to {heir}.")
        return Verdict.of("denied", f"Not transferred: only the first transfer counts, which was to {heir}.")

    async def _hand_off(self, heir: str, holders: tuple[str, ...]) -> Outcome:
        event = HandedOff(**self._next_place(), to=heir)
        await self._transcript.record(event)
        terms = replace(self._terms, messages=tuple(self._transcript.messages), holders=self._terms.holders + holders)
        child = self.child(heir, event.child, self._calls + 1, self.me.input, exchanges=self._exchanges, handover=terms)
        outcome = await self.run_child(child)
        if outcome.error:
            raise Failed(outcome.error, (event.ordinal,))
        self.state.apply(outcome.writes)
        return outcome_of(await self.conclude(self.final(outcome.output), self._transcript.ordinal))

    async def _record(self, kind: type[Prompted | Nudged | AnswerRejected | Summarized], **fields: Any) -> None:
        await self._transcript.record(kind(**self._next_place(), **fields))

    def _next_place(self) -> dict[str, Any]:
        return {"run": self.scene.run, "branch": self.path, "ordinal": self._transcript.ordinal}

    def _rejection(self, kind: str, message: str, reply: ModelReplied) -> Failed:
        """A failure that voids the reply, so that a new attempt asks the model again."""
        return Failed(Failure(kind, message, self.path), (reply.ordinal,))
