"""Acting on the order of results is a timing decision, and the checker knows the events that record such acts."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace
from support import events, finish, forever, topology

from tellask import Function, Parallel
from tellask.testing import Divergence, check_log, simulate

SEEDS = 20


async def echo(ctx, input):
    return input


async def fail(name):
    raise ValueError(name)


def both(ctx):
    return [ctx.step(str, "step"), ctx.call("echo", "call")]


async def first_of_a_wait(ctx, input):
    done, _ = await ctx.wait(both(ctx))
    return [done[0].result(), await ctx.step(str.upper, done[0].result())]


def first_on_a_thread(ctx, input):
    return ctx.wait(both(ctx)).get()[0][0].get()


async def first_of_asyncios_wait(ctx, input):
    done, _ = await asyncio.wait(both(ctx), return_when=asyncio.FIRST_COMPLETED)
    return done.pop().result()


async def as_they_come(ctx, input):
    return [await each for each in asyncio.as_completed(both(ctx))]


async def first_failure(ctx, input):
    try:
        await asyncio.gather(ctx.step(fail, "a"), ctx.step(fail, "b"))
    except ValueError as error:
        return str(error)


async def timer(ctx, input):
    return len((await ctx.wait([ctx.step(str, "step")], timeout=0.005))[0])


async def cancel(ctx, input):
    step, call = both(ctx)
    await step
    return call.cancel()


async def look(ctx, input):
    step, call = both(ctx)
    await step
    return bool(call.done)


async def look_after_a_sleep(ctx, input):
    task = asyncio.ensure_future(ctx.step(str, "step"))
    await asyncio.sleep(0.005)
    return task.done()


def calling(main):
    return topology(main=Function(run=main, calls=["echo"]), echo=echo)


@pytest.mark.parametrize(
    "main",
    [
        *(first_of_a_wait, first_on_a_thread, first_of_asyncios_wait, as_they_come, first_failure),
        *(timer, cancel, look, look_after_a_sleep),
    ],
)
@pytest.mark.slow
def test_a_decision_that_falls_otherwise_is_no_alarm(main):
    async def parent(ctx, input):
        outputs.add(output := str(await ctx.call("main")))
        return output

    outputs = set()
    agents = topology(parent=Function(run=parent, calls=["main"]), **calling(main).agents)
    assert simulate(agents, seeds=SEEDS).compared > 0
    assert len(outputs) == 2


async def gathers(ctx, input):
    return await asyncio.gather(*both(ctx), *both(ctx))


async def gathers_around_a_race_with_one_winner(ctx, input):
    before = await gathers(ctx, input)
    done, pending = await ctx.wait([ctx.step(forever), ctx.step(str, "only")])
    pending[0].cancel()
    return [before, done[0].result(), await gathers(ctx, input)]


@pytest.mark.parametrize("main", [gathers, gathers_around_a_race_with_one_winner])
def test_a_plain_gather_is_compared_in_full(main):
    assert simulate(calling(main), seeds=SEEDS).compared == SEEDS


def test_a_fault_beside_a_race_is_still_found():
    counter = itertools.count()

    async def unrepeatable(ctx, input):
        return next(counter)

    racer = Function(run=as_they_come, calls=["echo"])
    agents = topology(main=Parallel(branches=["racer", "other"]), racer=racer, other=unrepeatable, echo=echo)
    with pytest.raises(Divergence, match="differs"):
        simulate(agents, seeds=SEEDS)


@pytest.fixture
def log(system):
    async def main(ctx, input):
        ctx.patched("new")
        stuck, unwanted = ctx.step(forever), ctx.receive()
        await ctx.wait([stuck], timeout=0)
        await asyncio.wait([stuck], timeout=0)
        ctx.tell("main", "again")
        stuck.cancel()
        unwanted.cancel()
        await ctx.receive()
        await ctx.step(int)

    finish(system, topology(main=Function(run=main, tells=["main"])), session="s")
    return events(system, "s")


def first(log, kind):
    return next(event for event in log if event.kind == kind)


def without(log, kind, count=1):
    return [event for event in log if event not in [each for each in log if each.kind == kind][-count:]]


def inserted(log, event):
    return [*log[:-2], event, *log[-2:]]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda log: without(log, "effect_cancelled"), "or was taken before"),
        (lambda log: without(log, "timer_started"), "the timer fires without having started"),
        (lambda log: inserted(log, first(log, "timer_fired")), "happens twice in one attempt"),
        (lambda log: inserted(log, first(log, "timer_started")), "starts twice in one attempt"),
        (lambda log: inserted(log, first(log, "patched")), "is logged twice"),
        (lambda log: inserted(log, first(log, "effect_cancelled")), "is cancelled twice"),
        (lambda log: inserted(log, replace(first(log, "effect_cancelled"), ordinal=99)), "has not begun"),
        (lambda log: inserted(log, replace(first(log, "step_finished"), ordinal=0)), "after it was cancelled"),
        (lambda log: inserted(log, replace(first(log, "woken"), after=99)), "not in the log yet"),
    ],
)
def test_the_checker_finds_a_broken_rule_of_waits_and_cancels(log, damage, rule):
    assert check_log(log) == []
    broken = [violation.rule for violation in check_log(damage(log)) if "a gap or a repeat" not in violation.rule]
    assert [rule in each for each in broken] == [True]
