"""An exit in users' code fails that code, and whatever ends the loop or an actor fails what waits for it."""

import asyncio
import sys
import threading

import pytest
from support import WAIT, Gate, completed, events, finish, forever, topology, wait_for_event

import tellask
from tellask.actors.services.limiter import Limiter
from tellask.actors.services.subscriber import Subscriber
from tellask.actors.services.system import SystemActor
from tellask.actors.session.actor import SessionActor
from tellask.testing import ScriptedModel, call


class Abort(BaseException):
    pass


EXITS = [SystemExit, KeyboardInterrupt, GeneratorExit, Abort]
PARROT = ScriptedModel(lambda request: last.text if (last := request.messages[-1]).role == "tool" else call("work"))


async def throw(kind):
    await asyncio.sleep(0)
    raise kind(3)


async def under_gather(kind):
    await asyncio.gather(throw(kind), asyncio.sleep(0))


async def under_nested_groups(kind):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.wait_for(under_gather(kind), WAIT))


async def on_a_thread(kind):
    await asyncio.gather(asyncio.to_thread(asyncio.run, throw(kind)))


def with_tool(how, kind, **options):
    @tellask.tool(**options)
    async def work() -> str:
        """Work."""
        await how(kind)
        return "worked"

    return topology(a=tellask.LLM(tools=[work]))


@pytest.mark.parametrize("kind", EXITS)
@pytest.mark.parametrize("how", [throw, under_gather, under_nested_groups])
def test_an_exit_in_a_tool_or_in_its_tasks_fails_that_tool_and_nothing_else(system, how, kind):
    gate = Gate()
    other = system.start(topology(main=gate.wait))
    completed(finish(system, with_tool(how, kind), model=PARROT, session="s"))
    (returned,) = events(system, "s", "tool_returned")
    assert returned.status == "error"
    assert kind.__name__ in returned.error.traceback
    gate.open()
    completed(other.result().get(WAIT))


@pytest.mark.parametrize("how", [under_gather, on_a_thread])
def test_it_is_the_same_on_a_hosts_loop_whose_own_tasks_are_left_alone(how):
    outputs = []

    async def main():
        async with tellask.System("memory") as system:
            result = await system.start(with_tool(how, SystemExit), models={"default": PARROT}).result()
            outputs.append(result.output)
            task = asyncio.create_task(own := asyncio.sleep(0))
            assert task.get_coro() is own
            await task
        assert asyncio.get_running_loop().get_task_factory() is None

    asyncio.run(main())
    assert outputs == ["RuntimeError: the function raised SystemExit(3)"]


def test_ctrl_c_on_the_main_thread_still_reaches_the_host():
    async def main():
        async with tellask.System("memory") as system:
            await system.start(with_tool(under_gather, KeyboardInterrupt), models={"default": PARROT}).result()

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets Ctrl-C")
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, Abort])
@pytest.mark.parametrize("where", ["before_tool", "after_tool", "needs_approval"])
def test_an_exit_in_a_hook_or_a_predicate_fails_the_call(where, kind):
    def exits(*arguments):
        raise kind

    hooks = [] if where == "needs_approval" else [type("Hook", (), {where: exits})()]
    agents = with_tool(asyncio.sleep, 0, needs_approval=not hooks and (lambda: exits()))
    with tellask.System("memory", hooks=hooks) as system:
        assert kind.__name__ in completed(finish(system, agents, model=PARROT))


@pytest.mark.logs_errors
def test_an_exit_in_a_subscribers_callback_skips_one_event(system):
    seen = tellask.Future()

    async def callback(event):
        seen.resolve(event.data) if event.seq == 2 else sys.exit(1)

    system.subscribe("s", callback=callback)
    system.publish("s", 1), system.publish("s", 2)
    assert seen.get(WAIT) == 2


