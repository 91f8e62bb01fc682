import asyncio
import dataclasses
import threading
from collections import Counter

import pytest
from support import WAIT, Gate, check_log, completed, events, finish, forever, topology, wait_for_event
from support.virtual import virtual_time

import tellask
from tellask import LLM, Function, Limits, Loop, Map, ModelSpec, Parallel, Price, Retry, Sequence, StateKey, tool
from tellask.testing import ScriptedModel, call

AT_ONCE = Retry(attempts=3, backoff=0)


class Flaky:
    """Fails for each key as many times as it is told to, and counts its calls."""

    def __init__(self, **failures):
        self.failures = failures
        self.calls = Counter()

    def __call__(self, key):
        self.calls[key] += 1
        if self.calls[key] <= self.failures.get(key, 0):
            raise ConnectionError(f"{key} failed")
        return key


@pytest.mark.parametrize(
    ("failures", "status", "attempts"), [(0, "completed", 1), (2, "completed", 3), (3, "failed", 3)]
)
def test_attempts_includes_the_first(system, failures, status, attempts):
    flaky = Flaky(a=failures)
    result = finish(system, topology(main=Function(run=lambda ctx, _: flaky("a"), retry=AT_ONCE)))
    assert (result.status, flaky.calls["a"]) == (status, attempts)
    assert [event.attempt for event in events(system, result.session, "agent_started")] == [1, 2, 3][:attempts]


def test_a_retry_repeats_the_uncaught_failure_and_nothing_else(system):
    flaky, keys = Flaky(caught=9, uncaught=2), set()

    def keyed(ctx, key):
        keys.add((key, ctx.idempotency_key))
        return flaky(key)

    async def agent(ctx, input):
        ctx.emit("once")
        ctx.set("n", 1)
        with pytest.raises(ConnectionError):
            await ctx.step(keyed, ctx, "caught")
        await ctx.step(keyed, ctx, "fine")
        try:
            return await ctx.step(keyed, ctx, "uncaught")
        except ConnectionError as error:
            raise RuntimeError("wrapped") from error

    result = finish(system, topology(main=Function(run=agent, retry=AT_ONCE), state={"n": StateKey(reduce="sum")}))
    assert (completed(result), result.state) == ("uncaught", {"n": 1})
    assert flaky.calls == {"caught": 1, "fine": 1, "uncaught": 3}
    assert len(keys) == len({key for _, key in keys}) == 3
    assert len(events(system, result.session, "emitted")) == 1


def test_a_parents_retry_gives_a_failed_child_its_attempts_again_and_finished_work_stands(system):
    flaky = Flaky(b=4)
    agents = topology(
        main=Sequence(steps=["a", "b"], retry=AT_ONCE),
        a=lambda ctx, _: flaky("a"),
        b=Function(run=lambda ctx, _: flaky("b"), retry=AT_ONCE),
    )
    result = finish(system, agents)
    assert (completed(result), flaky.calls) == ("b", {"a": 1, "b": 5})
    check_log(events(system, result.session))


def test_attempts_survive_a_crash(store):
    flaky = Flaky(a=9)
    with tellask.System(store) as system:
        system.start(
            topology(main=Function(run=lambda ctx, _: flaky("a"), retry=Retry(backoff=600, max_backoff=600))),
            session="s",
        )
        wait_for_event(system, "s", "agent_finished")
    with tellask.System(store) as system:
        result = (
            system.resume(topology(main=Function(run=lambda ctx, _: flaky("a"), retry=AT_ONCE)), "s").result().get(WAIT)
        )
    assert (result.status, flaky.calls["a"]) == ("failed", 3)


@pytest.mark.parametrize("jitter", [0, 0.5])
def test_backoff_doubles_up_to_its_limit_less_jitter(jitter):
    times = []

    async def agent(ctx, input):
        times.append(asyncio.get_running_loop().time())
        raise ValueError

    retry = Retry(attempts=5, backoff=100, max_backoff=500, jitter=jitter)
    virtual_time(lambda system: system.start(topology(main=Function(run=agent, retry=retry))).result())
    shares = [
        (after - before) / full for before, after, full in zip(times, times[1:], (100, 200, 400, 500), strict=False)
    ]
    assert len(shares) == 4
    assert all(0.5 <= share < 1 for share in shares) if jitter else shares == pytest.approx([1] * 4)


def test_a_timeout_covers_one_attempt_and_cancels_what_it_started():
    sleeps = [61, 59]

    async def slow(ctx, input):
        await asyncio.sleep(sleeps.pop(0))
        return "in time"

    async def main(system):
        result = await system.start(topology(main=Sequence(steps=["a"], timeout=60, retry=AT_ONCE), a=slow)).result()
        return result, await system.events(result.session)

    result, log = virtual_time(main)
    assert completed(result) == "in time"
    ends = [
        (event.branch, event.status, event.error and event.error.type)
        for event in log
        if event.kind == "agent_finished"
    ]
    assert ends[:2] == [("main/a", "cancelled", None), ("main", "failed", "TimeoutError")]
    check_log(log)


