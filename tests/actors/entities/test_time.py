"""Delayed messages, schedules, sleeping runs, and trimming."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support import WAIT, completed, events, finish
from support.entities import Handler, check_logs, collect, entities, seen

import tellask
from tellask import Function, Limits, Map, Refused, Schedule, Sequence
from tellask.testing import VirtualClock

BOX = entities(box=Handler(collect))
DAY = 86400


def starts(system, ref):
    return [event.time for event in events(system, ref.session, "run_started")]


def test_delayed_messages_come_at_their_times_and_a_name_replaces_or_removes_one(system, clock):
    ref, began = system.entity(BOX, "box", "a"), clock.now()
    ref.tell("third", after=timedelta(days=3))
    ref.tell("replaced", after=10, name="review")
    ref.tell("second", at=datetime.fromtimestamp(began + DAY, UTC), name="review")
    ref.tell("removed", after=20, name="other")
    ref.tell("first", at=began - 5)
    assert (ref.unschedule("other").get(WAIT), ref.unschedule("other").get(WAIT)) == (True, False)
    clock.advance(3 * DAY - 1).get(WAIT)
    assert seen(system, ref) == ["first", "second"]
    clock.advance(1).get(WAIT)
    assert [time - began for time in starts(system, ref)] == [0, DAY, 3 * DAY]


def test_a_handler_schedules_and_unschedules_for_itself(system, clock):
    async def order(ctx, message):
        if message == "open":
            await ctx.tell("order", "expire", after=60, name="expiry")
        elif message == "pay":
            await ctx.unschedule("order", "expiry")
        await collect(ctx, message)

    agents = entities(order=Handler(order, tells=["order"]))
    paid, unpaid = (system.entity(agents, "order", key) for key in "ab")
    for ref, message in ((paid, "open"), (unpaid, "open"), (paid, "pay")):
        ref.tell(message)
    clock.advance(100).get(WAIT)
    assert (seen(system, paid), seen(system, unpaid)) == (["open", "pay"], ["open", "expire"])
    check_logs(system)


def test_after_downtime_each_overdue_message_comes_once_and_a_schedule_gives_one_tick(store, clock):
    agents = entities(box=Handler(collect), schedules={"digest": Schedule(entity="box", key="d", cron="0 * * * *")})
    with tellask.System(store, clock=clock) as system:
        system.host(agents).get(WAIT)
        system.entity(agents, "box", "a").tell("tick", cron="*/5 * * * *")
        system.entity(agents, "box", "a").tell("due", after=3600).get(WAIT)
    clock.advance(DAY).get(WAIT)
    with tellask.System(store, clock=clock) as system:
        a, d = (system.entity(agents, "box", key) for key in "ad")
        a.tell("after those")
        assert (seen(system, a), seen(system, d)) == (["tick", "due", "after those"], [None])
        clock.advance(3600).get(WAIT)
        assert (len(seen(system, a)), len(seen(system, d))) == (15, 2)


@pytest.mark.parametrize("first", [datetime(2030, 3, 28, tzinfo=UTC), datetime(2030, 10, 24, tzinfo=UTC)])
@pytest.mark.parametrize("hour", [2, 9])
def test_a_daily_schedule_is_right_across_both_changes_of_summer_time(first, hour):
    clock = VirtualClock(first)
    with tellask.System("memory", clock=clock) as system:
        (ref := system.entity(BOX, "box", "a")).tell(cron=f"30 {hour} * * *", timezone="Europe/Berlin")
        clock.advance(6 * DAY).get(WAIT)
        local = [datetime.fromtimestamp(time, ZoneInfo("Europe/Berlin")) for time in starts(system, ref)]
    assert [each.date() for each in local] == [(first + timedelta(n)).date() for n in range(6)]
    skipped = hour == 2 and first.month == 3  # On that day, half past two does not exist.
    assert sum((each.hour, each.minute) == (hour, 30) for each in local) == 6 - skipped


def test_a_declared_schedule_follows_the_topology(store, clock):
    def hosting(hours, **schedule):
        agents = entities(
            box=Handler(collect), schedules={"s": Schedule(entity="box", key="a", **schedule)} if schedule else {}
        )
        with tellask.System(store, clock=clock) as system:
            system.host(agents).get(WAIT)
            clock.advance(hours * 3600).get(WAIT)
            return seen(system, system.entity(agents, "box", "a"))

    assert hosting(1.5, cron="0 * * * *", message="x") == ["x"]
    assert hosting(1, cron="0 * * * *", message="x") == ["x", "x"]
    assert hosting(1, cron="0 * * * *", message="y") == ["x", "x", "y"]
    assert hosting(3) == ["x", "x", "y"]


async def nap(ctx, seconds):
    await ctx.sleep(seconds)
    return ctx.deps


def test_a_sleeping_run_is_running_holds_no_lock_and_goes_on_by_itself(system, store, clock):
    run = system.start(entities("main", main=nap, limits=Limits(max_seconds=60)), 3 * DAY, session="s", deps="mine")
    result = run.result()
    clock.advance(DAY).get(WAIT)
    status = system.status("s").get(WAIT)
    assert (status.status, [(wait.kind, wait.until) for wait in status.waiting]) == (
        "running",
        [("time", clock.now() + 2 * DAY)],
    )
    assert (system.info("s").get(WAIT).asleep, system.sessions("interrupted").get(WAIT), result.done) == (
        True,
        [],
        False,
    )
    clock.advance(2 * DAY).get(WAIT)
    assert completed(result.get(WAIT)) == "mine"
    check_logs(system)


@pytest.mark.parametrize("by", ["host", "resume", "start", "attach"])
def test_a_restart_does_not_move_a_deadline(store, clock, by):
    agents = entities("main", main=nap)
    with tellask.System(store, clock=clock) as system:
        result = system.start(agents, 100, session="s", request_id="r").result()
        clock.advance(60).get(WAIT)
    assert result.get(WAIT).status == "running"
    with tellask.System(store, clock=clock) as system:
        options = {"host": {}, "start": {"session": "s", "request_id": "r"}}.get(by, {"session": "s"})
        begun = getattr(system, by)(agents, deps=by, **options)
        (begun._halt() if by == "start" else system.idle()).get(WAIT)
        clock.advance(40).get(WAIT)
        status = system.status("s").get(WAIT)
    assert (status.status, status.output) == (("running", None) if by == "attach" else ("completed", by))


@pytest.mark.parametrize("hosted", [False, True])
def test_a_receive_times_out_though_the_process_keeps_restarting(store, clock, hosted):
    async def main(ctx, input):
        with pytest.raises(TimeoutError):
            await ctx.receive(timeout=2)

    agents, statuses = entities("main", main=main), []
    for first in (True, False):
        with tellask.System(store, clock=clock) as system:
            if hosted:
                system.host(agents)
            if first:
                system.start(agents, session="s")
            elif not hosted:  # As a program for the first release would find it.
                (info,) = system.sessions("interrupted").get(WAIT)
                system.resume(agents, info.session)
            clock.advance(1.5).get(WAIT)
            statuses.append(((info := system.info("s").get(WAIT)).status, info.asleep))
    assert statuses == [("running", hosted), ("completed", False)]


def test_a_sleeping_run_takes_messages_and_can_be_paused_and_cancelled(system, clock):
    async def main(ctx, input):
        done, _ = await ctx.wait([ctx.receive()], timeout=DAY)
        return [each.result().data for each in done]

    agents = entities("main", main=main)
    told, paused, cancelled, late = runs = [system.start(agents) for _ in range(4)]
    results = [run.result() for run in runs]
    clock.advance(10).get(WAIT)
    told.send("hello")
    paused.pause()
    cancelled.cancel()
    assert [each.get(WAIT).status for each in results[:3]] == ["completed", "paused", "cancelled"]
    clock.advance(DAY).get(WAIT)
    assert (completed(results[0].get(WAIT)), completed(late.result().get(WAIT))) == (["hello"], [])
    assert completed(system.resume(agents, paused.session).result().get(WAIT)) == []
    assert len(events(system, told.session, "run_resumed")) == 1
    check_logs(system)


def test_an_enclosing_timeout_fires_while_the_run_sleeps(system, clock):
    agents = entities(
        "main",
        main=Sequence(steps=["nap", "again"], result="1", timeout=DAY),
        nap=lambda ctx, s: ctx.sleep(s).get() or s,
        again=nap,
    )
    run, began = system.start(agents, 0.7 * DAY), clock.now()
    clock.advance(3 * DAY).get(WAIT)
    assert run.result().get(WAIT).error.type == "TimeoutError"
    assert events(system, run.session, "run_finished")[0].time - began == pytest.approx(DAY, abs=WAIT)


def test_sleeps_that_are_overdue_end_in_the_order_of_their_deadlines(store, clock):
    async def main(ctx, input):
        sleeps = [ctx.sleep(seconds) for seconds in (30, 10, 20)]
        done, _ = await ctx.wait(sleeps, count=3)
        return [sleeps.index(each) for each in done]

    agents = entities("main", main=main)
    with tellask.System(store, clock=clock) as system:
        system.start(agents, session="s")
        system.idle().get(WAIT)
    clock.advance(DAY).get(WAIT)
    with tellask.System(store, clock=clock) as system:
        assert completed(system.resume(agents, "s").result().get(WAIT)) == [1, 2, 0]


def test_many_items_sleep_each_for_its_own_time_without_a_replay(system, clock):
    began = []

    async def item(ctx, seconds):
        began.append(seconds)
        await ctx.sleep(seconds)

    run = system.start(
        entities("main", main=Map(agent="item", max_concurrency=2), item=item), times := [5, 4, 3, 2, 1] * 12
    )
    clock.advance(5).get(WAIT)
    assert (run.result().get(WAIT).status, sorted(began)) == ("completed", sorted(times))


def test_an_asks_timeout_does_not_withdraw_its_message(system, clock):
    async def slow(ctx, message):
        await ctx.sleep(50)
        return await collect(ctx, message)

    async def main(ctx, input):
        with pytest.raises(TimeoutError, match="box/a gave no answer within 30 s"):
            await ctx.ask("box", "from a run", key="a", timeout=30)

    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(slow))
    ref = system.entity(agents, "box", "a")
    outside = ref.ask("from outside", timeout=30)
    system.idle().get(WAIT)
    run = system.start(agents)
    clock.advance(10).get(WAIT)
    (wait,) = system.status(run.session).get(WAIT).waiting
    assert (wait.kind, wait.entity, wait.key, wait.until) == ("answer", "box", "a", clock.now() + 20)
    clock.advance(100).get(WAIT)
    completed(run.result().get(WAIT))
    assert isinstance(outside.error, TimeoutError)
    assert seen(system, ref) == ["from outside", "from a run"]


def test_a_fork_of_a_run_that_awaits_an_answer_gets_it_too(system, clock):
    async def slow(ctx, message):
        await ctx.sleep(50)
        return await collect(ctx, message)

    async def main(ctx, input):
        return await ctx.ask("box", key="a")

    agents = entities("main", main=Function(run=main, asks=["box"]), box=Handler(slow))
    first = system.start(agents, session="s")
    system.idle().get(WAIT)
    fork = system.resume(agents, system.fork("s").get(WAIT))
    clock.advance(200).get(WAIT)
    assert [completed(run.result().get(WAIT)) for run in (first, fork)] == [1, 1]


def test_real_time_passes_too():
    async def main(ctx, input):
        await asyncio.gather(ctx.sleep(0.01), ctx.ask("box", key="a"))
        await ctx.tell("box", "later", key="a", after=0.01)

    agents = entities("main", main=Function(run=main, asks=["box"], tells=["box"]), box=Handler(collect))
    with tellask.System("memory") as system:
        completed(finish(system, agents))
        with system.subscribe(system.entity(agents, "box", "a").session) as log:
            assert next(e for e in log if e.kind == "run_started" and e.input == "later")


def test_keep_trims_old_runs_and_leaves_the_state_whole(store, clock):
    agents = entities(box=Handler(collect, keep="30d"))
    with tellask.System(store, clock=clock) as system:
        ref = system.entity(agents, "box", "a")
        for day in range(0, 60, 10):
            ref.ask(day, request_id=str(day)).get(WAIT)
            clock.advance(10 * DAY).get(WAIT)
        assert [event.input for event in events(system, ref.session, "run_started")] == [30, 40, 50]
        kept = events(system, ref.session, "run_started")[1]
        assert system.status(ref.session, kept.run).get(WAIT).state == {"seen": [0, 10, 20, 30, 40]}
        with system.subscribe(ref.session) as log:
            assert next(iter(log)).input == 30
        with pytest.raises(Refused, match="trimmed"):
            system.fork(ref.session).get(WAIT)
        clock.advance(100 * DAY).get(WAIT)
        assert [event.input for event in events(system, ref.session, "run_started")] == [50]
    with tellask.System(store, clock=clock) as system:
        assert system.entity(agents, "box", "a").ask("next").get(WAIT) == 7


def test_a_system_is_not_idle_if_the_clock_passed_a_messages_time_while_it_looked(clock):
    store, moves = tellask.open_store("memory"), []
    due = store.due

    def due_and_move(*arguments):
        page = due(*arguments)
        if moves:
            clock._clock.step(moves.pop())
        return page

    store.due = due_and_move
    with tellask.System(store, clock=clock) as system:
        box = system.entity(entities(box=Handler(collect)), "box", "k")
        box.tell("first", after=1).get(WAIT)
        box.tell("second", after=2).get(WAIT)
        clock.advance(1).get(WAIT)
        moves.append(clock.now() + 1)
        assert seen(system, box) == ["first", "second"]
