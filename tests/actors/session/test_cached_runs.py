"""A waiting run stays in memory, and that changes nothing but the cost of waking it."""

import asyncio
import contextvars
import functools
import threading

import pytest
from support import WAIT, HookedStore, check_log, completed, events, finish, holds, topology
from support.virtual import virtual_time

import tellask
from tellask import LLM, Function, Limits, Parallel
from tellask.actors.agents.activation import RunConfig
from tellask.actors.services import run_cache
from tellask.testing import ScriptedModel, call

USER = contextvars.ContextVar("user", default=None)


@pytest.fixture(autouse=True)
def small_runs_are_cached_too(request, monkeypatch):
    if "small" not in request.node.name:
        monkeypatch.setattr("tellask.runtime.system.RunConfig", functools.partial(RunConfig, cache_from=0))


class Listener:
    """An agent that takes three messages. It notes each time that its code starts, and stops."""

    def __init__(self):
        self.starts, self.stopped = 0, threading.Semaphore(0)
        self.topology = topology(main=self.run)

    async def run(self, ctx, input):
        self.starts += 1
        try:
            return [[(await ctx.receive()).data for _ in range(3)], ctx.deps, USER.get()]
        finally:
            self.stopped.release()

    def wait_until_stopped(self):
        assert self.stopped.acquire(timeout=WAIT)


def send(run, *messages):
    for message in messages:
        run.send(message)
        result = run.result().get(WAIT)
    return result


def waiting(system, agents, session="s", **options):
    run = system.start(agents, session=session, **options)
    assert run.result().get(WAIT).status == "waiting"
    return run


@pytest.mark.parametrize(("seconds", "starts"), [(300, 1), (float("inf"), 1), (0, 4)])
def test_the_log_is_the_same_with_and_without_the_cache(shared, seconds, starts):
    agent = Listener()
    with tellask.System(shared, cache_seconds=seconds) as system:
        assert completed(send(waiting(system, agent.topology), 1, 2, 3))[0] == [1, 2, 3]
        log = events(system, "s")
    assert agent.starts == starts
    wake = ["message_awaited", "run_suspended", "message_sent", "message_received", "run_resumed"]
    assert [e.kind for e in log] == ["run_started", "agent_started", *wake * 3, "agent_finished", "run_finished"]
    check_log(log)


def test_reads_and_new_handles_and_published_events_keep_it():
    agent, store = Listener(), HookedStore()
    with tellask.System(store) as system:
        send(waiting(system, agent.topology), 1)
        seq = system.publish("s", "news").get(WAIT).seq
        system.resume(agent.topology, "s", if_interrupted=True).result().get(WAIT)
        with pytest.raises(tellask.Refused, match="is waiting"):
            finish(system, agent.topology, session="s")
        store.events_read = 0
        status = system.status("s").get(WAIT)
        assert store.events_read == 1
        with tellask.System(store) as other:
            assert (status, status.seq) == (other.status("s").get(WAIT), seq)
        assert completed(send(system.attach(agent.topology, "s"), 2, 3))[0] == [1, 2, 3]
    assert agent.starts == 1


@pytest.mark.parametrize("reads_first", [False, True])
def test_what_another_process_has_added_is_seen(shared, reads_first):
    agent = Listener()
    with tellask.System(shared) as here, tellask.System(shared) as there:
        run = waiting(here, agent.topology)
        added = send(there.attach(agent.topology, "s"), 1)
        if reads_first:
            assert here.status("s").get(WAIT) == added
        assert completed(send(run, 2, 3))[0] == [1, 2, 3]


def test_a_session_that_was_replaced_by_one_of_the_same_length_is_seen(shared):
    agent = Listener()
    with tellask.System(shared) as here, tellask.System(shared) as there:
        send(waiting(here, agent.topology, request_id="same"), "old")
        there.delete("s").get(WAIT)
        send(waiting(there, agent.topology, request_id="same"), "new")
        assert completed(send(here.attach(agent.topology, "s"), 2, 3))[0] == ["new", 2, 3]


