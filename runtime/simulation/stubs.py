"""Stubs for models, tools and steps. They return recorded answers after a seeded delay, and check each call."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

from msgspec import structs

from ...actors.agents.activation import Binding, BoundModel
from ...actors.agents.function.context import Context
from ...actors.errors import ModelError, ToolError
from ...actors.kernel.future import Future
from ...actors.log import events
from ...actors.log.failure import Failed
from ...actors.ports.model import Reply, Report, Request, Text, ToolDefinition
from ...actors.ports.tool import Tool
from ...actors.services.limiter import Quota
from ...topology.errors import NotJSON
from ...topology.functions.tool_names import McpReference, safe_name
from ...topology.specs import LLM, McpServer, McpTool, ModelSpec, Price
from ...topology.topology import Topology
from ...topology.values import EMPTY_OBJECT, Json, encode
from ..resources import fallback_chain
from ..tools.function import FunctionTool
from .recording import Recording, nth
from .scheduling import VirtualLoop

FAULTS_PER_TURN = 2
_UNDECLARED = ModelSpec(provider="openai", name="recorded")

StubInput = Request | dict[int | str, Json]
"""The input of a stub: a model's request, or the arguments of a step that can be encoded as JSON."""


class StubCall(NamedTuple):
    seq: int
    input: StubInput


StubCalls = dict[tuple[str, str, int, int], StubCall]
"""The input of each model request and step, keyed by (branch, name, turn or ordinal, number of earlier answers)."""


class Stubs:
    def __init__(
        self, recorded: Recording, simulated: Recording, loop: VirtualLoop, faults: Counter[str], rate: float
    ) -> None:
        """`simulated` indexes what this schedule has committed. `rate` is the probability that a request fails."""
        self.calls: StubCalls = {}
        self.unanswered: dict[str, str] = {}
        """For each branch that waits for an answer that the recording lacks, a description of its request."""
        self.violations: list[tuple[str, str]] = []
        self._recorded = recorded
        self._simulated = simulated
        self._loop = loop
        self._faults = faults
        self._rate = rate
        self._tries: Counter[object] = Counter()

    def bindings(self, topology: Topology) -> MappingProxyType[str, Binding]:
        bindings, stubs = {}, dict[str, _Model]()
        for name, agent in topology.agents.items():
            if isinstance(agent, LLM):
                models = []
                for each in fallback_chain(agent.model, lambda name: topology.models.get(name, _UNDECLARED).fallback):
                    spec, model = topology.models.get(each, _UNDECLARED), stubs.setdefault(each, _Model(self))
                    retries = max(spec.max_retries, FAULTS_PER_TURN)
                    quota = Quota(id(model), spec.max_concurrency, retries, spec.rpm, spec.tpm)
                    # With a zero price the recorded cost is kept, even if the recorded run used another model.
                    models.append(BoundModel("recorded", model, quota, Price(), EMPTY_OBJECT))
                bindings[name] = Binding(tuple(models), MappingProxyType(self._tools_of(name, agent, topology)))
        last = {binding.models[-1].model for binding in bindings.values()}
        for model in stubs.values():
            model.may_go_down = model not in last
        return MappingProxyType(bindings)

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
            await (ctx.emit(effect.data) if isinstance(effect, events.Emitted) else ctx.set(effect.key, effect.value))
        await asyncio.sleep(self._loop.latency())
        if answer.returned.status != "ok":
            raise ToolError("".join(part.text for part in answer.returned.content if isinstance(part, Text)))
        return answer.returned.content

    def _tools_of(self, name: str, agent: LLM, topology: Topology) -> dict[str, Tool]:
        tools: dict[str, Tool] = {
            real.definition.name: _Tool(self, real.definition, real.idempotent, real.max_output, real.polls, real)
            for real in map(FunctionTool, topology.tools[name])
        }
        if len(tools) < len(agent.tools):  # No MCP server is started, so its tools are known only from the log.
            used = [e for e in self._recorded.log if isinstance(e, events.ToolCalled | events.ApprovalRequested)]
            approved = {event.tool for event in used if isinstance(event, events.ApprovalRequested)}
            servers = [topology.mcp[each.server] for each in map(McpReference.parse, agent.tools) if each]
            for unknown in sorted({event.tool for event in used} - {*tools, *agent.calls}):
                tools[unknown] = self._mcp_tool(unknown, unknown in approved, servers)
        return tools

    def _mcp_tool(self, name: str, needs_approval: bool, servers: list[McpServer]) -> Tool:
        # The log does not name a tool's server. Assume the first that has options for the tool, or else the first.
        known = ((each, own) for each in servers for key, own in (each.tools or {}).items() if safe_name(key) == name)
        server, own = next(known, (servers[0], McpTool()))
        max_output, polls = own.max_output or server.max_output, server.polls if own.polls is None else own.polls
        definition = ToolDefinition(name, "", EMPTY_OBJECT)
        return _Tool(self, definition, False, max_output, polls, None, lambda: needs_approval)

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


class _Model:
    """The stub of one of the topology's models. Each is a separate object, so the limiter tracks each separately."""

    may_go_down = False
    """Whether an outage may be injected, which is so only if every agent that uses the model has a fallback."""

    def __init__(self, stubs: Stubs) -> None:
        self._stubs = stubs

    async def respond(self, request: Request, report: Report) -> Reply:
        return await self._stubs.respond(request, report, self.may_go_down)


@dataclass(eq=False)
class _Tool:
    """A stub of a tool. It checks arguments and asks for approval as the real tool does, but never runs that tool."""

    stubs: Stubs
    definition: ToolDefinition
    idempotent: bool
    max_output: int | None
    polls: bool
    real: Tool | None
    """None for an MCP server's tool. No server runs in a simulation, so any arguments are accepted."""
    needs_approval: Callable[[], bool] = lambda: False
    timeout, is_async = None, True

    def bind(self, arguments: str) -> "_Tool":
        return replace(self, needs_approval=self.real.bind(arguments).needs_approval) if self.real else self

    async def run(self, ctx: Context) -> object:
        return await self.stubs.run_tool(ctx, self)
