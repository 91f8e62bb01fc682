"""A function sees its results in the same order on replay as it did live, however it waits for them."""

import asyncio
import time

import pykka
import pytest
from support import completed
from support.cold import Cold, after, sleeper

from tellask import Function, Retry, Sequence


def step(ctx, seconds, value):
    return ctx.step(after, seconds, value)


def call(ctx, seconds, value):
    return ctx.call("sleeper", [seconds, value])


def call_a_sequence(ctx, seconds, value):
    return ctx.call("chain", [seconds, value])


def caller(main, **options):
    main = Function(run=main, calls=["sleeper", "chain"], **options)
    return Cold(main, sleeper=sleeper, chain=Sequence(steps=["sleeper"]))


STARTS = pytest.mark.parametrize("start", [step, call, call_a_sequence])


@STARTS
@pytest.mark.parametrize("wrap", [lambda future: future, asyncio.ensure_future], ids=["futures", "tasks"])
def test_the_winner_of_a_race_stays_the_winner(start, wrap):
    async def main(ctx, input):
        racers = [wrap(start(ctx, 9, "slow")), wrap(start(ctx, 1, "fast"))]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        await ctx.receive()
        return [winner.result() for winner in done]

    session = caller(main)
    assert session.start().status == "waiting"
    assert completed(session.send("go")) == ["fast"]


@STARTS
def test_work_that_follows_each_result_of_as_completed_keeps_its_own_result(start):
    async def main(ctx, input):
        summaries = {}
        for fetched in asyncio.as_completed([start(ctx, seconds, f"doc{seconds}") for seconds in (3, 1, 2)]):
            doc = await fetched
            summaries[doc] = await start(ctx, 0, f"summary of {doc}")
        await ctx.receive()
        return list(summaries.items())

    session = caller(main)
    session.start()
    assert completed(session.send("go")) == [[f"doc{n}", f"summary of doc{n}"] for n in (1, 2, 3)]


def test_a_gather_raises_the_same_one_of_two_failures_on_replay():
    async def main(ctx, input):
        try:
            await asyncio.gather(step(ctx, 2, KeyError("late")), step(ctx, 1, ValueError("early")))
        except Exception as error:
            await ctx.receive()
            return str(error)

    session = Cold(main)
    session.start()
    assert completed(session.send("go")) == "early"


def test_a_message_that_comes_during_the_replay_keeps_its_place_before_later_results():
    async def main(ctx, input):
        work = step(ctx, durations.pop(), "work")
        await asyncio.sleep(5)
        busy = step(ctx, 99, "its commit delays the answer to the receive")
        done, _ = await ctx.wait([work, ctx.receive()])
        busy.cancel()
        firsts.append("work" if done[0] is work else "message")
        await ctx.receive()

    durations, firsts = [1, 1, 9], []
    session = Cold(main)
    session.start()
    session.kill_after("message_awaited")
    firsts.clear()
    session.send("before the work ends", after=0.5)
    completed(session.send("go"))
    assert firsts == ["message", "message"]


async def awaiting(future):
    return await future


async def in_a_group(*futures):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(awaiting(future)) for future in futures]
    return [task.result() for task in tasks]


async def in_nested_groups(*futures):
    return (await in_a_group(asyncio.ensure_future(in_a_group(*futures))))[0]


async def in_a_wait(*futures):
    await asyncio.wait(futures)
    return [future.result() for future in futures]


async def as_they_come(*futures):
    return [await each for each in asyncio.as_completed(futures)]


async def in_tasks(*futures):
    return [await task for task in [asyncio.create_task(awaiting(future)) for future in futures]]


@pytest.mark.parametrize("join", [asyncio.gather, in_a_group, in_nested_groups, in_a_wait, as_they_come, in_tasks])
def test_a_run_that_only_waits_for_a_message_is_waiting_however_it_waits(join):
    async def main(ctx, input):
        first, second = await join(step(ctx, 1, "step"), ctx.receive())
        return [first, second.data]

    session = Cold(main)
    assert session.start().status == "waiting"
    assert completed(session.send("message")) == ["step", "message"]