def test_other_deps_or_context_variables_or_code_take_effect(system):
    agent, changed = Listener(), Listener()
    waiting(system, agent.topology, deps=[])
    send(system.attach(agent.topology, "s", deps=(deps := [])), 1)
    assert agent.starts == 2

    def as_ann(agents):
        USER.set("ann")
        return system.attach(agents, "s", deps=deps)

    send(contextvars.copy_context().run(as_ann, agent.topology), 2)
    deps.append("shared")
    result = send(contextvars.copy_context().run(as_ann, changed.topology), 3)
    assert (completed(result), agent.starts, changed.starts) == ([[1, 2, 3], ["shared"], "ann"], 3, 1)


def test_another_model_takes_effect(system):
    @tellask.tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    agents = topology(a=LLM(tools=[pay]))
    (wait,) = finish(system, agents, session="s", model=ScriptedModel({"a": [call("pay"), "old"]})).waiting
    run = system.attach(agents, "s", models={"default": ScriptedModel({"a": [call("pay"), "new"]})})
    run.approve(wait.id)
    assert completed(run.result().get(WAIT)) == "new"


@pytest.mark.parametrize("end", ["cancel", "delete", "close"])
def test_its_code_has_stopped_when_the_run_is_ended(system, end):
    agent = Listener()
    waiting(system, agent.topology)
    assert not agent.stopped.acquire(blocking=False)
    (system.close() if end == "close" else getattr(system, end)("s")).get(WAIT)
    assert agent.stopped.acquire(blocking=False)


def test_the_least_recently_used_run_is_evicted(system, monkeypatch):
    monkeypatch.setattr(run_cache, "MAX_BYTES", 100_000)  # Room for two.
    a, b, c = Listener(), Listener(), Listener()
    first, second = waiting(system, a.topology, "a"), waiting(system, b.topology, "b")
    send(first, 1)
    waiting(system, c.topology, "c")
    b.wait_until_stopped()
    assert completed(send(first, 2, 3))[0] == completed(send(second, 1, 2, 3))[0] == [1, 2, 3]
    assert (a.starts, b.starts) == (1, 2)


@pytest.mark.slow
def test_waiting_plain_functions_keep_a_bounded_number_of_threads(system):
    stopped = threading.Semaphore(0)

    def main(ctx, input):
        try:
            return ctx.receive().get().data
        finally:
            stopped.release()

    agents = topology(main=main)
    runs = [waiting(system, agents, f"s{n}") for n in range(300)]
    assert all(stopped.acquire(timeout=WAIT) for _ in range(300 - 256))
    assert [completed(send(run, n)) for n, run in enumerate(runs)] == list(range(300))


def test_it_expires_and_its_wait_is_no_running_time():
    agent = Listener()
    agents = topology(main=agent.run, limits=Limits(max_seconds=10))

    async def main(system):
        run, starts = system.start(agents), []
        for pause in (299, 299, 301):
            await run.result()
            await asyncio.sleep(pause)
            await run.send(pause)
            result = await run.result()
            starts.append(agent.starts)
        return result.status, starts

    assert virtual_time(main) == ("completed", [1, 1, 2])


def test_max_seconds_counts_again_after_a_wake_up():
    async def slow(ctx, input):
        await ctx.receive()
        await asyncio.sleep(20)

    async def main(system):
        await (run := system.start(topology(main=slow, limits=Limits(max_seconds=10)))).result()
        run.send("go")
        return (await run.result()).error.type

    assert virtual_time(main) == "LimitReached"


@pytest.mark.parametrize("in_a_task", [False, True])
@pytest.mark.parametrize("pause", [4, 10])
def test_a_timer_of_its_own_starts_again_as_it_does_on_replay(pause, in_a_task):
    async def limited(message):
        async with asyncio.timeout(5):
            await message
            await asyncio.sleep(2)

    async def impatient(ctx, input):
        try:
            await (asyncio.gather(limited(ctx.receive())) if in_a_task else limited(ctx.receive()))
        except TimeoutError:
            expired.append(pause)

    async def main(system):
        await (run := system.start(topology(main=impatient))).result()
        await asyncio.sleep(pause)
        run.send("late")
        return (await run.result()).status

    expired = []
    assert (virtual_time(main), expired) == ("completed", [])


