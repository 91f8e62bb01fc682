"""A run that is over is a regression test: all of its code runs again, and must do the same."""

import asyncio
import time

import pytest
from replay_support import charge, decline, departure, echo, record, refund, reserve, waits, waits_after_another_step
from support import WAIT, Gate, events, finish, forever, topology

import tellask
from tellask import LLM, Edge, Function, Graph, Loop, Map, Parallel, Sequence, StateKey
from tellask.testing import ScriptedModel, call, replay


def order(step=charge, key="paid", value=None, note="hi", asks=1, output="done", more=False, plain=False):
    def effects(ctx):
        yield ctx.step(step)
        yield ctx.set(key, value or {"a": 1, "b": 2})
        yield ctx.emit(time.perf_counter_ns())
        yield ctx.tell("inner", note)
        if asks:
            yield ctx.call("inner", asks)
        if more:
            yield ctx.step(reserve)

    async def awaiting(ctx, input):
        for future in effects(ctx):
            await future
        return output

    def blocking(ctx, input):
        for future in effects(ctx):
            future.get()
        return output

    function = Function(run=blocking if plain else awaiting, calls=["inner"], tells=["inner"])
    return topology(main=Map(agent="order"), order=function, inner=echo)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": reserve}, "the log has step(charge), but the code now does step(reserve)"),
        ({"key": "billed"}, "the log has set('paid'), but the code now does set('billed')"),
        ({"value": 7}, """the value for the state's 'paid' differs: 7 instead of {"a":1,"b":2}"""),
        ({"note": "ho"}, "the message to inner differs: ho instead of hi"),
        ({"asks": 2}, "the input for inner differs: 2 instead of 1"),
        ({"asks": 0}, "the log has call('inner'), but the code now does nothing more"),
        ({"more": True}, "the code now does step(reserve) at ordinal 5, where the log has it as completed"),
        ({"output": "over"}, "the output of order differs: over instead of done"),
    ],
)
def test_each_difference_in_a_completed_function_is_a_departure(plain, change, message):
    log = record(order(plain=plain), [0], status="completed")
    replay(order(plain=plain, value={"b": 2, "a": 1}), log)
    found = departure(order(plain=plain, **change), log)
    assert (found.status, found.branch) == ("completed", "main/order[0]")
    assert message in found.message
    assert "esum" not in found.message, "a run that is over cannot be resumed"


def test_the_first_departure_in_the_log_is_the_one_that_is_named():
    def chain(add):
        return topology(main=Loop(body="add", max_rounds=20), add=lambda ctx, n: n + (add if n > 4 else 1))

    assert departure(chain(2), record(chain(1), 0, status="completed")).branch == "main/add[6]"


def test_patched_is_false_also_after_the_last_effect_of_an_old_run():
    async def old(ctx, input):
        await ctx.step(charge)

    async def new(ctx, input):
        await ctx.step(charge)
        if ctx.patched("reserve"):
            await ctx.step(reserve)

    replay(topology(main=new), record(topology(main=old), status="completed"))
    replay(topology(main=new), record(topology(main=new), status="completed"))


@pytest.mark.parametrize(
    ("main", "branch", "message"),
    [
        (Sequence(steps=["a", "b", "c"]), "main/c", "the log does not have it"),
        (Sequence(steps=["a"]), "main/b", "main no longer runs it"),
        (Sequence(steps=["b", "a"]), "main/b", "in another place"),
        (Parallel(branches=["a", "b"]), "main", "the topology makes it a parallel"),
        (Sequence(steps=["a", "b"], result="output + 1"), "main", "the run's output differs: 2 instead of 1"),
        (Sequence(steps=["a", "b"], save_as="key"), "main", "`save_as` differs"),
    ],
)
def test_a_change_in_the_flow_is_a_departure(main, branch, message):
    log = record(topology(main=Sequence(steps=["a", "b"]), a=echo, b=echo), 1, status="completed")
    found = departure(topology(main=main, **dict.fromkeys(main.children, echo)), log)
    assert found.branch == branch
    assert message in found.message


def test_another_reducer_or_edge_is_a_departure():
    def graph(reduce="sum", when="true"):
        def write(ctx, input):
            ctx.set("n", 2)

        edges = [Edge(source="a", to="b", when=when)]
        return topology(state={"n": StateKey(reduce=reduce)}, main=Graph(edges=edges), a=write, b=write)

    log = record(graph(), status="completed")
    assert 'final state differs: {"n":2} instead of {"n":4}' in departure(graph(reduce="last"), log).message
    assert departure(graph(when="false"), log).branch == "main"
    assert departure(graph(), record(graph(when="false"), status="completed")).branch == "main/b"


def test_prompts_tools_and_the_agents_that_a_model_called_are_checked(system):
    def desk(instruction="Help.", tools=(refund,), lookup=echo):
        main = LLM(instruction=instruction, tools=tools, calls=["lookup"], hands_off_to=["closer"])
        return topology(main=main, lookup=lookup, closer=LLM())

    turns = [call("refund", amount=5), call("lookup", input=7), call("transfer_to_closer")]
    run = system.start(desk(), "hi", session="s", models={"default": ScriptedModel({"main": turns, "closer": "Bye."})})
    run.approve(run.result().get(WAIT).waiting[0].id).get(WAIT)
    assert run.result().get(WAIT).output == "Bye."
    log = events(system, "s")
    assert replay(desk(), log).unused_branches == 0
    assert "the prompt differs" in departure(desk(instruction="Sell."), log).message
    assert "no longer has the tool 'refund'" in departure(desk(tools=()), log).message
    assert departure(desk(lookup=lambda ctx, n: n + 1), log).branch == "main/lookup#2"


