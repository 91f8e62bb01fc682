"""Replay of entities' sessions, and of runs that tell, ask and sleep."""

import pytest
from replay_support import charge, departure, reserve
from support import WAIT, completed, events
from support.entities import Handler, collect, entities

import tellask
from tellask import LLM, Function, Refused, Sequence
from tellask.testing import Departure, ScriptedModel, VirtualClock, call, replay

MODEL = {"clerk": [[call("ask_box", message="hi"), call("tell_box", message="bye", after_seconds=5)], "done"]}


@pytest.fixture
def clock():
    return VirtualClock()


@pytest.fixture
def system(clock):
    with tellask.System("memory", {"default": ScriptedModel({**MODEL, "on_user": "noted"})}, clock=clock) as system:
        yield system


def shop(told="a", asked="b", name="n", step=charge, handler=collect, edges=("box",)):
    async def order(ctx, input):
        await ctx.tell("box", told, after=10, name=name)
        await ctx.unschedule("box", "other")
        await ctx.wait([ctx.ask("box", asked)], timeout=1000)
        try:
            await ctx.ask("box", "boom")
        except tellask.CallError:
            await ctx.step(step)
        await ctx.sleep(60)
        return await ctx.ask("box", "last", timeout=5)

    return entities(
        root="main",
        main=Sequence(steps=["order", "box", "clerk"]),
        order=Function(run=order, tells=["box"], asks=["box"]),
        clerk=LLM(asks=["box"], tells=edges),
        box=Handler(handler, key="task"),
    )


def test_a_run_that_tells_asks_and_sleeps_is_replayed_asleep_and_finished_and_nothing_is_sent(system, clock):
    run, box = system.start(shop(), "k", session="s"), system.entity(shop(), "box", "k")
    system.idle().get(WAIT)
    before = events(system, box.session), box.pending().get(WAIT)
    assert replay(shop(), unfinished=system).runs == 1
    assert replay(shop(), events(system, "s")).runs == 1
    with pytest.raises(Departure, match=r"the log has step\(charge\), but the code now does step\(reserve\)"):
        replay(shop(step=reserve), unfinished=system)
    system.idle().get(WAIT)
    assert (events(system, box.session), box.pending().get(WAIT)) == before

    clock.advance(100).get(WAIT)
    completed(run.result().get(WAIT))
    log = events(system, "s")
    assert "timer_stopped" in {event.kind for event in log}
    assert replay(shop(), log).runs == 1
    assert "the message to box/k differs: x instead of a" in departure(shop(told="x"), log).message
    assert "the message to box/k differs: x instead of b" in departure(shop(asked="x"), log).message
    assert "the message's schedule differs" in departure(shop(name="m"), log).message
    assert "no longer has the tool 'tell_box'" in departure(shop(edges=()), log).message

    handled = events(system, box.session)
    assert replay(shop(), handled).runs == sum(event.kind == "run_started" for event in handled) == 7
    with pytest.raises(Departure, match="has no entity 'box'"):
        replay(entities(other=Handler(collect)), handled)


def test_an_entitys_log_gives_its_handler_the_session_and_the_key(system):
    agents = entities(box=Handler(lambda ctx, _: [ctx.session, ctx.key]))
    box = system.entity(agents, "box", "k", tenant="acme")
    box.ask().get(WAIT)
    assert replay(agents, events(system, box.session)).runs == 1


def counter(step):
    async def count(ctx, seconds):
        await ctx.set("n", ctx.state.get("n", 0) + step)
        await ctx.sleep(seconds)

    return entities(box=Handler(count, keep=100), user=Handler(LLM(memory=True), keep=100))


def test_a_trimmed_session_is_replayed_from_its_store_and_its_log_alone_is_refused(system, clock):
    box, user = (system.entity(counter(1), name, "k") for name in ("box", "user"))
    for _ in range(6):
        box.tell(0)
        user.tell("Remember this.")
        clock.advance(40).get(WAIT)
    box.tell(5)
    system.idle().get(WAIT)
    for ref in (box, user):
        left = len(events(system, ref.session, "run_started"))
        assert 1 < left < 6
        assert replay(counter(1), recorded=(system, ref.session)).runs == left
    assert replay(counter(1), unfinished=system).runs == 1
    with pytest.raises(Departure) as raised:
        replay(counter(2), recorded=(system, box.session))
    left = len(events(system, box.session, "run_started"))
    assert [each.number for each in raised.value.findings] == list(range(8 - left, 7))
    with pytest.raises(Refused, match="has been trimmed"):
        replay(counter(1), events(system, box.session))


def test_a_sleep_that_an_earlier_attempt_cancelled_is_no_departure(system):
    tries = iter([0, 1])

    async def main(ctx, input):
        long = ctx.sleep(100)
        await ctx.sleep(0)
        long.cancel()
        await ctx.step(lambda: 1 / next(tries))

    agents = entities("main", main=Function(run=main, retry=tellask.Retry(attempts=2, backoff=0)))
    completed(system.start(agents, session="s").result().get(WAIT))
    assert replay(agents, events(system, "s")).runs == 1


@pytest.mark.parametrize("wait", ["sleep", "timeout", "answer", "message"])
def test_an_agent_may_fail_once_its_wait_has_ended_though_a_crash_came_before_the_run_went_on(system, clock, wait):
    async def slow(ctx, message):
        await ctx.sleep(100)

    async def main(ctx, input):
        if wait == "answer":
            await ctx.ask("box", "hi", key="k")
        elif wait == "sleep":
            await ctx.sleep(100)
        else:
            await ctx.wait([ctx.receive()], timeout=100 if wait == "timeout" else None)
        raise ValueError("planned")

    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(slow))
    run = system.start(agents, session="s")
    system.idle().get(WAIT)
    (run.send("go", "main") if wait == "message" else clock.advance(200)).get(WAIT)
    assert run.result().get(WAIT).error.message == "planned"
    log = events(system, "s")
    assert {"run_slept", "run_suspended"} & {event.kind for event in log}
    for end in range(1, len(log) + 1):
        assert replay(agents, log[:end], session="s").runs == 1