def test_an_agent_that_moves_by_itself_evicts_it_and_logs_nothing(system):
    steps, tasks, stopped = [], [], threading.Semaphore(0)

    async def main(ctx, input):
        tasks.append(asyncio.current_task())
        try:
            return (await ctx.receive()).data
        except asyncio.CancelledError:
            tasks[0].uncancel()
            await ctx.step(steps.append, "moved")
        finally:
            stopped.release()

    run = waiting(system, topology(main=main))
    before = system.status("s").get(WAIT)
    tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
    assert stopped.acquire(timeout=WAIT)
    assert (system.status("s").get(WAIT), completed(send(run, "go")), steps) == (before, "go", [])


def test_a_small_run_lets_go_of_what_it_holds_and_a_large_one_is_kept(system):
    agent, turns = Listener(), asyncio.Semaphore(1)

    async def holds(ctx, input):
        async with turns:
            await ctx.receive()

    async def large(ctx, input):
        await asyncio.gather(*map(ctx.emit, range(100)))
        return await agent.run(ctx, input)

    for session in "ab":
        waiting(system, topology(main=holds), session)
    completed(send(waiting(system, topology(main=large)), 1, 2, 3))
    assert agent.starts == 1


def test_a_wait_that_no_agent_is_in_leaves_the_run_waiting(system):
    async def old(ctx, input):
        await asyncio.gather(ctx.call("a"), ctx.call("b"))

    async def new(ctx, input):
        await ctx.call("a")

    async def listen(ctx, input):
        await ctx.receive()

    waiting(system, topology(main=Function(run=old, calls=["a", "b"]), a=listen, b=listen))
    run = system.resume(topology(main=Function(run=new, calls=["a", "b"]), a=listen, b=listen), "s")
    run.result().get(WAIT)
    run.send("x", "b")
    assert run.result().get(WAIT).status == "waiting"


@pytest.mark.parametrize("kind", ["run_suspended", "message_sent"])
def test_a_commit_that_fails_evicts_it(kind):
    agent, failures = Listener(), [tellask.StoreError("disk full")]

    def fail_once(batches):
        if holds(batches, kind) and failures:
            raise failures.pop()

    with tellask.System(HookedStore(before=fail_once)) as system:
        run = system.start(agent.topology, session="s")
        if run.result().get(WAIT).status == "waiting":
            with pytest.raises(tellask.StoreError):
                run.send("lost").get(WAIT)
        agent.wait_until_stopped()
        (run := system.resume(agent.topology, "s")).result().get(WAIT)
        assert completed(send(run, 1, 2, 3))[0] == [1, 2, 3]


def test_a_message_that_wakes_nobody_is_there_for_its_agent_later(system):
    async def first(ctx, input):
        await ctx.receive()

    async def second(ctx, input):
        return (await ctx.receive()).data

    run = waiting(system, topology(main=tellask.Sequence(steps=["first", "second"]), first=first, second=second))
    run.send("early", "second").get(WAIT)
    assert [each.data for each in run.result().get(WAIT).unread] == ["early"]
    run.send("go", "first")
    assert completed(run.result().get(WAIT)) == "early"


def test_only_the_branch_that_was_answered_runs(system):
    a, b = Listener(), Listener()
    run = waiting(system, topology(main=Parallel(branches=["a", "b"]), a=a.run, b=b.run))
    for to in "ababab":
        run.send(to, to)
        result = run.result().get(WAIT)
    assert ([each[0] for each in completed(result).values()], a.starts, b.starts) == ([["a"] * 3, ["b"] * 3], 1, 1)


@pytest.mark.parametrize("seconds", [-1, "5", None, float("nan")])
def test_cache_seconds_is_checked(seconds):
    with pytest.raises(tellask.Refused, match="cache_seconds"):
        tellask.System("memory", cache_seconds=seconds)