def test_a_run_that_also_waits_for_something_else_stays_live_until_that_is_done():
    async def main(ctx, input):
        await in_a_group(ctx.receive(), asyncio.ensure_future(asyncio.sleep(60)))

    session = Cold(main)
    assert (session.start().status, round(session.now)) == ("waiting", 60)


async def by_wait_for(future, seconds):
    return await asyncio.wait_for(future, seconds)


async def by_timeout(future, seconds):
    async with asyncio.timeout(seconds):
        return await future


async def by_wait(future, seconds):
    if not (await asyncio.wait([future], timeout=seconds))[0]:
        raise TimeoutError
    return future.result()


async def by_as_completed(future, seconds):
    return await next(iter(asyncio.as_completed([future], timeout=seconds)))


async def by_a_timeout_around_a_wait(future, seconds):
    return await by_timeout(in_a_wait(future), seconds)


OWN_TIMERS = pytest.mark.parametrize(
    "limit", [by_wait_for, by_timeout, by_wait, by_as_completed, by_a_timeout_around_a_wait]
)


def impatient(limit, seconds):
    async def main(ctx, input):
        try:
            answer = await limit(step(ctx, 5, "in time"), seconds)
        except TimeoutError:
            answer = "too late"
        await ctx.receive()
        return answer

    return main


@OWN_TIMERS
def test_a_timer_of_the_codes_own_gets_one_warning_and_fires_again_on_replay(limit, caplog):
    session = Cold(impatient(limit, 1))
    session.start()
    assert completed(session.send("go")) == "too late"
    (warning,) = caplog.messages
    assert warning.startswith("main stopped waiting")
    assert "Use ctx.wait(futures, timeout=)" in warning


@OWN_TIMERS
def test_a_timer_that_does_not_fire_gets_no_warning(limit, caplog):
    session = Cold(impatient(limit, 9))
    session.start()
    assert completed(session.send("go")) in ("in time", ["in time"])
    assert (caplog.messages, session.events("woken")) == ([], [])


@OWN_TIMERS
def test_a_replay_in_which_the_timer_does_not_fire_fails_and_says_where(limit):
    session = Cold(impatient(limit, 1))
    session.start()
    session.deploy(impatient(limit, 1000))
    error = session.send("go").error
    assert error.type == "ReplayError"
    assert "main departs from the log at ordinal 1" in error.message
    assert "a timeout or event of the code's own did not come as it did before" in error.message
    session.deploy(impatient(limit, 1))
    assert completed(session.resume()) == "too late"


def test_a_replay_whose_timer_fires_where_none_did_fails_and_says_where_though_the_timeout_escapes():
    def code(seconds):
        async def main(ctx, input):
            await by_timeout(call_a_sequence(ctx, 1, None), seconds)
            await ctx.receive()

        return main

    session = caller(code(9))
    session.start()
    session.agents = caller(code(0)).agents
    assert "main departs from the log at ordinal 1" in session.send("go").error.message


def test_each_of_several_timeouts_comes_again_around_a_ctx_wait_and_a_cancel():
    async def main(ctx, input):
        slow, unwanted, beats = step(ctx, 3.5, "done"), step(ctx, 9, None), 0
        await ctx.wait([step(ctx, 0, None)])
        unwanted.cancel()
        while not (await asyncio.wait([slow], timeout=1))[0]:
            beats += 1
        await ctx.receive()
        return beats

    session = Cold(main)
    session.start()
    assert completed(session.send("go")) == 3


def test_a_plain_functions_timeout_and_its_polling_come_again_on_replay():
    def main(ctx, input):
        slow, seen = step(ctx, 3.5, "done"), []
        try:
            slow.get(timeout=1)
        except pykka.Timeout:
            seen.append("timeout")
        while not slow.done:
            seen.append("not yet")
            time.sleep(1)
        ctx.receive().get()
        return [*seen, slow.get()]

    session = Cold(main)
    session.start()
    assert completed(session.send("go")) == ["timeout", "not yet", "not yet", "not yet", "done"]


