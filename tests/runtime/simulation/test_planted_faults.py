"""The checks can fail: each fault is planted in the runtime from here, and the simulation must catch it."""

import pytest
from support import finish, topology

import tellask
from tellask import LLM, Function, Map, Sequence, StateKey, tool
from tellask.actors.agents.branch import BranchActor
from tellask.actors.agents.flow import composite, fan_out
from tellask.actors.agents.function import context
from tellask.actors.agents.function.execution import Execution
from tellask.actors.log.folds.branch import CallHistory, Outcome
from tellask.actors.session.journal import Journal
from tellask.actors.session.live_run import LiveRun
from tellask.actors.session.messages import GetCallHistory
from tellask.testing import Divergence, ScriptedModel, call, simulate


@tool(idempotent=True)
async def look(n: int) -> int:
    """Look a number up."""
    return n


async def note(ctx, n):
    await ctx.step(int)
    await ctx.set("log", n)
    await ctx.emit(ctx.branch)
    return ctx.state["log"]


AGENTS = topology(
    main=Sequence(steps=["each", "ask"]),
    each=Map(agent="note"),
    note=Function(run=note),
    ask=LLM(prompt="{{ state.log }} {{ input }}", tools=[look]),
    state={"log": StateKey(reduce="append")},
)
MODEL = ScriptedModel({"ask": [[call("look", n=1), call("look", n=2)], "done"]})


def acknowledge_before_commit(patch):
    append = Journal.append

    def append_and_ack(self, event, time=None, ack=None):
        logged = append(self, event, time, ack)
        if ack is not None:
            ack.resolve(tellask.Ack(logged.seq))
        return logged

    patch(Journal, "append", append_and_ack)


def merge_in_arrival_order(patch):
    arrivals, supervise, join = [], BranchActor.supervise, composite.Composite.join

    def noting(self, children, limit, on_end, holder=None):
        return supervise(
            self, children, limit, lambda at, outcome: arrivals.append(id(outcome)) or on_end(at, outcome), holder
        )

    def by_arrival(self, outcomes: list[Outcome]):
        join(self, sorted(outcomes, key=lambda outcome: arrivals[::-1].index(id(outcome)), reverse=True))

    patch(BranchActor, "supervise", noting)
    patch(fan_out.FanOut, "join", by_arrival)


def show_a_siblings_writes(patch):
    layers, init = {}, Execution.__init__

    def with_shared_state(self, actor, state, *rest):
        state._cells = layers.setdefault(id(state._base), (state._base, {}))[1]
        init(self, actor, state, *rest)

    patch(Execution, "__init__", with_shared_state)


def rerun_a_finished_tool(patch):
    receive = LiveRun.receive

    def forgetting(self, message, reply):
        reply.set(CallHistory()) if isinstance(message, GetCallHistory) else receive(self, message, reply)

    patch(LiveRun, "receive", forgetting)


def read_identity_from_a_shared_slot(patch):
    slot, init = {}, context.Context.__init__

    def sharing(self, execution, *rest):
        init(self, execution, *rest)
        slot["current"] = execution.actor.path

    patch(context.Context, "__init__", sharing)
    patch(context.Context, "_path", property(lambda self: slot["current"], lambda self, path: None), raising=False)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (acknowledge_before_commit, "began before its intent was committed"),
        (merge_in_arrival_order, "the prompt of model turn 1 differs"),
        (show_a_siblings_writes, "the prompt of model turn 1 differs"),
        (rerun_a_finished_tool, "has its result already"),
        (read_identity_from_a_shared_slot, "the log breaks a rule|began before its intent"),
    ],
)
@pytest.mark.slow
def test_the_simulation_catches_a_fault_that_is_planted_in_the_runtime(system, monkeypatch, plant, symptom):
    finish(system, AGENTS, [1, 2, 3], model=MODEL, session="s")
    assert simulate(AGENTS, recorded=(system, "s"), seeds=30).compared == 30
    plant(monkeypatch.setattr)
    with pytest.raises(Divergence, match=symptom):
        simulate(AGENTS, recorded=(system, "s"), seeds=30)
