"""Agents that run other agents: sequence, parallel, map, loop and router."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, TypeVar

import msgspec

from ...topology import specs
from ...topology.values import NULL, Json, array, encode, record
from ..conversation import Exchange
from ..errors import AgentError, ReplayError
from ..events import FannedOut, effect_name
from ..failure import Failed, Failure
from ..kernel.actor import Ref
from ..kernel.core import Kernel
from ..scene import Activation, Outcome, Scene
from ..session.messages import Append
from ..state import Write, split_array
from .agent import AgentActor

S = TypeVar("S", bound=specs.Agent)

_COMPLETED, _FAILED = encode("completed"), encode("failed")


class Composite(AgentActor[S]):
    """Gathers its children's writes and exchanges, and hands them up with its own outcome."""

    records_output: ClassVar[bool] = False

    def __init__(self, kernel: Kernel, parent: Ref, scene: Scene, me: Activation, spawn: Callable[..., Ref]) -> None:
        super().__init__(kernel, parent, scene, me)
        self._spawn = spawn

    async def compose(self) -> Json:
        raise NotImplementedError

    async def attempt(self) -> Outcome:
        self._writes: list[Write] = []
        self._exchanges: list[Exchange] = []
        limit = self.scene.launch.topology.limits.max_depth
        if self.me.depth >= limit:
            raise AgentError(f"its children would be nested deeper than the run's limit of max_depth: {limit}")
        output, _ = await self.conclude(await self.compose(), 0)
        if self.spec.save_as is not None:
            self._writes.append(Write(self.spec.save_as, output, self.path))
        return Outcome(output, tuple(self._writes), tuple(self._exchanges))

    async def run_one(self, agent: str, label: str, index: int, input: Json, round: int | None = None) -> Json:
        """Run one child on all that has been written so far. Its failure is this agent's."""
        outcomes: list[Outcome] = []
        child = self._start(agent, label, index, input, round=round)
        await self.supervise(iter([child]), 1, lambda _, outcome: outcomes.append(outcome))
        if outcomes[0].error:
            raise Failed(outcomes[0].error)
        self._join(outcomes)
        return outcomes[0].output

    async def run_many(
        self, children: Iterable[tuple[str, str, Json]], fan: FannedOut, limit: int, max_failures: int | None
    ) -> list[Outcome]:
        """Run children (agent, label, input) side by side, and join those that succeed in declared order."""
        await self._record(fan)
        outcomes = [Outcome()] * fan.count
        failures = 0

        def on_end(index: int, outcome: Outcome) -> None:
            nonlocal failures
            outcomes[index] = outcome
            if error := outcome.error:
                failures += 1
                if max_failures == 0:
                    raise Failed(error)
                if max_failures is not None and failures > max_failures:
                    message = f"{failures} items failed, and max_failures is {max_failures}; the last was {error}"
                    raise Failed(Failure("TooManyFailures", message, self.path, error.traceback))

        starts = (self._start(a, label, i, input, concurrent=True) for i, (a, label, input) in enumerate(children))
        await self.supervise(starts, limit, on_end)
        self._join([outcome for outcome in outcomes if not outcome.error])
        return outcomes

    def fan(self, count: int, tolerant: bool, digest: int = 0) -> FannedOut:
        return FannedOut(run=self.scene.run, branch=self.path, ordinal=0, count=count, digest=digest, tolerant=tolerant)

    async def _record(self, fan: FannedOut) -> None:
        """Children are matched to their records by position, so the items must be those that the log was made for."""
        if recorded := self.past.effects and self.past.effects[0]:
            if effect_name(recorded) == effect_name(fan):
                return
            # A parallel's children are checked by name when the run resumes.
            if fan.digest and not self.past.inherited:
                raise ReplayError(f"at ordinal 0 the log has {effect_name(recorded)}, but `over` now gives other items")
        await self.log(Append(fan))

    def _start(
        self, agent: str, label: str, index: int, input: Json, *, round: int | None = None, concurrent: bool = False
    ) -> Ref:
        me = self.me
        child = Activation(
            agent,
            f"{me.branch}/{label}",
            index,
            input,
            self.state.fork(),
            me.exchanges + tuple(self._exchanges),
            round or me.round,
            concurrent or me.concurrent,
            me.depth + 1,
        )
        return self._spawn(self.kernel, self.actor_ref, self.scene, child)

    def _join(self, outcomes: list[Outcome]) -> None:
        self._writes += self.state.join([outcome.writes for outcome in outcomes if outcome.writes])
        self._exchanges += [exchange for outcome in outcomes for exchange in outcome.exchanges]


