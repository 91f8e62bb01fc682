"""The base of agents that only run others, and the kinds that run one at a time: sequence, loop and router."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from ....topology import specs
from ....topology.values import Json
from ....topology.views import SharedJson
from ...errors import AgentError
from ...log.conversation import Exchange
from ...log.failure import Failed
from ...log.folds.branch import Outcome
from ...log.folds.outcomes import merge
from ...log.state import Write
from ..agent import AgentActor

S = TypeVar("S", bound=specs.Agent)


class Composite(AgentActor[S]):
    """A subclass implements `compose`. The children's writes and exchanges become part of this agent's outcome."""

    async def compose(self) -> Json:
        raise NotImplementedError

    async def attempt(self) -> Outcome:
        self._writes: list[Write] = []
        self._exchanges: list[Exchange] = []
        self._seen = self.me.exchanges
        self.ran: list[str] = []
        output = self.final(await self.compose())
        await self.finish(output, 0)
        if self.spec.save_as is not None:
            self._writes.append(Write(self.spec.save_as, output, self.path))
        return Outcome(output, tuple(self._writes), tuple(self._exchanges))

    async def run_one(self, agent: str, label: str, index: int, input: Json) -> Json:
        """Run one child on the state as it is now. If the child fails, so does this agent."""
        self.ran.append(f"{self.path}/{label}")
        round = self.last_round or self.me.round
        outcome = await self.run_child(
            self.child(agent, f"{self.path}/{label}", index, input, exchanges=self._seen, round=round)
        )
        if outcome.error:
            raise Failed(outcome.error)
        self.join([outcome])
        self._seen = self._seen.then(outcome.exchanges)
        return outcome.output

    def join(self, outcomes: list[Outcome]) -> None:
        """Merge the outcomes of children that did not see each other, in the order given."""
        merged = merge(self.state, outcomes)
        self._writes += merged.writes
        self._exchanges += merged.exchanges


class SequenceActor(Composite[specs.Sequence]):
    async def compose(self) -> Json:
        value = self.me.input
        for index, (agent, label) in enumerate(zip(self.spec.steps, _labels(self.spec.steps), strict=True)):
            value = await self.run_one(agent, label, index, value)
        return value


class LoopAgentActor(Composite[specs.Loop]):
    async def compose(self) -> Json:
        spec, value = self.spec, self.me.input
        for round in range(1, spec.max_rounds + 1):
            self.last_round = round
            value = await self.run_one(spec.body, f"{spec.body}[{round}]", round, value)
            if spec.until is not None and self.holds("until", spec.until, SharedJson(value)):
                return value
        if spec.on_exhausted == "fail":
            raise AgentError(f"`until` was still false after max_rounds: {spec.max_rounds}")
        return value


class RouterActor(Composite[specs.Router]):
    async def compose(self) -> Json:
        chosen = next((route.to for route in self.spec.routes if self.holds("when", route.when)), self.spec.default)
        if chosen is None:
            raise AgentError("no route's `when` is true, and the router has no `default`")
        return await self.run_one(chosen, chosen, 0, self.me.input)


def _labels(agents: Iterable[str]) -> Iterable[str]:
    """Each agent's branch name: `a`, then `a#2` if it comes again."""
    seen: Counter[str] = Counter()
    for agent in agents:
        seen[agent] += 1
        yield agent if seen[agent] == 1 else f"{agent}#{seen[agent]}"
