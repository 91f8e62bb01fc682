"""A run that could still go on departs only where resuming it would."""

import asyncio
import gc
import itertools
import time
import tracemalloc
from contextlib import closing

import pytest
from replay_support import (
    charge,
    decline,
    departure,
    echo,
    record,
    refund,
    reserve,
    until,
    waits,
    waits_after_another_step,
)
from support import WAIT, Gate, HookedStore, events, finish, forever, topology, wait_for_event

import tellask
from tellask import LLM, Function, Graph, Loop, Map, Parallel, Retry, Route, Router, Sequence
from tellask.testing import Departure, ScriptedModel, call, replay


def plain_waits(ctx, input):
    ctx.step(charge).get()
    return ctx.receive().get().data


def plain_waits_after_another_step(ctx, input):
    ctx.step(reserve).get()
    return plain_waits(ctx, input)


async def calls_inner(ctx, input):
    return await ctx.call("inner", input)


AROUND = {
    "main": lambda inner: topology(main=inner),
    "main/inner": lambda inner: topology(main=Sequence(steps=["first", "inner"]), first=echo, inner=inner),
    "main/inner[0]": lambda inner: topology(main=Map(agent="inner", max_concurrency=1), inner=inner),
    "main/inner[1]": lambda inner: topology(main=Loop(body="inner"), inner=inner),
    "main/inner#1": lambda inner: topology(main=Function(run=calls_inner, calls=["inner"]), inner=inner),
    "main/both/inner": lambda inner: topology(
        main=Graph(edges=["first -> both"]), first=echo, both=Parallel(branches=["first", "inner"]), inner=inner
    ),
}


@pytest.mark.parametrize("branch", AROUND)
@pytest.mark.parametrize(
    ("old", "new"), [(waits, waits_after_another_step), (plain_waits, plain_waits_after_another_step)]
)
def test_a_new_step_before_a_wait_is_a_departure_wherever_the_function_is(branch, old, new):
    log = record(AROUND[branch](old), [1, 2], status="waiting")
    assert replay(AROUND[branch](old), log).runs == 1
    found = departure(AROUND[branch](new), log, session="s")
    assert (found.session, found.status, found.branch) == ("s", "waiting", branch)
    assert "the log has step(charge), but the code now does step(reserve)" in found.message


def test_a_change_under_patched_suits_old_and_new_runs():
    async def patched(ctx, input):
        if ctx.patched("reserve"):
            await ctx.step(reserve)
        return await waits(ctx, input)

    new_log = record(topology(main=patched), status="waiting")
    replay(topology(main=patched), record(topology(main=waits), status="waiting"))
    replay(topology(main=patched), new_log)
    replay(topology(main=waits_after_another_step), new_log)


def test_what_has_completed_or_has_not_begun_may_change_and_does_not_run():
    ran = []

    async def longer(ctx, input):
        await waits(ctx, input)
        await ctx.step(reserve)

    steps = Sequence(steps=["first", "middle", "last"])
    log = record(topology(main=steps, first=echo, middle=waits, last=echo), status="waiting")
    changed = topology(main=steps, first=lambda ctx, _: ran.append(1), middle=longer, last=lambda ctx, _: ran.append(2))
    replay(changed, log)
    replay(changed, until(log, "agent_started", 2))
    assert ran == []


def test_a_state_write_may_change_its_value_and_the_record_after_it_is_still_checked():
    def writing(value, then):
        async def main(ctx, input):
            await ctx.set("key", value)
            await then(ctx, input)

        return topology(main=main)

    log = record(writing(1, waits), status="waiting")
    replay(writing(2, waits), log)
    assert "ordinal 1" in departure(writing(2, waits_after_another_step), log).message


@pytest.mark.parametrize("kind", ["run_suspended", "message_awaited"])
def test_code_that_raises_before_the_end_of_its_record_departs(kind):
    async def broken(ctx, input):
        await ctx.step(charge)
        return ctx.deps.queue

    found = departure(topology(main=broken), until(record(topology(main=waits), status="waiting"), kind))
    assert "the log has receive() at ordinal 1, but the code now fails with AttributeError" in found.message
    assert "ctx.deps" in found.message
    assert "in broken" in found.traceback


def test_an_input_that_no_longer_fits_departs():
    async def typed(ctx, input: int):
        return await waits(ctx, input)

    assert "ShapeError" in departure(topology(main=typed), record(topology(main=waits), "a", status="waiting")).message


def test_a_topology_that_resuming_refuses_departs():
    log = record(topology(main=Sequence(steps=["pay"]), pay=waits), status="waiting")
    found = departure(topology(main=Sequence(steps=["bill"]), bill=waits), log)
    assert found.branch == "main"
    assert "resuming it is refused" in found.message