def outstanding(system):
    """Calls that each wait for something which never comes, one of them in a plain function."""
    gate, in_function = Gate(), tellask.Future()

    def waits(ctx, input):
        with pytest.raises(tellask.Cancelled):
            ctx.step(gate.wait).get()
        in_function.resolve()

    agents = topology(main=waits, box=tellask.Entity(agent="never"), never=forever)
    run = system.start(agents, session="s")
    waiting = [run.result(), system.start(agents, session="s").accepted(), system.entity(agents, "box", 1).ask()]
    subscription = system.subscribe("other")
    gate.reached()

    def all_fail(cause):
        for wait in (*(lambda each=each: each.get(WAIT) for each in waiting), lambda: next(subscription)):
            with pytest.raises(tellask.SystemClosed, match=cause):
                wait()
        in_function.get(WAIT)
        assert system.closed
        system.close().get(WAIT)

    return all_fail


@pytest.mark.logs_errors
@pytest.mark.parametrize("end", [lambda loop: loop.stop(), lambda loop: loop.call_soon(sys.exit, 1)])
def test_whatever_ends_the_systems_own_loop_fails_all_futures_and_frees_the_sessions(tmp_path, end):
    async def ends(ctx, input):
        end(asyncio.get_running_loop())
        await forever()

    system = tellask.System(tmp_path / "s.db")
    all_fail = outstanding(system)
    store_threads = [thread for thread in threading.enumerate() if "StoreActor" in thread.name]
    system.start(topology(main=ends))
    all_fail("event loop has ended")
    store_threads[-1].join(WAIT)
    with tellask.System(tmp_path / "s.db") as later:
        assert later.status("s").get(WAIT).status == "interrupted"


@pytest.mark.logs_errors
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_host_that_closes_its_loop_under_the_system_fails_all_futures():
    system, loop = tellask.System("memory"), asyncio.new_event_loop()
    loop.run_until_complete(system.__aenter__())
    all_fail = loop.run_until_complete(loop.run_in_executor(None, outstanding, system))
    loop.close()
    all_fail("event loop has ended")


def crash_on(monkeypatch, actor, name):
    """The next message of that type makes the actor's handler raise, as a fault of ours would."""
    real, crashed = actor.on_receive, []

    def on_receive(self, message):
        if type(message).__name__ == name and not crashed:
            crashed.append(message)
            raise ZeroDivisionError
        return real(self, message)

    monkeypatch.setattr(actor, "on_receive", on_receive)


@pytest.mark.logs_errors
def test_a_session_actor_that_crashes_fails_its_deferred_replies_and_the_run_can_be_resumed(store, monkeypatch):
    gate, stopped = Gate(), tellask.Future()

    async def main(ctx, input):
        try:
            await gate.wait()
        finally:
            stopped.resolve()

    with tellask.System(store) as system:
        run = system.start(agents := topology(main=main), session="s")
        queued = system.start(agents, session="s")
        gate.reached()
        crash_on(monkeypatch, SessionActor, "Flush")
        for future in (system.publish("s", 1), run.result(), queued.accepted(), queued.result()):
            with pytest.raises(tellask.TellaskError, match="the actor of the session 's' has failed"):
                future.get(WAIT)
        stopped.get(WAIT)
        gate.open()
        completed(system.resume(agents, "s").result().get(WAIT))


@pytest.mark.logs_errors
def test_a_subscriber_that_crashes_fails_its_reader(system, monkeypatch):
    crash_on(monkeypatch, Subscriber, "Wake")
    with pytest.raises(tellask.TellaskError, match="the subscription has failed"):
        wait_for_event(system, "s", "emitted")


@pytest.mark.logs_errors
@pytest.mark.parametrize("actor", [SystemActor, Limiter])
def test_the_crash_of_an_actor_that_all_depend_on_closes_the_system(monkeypatch, actor):
    system = tellask.System("memory")
    all_fail = outstanding(system)
    crash_on(monkeypatch, actor, "Passivate" if actor is SystemActor else "ReleasePermit")
    system.start(topology(a=tellask.LLM()), models={"default": ScriptedModel({"a": "hi"})})
    all_fail("the system has failed")