def test_a_timeout_abandons_a_thread_and_cannot_be_swallowed(system):
    gate = Gate()

    async def swallows(ctx, input):
        with pytest.raises(asyncio.CancelledError):
            await forever()

    for run in (lambda ctx, _: gate.block(), swallows):
        error = finish(system, topology(main=Function(run=run, timeout=0.01))).error
        assert str(error) == "main: TimeoutError: it took longer than its timeout of 0.01 s"
    gate.open()


def test_a_retry_does_not_run_again_a_tool_that_a_timeout_cut_short():
    paid = []

    async def pay() -> None:
        """Pay."""
        paid.append(1)
        await forever()

    model = ScriptedModel({"main": [call("pay"), lambda request: request.messages[-1].text]})
    agents = topology(main=LLM(tools=[pay], timeout=60, retry=AT_ONCE))
    result = virtual_time(lambda system: system.start(agents, models={"default": model}).result())
    assert "outcome is unknown" in completed(result)
    assert paid == [1]


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({"max_failures": 2}, ["a", None, None, "d"]),
        ({"max_failures": 1}, None),
        ({"max_failures": 1, "join": "settled"}, None),
        ({"max_failures": 2, "join": "settled", "result": "output | map(attribute='output')"}, ["a", None, None, "d"]),
    ],
)
def test_a_map_tolerates_failures_up_to_its_limit(system, options, output):
    flaky = Flaky(b=1, c=1)
    agents = topology(main=Map(agent="item", max_concurrency=1, **options), item=lambda ctx, key: flaky(key))
    result = finish(system, agents, list("abcd"), session="s")
    assert result.output == output
    if output is None:
        assert (
            "2 items failed, and max_failures is 1; the last was main/item[2]: ConnectionError" in result.error.message
        )
        assert "d" not in flaky.calls
        completed(system.resume(agents, "s").result().get(WAIT))
        assert flaky.calls == {"a": 1, "b": 2, "c": 2, "d": 1}


def test_retry_failed_reruns_the_failed_items_and_what_came_after_them(store):
    flaky = Flaky(b=1)
    agents = topology(
        main=Parallel(branches=["chain", "aside"]),
        chain=Sequence(steps=["before", "each", "after"]),
        aside=lambda ctx, _: flaky("aside"),
        before=lambda ctx, _: flaky("before") and ["a", "b"],
        each=Map(agent="item", join="settled"),
        item=Function(run=lambda ctx, key: flaky(key), save_as="done"),
        after=lambda ctx, items: [ctx.step(flaky, "after").get(), *(item["status"] for item in items)],
        state={"done": StateKey(reduce="append")},
    )
    with tellask.System(store) as system:
        finish(system, topology(main=Function(run=lambda ctx, _: ["earlier"], save_as="done")), session="s")
        assert completed(finish(system, agents, session="s"))["chain"] == ["after", "completed", "failed"]
        assert completed(system.resume(agents, "s").result().get(WAIT))["chain"] == ["after", "completed", "failed"]
    with tellask.System(store) as system:
        for _ in range(2):
            result = system.resume(agents, "s", retry_failed=True).result().get(WAIT)
            assert completed(result)["chain"] == ["after", "completed", "completed"]
        assert result.state == system.status("s").get(WAIT).state == {"done": ["earlier", "a", "b"]}
        check_log(events(system, "s"))
    assert flaky.calls == {"before": 1, "aside": 1, "a": 1, "b": 2, "after": 2}


def test_a_tolerated_failure_stands_when_a_later_step_is_retried(system):
    flaky = Flaky(b=1, after=1)
    agents = topology(
        main=Sequence(steps=["each", "after"], retry=AT_ONCE),
        each=Map(agent="item", join="settled"),
        item=lambda ctx, key: flaky(key),
        after=lambda ctx, _: flaky("after"),
    )
    assert (completed(finish(system, agents, ["a", "b"])), flaky.calls) == ("after", {"a": 1, "b": 1, "after": 2})


def test_mended_code_replaces_what_the_failed_attempt_wrote(system):
    def broken(ctx, input):
        ctx.set("k", "wrong")
        ctx.set("extra", 1).get()
        raise ValueError

    assert finish(system, topology(main=broken), session="s").status == "failed"
    mended = topology(main=lambda ctx, _: ctx.set("k", "right").get().seq)
    assert system.resume(mended, "s").result().get(WAIT).state == {"k": "right"}


