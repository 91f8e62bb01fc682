"""`ctx.wait`, and `.cancel()` on the future of a step, a call or a receive."""

import asyncio
import math

import pytest
from support import WAIT, Gate, check_log, completed, events, finish, forever, topology, wait_for_event
from support.cold import Cold, after, sleeper

import tellask
from tellask import LLM, Function, Map, Retry, StateKey
from tellask.testing import ScriptedModel, call


def three_steps(ctx):
    return [ctx.step(after, seconds, seconds) for seconds in (3, 1, 2)]


def report(futures, done, pending):
    return [[future.result() for future in done], [futures.index(future) for future in pending]]


async def waits(ctx, options):
    futures = three_steps(ctx)
    done, pending = await ctx.wait(futures, **options)
    await ctx.receive()
    return report(futures, done, pending)


def waits_on_a_thread(ctx, options):
    futures = three_steps(ctx)
    done, pending = ctx.wait(futures, **options).get()
    ctx.receive().get()
    return report(futures, done, pending)


BOTH = pytest.mark.parametrize("main", [waits, waits_on_a_thread])


@BOTH
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1], [0, 2]]),
        ({"count": 2}, [[1, 2], [0]]),
        ({"count": 9}, [[1, 2, 3], []]),
        ({"timeout": 0}, [[], [0, 1, 2]]),
        ({"count": 3, "timeout": 2.5}, [[1, 2], [0]]),
        ({"count": 2, "timeout": 60}, [[1, 2], [0]]),
    ],
)
def test_a_wait_gives_what_is_done_in_the_order_of_finishing_and_the_same_on_replay(main, options, expected, caplog):
    session = Cold(main)
    assert (session.start(options).status, round(session.now)) == ("waiting", 3)
    assert (completed(session.send("go")), round(session.now)) == (expected, 3)
    assert caplog.messages == []


@BOTH
@pytest.mark.parametrize(("down", "fires_at", "expected"), [(0.25, 1.5, [[1], [0, 2]]), (60, 60, [[], [0, 1, 2]])])
def test_a_timeout_keeps_its_deadline_across_a_crash(main, down, fires_at, expected):
    session = Cold(main)
    session.start({"count": 3, "timeout": 1.5})
    session.kill_after("timer_started")
    session.now += down
    session.resume()
    (started,), (fired,) = session.events("timer_started"), session.events("timer_fired")
    assert fired.time - started.time == pytest.approx(fires_at, abs=0.01)
    assert completed(session.send("go")) == expected


def test_the_timer_of_a_wait_that_had_ended_does_not_fire_on_a_late_replay():
    async def main(ctx, input):
        await ctx.wait([ctx.step(after, 1)], timeout=5)
        await asyncio.wait([ctx.step(after, 2)], timeout=1)
        await ctx.receive()

    session = Cold(main)
    session.start()
    session.now += 60
    completed(session.send("go"))
    assert session.events("timer_fired") == []


def test_a_wait_counts_failures_repeats_and_what_was_done_before():
    async def main(ctx, input):
        early, fails, late = ctx.step(after, 1), ctx.step(after, 2, ValueError("no")), ctx.step(after, 9)
        await early
        done, pending = await ctx.wait(iter([late, fails, early, early]), count=2)
        return [done == [early, fails], pending == [late], str(fails.exception()), await ctx.wait([])]

    assert completed(Cold(main).start()) == [True, True, "no", [[], []]]


def test_a_run_whose_wait_can_only_end_by_a_message_is_waiting():
    async def main(ctx, input):
        done, _ = await ctx.wait([ctx.call("listener"), ctx.receive()])
        return done[0].result()

    async def listener(ctx, input):
        return (await ctx.receive()).data

    session = Cold(Function(run=main, calls=["listener"]), listener=listener)
    assert sorted(wait.agent for wait in session.start().waits) == ["listener", "main"]
    assert completed(session.send("heard", "listener")) == "heard"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda ctx, step: (step,), "takes a list of futures"),
        (lambda ctx, step: (None,), "takes a list of futures"),
        (lambda ctx, step: ([asyncio.ensure_future(step)],), "with no task around them"),
        (lambda ctx, step: ([ctx.emit(1)],), "own steps, calls, asks and other waits"),
        (lambda ctx, step: ([ctx.wait([step])],), "own steps, calls, asks and other waits"),
        *((lambda ctx, step, n=n: ([step], n), "a whole number from 1") for n in (0, 1.5, True, "1")),
        *((lambda ctx, step, t=t: ([step], 1, t), "a number of seconds") for t in (-1, math.nan, math.inf, "1")),
    ],
)
def test_a_wait_refuses_bad_arguments(arguments, message):
    async def main(ctx, input):
        await ctx.wait(*arguments(ctx, ctx.step(after, 1)))

    error = Cold(main).start().error
    assert (error.type, message in error.message) == ("ContextError", True)


