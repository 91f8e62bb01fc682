import asyncio
import threading

import pytest
from support import WAIT, Gate, HookedStore, check_log, completed, events, finish, holds, topology, wait_for_event

import tellask
from tellask import Function, Map, StateKey
from tellask.actors.kernel.dispatcher import Scheduler
from tellask.testing import ScriptedModel


async def echo(ctx, input):
    return input


def test_an_agent_goes_on_only_after_its_append_is_committed():
    commit, steps = Gate(), []
    store = HookedStore(before=lambda batches: holds(batches, "emitted") and commit.block())

    async def agent(ctx, input):
        ack = await ctx.emit("first")
        steps.append(store.inner.read("s", ack.seq - 1, 1))

    with tellask.System(store) as system:
        run = system.start(topology(main=agent), session="s")
        commit.reached()
        assert (steps, len(store.inner.read("s", 0, 10))) == ([], 2)
        commit.open()
        completed(run.result().get(WAIT))
    assert b'"data":"first"' in steps[0][0]


def test_appends_that_nobody_awaited_commit_in_order_before_the_next_effect_and_the_end(store):
    async def agent(ctx, input):
        for n in range(50):
            ctx.emit(n)
        seen = await ctx.step(lambda: len(events(system, "s", "emitted")))
        ctx.emit("last")
        return seen

    with tellask.System(store) as system:
        assert completed(finish(system, topology(main=agent), session="s")) == 50
        assert [event.data for event in events(system, "s", "emitted")] == [*range(50), "last"]
        assert [event.kind for event in events(system, "s")[-3:]] == ["emitted", "agent_finished", "run_finished"]


def test_more_than_a_thousand_outstanding_appends_is_an_error(system):
    async def flood(ctx, count):
        for n in range(count):
            ctx.emit(n)

    completed(finish(system, topology(main=flood), 1000))
    result = finish(system, topology(main=flood), 1001)
    assert "more than 1,000 appends" in result.error.message
    assert len(events(system, result.session, "emitted")) == 1000


def test_all_that_waits_from_all_sessions_shares_one_commit():
    first = Gate()
    store = HookedStore(before=lambda batches: holds(batches, "emitted") and first.block())
    hold = Gate()

    async def agent(ctx, input):
        await hold.wait()
        return (await ctx.emit(input)).seq

    async def main():
        async with tellask.System(store) as system:
            runs = [system.start(topology(main=Map(agent="a"), a=agent), [1, 2, 3]) for _ in range(20)]
            await asyncio.to_thread(hold.reached, 60)
            blocker = system.publish("blocker", 0)
            await asyncio.to_thread(first.reached)
            hold.open()
            for _ in range(10):
                await asyncio.sleep(0)
            first.open()
            await blocker
            return [completed(await run.result()) for run in runs]

    assert asyncio.run(main()) == [[7, 8, 9]] * 20
    with_emits = [commit for commit in store.commits if holds(commit, "emitted")]
    assert [sum(len(batch.events) for batch in commit) for commit in with_emits] == [1, 60]


def test_every_event_has_its_place_and_cannot_be_changed(system):
    ack = system.publish("s", {"from": ["outside"]}).get(WAIT)
    result = finish(system, topology(main=lambda ctx, _: ctx.emit([1]).get().seq), session="s")
    log = events(system, "s")
    assert (ack.seq, result.output, result.seq) == (1, 4, 6)
    assert [(event.seq, event.run, event.branch, event.kind) for event in log] == [
        (1, None, "", "emitted"),
        (2, result.run, "", "run_started"),
        (3, result.run, "main", "agent_started"),
        (4, result.run, "main", "emitted"),
        (5, result.run, "main", "agent_finished"),
        (6, result.run, "", "run_finished"),
    ]
    assert all(event.time > 1e9 for event in log)
    log[0].data["from"].clear()
    assert log[0].data == {"from": ["outside"]}
    assert [event.seq for event in system.events("s", after=2, limit=3).get(WAIT)] == [3, 4, 5]
    assert system.events("s", limit=0).get(WAIT) == system.events("nobody").get(WAIT) == []