@dataclasses.dataclass
class Receipt:
    lines: tuple[int, ...]


class Declined(Exception):
    def __init__(self, code, *, final):
        super().__init__(f"declined with {code}")
        self.code, self.final, self.lock = code, final, threading.Lock()


def test_a_steps_value_and_error_look_the_same_live_and_replayed(system):
    class Local(LookupError):
        pass

    def typed() -> Receipt:
        return Receipt((1, 2))

    def throw(error):
        raise error

    errors = [
        KeyError("k"),
        Declined(51, final=True),
        Local("local"),
        FileNotFoundError(2, "gone"),
        Exception("plain"),
        SystemExit(1),
    ]
    views = []

    async def agent(ctx, input):
        view = [await ctx.step(typed), await ctx.step(lambda: {1: (2, 3)})]
        for error in [*errors, None]:
            with pytest.raises(Exception) as caught:  # noqa: PT011
                await ctx.step(throw, error) if error else await ctx.step(object)
            view.append((type(caught.value), str(caught.value), vars(caught.value)))
        views.append(view)
        raise ValueError

    finish(system, topology(main=Function(run=agent, retry=Retry(attempts=2, backoff=0))))
    assert views[0] == views[1]
    assert views[0][:-1] == [
        Receipt((1, 2)),
        {"1": [2, 3]},
        (KeyError, "'k'", {}),
        (Declined, "declined with 51", {"code": 51, "final": True}),
        (LookupError, "local", {}),
        (FileNotFoundError, "[Errno 2] gone", {}),
        (Exception, "plain", {}),
        (tellask.StepError, "SystemExit: 1", {}),
    ]
    assert views[0][-1][0] is tellask.NotJSON


def test_an_error_carries_the_branch_the_cause_and_the_users_traceback_to_the_result(system):
    def divide(n):
        return 1 / n

    agents = topology(
        main=Map(agent="rounds"), rounds=Loop(body="a", max_rounds=1), a=lambda ctx, n: ctx.step(divide, n).get()
    )
    error = finish(system, agents, [1, 0]).error
    assert (error.branch, error.type, error.message) == ("main/rounds[1]/a[1]", "ZeroDivisionError", "division by zero")
    assert "return 1 / n" in error.traceback
    assert error.traceback.count('File "') == 1


def test_only_the_agents_own_task_or_thread_may_start_an_effect(system):
    async def chains(ctx, input):
        async def chain():
            await ctx.step(int)

        await asyncio.gather(chain(), chain())

    async def from_a_thread(ctx, input):
        await asyncio.to_thread(ctx.emit, 1)

    for agent in (chains, from_a_thread, lambda ctx, _: ctx.step(ctx.emit, 1).get()):
        error = finish(system, topology(main=agent)).error
        assert error.type == "ContextError"
        assert "gather(ctx.step(a), ctx.step(b))" in error.message


def test_a_step_that_nobody_awaited_finishes_before_its_agent(system):
    gate = Gate()
    run = system.start(topology(main=lambda ctx, _: ctx.step(gate.wait) and "returned"))
    gate.reached()
    gate.open()
    assert completed(run.result().get(WAIT)) == "returned"
    assert [event.kind for event in events(system, run.session)[-3:-1]] == ["step_finished", "agent_finished"]


@pytest.mark.parametrize(
    ("low", "high"), [(Limits(max_tokens=7), Limits(max_tokens=99)), (Limits(max_cost=0.007), Limits(max_cost=1))]
)
def test_a_spent_budget_pauses_the_run_until_it_is_raised(store, low, high):
    spec = ModelSpec(provider="openai", name="m", max_concurrency=1, price=Price(input=1000, output=1000))
    agents = topology(main=Map(agent="a"), a=LLM(), models={"default": spec}, limits=low)
    model = ScriptedModel({"a": "answer"})
    with tellask.System(store, {"default": model}) as system:
        result = finish(system, agents, ["item"] * 10, session="s")
    assert (result.status, result.error.type, result.usage.total_tokens) == ("paused", "LimitReached", 8)
    with tellask.System(store, {"default": model}) as system:
        assert (system.resume(agents, "s").result().get(WAIT).status, len(model.requests)) == ("paused", 4)
        result = system.resume(agents.replace(limits=high), "s").result().get(WAIT)
        assert (completed(result), len(model.requests), result.usage.cost) == (["answer"] * 10, 10, pytest.approx(0.02))
        assert completed(finish(system, agents, ["a budget is per run"], session="s")) == ["answer"]


def test_a_cost_limit_without_a_price_is_refused(system):
    spec = ModelSpec(provider="ollama", name="m", base_url="http://127.0.0.1:9")
    with pytest.raises(tellask.Refused, match="has no `price`"):
        system.start(topology(main=LLM(), models={"default": spec}, limits=Limits(max_cost=1)))