def test_a_tool_may_wait_and_cancel(system):
    async def fastest(ctx) -> str:
        """Race two sources."""
        done, pending = await ctx.wait([ctx.step(forever), ctx.step(str, "quick")], timeout=WAIT)
        return f"{done[0].result()} {pending[0].cancel()}"

    model = ScriptedModel({"main": [call("fastest"), lambda request: request.messages[-1].text]})
    assert completed(finish(system, topology(main=LLM(tools=[fastest])), model=model, session="s")) == "quick True"
    check_log(events(system, "s"))


def test_a_cancelled_step_stops_and_does_not_run_again():
    async def straggle():
        ran.append("began")
        try:
            await forever()
        finally:
            ran.append("stopped")

    async def main(ctx, input):
        straggler = ctx.step(straggle)
        await ctx.wait([straggler], timeout=1)
        answers = [straggler.cancel(), straggler.cancel(), straggler.cancelled()]
        with pytest.raises(tellask.Cancelled):
            await straggler
        await ctx.receive()
        return answers

    session, ran = Cold(main), []
    assert session.start().status == "waiting"
    assert completed(session.send("go")) == [True, False, True]
    assert (ran, len(session.events("effect_cancelled")), session.events("step_finished")) == (
        ["began", "stopped"],
        1,
        [],
    )


def test_cancelling_what_is_done_changes_nothing():
    async def main(ctx, input):
        quick, slow = ctx.step(after, 1, "quick"), ctx.step(after, 2)
        await slow
        return [quick.cancel(), quick.cancelled(), await quick]

    session = Cold(main)
    assert (completed(session.start()), session.events("effect_cancelled")) == ([False, False, "quick"], [])


def test_cancelling_an_await_or_a_task_cancels_nothing_else():
    async def main(ctx, input):
        step = ctx.step(after, 2, "finished")
        task = asyncio.ensure_future(step)
        await ctx.step(after, 1)
        task.cancel()
        value = await step
        await ctx.receive()
        return value

    session = Cold(main)
    session.start()
    assert completed(session.send("go")) == "finished"


async def planner(ctx, input):
    calls = [ctx.call("team", [[1, "a"], [60, "b"], [60, "c"]]), ctx.call("team", [[2, "d"]])]
    done, pending = await ctx.wait(calls, count=2, timeout=5)
    pending[0].cancel()
    found = done[0].result()
    await ctx.receive()
    return [found, ctx.state["found"]]


def teams():
    return Cold(
        Function(run=planner, calls=["team"]),
        team=Map(agent="member"),
        member=Function(run=sleeper, save_as="found"),
        state={"found": StateKey(reduce="append")},
    )


def ends(session):
    return {event.branch: event.status for event in session.events("agent_finished") if "team#1" in event.branch}


STOPPED_TEAM = {
    "main/team#1/member[0]": "completed",
    "main/team#1/member[1]": "cancelled",
    "main/team#1/member[2]": "cancelled",
    "main/team#1": "cancelled",
}


def test_a_cancelled_call_ends_with_its_children_and_none_of_its_writes_count():
    session = teams()
    assert (session.start().status, round(session.now), ends(session)) == ("waiting", 5, STOPPED_TEAM)
    assert completed(session.send("go", "main")) == [["d"], ["d"]]


@pytest.mark.parametrize("last", ["timer_fired", "effect_cancelled"])
def test_a_crash_around_a_cancel_leaves_the_call_cancelled_once(last):
    session = teams()
    session.start()
    session.kill_after(last)
    assert (session.resume().status, round(session.now), ends(session)) == ("waiting", 5, STOPPED_TEAM)
    assert completed(session.send("go", "main")) == [["d"], ["d"]]
    assert len(session.events("effect_cancelled")) == 1