def test_the_clock_and_chance_come_from_the_scheduler():
    def log():
        scheduler = Scheduler()
        scheduler.now = lambda: 1234.5
        scheduler.random.seed(1)
        with tellask.System("memory", _scheduler=scheduler) as system:
            return events(system, finish(system, topology(main=echo)).session)

    assert log() == log()
    assert {event.time for event in log()} == {1234.5}


def test_runs_of_one_session_take_turns_in_order_of_arrival(store):
    agents = topology(main=Function(run=echo, save_as="order"), state={"order": StateKey(reduce="append")})
    with tellask.System(store) as system:
        runs = [system.start(agents, n, session="s") for n in range(30)]
        assert [run.result().get(WAIT).state["order"] for run in runs] == [list(range(n + 1)) for n in range(30)]
        check_log(events(system, "s"))
        assert {event.run for event in runs[7].events()} == {runs[7].result().get().run}


def test_a_run_that_is_cancelled_before_its_turn_never_starts(system):
    gate = Gate()
    first = system.start(topology(main=gate.wait), session="s")
    second, third = (system.start(topology(main=echo), n, session="s") for n in (2, 3))
    second.cancel()
    assert (second.result().get(WAIT).status, list(second.events())) == ("cancelled", [])
    gate.open()
    assert (first.result().get(WAIT).status, third.result().get(WAIT).output) == ("completed", 3)
    assert len(events(system, "s", "run_started")) == 2


def test_a_second_writer_is_refused_while_a_run_is_live_and_welcome_right_after(tmp_path):
    gate = Gate()
    with tellask.System(tmp_path / "db") as one, tellask.System(tmp_path / "db") as other:
        run = one.start(topology(main=gate.wait), session="s")
        gate.reached()
        for refused in (
            other.start(topology(main=echo), session="s").result(),
            other.publish("s", 1),
            other.delete("s"),
        ):
            with pytest.raises(tellask.SessionBusy):
                refused.get(WAIT)
        assert (other.status("s").get(WAIT).status, len(events(other, "s"))) == ("running", 2)
        gate.open()
        completed(run.result().get(WAIT))
        for n in range(20):
            assert (one, other)[n % 2].publish("s", n).get(WAIT).seq == 5 + n


def test_a_replaced_owner_is_interrupted_and_fails_no_other_session():
    store, gate = HookedStore(), Gate()

    async def agent(ctx, input):
        await gate.wait()
        await ctx.emit("late")

    with tellask.System(store) as system:
        runs = [system.start(topology(main=agent), session=name) for name in ("taken", "mine")]
        gate.reached(2)
        store.inner.release("taken")
        store.inner.acquire(["taken"])
        gate.open()
        taken, mine = (run.result().get(WAIT) for run in runs)
        assert (taken.status, taken.error.type, mine.status) == ("interrupted", "SessionBusy", "completed")
        assert events(system, "taken", "emitted") == []


def test_a_repeated_request_id_gives_the_run_that_it_first_made(store):
    gate, runs = Gate(), []

    async def agent(ctx, input):
        runs.append(input)
        await gate.wait()
        return input

    agents = topology(main=Function(run=agent, save_as="last"))
    with tellask.System(store) as system:
        starts = [("a", "r1"), ("while live", "r1"), ("b", "r2"), ("while queued", "r2")]
        handles = [system.start(agents, input, session="s", request_id=id) for input, id in starts]
        gate.open()
        assert [handle.result().get(WAIT).output for handle in handles] == ["a", "a", "b", "b"]
    with tellask.System(store) as system:
        again = system.start(agents, "after a restart", session="s", request_id="r1")
        assert (again.result().get(WAIT).output, again.result().get().state) == ("a", {"last": "a"})
        assert list(again.events()) == events(system, "s")[:4]
        assert [finish(system, agents, input, request_id="no session").output for input in "cd"] == ["c", "c"]
    assert runs == ["a", "b", "c"]


def test_a_repeated_request_id_waits_for_its_run_in_another_system(tmp_path):
    gate = Gate()
    agents = topology(main=Function(run=gate.wait, result="input"))
    with tellask.System(tmp_path / "db") as one, tellask.System(tmp_path / "db") as other:
        one.start(agents, "first", request_id="r")
        gate.reached()
        repeat = other.start(agents, "second", request_id="r")
        assert next(repeat.events()).kind == "run_started"
        gate.open()
        assert repeat.result().get(WAIT).output == "first"


