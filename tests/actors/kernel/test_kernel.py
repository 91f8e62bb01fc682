import asyncio
import gc
import subprocess
import sys
import threading
from pathlib import Path

import pykka
import pytest
from support import WAIT, Gate, completed, events, finish, forever, topology

import tellask
from tellask import Map, Parallel


@pytest.mark.slow
def test_every_agent_and_the_session_is_a_pykka_actor_outside_the_registry(system):
    gate = Gate()
    system.start(topology(main=Map(agent="a"), a=gate.wait), [1, 2, 3])
    gate.reached(3)
    actors = [o for o in gc.get_objects() if issubclass(type(o), pykka.Actor) and system._kernel in vars(o).values()]
    alive = [type(actor).__name__ for actor in actors if actor.actor_ref.is_alive()]
    assert [alive.count(name) for name in ("FunctionActor", "MapActor", "SessionActor")] == [3, 1, 1]
    assert (alive.count("StoreActor"), pykka.ActorRegistry.get_all()) == (1, [])


def test_a_future_can_be_read_from_any_thread_and_awaited_from_any_loop(system):
    gate = Gate()
    future = system.start(topology(main=gate.wait)).result()
    assert isinstance(future, pykka.Future)
    with pytest.raises(pykka.Timeout):
        future.get(timeout=0)

    async def elsewhere():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)
        asyncio.get_running_loop().call_soon(gate.open)
        return await future.map(lambda result: result.status), (await future).status

    assert asyncio.run(elsewhere()) == ("completed", "completed")
    assert pykka.get_all([future, future], timeout=WAIT)[1].status == "completed"


def test_get_on_the_systems_own_loop_raises_rather_than_hangs(system):
    async def forgets_to_await(ctx, input):
        ctx.emit(1).get()

    async def on_the_hosts_loop():
        async with tellask.System("memory") as hosted:
            with pytest.raises(RuntimeError, match="use `await`"):
                hosted.publish("s", 1).get()

    assert "use `await`" in finish(system, topology(main=forgets_to_await)).error.message
    asyncio.run(on_the_hosts_loop())


def test_async_agents_run_on_the_callers_loop_and_plain_ones_off_it():
    async def where(ctx, input):
        return asyncio.get_running_loop() is ctx.deps

    async def main():
        agents = topology(main=Parallel(branches=["a", "b"]), a=where, b=lambda ctx, _: threading.current_thread().name)
        async with tellask.System("memory") as system:
            return await system.start(agents, deps=asyncio.get_running_loop()).result()

    assert completed(asyncio.run(main())) == {"a": True, "b": "tellask-worker"}


def test_the_pool_bounds_running_threads_and_a_waiting_one_gives_up_its_place():
    running, peak, all_arrived, arrived = set(), [], tellask.Future(), []

    def work():
        running.add(threading.get_ident())
        peak.append(len(running))
        sum(range(200_000))
        running.discard(threading.get_ident())

    def agent(ctx, input):
        work()
        arrived.append(input)
        if len(arrived) == 12:
            all_arrived.resolve()
        all_arrived.get(WAIT)
        work()
        ctx.step(work).get()

    with tellask.System("memory", threads=2) as system:
        completed(finish(system, topology(main=Map(agent="a"), a=agent), list(range(12))))
    assert len(peak) == 36
    assert max(peak) <= 2


def test_a_cancelled_thread_is_abandoned():
    gate, refusal = Gate(), tellask.Future()

    def stuck(ctx, input):
        gate.block()
        try:
            ctx.emit("too late").get()
        except tellask.Cancelled as error:
            refusal.set(error)
        return "dropped"

    with tellask.System("memory", threads=1) as system:
        run = system.start(topology(main=stuck), session="s")
        gate.reached()
        run.cancel()
        assert run.result().get(WAIT).status == "cancelled"
        assert completed(finish(system, topology(main=lambda ctx, _: "has a thread"), session="s")) == "has a thread"
        gate.open()
        assert "cancelled" in str(refusal.get(WAIT))
        assert events(system, "s", "emitted") == []


def test_closing_twice_or_from_an_agent_is_fine_and_later_calls_fail(store):
    system = tellask.System(store)

    async def closes(ctx, input):
        await ctx.emit("kept")
        system.close()
        await forever()

    agents = topology(main=closes)
    run, queued = (system.start(agents, session="s") for _ in range(2))
    assert run.result().get(WAIT).status == "interrupted"
    for _ in range(2):
        system.close().get(WAIT)
    assert run.result().get().status == "interrupted"
    for later in (
        queued.result().get,
        run.cancel,
        system.sessions,
        lambda: system.start(agents),
        lambda: system.subscribe("s"),
    ):
        with pytest.raises(tellask.SystemClosed):
            later()
    with tellask.System(store) as reopened:
        assert [event.data for event in events(reopened, "s", "emitted")] == ["kept"]


def test_a_system_whose_loop_has_gone_refuses_calls():
    async def abandon():
        return await tellask.System("memory").__aenter__()

    with pytest.raises(tellask.SystemClosed):
        asyncio.run(abandon()).publish("s", 1).get(WAIT)


def python(program, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=cwd, capture_output=True, text=True, timeout=100
    )
    assert done.stderr == ""
    return done.stdout


def test_no_thread_keeps_the_process_from_exiting(tmp_path):
    program = """
import threading, tellask
entered = threading.Event()
def stuck(*args):
    entered.set()
    threading.Event().wait()
system = tellask.System("runs.db")
system.subscribe("s", callback=lambda event: threading.Event().wait())
system.start(tellask.Topology(agents={"main": tellask.Function(run=stuck)}), session="s")
print(entered.wait(30))
"""
    assert python(program, cwd=tmp_path) == "True\n"


def test_importing_is_light(tmp_path):
    heavy = {"aiohttp", "click", "jinja2", "ray", "rich", "sqlite3", "yaml"}
    program = f"import sys, tellask; print({heavy} & set(sys.modules))"
    assert python(program, cwd=tmp_path) == "set()\n"


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors in /proc")
@pytest.mark.slow
def test_ten_thousand_short_sessions_leave_nothing_behind(tmp_path):
    program = """
import gc, os, sys, threading, pykka, tellask
def agent(ctx, input):
    ctx.emit(input).get()
agents = tellask.Topology(agents={"main": tellask.Function(run=agent)})
def wave(system, count):
    runs = [system.start(agents, n) for n in range(count)]
    next(runs[0].events())
    assert {run.result().get(60).status for run in runs} == {"completed"}
def idle():
    for thread in threading.enumerate():
        if thread.name == "tellask-worker":
            thread.join(30)
def census():
    return threading.active_count(), len(os.listdir("/proc/self/fd")), len(pykka.ActorRegistry.get_all())
began = census()
with tellask.System("runs.db") as system:
    wave(system, 250)
    system.publish("large", os.urandom(2_500_000).hex()).get(60)  # SQLite keeps the first checkpoint's descriptor.
    idle()
    gc.collect()
    gc.disable()
    warm, objects = census(), len(gc.get_objects())
    for _ in range(40):
        wave(system, 250)
    idle()
    print(census() == warm, len(gc.get_objects()) - objects < 2000)
for thread in threading.enumerate()[1:]:
    thread.join(30)
print(census() == began)
"""
    assert python(program, cwd=tmp_path) == "True True\nTrue\n"