def test_cancelling_a_call_that_waits_for_a_message_ends_that_wait():
    async def main(ctx, input):
        listening = ctx.call("listener")
        await ctx.receive()
        listening.cancel()
        await ctx.receive()

    async def listener(ctx, input):
        await ctx.receive()

    session = Cold(Function(run=main, calls=["listener"]), listener=listener)
    assert len(session.start().waits) == 2
    assert [wait.agent for wait in session.send("stop it", "main").waits] == ["main"]


def test_the_message_of_a_cancelled_receive_goes_back_to_the_front_of_the_queue():
    async def main(ctx, input):
        unwanted = ctx.receive()
        ctx.tell("main", "first")
        ctx.tell("main", "second")
        await asyncio.sleep(1)
        assert unwanted.cancel()
        return [(await ctx.receive()).data for _ in range(3)]

    session = Cold(Function(run=main, tells=["main"]))
    session.start()
    assert completed(session.send("third")) == ["first", "second", "third"]
    assert [event.data for event in session.events("message_received")] == ["first", "first", "second", "third"]


@pytest.mark.parametrize("start", [lambda ctx: ctx.step(takes_less_each_time, ctx.deps), lambda ctx: ctx.call("a")])
def test_a_retry_does_again_what_was_cancelled_just_before_the_failure(start):
    async def main(ctx, input):
        work = start(ctx)
        await ctx.wait([work], timeout=5)
        work.cancel()
        return await work

    async def a(ctx, input):
        return await ctx.step(takes_less_each_time, ctx.deps)

    session = Cold(Function(run=main, calls=["a"], retry=Retry(attempts=2)), a=a)
    session.deps = [1, 60]
    assert completed(session.start()) == 1


async def takes_less_each_time(durations):
    return await after(seconds := durations.pop(), seconds)


def test_a_retry_keeps_a_cancel_that_the_function_had_gone_on_from():
    async def main(ctx, input):
        straggler = ctx.step(after, 60)
        await ctx.wait([straggler], timeout=1)
        straggler.cancel()
        return await ctx.step(after, 0, outcomes.pop())

    outcomes = ["done", ValueError("once")]
    session = Cold(Function(run=main, retry=Retry(attempts=2)))
    assert completed(session.start()) == "done"
    assert [event.ordinal for event in session.events("step_started")] == [0, 2, 2]


def test_a_step_may_not_cancel_its_functions_effects_from_its_thread():
    async def main(ctx, input):
        await ctx.step(ctx.step(after, 1).cancel)

    assert "only the thread that runs the agent" in Cold(main).start().error.message


def test_a_cancel_during_a_graceful_close_is_decided_again_after_it(store):
    async def main(ctx, input):
        first, straggler = ctx.step(gate.wait), ctx.step(forever)
        await first
        ctx.emit("held back by the close")
        return straggler.cancel()

    gate, agents = Gate(), topology(main=main)
    with tellask.System(store) as system:
        system.start(agents, session="s")
        gate.reached()
        wait_for_event(system, "s", "step_started", 2)
        closed = system.close(grace=WAIT)
        gate.open()
        closed.get(WAIT)
    with tellask.System(store) as system:
        assert completed(system.resume(agents, "s").result().get(WAIT)) is True
        kinds = [event.kind for event in events(system, "s")]
    assert [kind for kind in kinds if kind in ("emitted", "effect_cancelled")] == ["emitted", "effect_cancelled"]


def test_waits_cancels_and_patches_are_kept_by_a_shared_store(shared):
    def main(ctx, input):
        futures = [ctx.step(forever), ctx.step(str, "quick")]
        done, pending = ctx.wait(futures).get()
        late, _ = ctx.wait(pending, timeout=0).get()
        seen = [done[0].result(), len(late), pending[0].cancel(), ctx.patched("new")]
        return [*seen, ctx.receive().get().data]

    agents = topology(main=main)
    with tellask.System(shared) as system:
        assert finish(system, agents, session="s").status == "waiting"
    with tellask.System(shared) as system:
        run = system.resume(agents, "s")
        run.send("go").get(WAIT)
        assert completed(run.result().get(WAIT)) == ["quick", 0, True, True, "go"]
        log = events(system, "s")
    check_log(log)
    assert {"timer_started", "timer_fired", "effect_cancelled", "patched"} < {event.kind for event in log}