class SequenceActor(Composite[specs.Sequence]):
    async def compose(self) -> Json:
        value = self.me.input
        for index, (agent, label) in enumerate(_labelled(self.spec.steps)):
            value = await self.run_one(agent, label, index, value)
        return value


class ParallelActor(Composite[specs.Parallel]):
    async def compose(self) -> Json:
        branches, input, settled = list(_labelled(self.spec.branches)), self.me.input, self.spec.join == "settled"
        children = ((agent, label, input) for agent, label in branches)
        outcomes = await self.run_many(
            children, self.fan(len(branches), settled), len(branches), None if settled else 0
        )
        outputs = (_settled(input, outcome) if settled else outcome.output for outcome in outcomes)
        return record({label: output for (_, label), output in zip(branches, outputs, strict=True)})


class MapActor(Composite[specs.Map]):
    async def compose(self) -> Json:
        spec, settled = self.spec, self.spec.join == "settled"
        whole = (
            self.me.input if spec.over == "input" else encode(self.evaluate("over", spec.over), "the value of `over`")
        )
        try:
            items = split_array(whole)
        except msgspec.ValidationError:
            shown = bytes(whole)[:60].decode(errors="ignore")
            raise AgentError(f"a map needs a list, but `over: {spec.over}` gave {shown}") from None
        max_failures = spec.max_failures if settled else spec.max_failures or 0
        fan = self.fan(len(items), max_failures != 0, zlib.crc32(bytes(whole)) or 1)
        children = ((spec.agent, f"{spec.agent}[{index}]", item) for index, item in enumerate(items))
        outcomes = await self.run_many(children, fan, spec.max_concurrency, max_failures)
        if not spec.collect:
            return NULL
        return array(map(_settled, items, outcomes) if settled else (outcome.output for outcome in outcomes))


class LoopAgentActor(Composite[specs.Loop]):
    async def compose(self) -> Json:
        spec, value = self.spec, self.me.input
        for round in range(1, spec.max_rounds + 1):
            value = await self.run_one(spec.body, f"{spec.body}[{round}]", round, value, round)
            self.last_round = round
            if spec.until is not None and self.evaluate("until", spec.until, value):
                return value
        if spec.on_exhausted == "fail":
            raise AgentError(f"`until` was still false after max_rounds: {spec.max_rounds}")
        return value


class RouterActor(Composite[specs.Router]):
    async def compose(self) -> Json:
        chosen = next((route.to for route in self.spec.routes if self.evaluate("when", route.when)), self.spec.default)
        if chosen is None:
            raise AgentError("no route's `when` is true, and the router has no `default`")
        return await self.run_one(chosen, chosen, 0, self.me.input)


def _labelled(agents: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each agent with its branch's name: `a`, then `a#2` if it comes again."""
    seen: Counter[str] = Counter()
    for agent in agents:
        seen[agent] += 1
        yield agent, agent if seen[agent] == 1 else f"{agent}#{seen[agent]}"


def _settled(input: Json, outcome: Outcome) -> Json:
    status, error = (_FAILED, encode(outcome.error.cause)) if outcome.error else (_COMPLETED, NULL)
    return record({"status": status, "input": input, "output": outcome.output, "error": error})
