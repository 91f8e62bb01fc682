"""The recipe of docs/architecture.md: a spec, an actor, and an entry in each table."""

from collections import Counter, abc
from typing import ClassVar

import pytest
from support import WAIT, HookedStore, check_log, completed, events, finish, survivor, topology

import tellask
from tellask.actors.agents import kinds
from tellask.actors.agents.flow.composite import Composite
from tellask.topology.specs import KINDS, Agent, AgentName, Traits
from tellask.topology.values import NULL


class FirstAnswer(Agent, frozen=True, kw_only=True):
    kind: ClassVar[str] = "first_answer"
    _traits = Traits(sequential=True, positional=True)
    options: abc.Sequence[AgentName]

    @property
    def children(self):
        return self.options


class FirstAnswerActor(Composite[FirstAnswer]):
    async def compose(self):
        for index, agent in enumerate(self.spec.options):
            if (output := await self.run_one(agent, agent, index, self.me.input)) != NULL:
                return output
        return NULL


@pytest.fixture(autouse=True)
def new_kind(monkeypatch):
    monkeypatch.setitem(KINDS, FirstAnswer.kind, FirstAnswer)
    monkeypatch.setitem(kinds.ACTORS, FirstAnswer.kind, FirstAnswerActor)


def lookups(ran):
    def source(name, answer):
        async def look(ctx, input):
            await ctx.set("asked", [*ctx.state.get("asked", []), name])
            return await ctx.step(lambda: ran.update([name]) or answer)

        return look

    options = {"cache": source("cache", None), "db": source("db", 42), "web": source("web", 0)}
    return topology(main=FirstAnswer(options=list(options)), **options)


def test_a_new_kind_runs_and_resumes_after_any_event():
    store = HookedStore()
    with tellask.System(store) as system:
        whole = finish(system, lookups(Counter()), session="s")
    assert (completed(whole), whole.state) == (42, {"asked": ["cache", "db"]})
    lines = store.read("s", 0, 1000)
    for count in range(1, len(lines)):
        ran = Counter()
        with tellask.System(survivor(lines[:count])) as system:
            result = system.resume(lookups(ran), "s").result().get(WAIT)
            check_log(events(system, "s"))
        assert (completed(result), result.state) == (42, whole.state)
        assert ran.total() == 2 - sum(b'"step_finished"' in line for line in lines[:count])