def test_sessions_are_listed_by_status_and_prefix(store):
    with tellask.System(store) as system:
        finish(system, topology(main=echo), session="a/1")
        finish(system, topology(main=lambda ctx, _: 1 / 0), session="a/2")
        finish(system, topology(main=lambda ctx, _: ctx.receive().get()), session="b")
        system.publish("c", 1).get(WAIT)

        def listed(**query):
            return {info.session: info.status for info in system.sessions(**query).get(WAIT)}

        assert listed() == {"a/1": "completed", "a/2": "failed", "b": "waiting", "c": "idle"}
        assert {session: system.status(session).get(WAIT).status for session in listed()} == listed()
        assert (list(listed(status="waiting")), sorted(listed(prefix="a/"))) == (["b"], ["a/1", "a/2"])
        with pytest.raises(tellask.UnknownSession):
            system.status("d").get(WAIT)
        with pytest.raises(tellask.Refused, match="no status 'done'"):
            system.sessions("done")


def test_a_fork_goes_on_from_a_point_and_leaves_its_source_alone(store):
    keys = []

    async def agent(ctx, input):
        ctx.set("said", input)
        keys.append(ctx.idempotency_key)

    agents = topology(main=agent, state={"said": StateKey(reduce="append")})
    with tellask.System(store) as system:
        first = finish(system, agents, "one", session="s")
        finish(system, agents, "two", session="s")
        copy = system.fork("s", at=first.seq).get(WAIT)
        assert events(system, copy) == events(system, "s")[: first.seq]
        assert finish(system, agents, "other", session=copy).state == {"said": ["one", "other"]}
        assert system.status("s").get(WAIT).state == {"said": ["one", "two"]}

        assert system.fork("s", at=2, into="midway").get(WAIT) == "midway"
        assert system.status("midway").get(WAIT).status == "interrupted"
        assert system.resume(agents, "midway").result().get(WAIT).state == {"said": ["one"]}
        assert len(set(keys)) == 4
        for fork, cause in (
            (system.fork("s", into=copy), "exists"),
            (system.fork("s", 99), "no event 99"),
            (system.fork("x"), "no session"),
        ):
            with pytest.raises(tellask.TellaskError, match=cause):
                fork.get(WAIT)


def test_a_deleted_session_starts_afresh_but_a_live_one_stays(store):
    gate = Gate()
    agents = topology(main=Function(run=echo, save_as="all"), state={"all": StateKey(reduce="append")})
    with tellask.System(store) as system:
        finish(system, agents, 1, session="s", request_id="r")
        deleted, again = system.delete("s"), system.start(agents, 2, session="s", request_id="r")
        assert (deleted.get(WAIT), again.result().get(WAIT).state, again.result().get().seq) == (True, {"all": [2]}, 4)
        assert system.delete("nobody").get(WAIT) is False
        system.start(topology(main=gate.wait), session="s")
        with pytest.raises(tellask.Refused, match="live run"):
            system.delete("s").get(WAIT)


@pytest.mark.slow
def test_opening_a_long_session_reads_no_more_than_opening_a_new_one():
    store = HookedStore()
    agents = topology(main=Function(run=echo, save_as="total"), state={"total": StateKey(reduce="sum")})
    with tellask.System(store) as system:
        runs = [system.start(agents, 1, session="s") for _ in range(2000)]
        completed(runs[-1].result().get(WAIT))
    store.events_read = 0
    with tellask.System(store) as system:
        assert finish(system, agents, 1, session="s").state == {"total": 2001}
        system.publish("s", "and neither does an append").get(WAIT)
    assert store.events_read <= 8


def test_a_damaged_checkpoint_is_only_a_lost_shortcut():
    store = HookedStore()
    agents = topology(main=Function(run=echo, save_as="total"), state={"total": StateKey(reduce="sum")})
    with tellask.System(store) as system:
        finish(system, agents, 1, session="s")
        store.mark = lambda session, key: b"{rubbish"
        assert finish(system, agents, 2, session="s").state == {"total": 3}


@pytest.mark.parametrize("session", ["", "a\nb", "\udcff", 7, "x" * 513])
def test_a_bad_session_id_is_refused_at_the_call(system, session):
    with pytest.raises(tellask.Refused, match="session id"):
        system.start(topology(main=echo), session=session)


