import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import WAIT, events, finish, forever, topology
from support.provider import Provider

import tellask
from tellask import LLM, Function, Limits, Map, ModelError, Parallel, Price, Retry, Sequence, StateKey, tool
from tellask.actors.log.events import encode_event
from tellask.testing import Divergence, ScriptedModel, call, check_log, simulate

RACE = Path(__file__).parents[3] / "examples" / "race"


def command(*arguments, cwd, **environment):
    program = Path(sys.executable).with_name("tellask")
    return subprocess.run(
        [program, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.slow
def test_a_variable_shared_across_an_await_is_caught_within_twenty_seeds_and_the_seed_replays(tmp_path):
    found = command("simulate", RACE / "racy.yaml", "--seeds", 20, cwd=tmp_path)
    assert found.returncode == 1
    assert "the output differs" in found.stdout
    assert "branch:   main/invoice[" in found.stdout
    replay = found.stderr.split("To replay it: ")[1].split()[1:]
    assert "--seed" in replay
    again = command(*replay, cwd=tmp_path, PYTHONHASHSEED="7")
    assert (again.returncode, again.stdout) == (1, found.stdout)
    assert (
        json.loads(command(*replay, "--json", cwd=tmp_path).stdout)["divergence"]["event"]["kind"] == "agent_finished"
    )
    checked = command("log", "--check", cwd=tmp_path)
    assert (checked.returncode, checked.stdout) == (0, "the log obeys every rule\n")


@pytest.mark.slow
def test_its_mended_version_passes_a_thousand_seeds():
    report = simulate(tellask.load(RACE / "mended.yaml"), seeds=1000)
    assert (report.schedules, report.compared) == (1000, 1000)
    assert set(report.faults) == {"crash", "lost reply", "refused commit"}


def shop(ran):
    @tool(needs_approval=lambda n: n > 100)
    def pay(ctx, n: int) -> str:
        """Pay."""
        ran.append("tool")
        ctx.set("paid", n).get()
        return f"paid {n}"

    def price(ctx, n):
        return ctx.step(lambda: ran.append("step") or n * 10).get()

    def answer(request):
        ran.append("model")
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("pay", n=int(last.text))

    agents = topology(
        main=Map(agent="order"),
        order=Sequence(steps=["price", "clerk"]),
        price=price,
        clerk=LLM(tools=[pay]),
        state={"paid": StateKey(reduce="append")},
    )
    return agents, {"default": ScriptedModel(answer)}


@pytest.mark.slow
def test_the_search_asks_no_model_and_repeats_no_tool_or_step_and_every_fault_strikes():
    ran = []
    agents, models = shop(ran)
    report = simulate(agents, [1, 2], seeds=40, models=models)
    assert sorted(ran) == ["model"] * 4 + ["step"] * 2 + ["tool"] * 2
    assert (report.result.state, report.schedules) == ({"paid": [10, 20]}, 40)
    assert 25 <= report.compared < 40
    assert set(report.faults) == {"429", "broken stream", "crash", "lost reply", "refused commit"}
    calm = simulate(agents, [1, 2], seeds=10, models=models, faults=False)
    assert (calm.compared, calm.faults) == (10, {})


@pytest.mark.slow
def test_one_seed_gives_one_log_byte_for_byte_and_each_seed_another():
    def log(seed):
        agents, models = shop([])
        return b"\n".join(map(encode_event, simulate(agents, [1, 2, 3], seed=seed, models=models).log))

    logs = [log(seed) for seed in range(8)]
    assert logs == [log(seed) for seed in range(8)]
    assert len(set(logs)) == 8


def test_a_recorded_session_is_replayed_with_its_earlier_state_its_approvals_and_its_messages(system):
    ran = []
    agents, models = shop(ran)
    agents = agents.replace(
        root="top",
        agents={
            **agents.agents,
            "top": Sequence(steps=["main", "ask"]),
            "ask": Function(run=lambda ctx, _: ctx.receive().get().data),
        },
    )
    for orders in ([1], [20, 30]):
        run = system.start(agents, orders, session="s", models=models)
        for wait in run.result().get(WAIT).waiting:
            if wait.kind == "approval":
                run.approve(wait.id) if wait.args["n"] == 200 else run.deny(wait.id, "too much")
        run.result().get(WAIT)
        run.send("thanks")
        result = run.result().get(WAIT)
    before = len(ran), len(events(system, "s"))
    report = simulate(agents, recorded=(system, "s"), seeds=20, faults=False)
    assert (result.state, report.compared, report.log[-1].output) == ({"paid": [10, 200]}, 20, "thanks")
    assert (len(ran), len(events(system, "s"))) == before


def test_an_hour_of_sleeps_takes_no_real_time(system):
    async def on_loop(ctx, seconds):
        for _ in range(60):
            await asyncio.sleep(seconds * ctx.deps)

    agents = topology(
        main=Parallel(branches=["a", "b"]), a=on_loop, b=lambda ctx, seconds: time.sleep(60 * seconds * ctx.deps)
    )
    finish(system, agents, 60, session="s", deps=0)
    log = simulate(agents, recorded=(system, "s"), seed=1, faults=False, deps=1).log
    assert log[-1].time - log[0].time == pytest.approx(3600, abs=5)


def shared_by(kind):
    shared = {}

    def plain(ctx, n):
        shared["n"] = n
        time.sleep(0.001)
        return shared["n"]

    async def in_state(ctx, n):
        shared["n"] = n
        await ctx.emit("working")
        ctx.set("seen", shared["n"])

    async def in_a_step(ctx, n):
        shared["n"] = n
        await ctx.emit("working")
        await ctx.step(int, shared["n"])

    async def in_a_prompt(ctx, n):
        shared["n"] = n
        await ctx.emit("working")
        await ctx.call("ask", shared["n"])

    return topology(
        main=Map(agent="a"),
        a=Function(run=locals()[kind], calls=["ask"]),
        ask=LLM(),
        state={"seen": StateKey(reduce="append")},
    )


@pytest.mark.parametrize(
    ("kind", "what", "event"),
    [
        ("plain", "the output differs", "agent_finished"),
        ("in_state", "the state differs", "state_set"),
        ("in_a_step", "the arguments of the step at ordinal 1 differ", "agent_finished"),
        ("in_a_prompt", "the prompt of model turn 1 differs", "agent_called"),
    ],
)
def test_a_race_is_found_wherever_it_shows(kind, what, event):
    with pytest.raises(Divergence, match=what) as found:
        simulate(shared_by(kind), [1, 2, 3], seeds=20, faults=False, models={"default": ScriptedModel({"ask": "ok"})})
    assert (found.value.event.kind, found.value.branch[:7]) == (event, "main/a[")
    assert found.value.event in found.value.log


@pytest.mark.parametrize(("polls", "why"), [(False, "nothing is left that could move"), (True, "keeps polling")])
@pytest.mark.slow
def test_a_hang_is_reported_with_its_branch(system, polls, why):
    async def waits(ctx, input):
        await ctx.emit("about to wait")
        while polls and not ctx.deps:
            await asyncio.sleep(1)
        if not ctx.deps:
            await forever()

    agents = topology(main=Sequence(steps=["a"]), a=waits)
    finish(system, agents, session="s", deps=True)
    with pytest.raises(Divergence, match=f"the run hangs: .*{why}") as found:
        simulate(agents, recorded=(system, "s"))
    assert (found.value.branch, found.value.event.kind) == ("main/a", "emitted")


def test_code_that_a_resumption_would_break_is_found_by_a_crash():
    started = set()

    async def only_once(ctx, input):
        first = ctx.run not in started
        started.add(ctx.run)
        await ctx.emit("working")
        started.discard(ctx.run)
        return first

    simulate(topology(main=only_once), seeds=20, faults=False)
    with pytest.raises(Divergence, match="the output differs: false instead of true"):
        simulate(topology(main=only_once), seeds=20)


async def slow(ctx, input):
    ctx.set("log", ctx.branch)
    return await ctx.step(str, ctx.branch)


async def tells(ctx, input):
    await ctx.step(int)
    ctx.tell("hears", ctx.branch)


async def hears(ctx, input):
    return [(await ctx.receive()).data for _ in range(2)]


async def fails(ctx, input):
    await ctx.step(int)
    raise ValueError(ctx.branch)


TIMING = {
    "first": {"main": Sequence(steps=["race", "ask"]), "race": Map(agent="a", join="first"), "a": slow, "ask": LLM()},
    "quorum": {"main": Map(agent="a", join=2), "a": slow},
    "timeout": {"main": Map(agent="a", join="settled"), "a": Function(run=slow, timeout=0.5)},
    "messages": {
        "main": Parallel(branches=["each", "hears"]),
        "each": Map(agent="a"),
        "a": Function(run=tells, tells=["hears"]),
        "hears": hears,
    },
    "failures": {"main": Parallel(branches=["each"], join="settled"), "each": Map(agent="a"), "a": fails},
    "budget": {"main": Map(agent="ask"), "ask": LLM(), "limits": Limits(max_tokens=3)},
}


@pytest.mark.filterwarnings("ignore:NO SCHEDULE WAS COMPARED")
@pytest.mark.parametrize("name", TIMING)
@pytest.mark.slow
def test_a_topology_that_asks_for_timing_is_not_reported_falsely(name):
    agents = topology(**TIMING[name], state={"log": StateKey(reduce="append")})
    report = simulate(agents, [1, 2, 3], seeds=40, models={"default": ScriptedModel({"ask": "ok"})})
    assert report.compared < report.schedules == 40


def test_a_reply_costs_what_it_did_and_not_what_the_replaced_model_would_have():
    with Provider("Fine.") as provider:
        dear, cheap = (provider.spec(price=Price(input=price)) for price in (1_000_000, 1000))
        agents = topology(main=Sequence(steps=["a", "a"]), a=LLM(), models={"default": dear}, limits=Limits(max_cost=1))
        report = simulate(agents, seed=1, faults=False, models={"default": cheap})
    assert [event.usage.cost for event in report.log if event.kind == "model_replied"] == [0.01, 0.01]


def test_recorded_failures_and_their_retries_are_replayed():
    errors = [ModelError("no")], [OSError("down")]

    def flaky():
        if errors[1]:
            raise errors[1].pop()

    retry = Retry(backoff=0.001)
    agents = topology(
        main=Sequence(steps=["a", "ask"]),
        a=Function(run=lambda ctx, _: ctx.step(flaky).get(), retry=retry),
        ask=LLM(retry=retry),
    )
    model = ScriptedModel(lambda request: errors[0].pop() if errors[0] else "ok")
    assert simulate(agents, seeds=30, models={"default": model}).compared == 30


def test_a_simulation_leaves_no_thread_and_no_patch_behind():
    sleep, agents = time.sleep, topology(main=Map(agent="a", join="first"), a=lambda ctx, n: n or ctx.receive().get())
    simulate(agents, [0, 1, 0], seeds=20)
    for thread in threading.enumerate():
        if thread.name == "tellask-simulated":
            thread.join(WAIT)
            assert not thread.is_alive()
    assert time.sleep is sleep


@pytest.fixture(scope="module")
def sound_log():
    agents, models = shop([])
    with tellask.System("memory", models) as system:
        run = system.start(agents, [20], session="s")
        run.approve(run.result().get(WAIT).waiting[0].id)
        run.result().get(WAIT)
        return events(system, "s")


def without(kind, n=0):
    return lambda log: [e for e in log if e is not [each for each in log if each.kind == kind][n]]


def twice(kind):
    return lambda log: [copy for event in log for copy in [event] * (1 + (event.kind == kind))]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (without("agent_started", 2), "is not open"),
        (without("agent_finished"), "starts before a step that it depends on has ended"),
        (without("agent_finished", 1), "ends while its child"),
        (without("agent_finished", -1), "the run finishes while"),
        (without("tool_returned"), "before each of its calls has a result"),
        (without("approval_decided"), "without its approval"),
        (without("step_started"), "ends without having begun"),
        (twice("agent_started"), "starts twice"),
        (twice("agent_finished"), "is not open"),
        (twice("tool_returned"), "has its result already"),
        (twice("step_finished"), "happens twice"),
        (twice("run_started"), "before the one before it has finished"),
    ],
)
def test_the_checker_names_each_kind_of_damage(sound_log, damage, rule):
    assert check_log(sound_log) == []
    damaged = [replace(event, seq=seq) for seq, event in enumerate(damage(sound_log), 1)]
    assert rule in str(check_log(damaged)[0])


def test_the_checker_finds_a_gap(sound_log):
    assert [(each.seq, "gap" in each.rule) for each in check_log(without("fanned_out")(sound_log))] == [(4, True)]


def test_one_seed_is_one_schedule_and_takes_no_number_of_seeds():
    agents = topology(main=lambda ctx, input: input)
    assert str(simulate(agents, seed=3)).startswith("1 schedule obeys the log's rules, and 1 gives the same result")
    with pytest.raises(tellask.Refused, match="`seeds` to search, or `seed` to replay one schedule, not both"):
        simulate(agents, seed=3, seeds=100)
