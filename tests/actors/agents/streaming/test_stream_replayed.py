"""`replay` holds code to the record of a streaming map, and runs neither its source nor its sink."""

import pytest
from stream_support import Results, Rows, streaming
from support import WAIT, HookedStore, events, finish, topology
from support.checkpoints import at_small_scale

import tellask
from tellask import Function, Map, Sequence, StateKey
from tellask.testing import Departure, replay


def untouchable(ctx, value):
    pytest.fail("a replay has called it")


async def double(ctx, number):
    await ctx.step(abs, number)
    await ctx.set("total", number)
    return 2 * number


async def departs_at_two(ctx, number):
    if number == 2:
        await ctx.step(int)
    return await double(ctx, number)


def shop(source=untouchable, sink=untouchable, *, run=double, result=None, save_as=None, **keys):
    work = Sequence(steps=["double"], result=result, save_as=save_as)
    return streaming(work, source, sink, state={"total": StateKey(reduce="sum")}, agents={"double": run}, **keys)


def finding(*args, **options):
    with pytest.raises(Departure) as raised:
        replay(*args, **options)
    (found,) = raised.value.findings
    return f"{found.branch}: {found.message}"


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"run": departs_at_two}, "main/work[2]/double departs from the log at ordinal 0"),
        ({"result": "output if input != 3 else 0"}, "main/work[3]: the result of item 3 differs"),
        ({"save_as": "total"}, "differs"),
        ({"isolate": True}, "cannot change `isolate`"),
        ({"source": None, "over": "[0, 1, 2, 4]"}, "main: its items are not those that the log has"),
        ({"source": None, "sink": None}, "cannot change whether it has a `source` or a `sink`"),
    ],
)
def test_each_item_of_a_finished_run_is_replayed(system, change, says):
    finish(system, shop(Rows(4), Results()), session="s")
    replayed = replay(shop(), recorded=(system, "s"))
    assert (replayed.runs, replayed.unused_branches) == (1, 0)
    assert says in finding(shop(**change), recorded=(system, "s"))


def test_an_unfinished_run_is_replayed_from_its_checkpoint():
    def waiting_at_last(step):
        async def run(ctx, number):
            await ctx.step(step, number)
            return number < 39 or (await ctx.receive()).data

        return run

    store = HookedStore()
    with at_small_scale(), tellask.System(store) as system:
        result = finish(system, shop(Rows(40), Results(), run=waiting_at_last(abs)), session="s")
        store.events_read = 0
        assert replay(shop(run=waiting_at_last(abs)), unfinished=system).runs == 1
        assert finding(shop(run=waiting_at_last(int)), unfinished=system).startswith("main/work[39]/double: ")
    assert (result.status, store.events_read < result.seq / 4) == ("waiting", True)


def test_an_item_that_has_just_failed_the_map_stops_the_others(system):
    async def slow(ctx, number):
        await ctx.call("inner", number)
        await ctx.step(abs, number)
        raise ValueError("no")

    agents = {"inner": Sequence(steps=["double"]), "double": double}
    work = Function(run=slow, calls=["inner"])
    finish(system, streaming(work, Rows(2), Results(), agents=agents), session="s")
    log = events(system, "s")
    failed = next(event for event in log if event.kind == "agent_finished" and event.error)
    assert replay(streaming(work, untouchable, untouchable, agents=agents), log[: failed.seq]).runs == 1


def test_a_source_that_has_not_ended_is_not_read(system):
    finish(system, shop(Rows(40), Results(), max_concurrency=1), session="s")
    log = events(system, "s")
    assert replay(shop(), log[: next(e.seq for e in log if e.kind == "item_finished")]).runs == 1


def test_a_map_that_collects_nothing_is_still_held_to_its_items_outputs(system):
    def agents(run, *, collect=False):
        return topology({"total": StateKey(reduce="sum")}, main=Map(agent="work", collect=collect), work=run)

    async def triple(ctx, number):
        return await double(ctx, number) + number

    system.start(agents(double), [0, 1], session="s").result().get(WAIT)
    log = events(system, "s")
    for end in range(1, len(log) + 1):
        assert replay(agents(double), log[:end]).runs == 1
    assert "main/work[1]: the output of work differs: 3 instead of 2" in finding(agents(Function(run=triple)), log)
    assert "has not kept its results" in finding(agents(double, collect=True), log)