def test_a_subscriber_gets_the_past_and_then_the_future(store):
    with tellask.System(store) as system:
        acks = [system.publish("s", n) for n in range(2500)]
        acks[-1].get(WAIT)
        subscription = system.subscribe("s", after=10)
        threading.Thread(target=lambda: [system.publish("s", n) for n in range(2500, 3000)]).start()
        assert [next(subscription).data for _ in range(2990)] == list(range(10, 3000))
        subscription.close()
        assert list(subscription) == []


def test_a_subscriber_follows_a_session_that_another_system_writes(tmp_path):
    with tellask.System(tmp_path / "db") as reader, tellask.System(tmp_path / "db") as writer:
        subscription = reader.subscribe("s")
        for n in range(3):
            (writer, reader, writer)[n].publish("s", n)
            assert next(subscription).data == n


def test_a_subscriber_that_falls_far_behind_misses_nothing_and_holds_nobody_up(system):
    async def chatter(ctx, input):
        for n in range(12_000):
            ack = ctx.emit(n)
            if n % 500 == 0:
                await ack

    stuck, heard = Gate(), []
    system.subscribe("s", callback=lambda event: stuck.block() or heard.append(event.seq))
    idle = system.subscribe("s")
    result = finish(system, topology(main=chatter), session="s")
    assert (result.status, heard) == ("completed", [])
    stuck.open()
    assert [next(idle).seq for _ in range(result.seq)] == list(range(1, result.seq + 1))
    system.close().get(WAIT)
    assert heard == list(range(1, result.seq + 1))


@pytest.mark.logs_errors
def test_a_callback_that_raises_still_gets_the_next_event(caplog):
    heard = []

    async def callback(event):
        heard.append(event.data)
        raise ValueError("broken")

    with tellask.System("memory") as system:
        system.subscribe("s", callback=callback)
        for n in range(3):
            system.publish("s", n)
    assert heard == [0, 1, 2]
    assert caplog.text.count("ValueError: broken") == 3


def test_giving_up_on_the_next_event_loses_nothing():
    async def main():
        async with tellask.System("memory") as system:
            subscription = system.subscribe("s")
            for _ in range(3):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(subscription), 0.001)
            await system.publish("s", "kept")
            assert (await anext(subscription)).data == "kept"
            await system.publish("s", "unread at the close")
        return [event.data async for event in subscription]

    assert asyncio.run(main()) == ["unread at the close"]


def test_the_events_of_a_refused_run_raise_the_refusal(system):
    finish(system, topology(main=lambda ctx, _: ctx.receive().get()), session="s")
    wait_for_event(system, "s", "run_suspended")
    run = system.start(topology(main=echo), session="s")
    for attempt in (lambda: list(run.events()), run.result().get, run.send(1).get, run.cancel().get):
        with pytest.raises(tellask.Refused, match="is waiting; resume it or cancel it"):
            attempt()
    assert system.status("s").get(WAIT).status == "waiting"


@pytest.mark.slow
def test_a_conversation_with_a_window_costs_the_same_in_a_long_session():
    store, model = HookedStore(), ScriptedModel({"main": "ok"})
    agents = topology(main=tellask.LLM(memory=tellask.Memory(last_turns=2)))
    with tellask.System(store, {"default": model}) as system:
        completed([system.start(agents, n, session="s") for n in range(500)][-1].result().get(WAIT))
        store.events_read = 0
        finish(system, agents, 500, session="s")
    assert [message.text for message in model.requests[-1].messages] == ["498", "ok", "499", "ok", "500"]
    assert store.events_read <= 14
    assert len(store.mark("s", "checkpoint")) < 2000


@pytest.mark.parametrize("made_again", [0, 2, 5])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_subscription_ends_with_its_session_and_never_gives_the_next_of_that_name(store, elsewhere, made_again):
    with tellask.System(store) as system, tellask.System(store) as other:
        writer = other if elsewhere else system
        for _ in range(2):
            writer.publish("s", "old").get(WAIT)
        subscription = system.subscribe("s")
        assert [next(subscription).data for _ in range(2)] == ["old", "old"]
        writer.delete("s").get(WAIT)
        for _ in range(made_again + (made_again == 2 and elsewhere)):
            writer.publish("s", "new").get(WAIT)
        assert list(subscription) == []