def test_a_map_over_other_items_departs():
    log = record(topology(main=Map(agent="item"), item=waits), [1, 2], status="waiting")
    assert "other items" in departure(topology(main=Map(agent="item", over="[3]"), item=waits), log).message


def test_a_router_or_a_loop_that_leaves_a_waiting_branch_departs():
    def routed(when):
        return topology(main=Router(routes=[Route(when=when, to="a")], default="b"), a=waits, b=waits)

    async def waits_in_round_two(ctx, n):
        return await waits(ctx, n) if n else 1

    assert departure(routed("false"), record(routed("true"), status="waiting")).branch == "main/a"
    log = record(topology(main=Loop(body="a"), a=waits_in_round_two), 0, status="waiting")
    assert departure(topology(main=Loop(body="a", max_rounds=1), a=waits_in_round_two), log).branch == "main/a[2]"
    broken = topology(main=Loop(body="a", until="output.missing.key"), a=waits_in_round_two)
    assert "TemplateError" in departure(broken, log[:-1]).message


def test_a_held_branch_does_not_hide_the_others():
    def mapped(last):
        async def item(ctx, n):
            return await (last if n == 2 else waits)(ctx, n)

        return topology(main=Map(agent="item", max_concurrency=1, timeout=1), item=item)

    log = record(topology(main=Map(agent="item"), item=waits), [0, 1, 2], status="waiting")
    in_flight = until(log, "step_started", 3)
    replay(mapped(waits), in_flight)
    assert departure(mapped(waits_after_another_step), in_flight).branch == "main/item[2]"


async def fails_at_last(ctx, input):
    await ctx.step(charge)
    await ctx.step(decline)


def test_a_failed_run_may_fail_again_or_have_its_failed_step_replaced():
    async def fixed(ctx, input):
        await ctx.step(charge)
        await ctx.step(reserve)

    async def raises(ctx, input):
        await ctx.step(charge)
        raise ValueError(time.perf_counter_ns())

    log = record(topology(main=Function(run=fails_at_last, retry=Retry(backoff=0))), status="failed")
    replay(topology(main=fails_at_last), log)
    replay(topology(main=fixed), log)
    replay(topology(main=raises), record(topology(main=raises), status="failed"))


def test_a_takeover_of_a_failed_run_departs_and_names_what_would_run_again():
    found = departure(topology(main=waits_after_another_step), record(topology(main=fails_at_last), status="failed"))
    assert found.status == "failed"
    assert "will run again" in found.message
    assert found.message.endswith("step(charge).")


def clerk(tool=refund, **keys):
    return topology(main=LLM(tools=[tool], **keys))


def awaits_approval():
    return record(clerk(), "hi", status="waiting", model=ScriptedModel({"main": [call("refund", amount=5), "Done."]}))


def test_an_llm_agent_that_waits_for_approval_may_get_another_prompt_and_needs_no_model():
    replay(clerk(instruction="Be brief.", prompt="Customer: {{ input }}"), awaits_approval())


def test_a_call_that_waits_for_approval_departs_if_it_could_no_longer_run():
    @tellask.tool(name="refund", needs_approval=True)
    def with_a_reason(amount: int, reason: str) -> str:
        """Pay money back."""

    @tellask.tool(name="refund", needs_approval=True)
    def with_a_currency(amount: int, currency: str = "EUR") -> str:
        """Pay money back."""

    def credit(amount: int) -> str:
        """Give credit."""

    log = awaits_approval()
    for tool, cause in (
        (with_a_reason, "reason"),
        (with_a_currency, "also takes 'currency'"),
        (credit, "no tool named 'refund'"),
    ):
        found = departure(clerk(tool), log)
        assert found.branch == "main/refund#1"
        assert cause in found.message
    assert "MaxTurns" in departure(clerk(max_turns=1), log).message
    assert "TemplateError" in departure(clerk(prompt="{{ input.missing.key }}"), log).message


def test_no_mcp_server_is_started():
    with_mcp = tellask.Topology(
        agents={"main": LLM(tools=["mcp:shop"])}, mcp={"shop": tellask.McpServer(command=["./no-such-server"])}
    )
    replay(with_mcp, awaits_approval())


def test_deadlines_and_sleeps_take_no_real_time(system):
    def timed(pause, last):
        async def main(ctx, input):
            await asyncio.sleep(pause)
            stuck = ctx.step(forever)
            await ctx.wait([stuck], timeout=pause)
            stuck.cancel()
            await ctx.step(last)
            await ctx.wait([ctx.receive()], timeout=86400)

        return topology(main=main)

    system.start(timed(0, charge), session="s")
    wait_for_event(system, "s", "timer_started", 2)
    replay(timed(86400, charge), unfinished=system)
    assert "step(reserve)" in departure(timed(86400, reserve), events(system, "s")).message