def test_max_seconds_counts_running_time_only_and_survives_resumption():
    @tool(needs_approval=True)
    async def work() -> None:
        """Work for 40 seconds."""
        await asyncio.sleep(40)

    model = ScriptedModel({"main": [call("work"), call("work"), "done"]})
    agents = topology(main=LLM(tools=[work]), limits=Limits(max_seconds=60))

    async def main(system):
        run, statuses = system.start(agents, session="s", models={"default": model}), []
        while (result := await run.result()).status == "waiting":
            await asyncio.sleep(3600)
            await run.approve(result.waiting[0].id)
        for limits in (Limits(max_seconds=60), Limits(max_seconds=100)):
            statuses.append(
                (await system.resume(agents.replace(limits=limits), "s", models={"default": model}).result()).status
            )
        return result, statuses, await system.events("s")

    paused, statuses, log = virtual_time(main)
    assert (paused.status, statuses) == ("paused", ["paused", "completed"])
    assert "max_seconds: 60" in paused.error.message
    assert [event.status for event in log if event.kind == "tool_returned"] == ["ok", "ok"]
    assert log[-1].seconds == pytest.approx(80)


@pytest.mark.parametrize(("depth", "status"), [(2, "completed"), (1, "failed")])
def test_max_depth_bounds_the_nesting(system, depth, status):
    agents = topology(
        main=Sequence(steps=["a"]), a=Sequence(steps=["b"]), b=lambda ctx, _: 1, limits=Limits(max_depth=depth)
    )
    result = finish(system, agents)
    assert result.status == status
    assert not result.error or "max_depth: 1" in result.error.message


def test_a_retry_does_not_mistake_the_handling_of_a_failure_for_the_work_that_follows_success(system):
    flaky = Flaky(fetch=1)

    async def agent(ctx, input):
        try:
            value = await ctx.step(flaky, "fetch")
        except ConnectionError:
            await ctx.step(flaky, "alarm")
            await ctx.emit("failed")
            raise
        value = await ctx.step(flaky, f"got {value}")
        await ctx.emit(value)
        return value

    result = finish(system, topology(main=Function(run=agent, retry=AT_ONCE)))
    assert completed(result) == "got fetch"
    assert [event.data for event in events(system, result.session, "emitted")] == ["failed", "got fetch"]


def test_a_retry_waits_again_after_a_receive_that_timed_out_and_queues_for_its_slot():
    working, peak = set(), []

    async def item(ctx, n):
        working.add(n)
        peak.append(len(working))
        await asyncio.sleep(1)
        working.discard(n)
        await ctx.receive(timeout=100)

    async def main(system, **options):
        agents = topology(
            main=Map(agent="a", max_concurrency=2, join="settled"), a=Function(run=item, retry=AT_ONCE, **options)
        )
        result = await system.start(agents, list(range(10))).result()
        return sum(event.kind == "message_awaited" for event in await system.events(result.session))

    assert virtual_time(main) == virtual_time(lambda system: main(system, timeout=50)) == 30
    assert max(peak) == 2


def test_more_attempts_do_not_reopen_a_failure_that_a_finished_join_has_reported(system):
    flaky = Flaky(a=9, after=1)

    def agents(attempts):
        item = Function(run=lambda ctx, key: flaky(key), retry=Retry(attempts=attempts, backoff=0))
        after = lambda ctx, items: flaky("after") and items[0]["error"]  # noqa: E731
        return topology(
            main=Sequence(steps=["each", "after"]), each=Map(agent="item", join="settled"), item=item, after=after
        )

    finish(system, agents(1), ["a"], session="s")
    assert completed(system.resume(agents(5), "s").result().get(WAIT)) == "ConnectionError: a failed"


def test_retry_failed_ends_what_was_still_open_after_the_failure(system):
    flaky = Flaky(a=1)
    agents = topology(
        main=Sequence(steps=["each", "after"]),
        each=Map(agent="item", join="settled"),
        item=lambda ctx, key: flaky(key),
        after=lambda ctx, items: [items[0]["output"], ctx.receive().get().data],
    )
    assert finish(system, agents, ["a"], session="s").status == "waiting"
    run = system.resume(agents, "s", retry_failed=True)
    run.send("go", to="after")
    assert completed(run.result().get(WAIT)) == ["a", "go"]
    check_log(events(system, "s"))


def test_a_replayed_append_gives_its_first_acknowledgment(system):
    seqs = []
    finish(
        system, topology(main=Function(run=lambda ctx, _: seqs.append(ctx.emit(1).get().seq) or 1 / 0, retry=AT_ONCE))
    )
    assert seqs == [3, 3, 3]
