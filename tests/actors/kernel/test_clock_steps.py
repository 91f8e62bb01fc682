"""A step of the machine's clock changes no running time or deadline of an active session."""

import time

import pytest
from support import WAIT, completed, finish, topology, wait_for_event

import tellask

HOUR = 3600


@pytest.fixture
def step(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_a_step_forward_does_not_use_up_max_seconds(system, step):
    async def main(ctx, input):
        step(HOUR)
        await ctx.receive()
        return await ctx.step(lambda: "done")

    run = system.start(topology(main=main, limits=tellask.Limits(max_seconds=600)), session="s")
    assert run.result().get(WAIT).status == "waiting"
    run.send("go")
    assert completed(run.result().get(WAIT)) == "done"
    assert wait_for_event(system, "s", "run_finished").seconds < 600


def test_a_step_forward_ends_no_wait_early_and_is_reported(system, step, caplog):
    async def main(ctx, input):
        message = ctx.receive(timeout=600)
        step(HOUR)
        await ctx.sleep(0.01)
        await ctx.emit("slept")
        return (await message).data

    run = system.start(topology(main=main), session="s")
    wait_for_event(system, "s", "emitted")
    system.publish("other", 1).get(WAIT)
    run.send("in time")
    assert completed(run.result().get(WAIT)) == "in time"
    assert caplog.messages == ["the machine's clock is +3600 s from ours, which follows it once no session is active"]


@pytest.mark.parametrize("timeout", [None, 0.3])
def test_a_step_back_does_not_lengthen_a_sleep_or_a_timeout(system, step, timeout):
    async def main(ctx, input):
        await ctx.sleep(600 if timeout else 0.3)

    run = system.start(topology(main=tellask.Function(run=main, timeout=timeout)), session="s")
    wait_for_event(system, "s", "timer_started")
    step(-HOUR)
    stop = run.result()
    system.idle().get(WAIT)  # The run is asleep now, with its deadline in the store.
    assert stop.get(WAIT).status == ("failed" if timeout else "completed")


def test_the_system_follows_the_step_once_no_session_is_active(system, step):
    async def main(ctx, input):
        step(HOUR)

    finish(system, topology(main=main))
    system.idle().get(WAIT)
    before = time.time()
    system.publish("s", 1).get(WAIT)
    assert wait_for_event(system, "s", "emitted").time > before - 1