def test_the_agents_that_a_function_called_are_checked():
    async def main(ctx, input):
        return await ctx.call("inner", 1)

    def calling(inner):
        return topology(main=Function(run=main, calls=["inner"]), inner=inner)

    log = record(calling(echo), status="completed")
    assert replay(calling(echo), log).unused_branches == 0
    assert departure(calling(lambda ctx, n: n + 1), log).branch == "main/inner#1"


def test_a_tolerated_failure_must_come_again():
    def settled(function):
        return topology(main=Map(agent="item", join="settled"), item=function)

    async def fails(ctx, input):
        await ctx.step(decline)

    async def recovers(ctx, input):
        await asyncio.gather(ctx.step(decline), return_exceptions=True)

    log = record(settled(fails), [0], status="completed")
    replay(settled(fails), log)
    assert "but it now completes" in departure(settled(recovers), log).message


def test_a_timeout_need_not_come_again_and_the_losers_of_a_race_are_counted():
    async def stalls(ctx, input):
        await ctx.step(forever)

    flow = topology(
        main=Sequence(steps=["race", "tolerant"]),
        race=Parallel(branches=["loser", "winner"], join="first"),
        tolerant=Parallel(branches=["slow"], join="settled"),
        loser=stalls,
        winner=echo,
        slow=Function(run=stalls, timeout=0.01),
    )
    replayed = replay(flow, record(flow, status="completed"))
    assert "not replayed: 1" in str(replayed)


def test_results_come_in_the_recorded_order_and_waits_take_no_real_time():
    def planner(pause):
        gate = Gate()

        async def main(ctx, input):
            slow, fast, never = ctx.step(gate.wait), ctx.step(charge), ctx.step(forever)
            first, _ = await ctx.wait([slow, fast], timeout=86400)
            await ctx.step(gate.open)
            await slow
            _, late = await ctx.wait([never], timeout=pause)
            never.cancel()
            await asyncio.to_thread(time.sleep, pause)
            return [first == [fast], len(late)]

        return topology(main=main)

    replay(planner(86400), record(planner(0), status="completed"))


def test_cancelling_a_step_that_had_finished_is_a_departure():
    async def cancels(ctx, input):
        ctx.step(charge).cancel()

    async def keeps(ctx, input):
        ctx.step(charge)

    assert "cancels" in departure(topology(main=cancels), record(topology(main=keeps), status="completed")).message


def test_every_run_of_a_session_is_replayed_from_its_own_state(system):
    def counter(step):
        async def main(ctx, input):
            await ctx.set("n", ctx.state.get("n", 0) + (step if input == "second" else 1))
            return await (waits(ctx, input) if input == "last" else echo(ctx, ctx.state["n"]))

        return topology(main=main)

    finish(system, topology(main=echo).replace(name="other"), session="s")
    for input in ("first", "second", "last"):
        finish(system, counter(1), input, session="s")
    replayed = replay(counter(1), events(system, "s"))
    assert (replayed.runs, replayed.passed_over) == (3, {"other": 1})
    assert departure(counter(2), events(system, "s")).number == 3


def test_a_cancelled_run_is_checked_as_far_as_it_came(system):
    finish(system, topology(main=waits), session="s")
    system.cancel("s").get(WAIT)
    replay(topology(main=waits), events(system, "s"))
    assert departure(topology(main=waits_after_another_step), events(system, "s")).status == "cancelled"


def test_a_run_that_new_code_took_over_replays_with_that_code(system):
    old, new = topology(main=waits), topology(main=waits_after_another_step)
    finish(system, old, session="s")
    assert system.resume(new, "s").result().get(WAIT).status == "failed"
    run = system.resume(new, "s")
    run.send("go")
    assert run.result().get(WAIT).output == "go"
    replay(new, events(system, "s"))
    departure(old, events(system, "s"))


def test_a_function_that_hangs_is_not_checked():
    departure(topology(main=forever), record(topology(main=echo), status="completed"), "unchecked")


def test_deps_and_the_sessions_id_reach_the_code():
    flow = topology(main=lambda ctx, input: [ctx.deps, ctx.session])
    replay(flow, record(flow, status="completed", deps=5), session="s", deps=5)


def test_a_wrong_call_is_refused(system):
    flow = topology(main=echo)
    log = record(flow, status="completed")
    for arguments in {}, {"log": log, "unfinished": system}, {"unfinished": True}, {"log": system.events("s")}:
        with pytest.raises(tellask.Refused, match="either a log"):
            replay(flow, **arguments)
    with pytest.raises(tellask.Refused, match="event 1 is missing"):
        replay(flow, log[1:])

    async def on_a_loop():
        replay(flow, log)

    with pytest.raises(tellask.Refused, match=r"to_thread\(replay"):
        asyncio.run(on_a_loop())


def torn(ctx, input):
    yield tellask.Item(None, error="torn")
    yield 1


@pytest.mark.parametrize(
    "fails",
    [
        LLM(prompt="{{ input.missing.key }}"),
        Map(agent="inner", over="input"),
        Map(agent="inner", source=torn, collect=False),
    ],
    ids=["template", "no list", "unreadable item"],
)
def test_a_tolerated_child_that_failed_before_it_logged_anything_is_no_departure(fails):
    others = {"inner": echo} if isinstance(fails, Map) else {}
    flow = topology(main=Map(agent="fails", join="settled"), fails=fails, **others)
    log = record(flow, [0], status="completed", model=ScriptedModel(lambda request: "unused"))
    assert [event.branch for event in log if getattr(event, "error", None)] == ["main/fails[0]"]
    assert replay(flow, log).unused_branches == 0
