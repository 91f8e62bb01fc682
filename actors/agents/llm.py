"""An agent that asks a model, and runs the tools that it calls, until it answers.

Its effects are matched to the log by position alone, so its prompts may be edited between runs.
"""

import re
from contextlib import suppress

from msgspec.structs import replace

from ...topology import specs
from ...topology.errors import NotJSON, ShapeError
from ...topology.shapes import Shape
from ...topology.values import NULL, Json, as_text, decode, encode
from ..conversation import call_id, message_of, results_of
from ..events import AnswerRejected, Event, MessageReceived, ModelReplied, Prompted
from ..failure import Failed, Failure
from ..model import Message, Request, Text, ToolCall
from ..scene import Outcome, returned_by_id
from ..session.messages import Append, Collect
from .agent import AgentActor
from .branch import outcome_of
from .model_call import ModelCall
from .tool_call import Assignment, ToolCallActor

MAX_REJECTIONS = 2
"""How many invalid answers are sent back for another try."""

NO_INPUT = "(no input)"
"""Providers refuse a conversation that does not open with some text from the user."""

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_JSON_BLOCK = re.compile(r"^```json$(.*?)^```", re.DOTALL | re.IGNORECASE | re.MULTILINE)


class LlmActor(AgentActor[specs.LLM]):
    async def attempt(self) -> Outcome:
        self._recorded = self.past.effects
        self._ordinal = self._calls = 0
        shape = self.scene.launch.topology.outputs.get(self.me.agent)
        request = await self._open(shape)
        turns = rejections = 0
        while True:
            if await self._read_mail():
                turns = rejections = 0
            reply = await self._ask(replace(request, messages=tuple(self._messages)))
            turns += 1
            calls = [part for part in reply.content if isinstance(part, ToolCall)]
            text = self._messages[-1].text
            if reply.finish == "refusal":
                raise self._rejection("ModelRefusal", f"the model refused to answer: {text}".rstrip(": "), reply)
            if calls:
                if turns >= self.spec.max_turns:
                    raise self._rejection("MaxTurns", f"it had no answer after max_turns: {self.spec.max_turns}", reply)
                await self._run_tools(calls, cut_off=reply.finish == "length")
                continue
            if reply.finish == "length" and not text.strip():  # Reasoning can take all of a reply's tokens.
                reason = "the model reached its token limit before it answered; raise max_tokens"
                raise self._rejection("TokenLimit", reason, reply)
            try:
                output = _output_of(text, shape)
            except ShapeError as error:
                reason = f"it was cut off by the token limit ({error})" if reply.finish == "length" else str(error)
                rejections += 1
                if rejections > MAX_REJECTIONS or turns >= self.spec.max_turns:
                    raise self._rejection(
                        "InvalidOutput", f"its answer does not fit `output`: {reason}", reply
                    ) from None
                await self._record(
                    AnswerRejected(run=self.scene.run, branch=self.path, ordinal=self._ordinal, reason=reason)
                )
                continue
            if not isinstance(self._next_recorded(), MessageReceived):
                _, past = await self.conclude(output, self._ordinal, unless_mail=True)
                if past is not None:
                    return outcome_of(past)

    async def _open(self, shape: Shape | None) -> Request:
        spec, me = self.spec, self.me
        instruction = self.render("instruction", spec.instruction) if spec.instruction else ""
        if shape is not None:
            wish = f"Give your final answer as JSON alone, fitting this JSON Schema:\n{as_text(shape.schema)}"
            instruction = f"{instruction}\n\n{wish}" if instruction else wish
        prompt = self.render("prompt", spec.prompt) if spec.prompt else "" if me.input == NULL else as_text(me.input)
        remembers = not me.concurrent if spec.memory is None else spec.memory is not False
        earlier = [exchange for exchange in me.exchanges if exchange.agent == me.agent] if remembers else []
        if isinstance(spec.memory, specs.Memory):
            earlier = earlier[max(0, len(earlier) - spec.memory.last_turns) :]
        self._messages: list[Message] = [message for exchange in earlier for message in exchange.messages]
        content = (Text(prompt if prompt.strip() else NO_INPUT),)
        await self._record(
            Prompted(
                run=self.scene.run,
                branch=self.path,
                ordinal=0,
                instruction=instruction,
                content=content,
                memory=remembers,
                last_turns=spec.memory.last_turns if isinstance(spec.memory, specs.Memory) else None,
            )
        )
        binding = self.scene.launch.bindings[me.agent]
        return Request(
            agent=me.agent,
            branch=self.path,
            instruction=instruction,
            messages=(),
            tools=tuple(tool.definition for tool in binding.tools.values()),
            params_json=binding.params_json,
            output_schema_json=NULL if shape is None else shape.schema,
        )

    async def _read_mail(self) -> bool:
        before = self._ordinal
        while isinstance(recorded := self._next_recorded(), MessageReceived):
            self._advance(recorded)
        if not isinstance(recorded, ModelReplied):
            for received in await self.log(Collect(self.path, self._ordinal)):
                self._recorded = ()
                self._advance(received)
        return self._ordinal > before

    async def _ask(self, request: Request) -> ModelReplied:
        if isinstance(recorded := self._next_recorded(), ModelReplied):
            self._advance(recorded)
            return recorded
        reply = await ModelCall(self, self.scene.launch.bindings[self.me.agent], request, self._ordinal).run()
        content, index = list(reply.content), self._calls
        for position, part in enumerate(content):
            if isinstance(part, ToolCall):
                index += 1
                content[position] = replace(part, id=call_id(self.scene.number, self.path, index, part))
        event = ModelReplied(
            run=self.scene.run,
            branch=self.path,
            ordinal=self._ordinal,
            content=tuple(content),
            finish=reply.finish,
            usage=reply.usage,
        )
        await self._record(event)
        return event

    async def _run_tools(self, calls: list[ToolCall], *, cut_off: bool) -> None:
        first, state = self._calls + 1, self.state.fork()
        self._calls += len(calls)
        jobs = (
            Assignment(self.me.agent, self.path, index, call, cut_off and index == self._calls, state)
            for index, call in enumerate(calls, first)
        )
        outcomes = [Outcome()] * len(calls)
        actors = (ToolCallActor.start(self.kernel, self.actor_ref, self.scene, job) for job in jobs)
        await self.supervise(actors, self.spec.max_concurrency, outcomes.__setitem__)
        self.state.join([outcome.writes for outcome in outcomes])
        self._messages.append(results_of(calls, returned_by_id(outcomes)))

    async def _record(self, event: Event) -> None:
        recorded = self._next_recorded()
        if recorded is None or replace(recorded, seq=0, time=0) != event:
            if type(recorded) is not type(event):
                self._recorded = ()
            await self.log(Append(event))
        self._advance(event)

    def _advance(self, event: Event) -> None:
        self._ordinal += 1
        if message := message_of(event):
            self._messages.append(message)

    def _next_recorded(self) -> Event | None:
        return self._recorded[self._ordinal] if self._ordinal < len(self._recorded) else None

    def _rejection(self, kind: str, message: str, reply: ModelReplied) -> Failed:
        """A failure that voids the reply, so that a new attempt asks the model again."""
        return Failed(Failure(kind, message, self.path), (reply.ordinal,))


def _output_of(text: str, shape: Shape | None) -> Json:
    if shape is None:
        return encode(text)
    # Models put JSON in a code fence, and leave the quotes off an answer that is a single string.
    fenced = _JSON_BLOCK.findall(text)[-1:] or _FENCED.findall(text)
    for reading in (text, *fenced, encode(text.strip())):
        with suppress(ShapeError):
            return _fitted(reading, shape)
    return _fitted(fenced[0] if fenced else text, shape)


def _fitted(reading: str | Json, shape: Shape) -> Json:
    value = shape.decode(reading)
    try:
        return encode(value)
    except NotJSON:  # A set or bytes has no one form as JSON, so the model's own stands.
        return encode(decode(Json(reading) if isinstance(reading, str) else reading))
