"""Stubs for models, tools, steps, sources and sinks. They answer as recorded after a seeded delay, and check calls."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from msgspec import structs

from ...actors.agents.flow.items import settled
from ...actors.agents.flow.streaming.contexts import SinkContext, SourceContext
from ...actors.agents.flow.streaming.source import EncodedItem
from ...actors.agents.function.context import Context
from ...actors.errors import CallError, Deadlock, MailboxFull, ModelError, ToolError
from ...actors.kernel.future import Future
from ...actors.log import events
from ...actors.log.failure import Failed
from ...actors.ports.model import Reply, Report, Request, Text
from ...actors.ports.tool import Tool
from ...topology.errors import NotJSON
from ...topology.values import Json, encode, same
from .recording import Recording, ToolEffect, nth
from .scheduling import VirtualLoop
from .streams import RecordedStream

FAULTS_PER_TURN = 2

StubInput = Request | dict[int | str, Json] | Json
"""The input of a stub: a model's request, the arguments of a step that can be encoded as JSON, or a source's input."""


class StubCall(NamedTuple):
    seq: int
    input: StubInput


StubCalls = dict[tuple[str, str, int, int], StubCall]
"""The input of each model request and step, keyed by (branch, name, turn or ordinal, number of earlier answers)."""


class Stubs:
    """Answers for one run."""

    def __init__(
        self, recorded: Recording, simulated: Recording, loop: VirtualLoop, faults: Counter[str], rate: float
    ) -> None:
        """`simulated` indexes what this schedule has committed. `rate` is the probability that a request fails."""
        self.calls: StubCalls = {}
        self.unanswered: dict[str, str] = {}
        """For each branch that waits for an answer that the recording lacks, a description of its request."""
        self.violations: list[tuple[str, str]] = []
        self.has_stale_answers = False
        """Whether a tool has given its recorded result, though an entity had answered it otherwise."""
        self._recorded = recorded
        self._simulated = simulated
        self._loop = loop
        self._faults = faults
        self._rate = rate
        self._tries: Counter[object] = Counter()
        self._sink_keys: dict[tuple[str, int, int], str] = {}
        self._sink_places: dict[str, tuple[str, int, int]] = {}

    async def step(self, event: events.StepStarted, call: Any) -> events.StepFinished:
        key = (event.branch, event.ordinal, event.name)
        intent = self._intent(event.branch, event.ordinal, f"the step {event.name}")
        given = len(self._simulated.steps.get(key, ()))
        arguments: dict[int | str, Json] = {}
        for parameter, value in (*enumerate(call.args), *call.keywords.items()):
            with suppress(NotJSON):
                arguments[parameter] = encode(value)
        stub_call = StubCall((intent or event).seq, arguments)
        self.calls[event.branch, f"step {event.name}", event.ordinal, given] = stub_call
        answer = nth(self._recorded.steps.get(key), given)
        if answer is None:
            await self._wait_forever(event.branch, f"the step {event.name} at ordinal {event.ordinal}")
        await asyncio.sleep(self._loop.latency())
        return structs.replace(answer, digest=event.digest)

    async def respond(self, request: Request, report: Report, may_go_down: bool) -> Reply:
        branch = request.branch
        intent = self._intent(branch, None, "a model request")
        ordinal = getattr(intent, "ordinal", 0)
        # Match turns by position, not by ordinal: a message that arrives earlier or later shifts the ordinals.
        done, real = self._simulated.turns.get(branch, {}), self._recorded.turns.get(branch, {})
        turn, given = sum(earlier < ordinal for earlier in done), len(done.get(ordinal, ()))
        self.calls[branch, "prompt", turn, given] = StubCall(intent.seq if intent else 0, request)
        await asyncio.sleep(self._loop.latency())
        if self._tries[branch, turn, given] < FAULTS_PER_TURN and self._loop.rng.random() < self._rate:
            self._tries[branch, turn, given] += 1
            self._fail(report, may_go_down)
        answer = nth(real[sorted(real)[turn]] if turn < len(real) else None, given)
        if answer is None:
            await self._wait_forever(branch, f"model turn {turn + 1}")
        if isinstance(answer, events.ModelFailed) and answer.overflow:
            report(answer.usage)
            raise ModelError(answer.error.message, overflow=True)
        if isinstance(answer, events.ModelFailed):
            raise Failed(answer.error)
        if isinstance(answer, events.Summarized):
            return Reply((Text(answer.text),), usage=answer.usage)
        return Reply(answer.content, answer.finish, answer.usage)

    async def run_tool(self, ctx: Context, tool: Tool) -> object:
        branch, name = ctx.branch, tool.definition.name
        id = getattr(self._intent(branch, None, f"the tool {name}"), "id", "")
        call = (branch, self._simulated.asked_at.get(id))
        self._tries[call] += 1
        if self._tries[call] > 1 and not tool.idempotent:
            self.violations.append((branch, f"the tool {name} ran twice for one call, and is not idempotent"))
        given = len(self._simulated.tools.get(branch, ()))
        answer = nth(self._recorded.tools.get(branch), given) or self._recorded.cut_short.get(branch)
        if answer is None:
            await self._wait_forever(branch, f"the tool {name}")
        for effect in answer.effects:
            await asyncio.sleep(self._loop.latency(0.1))
            await self._repeat(ctx, effect)
        await asyncio.sleep(self._loop.latency())
        if answer.returned.status != "ok":
            raise ToolError("".join(part.text for part in answer.returned.content if isinstance(part, Text)))
        return answer.returned.content

    async def source(self, ctx: SourceContext[Any], input: object) -> AsyncIterator[EncodedItem]:
        """Gives the recorded items, and fails where the real source did. Its cursors are the items' indexes."""
        number, own, real = self._streams(ctx.branch)
        self.calls[ctx.branch, "source", number, 0] = StubCall(own.started_at, encode(input))
        end, failure = next(iter(real.source_failures[len(own.source_failures) :]), (len(real.items), None))
        for index in range(0 if ctx.cursor is None else ctx.cursor + 1, max(end, len(own.items))):
            if seconds := self._loop.latency(0.01):
                await asyncio.sleep(seconds)
            yield EncodedItem(real.items[index], encode(index) if index in real.cursors else None)
        await asyncio.sleep(self._loop.latency(0.1))
        if failure:
            raise Failed(failure)
        if not real.exhausted:
            await self._wait_forever(ctx.branch, f"item {end} of its source")

    async def sink(self, ctx: SinkContext[Any], result: object) -> int:
        """Checks that it gets the log's results in their order. Its cursor is the number that it has had."""
        (number, own, real), place = self._streams(ctx.branch), ctx.cursor or 0
        due, key, at = own.results[place], ctx.idempotency_key, (ctx.branch, number, place)
        if due is None or (due.index, due.retried) != (ctx.index, ctx.retried) or not _is_result(result, due):
            self.violations.append((ctx.branch, f"the sink gets item {ctx.index} out of turn, or not as it is logged"))
        elif place < own.delivered:
            self.violations.append((ctx.branch, f"the sink gets item {ctx.index} again after its delivery is logged"))
        elif (self._sink_keys.setdefault(at, key), self._sink_places.setdefault(key, at)) != (key, at):
            self.violations.append((ctx.branch, f"the sink's key for item {ctx.index} has changed, or is another's"))
        await asyncio.sleep(self._loop.latency(0.1))
        for delivered, failure in real.sink_failures[len(own.sink_failures) :][:1]:
            if place >= delivered:
                raise Failed(failure)
        return place + 1

    def _streams(self, branch: str) -> tuple[int, RecordedStream, RecordedStream]:
        """How often the map has been run afresh, and its stream in this schedule and in the recording."""
        *earlier, own = self._simulated.streams[branch]
        return len(earlier), own, nth(self._recorded.streams.get(branch), len(earlier)) or RecordedStream(0)

    async def _repeat(self, ctx: Context, effect: ToolEffect) -> None:
        """Do what a tool did. Its recorded result holds only if its asks get the recorded answers."""
        match effect:
            case events.Emitted():
                await ctx.emit(effect.data)
            case events.StateSet():
                await ctx.set(effect.key, effect.value)
            case events.TimerStarted():
                await ctx.sleep(effect.seconds)
            case events.Unscheduled():
                await ctx.unschedule(effect.entity, effect.name, key=effect.key)
            case events.EntityTold():
                when = {name: getattr(effect, name) for name in ("after", "at", "cron", "timezone", "name")}
                with suppress(MailboxFull):
                    await ctx.tell(effect.entity, effect.data, key=effect.key, **when)
            case events.EntityAsked():
                with suppress(CallError, Deadlock, MailboxFull, TimeoutError):
                    await ctx.ask(effect.entity, effect.data, key=effect.key, timeout=effect.timeout)
                a, b = (each.answers.get(effect.id) for each in (self._recorded, self._simulated))
                self.has_stale_answers |= not (
                    a and b and a.outcome == b.outcome and same(a.output_json, b.output_json)
                )

    def _intent(self, branch: str, ordinal: int | None, what: str) -> events.Event | None:
        intent = self._simulated.intents.get((branch, ordinal))
        if intent is None:
            self.violations.append((branch, f"{what} began before its intent was committed"))
        return intent

    def _fail(self, report: Report, may_go_down: bool) -> NoReturn:
        if may_go_down and self._loop.rng.random() < 0.5:
            self._faults["outage"] += 1
            error = ModelError("the model is down")
            error.unavailable = True
            raise error
        if self._loop.rng.random() < 0.5:
            self._faults["429"] += 1
            raise ModelError("429: too many requests", throttled=True, retry_after=self._loop.latency())
        self._faults["broken stream"] += 1
        report("The beginning of an")
        raise ModelError("the stream ended early", retryable=True)

    async def _wait_forever(self, branch: str, what: str) -> NoReturn:  # type: ignore[misc]
        """Wait forever: the recording has no answer. That is expected in a branch that the recorded run cancelled."""
        self.unanswered[branch] = what
        try:
            await Future[None]()
        finally:
            self.unanswered.pop(branch, None)


def _is_result(result: object, logged: events.ItemFinished) -> bool:
    forms = logged.output_json, settled(logged.input_json, logged.output_json, logged.error)
    return any(same(encode(result), form) for form in forms)