def test_a_function_that_never_reaches_the_end_of_its_record_is_not_checked():
    found = departure(topology(main=forever), record(topology(main=waits), status="waiting"), "unchecked")
    assert "could not be checked at main" in str(found)


def test_a_function_that_uses_an_object_of_another_loop_is_not_checked():
    async def main(ctx, input):
        await ctx.deps
        await waits(ctx, input)

    with closing(asyncio.new_event_loop()) as other:
        log = record(topology(main=waits), status="waiting")
        assert (
            "another event loop" in departure(topology(main=main), log, "unchecked", deps=other.create_future()).message
        )


def test_a_paused_run_is_replayed_and_other_topologies_and_finished_runs_are_not(system):
    gate = Gate()

    async def slow(ctx, input):
        await ctx.step(gate.wait)
        await ctx.step(charge)

    run = system.start(topology(main=slow), session="paused")
    gate.reached()
    run.pause().get(WAIT)
    gate.open()
    assert run.result().get(WAIT).status == "paused"
    finish(system, topology(main=echo), session="completed")
    finish(system, topology(main=waits).replace(name="other"), session="other")
    replayed = replay(topology(main=slow), unfinished=system)
    assert (replayed.runs, replayed.passed_over) == (1, {"other": 1})
    with pytest.raises(Departure, match=r"paused: run 1 \(paused\) departs at main"):
        replay(topology(main=waits), unfinished=system)


def test_a_damaged_session_is_reported_and_hides_no_other():
    store = tellask.open_store("memory")
    (lease,) = store.acquire(["bad"])
    batch = {"first_seq": 1, "events": (b"{}",), "time": 9e9, "status": "waiting", "topology": "topology"}
    store.commit([tellask.Batch(session="bad", epoch=lease.epoch, **batch)])
    with tellask.System(store) as system:
        finish(system, topology(main=waits), session="good")
        with pytest.raises(Departure) as raised:
            replay(topology(main=waits_after_another_step), unfinished=system)
    assert [(each.session, each.kind) for each in raised.value.findings] == [
        ("bad", "unchecked"),
        ("good", "departure"),
    ]


class Shop:
    """Counts each step, tool call, model request and hook."""

    def __init__(self):
        self.effects = 0
        self.model = ScriptedModel(lambda request: self.count() or call("refund", amount=5))

    def count(self, *_):
        self.effects += 1

    before_model = before_tool = count

    def topology(self, *, screens_large_orders):
        async def checkout(ctx, n):
            if screens_large_orders and n % 7 == 0:
                await ctx.step(reserve, self.count)
            await ctx.step(self.count)
            return await (ctx.call("clerk", n) if n % 2 else ctx.receive())

        return topology(main=Function(run=checkout, calls=["clerk"]), clerk=LLM(tools=[refund]))

    def fill(self, system, count):
        old = self.topology(screens_large_orders=False)
        runs = [system.start(old, n, session=str(n), models={"default": self.model}) for n in range(count)]
        assert {run.result().get(WAIT).status for run in runs} == {"waiting"}


@pytest.mark.slow
def test_among_a_thousand_waiting_sessions_it_finds_exactly_those_that_a_change_would_strand():
    shop, store = Shop(), HookedStore()
    with tellask.System(store, {"default": shop.model}, hooks=[shop]) as system:
        shop.fill(system, 1000)
        new, before = shop.topology(screens_large_orders=True), (shop.effects, len(store.commits))
        acquire, store.acquire = store.acquire, None
        with pytest.raises(Departure, match="runs replayed: 1,000, departed: 143") as raised:
            replay(new, unfinished=system)
        assert (shop.effects, len(store.commits)) == before
        store.acquire = acquire
        results = [each.result().get(WAIT) for each in [system.resume(new, str(n)) for n in range(1000)]]
    stranded = {result.session for result in results if result.status != "waiting"}
    assert {each.session for each in raised.value.findings} == stranded == {str(n) for n in range(0, 1000, 7)}


@pytest.mark.slow
def test_nothing_of_a_replayed_session_is_kept(system):
    replays, sizes = itertools.count(), []

    async def main(ctx, input):
        if ctx.deps and next(replays) % 100 == 10:
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        await waits(ctx, input)

    flow = topology(main=main)
    for run in [system.start(flow, "x" * 10_000) for _ in range(120)]:
        run.result().get(WAIT)
    tracemalloc.start()
    try:
        replay(flow, unfinished=system, deps=True)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100 * 500
