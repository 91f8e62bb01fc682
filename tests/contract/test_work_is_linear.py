"""Ten times the size may take ten times the work, and no more. Work is counted, never timed."""

import asyncio

import pytest
from support import topology
from support.work import faster_than_linear, work_of

import tellask
from tellask import LLM, Function, Loop, Map, Memory, Parallel, Sequence, StateKey
from tellask.testing import ScriptedModel, call

TEXT = "x" * 200
APPENDED = {"all": StateKey(reduce="append")}


async def write(ctx, input):
    await ctx.emit(TEXT)
    await ctx.set("all", TEXT)
    return TEXT


async def look(n: int) -> str:
    """Look."""
    return TEXT


async def wide_map(system, size):
    return await system.start(topology(main=Map(agent="a"), a=write, state=APPENDED), [TEXT] * size).result()


async def long_loop(system, size):
    return await system.start(topology(main=Loop(body="a", max_rounds=size), a=write, state=APPENDED)).result()


async def long_agent(system, size):
    async def main(ctx, input):
        for _ in range(size):
            await write(ctx, None)

    return await system.start(topology(main=main, state=APPENDED)).result()


async def many_calls(system, size):
    async def main(ctx, input):
        await asyncio.gather(*(ctx.call("a") for _ in range(size)))

    return await system.start(topology(main=Function(run=main, calls=["a"]), a=write, state=APPENDED)).result()


async def many_messages(system, size):
    async def tells(ctx, input):
        await ctx.tell("hears", TEXT)

    async def hears(ctx, input):
        for _ in range(size):
            await ctx.receive()

    agents = topology(
        main=Parallel(branches=["each", "hears"]),
        each=Map(agent="a"),
        a=Function(run=tells, tells=["hears"]),
        hears=hears,
    )
    return await system.start(agents, [0] * size).result()


async def many_tool_calls(system, size):
    model = ScriptedModel({"a": [[call("look", n=n) for n in range(size)], "done"]})
    return await system.start(topology(a=LLM(tools=[look])), models={"default": model}).result()


async def long_session(system, size):
    """Its state stays small, since each run has to load that."""
    agents = topology(main=Sequence(steps=["a", "b"]), a=write, b=LLM(memory=Memory(last_turns=2)))
    for _ in range(size):
        result = await system.start(agents, session="s", models={"default": ScriptedModel({"b": TEXT})}).result()
    return result


async def many_sessions(system, size):
    agents = topology(main=write)
    return (await asyncio.gather(*(system.start(agents).result() for _ in range(size))))[-1]


async def approvals_in_turn(system, size):
    @tellask.tool(needs_approval=True)
    async def pay() -> str:
        """Pay."""
        return TEXT

    model = ScriptedModel({"a": [call("pay"), "done"]})
    run = system.start(topology(main=Map(agent="a"), a=LLM(tools=[pay])), [0] * size, models={"default": model})
    while (result := await run.result()).status == "waiting":
        await run.approve(result.waiting[0].id)
    return result


async def messages_in_turn(system, size, agents=None):
    """Each comes by a new handle, as in a service."""

    async def main(ctx, input):
        for _ in range(size):
            await write(ctx, await ctx.receive())

    agents = agents or topology(main=main, state=APPENDED)
    run = system.start(agents, session="s")
    while (result := await run.result()).status == "waiting":
        await (run := system.attach(agents, "s")).send(TEXT, "main" if len(agents.agents) == 1 else "a")
    return result


async def rounds_in_turn(system, size):
    async def listen(ctx, input):
        await ctx.receive()

    return await messages_in_turn(system, size, topology(main=Loop(body="a", max_rounds=size), a=listen))


async def calls_in_turn(system, size):
    async def main(ctx, input):
        await asyncio.gather(*(ctx.call("a") for _ in range(size)))

    async def listen(ctx, input):
        await ctx.receive()

    return await messages_in_turn(system, size, topology(main=Function(run=main, calls=["a"]), a=listen))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [wide_map, long_loop, long_agent, many_calls, many_messages, many_tool_calls, long_session, many_sessions]
)
def test_ten_times_the_size_takes_about_ten_times_the_work(shape):
    assert faster_than_linear(shape, 100) == {}


def test_a_wide_fan_out_shares_its_commits():
    assert work_of(wide_map, 200)["commits"] < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "size"),
    [(approvals_in_turn, 1000), (messages_in_turn, 2000), (rounds_in_turn, 1000), (calls_in_turn, 1000)],
)
def test_a_wake_up_costs_the_same_in_a_run_of_ten_times_the_size(shape, size):
    _, small, large = (work_of(shape, each) for each in (1, size // 10, size))
    assert {what: (small[what], large[what]) for what in small if large[what] > 12 * small[what]} == {}