@pytest.mark.parametrize("then_waits", [False, True])
def test_a_look_at_a_task_after_a_sleep_sees_the_same_on_replay(then_waits):
    async def main(ctx, input):
        tasks = [asyncio.ensure_future(step(ctx, seconds, None)) for seconds in (1, 5)]
        await asyncio.sleep(2)
        seen = [task.done() for task in tasks]
        if then_waits:
            await tasks[1]
        await ctx.receive()
        return seen

    session = Cold(main)
    session.start()
    assert completed(session.send("go")) == [True, False]


@OWN_TIMERS
def test_a_retry_does_not_repeat_the_timeout_that_failed_the_attempt(limit):
    async def main(ctx, input):
        await limit(step(ctx, durations.pop(), None), 3)
        return "in time"

    durations = [1, 5]
    assert completed(caller(main, retry=Retry(attempts=2)).start()) == "in time"


def test_effects_that_follow_the_order_of_a_set_of_tasks_are_not_given_each_others_results():
    async def main(ctx, input):
        tasks = [asyncio.ensure_future(step(ctx, 1, name)) for name in "ab"]
        await asyncio.wait(tasks)
        results = [await step(ctx, 0, task.result().upper()) for task in order(tasks)]
        await ctx.receive()
        return results

    session, order = Cold(main), list
    session.start()
    order = reversed
    assert "gives it other arguments" in session.send("go").error.message


@pytest.mark.parametrize("pause", [0.3, 0.7, 3])
def test_a_function_that_polls_is_warned_and_looks_as_often_on_replay(pause, caplog):
    looks = []

    async def main(ctx, input):
        slow, seen = [ctx.step(asyncio.sleep, seconds) for seconds in (1, 2)], []
        while not seen or not all(seen[-1]):
            seen.append([bool(each.done()) for each in slow])
            await asyncio.sleep(pause)
        await ctx.receive()
        looks.append(seen)
        await ctx.receive()

    session = Cold(main)
    session.start()
    live = len(session.events("woken"))
    session.send("replay it")
    completed(session.send("and again"))
    assert looks == [[[n * pause > 1, n * pause > 2] for n in range(int(2 / pause) + 2)]] * 2
    assert len(session.events("woken")) == live
    assert any("polled" in message for message in caplog.messages) == (pause < 2)


async def work_after_the_await(ctx):
    ended = []

    async def parse(step, seconds):
        name = await step
        await asyncio.sleep(seconds)
        ended.append(name)

    await asyncio.gather(parse(ctx.step(after, 1, "a"), 2), parse(ctx.step(after, 5, "b"), 0))
    return ended[0]


async def tasks_that_nothing_awaited(ctx):
    tasks = [asyncio.ensure_future(ctx.step(after, n, n)) for n in range(1, 9)]
    await ctx.step(after, 10)
    return await next(iter(asyncio.as_completed(tasks)))


@pytest.mark.filterwarnings("ignore:coroutine.*was never awaited")
@pytest.mark.parametrize("winner", [work_after_the_await, tasks_that_nothing_awaited])
def test_tasks_that_may_end_in_another_order_get_a_warning_and_never_swap_results(winner, caplog):
    async def main(ctx, input):
        receipt = await ctx.step(str, first := await winner(ctx))
        await ctx.receive()
        return str(first) == receipt

    session = Cold(main)
    session.start()
    assert "may end in another order on replay" in caplog.messages[0]
    result = session.send("go")
    assert result.output is True or "may have seen its tasks end in another order" in result.error.message
    assert result.error or winner is not work_after_the_await


def test_a_look_at_a_future_whose_work_has_ended_unseen_gets_a_warning(caplog):
    async def main(ctx, input):
        step = ctx.step(after, 1)
        await asyncio.sleep(2)
        return [bool(step.done()), len((await ctx.wait([step], timeout=0))[0])]

    assert completed(Cold(main).start()) == [False, 1]
    assert "Use ctx.wait(futures, timeout=0)" in caplog.messages[0]


def test_a_message_for_a_receive_that_is_never_read_is_not_lost():
    async def main(ctx, input):
        ctx.receive()
        await ctx.tell("main", "for later")
        return "done"

    async def plain(ctx, input):
        ctx.receive()
        ctx.tell("main", "for later")

    for run in (main, plain):
        result = Cold(Function(run=run, tells=["main"])).start()
        assert (result.status, [each.data for each in result.unread]) == ("completed", ["for later"])
