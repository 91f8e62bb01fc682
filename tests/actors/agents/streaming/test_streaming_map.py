"""A map with a source and a sink."""

import sqlite3
import threading
import tracemalloc
from collections import Counter, deque

import pytest
from stream_support import Results, Rows, streaming
from support import WAIT, Gate, check_log, completed, events, finish, topology, wait_for_event

import tellask
from tellask import Function, Item, Map, Sequence, StateKey
from tellask.actors.agents.flow.streaming import map as streaming_map
from tellask.runtime.console.progress.counts import ProgressCounts
from tellask.testing import ScriptedModel


async def double(ctx, number):
    return 2 * number


def resume(system, agents, **options):
    return system.resume(agents, "s", **options).result().get(WAIT)


@pytest.mark.parametrize("form", ["plain", "coroutine"])
@pytest.mark.parametrize("count", [0, 1, 100])
def test_each_result_reaches_the_sink_in_order(system, form, count):
    results = Results()
    result = finish(system, streaming(double, Rows(count), results, form=form, max_concurrency=7), session="s")
    assert completed(result) == {"items": count, "failed": 0}
    assert [call[1:] for call in results.calls] == results.once == [(n, 2 * n) for n in range(count)]
    check_log(events(system, "s"))


def test_a_list_can_go_to_a_sink_and_a_source_needs_none(system):
    results = Results()
    assert completed(finish(system, streaming(double, None, results, over="input.rows"), {"rows": [3, 4]}))
    assert results.once == [(0, 6), (1, 8)]
    work, state = Function(run=double, save_as="total"), {"total": StateKey(reduce="sum")}
    result = finish(system, streaming(work, Rows(5), None, collect=False, state=state))
    assert (completed(result), result.state) == (None, {"total": 20})


def test_a_plain_source_stays_on_one_thread_and_is_closed(system):
    closed = threading.Event()

    def rows(ctx, count):
        database = sqlite3.connect(":memory:")
        try:
            query = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
            yield from (number for (number,) in database.execute(query))
        finally:
            database.close()
            closed.set()

    def work(ctx, number):
        assert number < 200, "enough"

    assert finish(system, streaming(work, rows, Results(), max_concurrency=4)).error.message.startswith("enough")
    assert closed.wait(WAIT)


def test_an_item_runs_and_is_delivered_while_the_source_waits_for_its_next(system):
    gate = Gate()

    def rows(ctx, input):
        yield 1
        gate.block()

    run = system.start(streaming(double, rows, lambda ctx, result: gate.open()))
    assert completed(run.result().get(WAIT))["items"] == 1


def test_the_source_is_read_only_a_little_ahead(system):
    gate, rows = Gate(), Rows(10**9)
    run = system.start(streaming(gate.wait, rows, Results(), max_concurrency=20), session="s")
    gate.reached(20)
    wait_for_event(system, "s", "items_read", 2)
    run.cancel().get(WAIT)
    assert len(rows.given) <= 5 * 20


def test_results_behind_a_slow_item_wait_in_the_log_and_the_rest_goes_on(system, monkeypatch):
    monkeypatch.setattr(streaming_map, "MAX_UNDELIVERED", 600)
    gate, rows, results = Gate(), Rows(1000), Results()

    async def work(ctx, number):
        if number == 3:
            await gate.wait()
        return [number]

    run = system.start(streaming(work, rows, results, max_concurrency=2), session="s")
    wait_for_event(system, "s", "item_finished", 599)
    assert (len(results.calls), len(rows.given) < 700) == (3, True)
    gate.open()
    completed(run.result().get(WAIT))
    assert results.once == [(n, [n]) for n in range(1000)]


def test_waiting_items_are_bounded_and_the_run_waits_for_them(system, monkeypatch):
    monkeypatch.setattr(streaming_map, "MAX_WAITING", 3)

    async def work(ctx, number):
        return (await ctx.receive()).data

    results = Results()
    run = system.start(streaming(work, Rows(8, every=1), results, max_concurrency=2, form="plain"))
    for number in range(8):
        assert len(run.result().get(WAIT).waiting) == min(5, 8 - number)
        run.send(f"m{number}").get(WAIT)
    completed(run.result().get(WAIT))
    assert results.once == [(n, f"m{n}") for n in range(8)]


def test_writes_merge_in_order_as_under_a_list(system):
    async def work(ctx, number):
        for key, value in {"list": number, "sum": number, "last": number, "merge": {str(number % 3): number}}.items():
            await ctx.set(key, value)
        await ctx.set("same", "draft")
        await ctx.set("same", "final")
        await ctx.set("most", number % 7)

    reducers = {"list": "append", "sum": "sum", "last": "last", "merge": "merge", "most": lambda a, b: max(a or 0, b)}
    state = {key: StateKey(reduce=reducer) for key, reducer in reducers.items()}

    async def caller(ctx, input):
        await ctx.call("main", input)

    streamed = streaming(work, Rows(40), Results(), state=state, max_concurrency=3)
    called = streamed.replace(root="caller", agents={**streamed.agents, "caller": Function(run=caller, calls=["main"])})
    expected = finish(system, topology(state, main=Map(agent="work"), work=work), list(range(40))).state
    assert finish(system, streamed).state == finish(system, called).state == expected
    conflict = finish(system, streaming(Function(run=double, save_as="x"), Rows(40), Results()))
    assert conflict.error.type == "StateConflict"


def test_an_isolated_item_is_the_task_and_keeps_its_state_to_itself(system):
    results, model = Results(), ScriptedModel(lambda request: f"{len(request.messages)}:{request.messages[-1].text}")
    agents = {
        "first": tellask.LLM(prompt="{{ task }}", save_as="draft"),
        "second": Function(run=lambda ctx, _: [ctx.task, ctx.state["draft"]]),
    }
    work = Sequence(steps=["first", "second"])
    result = finish(system, streaming(work, Rows(3), results, agents=agents, isolate=True), model=model)
    assert (results.once, result.state) == ([(n, [n, f"1:{n}"]) for n in range(3)], {})


def test_an_isolated_item_can_have_another_task(system):
    results, work = Results(), Function(run=lambda ctx, n: [n, ctx.task])
    finish(system, streaming(work, Rows(2), results, isolate=True, task="input + task"), 10)
    assert results.once == [(0, [0, 10]), (1, [1, 11])]


class Flaky:
    """Each item pays once, and then fails for as long as it is `broken`."""

    def __init__(self, *broken):
        self.broken, self.paid = set(broken), Counter()

    async def work(self, ctx, number):
        await ctx.step(lambda: self.paid.update([number]))
        return await ctx.step(self.check, number)

    def check(self, number):
        if number in self.broken:
            raise ValueError(f"no {number}")
        return number


def test_a_retried_item_goes_on_from_its_work_and_reaches_the_sink_later_with_a_new_key(system):
    flaky, rows, results = Flaky(2, 30, 31), Rows(40), Results()
    agents = streaming(flaky.work, rows, results, join="settled", max_concurrency=4)
    assert completed(finish(system, agents, session="s")) == {"items": 40, "failed": 3}
    assert results.once[2] == (2, {"status": "failed", "input": 2, "output": None, "error": "ValueError: no 2"})
    for broken in {30}, set():
        flaky.broken = broken
        assert completed(resume(system, agents, retry_failed=True)) == {"items": 40, "failed": len(broken)}
    later = [(index, result["output"]) for index, result in results.once[40:]]
    assert later == [(2, 2), (30, None), (31, 31), (30, 30)]
    assert (flaky.paid, rows.given) == (Counter(range(40)), list(range(40)))
    check_log(events(system, "s"))


@pytest.mark.parametrize(("most", "error"), [(None, "ValueError"), (1, "TooManyFailures")])
def test_a_map_that_its_items_failed_redoes_them_when_it_is_resumed(system, most, error):
    flaky, results = Flaky(5, 9), Results()
    agents = streaming(flaky.work, Rows(30), results, max_failures=most, max_concurrency=1)
    assert finish(system, agents, session="s").error.type == error
    flaky.broken = set()
    assert completed(resume(system, agents)) == {"items": 30, "failed": 0}
    assert (dict(results.once), flaky.paid) == ({n: n for n in range(30)}, Counter(range(30)))


def test_an_item_that_could_not_be_read_fails_without_running(system):
    def rows(ctx, input):
        yield from [1, Item("x", error="line 2: no number"), 3]

    results = Results()
    agents = streaming(double, rows, results, join="settled")
    result = finish(system, agents, session="s")
    assert [(each["output"], each["error"]) for _, each in results.once] == [
        (2, None),
        (None, "Unreadable: line 2: no number"),
        (6, None),
    ]
    assert resume(system, agents, retry_failed=True).seq == result.seq


def breaking_at(rows, number):
    def source(ctx, input):
        for item in rows.plain(ctx, input):
            if rows.given[-1] == number:
                raise OSError("the connection was lost")
            yield item

    return source


@pytest.mark.parametrize(("every", "again"), [(0, 0), (1, 25), (10, 21)])
def test_a_source_that_failed_goes_on_from_its_cursor_or_is_read_again(system, every, again):
    flaky, results, rows = Flaky(), Results(), Rows(40, every)
    failed = finish(system, streaming(flaky.work, breaking_at(Rows(40, every), 25), results), session="s")
    assert (failed.error.cause, len(results.calls)) == ("OSError: the connection was lost", 25)
    completed(resume(system, streaming(flaky.work, rows, results)))
    assert (rows.given, flaky.paid) == (list(range(again, 40)), Counter(range(40)))
    assert [call[1:] for call in results.calls] == [(n, n) for n in range(40)]


@pytest.mark.parametrize(
    ("every", "items", "says"),
    [
        (0, [*range(7), -7, *range(8, 40)], "the 25 that came first have changed"),
        (0, range(20), "the 25 that came first have changed"),
        (1, range(40), "did not read `ctx.cursor`"),
    ],
)
def test_a_source_that_now_gives_other_items_is_refused(system, every, items, says):
    results = Results()
    finish(system, streaming(double, breaking_at(Rows(40, every), 25), results), session="s")
    assert says in resume(system, streaming(double, lambda ctx, input: iter(items), results)).error.message
    completed(resume(system, streaming(double, Rows(40, every), results)))
    assert results.once == [(n, 2 * n) for n in range(40)]


def test_a_sink_that_failed_gets_the_same_keys_again_and_its_own_last_cursor(system):
    results, is_full = Results(), [True]

    def sink(ctx, result):
        assert ctx.cursor == (ctx.index or None)
        results.plain(ctx, result)
        if ctx.index == 70 and is_full:
            raise OSError("the disk is full")
        return ctx.index + 1

    flaky = Flaky()
    agents = streaming(flaky.work, Rows(200), sink, max_concurrency=3)
    assert finish(system, agents, session="s").error.message == "the disk is full"
    is_full.clear()
    completed(resume(system, agents))
    assert (results.once, flaky.paid) == ([(n, n) for n in range(200)], Counter(range(200)))


def test_a_pause_waits_for_the_sink(system):
    gate, results = Gate(), Results()

    def sink(ctx, result):
        gate.block()
        results.plain(ctx, result)

    agents = streaming(double, Rows(300), sink, max_concurrency=2)
    run = system.start(agents, session="s")
    gate.reached()
    run.pause().get(WAIT)
    gate.open()
    assert run.result().get(WAIT).status == "paused"
    completed(resume(system, agents))
    assert [index for _, index, _ in results.calls] == list(range(300))


def test_a_pause_does_not_wait_for_a_sink_that_has_failed(system):
    gate = Gate()

    async def work(ctx, number):
        if number:
            await gate.wait()
            await ctx.emit("held by the pause")

    async def sink(ctx, result):
        await gate.wait()
        raise OSError("the disk is full")

    run = system.start(streaming(work, Rows(2), sink))
    gate.reached(2)
    run.pause().get(WAIT)
    gate.open()
    assert run.result().get(WAIT).status == "paused"


def test_an_item_that_fails_the_map_lets_the_sink_end_its_batch(system):
    in_sink, may_return, results = tellask.Future(), Gate(), Results()

    async def work(ctx, number):
        if number:
            await in_sink
            raise ValueError("no")

    def sink(ctx, result):
        in_sink.resolve()
        may_return.block()
        results.plain(ctx, result)

    run = system.start(streaming(work, Rows(2), sink), session="s")
    wait_for_event(system, "s", "agent_finished", branch="main/work[1]")
    may_return.open()
    assert run.result().get(WAIT).error.message == "no"
    assert (results.once, len(events(system, "s", "items_delivered"))) == ([(0, None)], 1)


def test_a_list_that_has_changed_is_refused_though_all_of_it_was_read(system):
    flaky = Flaky(1)
    finish(system, streaming(flaky.work, None, Results(), over="[0, 1]"), session="s")
    flaky.broken = set()
    assert resume(system, streaming(flaky.work, None, Results(), over="[0, 2]")).error.type == "ReplayError"


def test_a_budget_pauses_it_and_no_request_is_repeated(system):
    asked, results = Counter(), Results()

    def answer(request):
        asked[request.messages[-1].text] += 1
        return tellask.Reply((tellask.Text("ok"),), usage=tellask.Usage(input_tokens=10))

    agents = streaming(tellask.LLM(), Rows(50), results, limits=tellask.Limits(max_tokens=200), max_concurrency=4)
    models = {"default": ScriptedModel(answer)}
    assert finish(system, agents, model=models["default"], session="s").error.type == "LimitReached"
    result = resume(system, agents.replace(limits=tellask.Limits()), models=models)
    assert (len(results.once), result.usage.total_tokens, set(asked.values())) == (50, 500, {1})


def test_a_map_that_has_begun_cannot_change_what_it_keeps(system):
    async def work(ctx, number):
        return number or (await ctx.receive()).data

    def with_map(**keys):
        return topology(main=Map(agent="work", **keys), work=work)

    assert finish(system, with_map(collect=False), [0, 1], session="s").status == "waiting"
    for changed, says in (with_map(), "has not kept its results"), (with_map(sink=print), "cannot change whether"):
        with pytest.raises(tellask.Refused, match=says):
            resume(system, changed)
    finish(system, with_map(sink=print, isolate=True), [0], session="isolated")
    with pytest.raises(tellask.Refused, match="cannot change `isolate`"):
        system.resume(with_map(sink=print), "isolated").result().get(WAIT)


async def returning(ctx, input):
    return [1]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"source": Rows(1).plain}, "give it a 'sink', or write 'collect: false'"),
        ({"source": Rows(1).plain, "sink": print, "over": "task"}, "give 'over' or 'source', not both"),
        ({"source": returning, "sink": print}, "must yield its items"),
        ({"sink": Rows(1).plain}, "is a generator"),
        ({"sink": lambda result: None}, r"cannot be called with \(ctx, result\)"),
        ({"sink": print, "join": "first"}, "its join is 'all' or 'settled'"),
        ({"sink": print, "task": "input"}, "this goes with 'isolate: true'"),
        ({"isolate": True}, "this goes with 'source' or 'sink'"),
        ({"sink": print, "isolate": True}, "another item's 'work' could take the message"),
    ],
)
def test_what_cannot_stream_is_refused_when_it_is_loaded(keys, says):
    with pytest.raises(tellask.TopologyError, match=says):
        topology(main=Map(agent="work", **keys), work=Function(run=double, tells=["work"]))


def peak_bytes(path, agents, input=None):
    """With the counts of the live tree, which follow the run."""
    counts = ProgressCounts()
    with tellask.System(path) as system:
        tracemalloc.start()
        try:
            run = system.start(agents, input)
            deque(map(counts.add, run.events()), 0)
            completed(run.result().get(WAIT))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.slow
def test_memory_grows_neither_with_the_items_nor_with_those_that_fail_or_wait_behind_a_slow_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tellask.actors.services.subscriber.MAX_BUFFERED", 100)

    def batch(count):
        passed = tellask.Future()

        async def work(ctx, number):
            if number == count - 1:
                passed.resolve()
            if number == 0:
                await passed
            if number % 3 == 1:
                raise ValueError(number)
            await ctx.set("total", 1)
            return "x" * 2000

        def rows(ctx, input):
            yield from range(count)

        state = {"total": StateKey(reduce="sum")}
        return streaming(work, rows, lambda ctx, result: None, join="settled", max_concurrency=16, state=state)

    small, large = (peak_bytes(tmp_path / f"{count}.db", batch(count)) for count in (600, 6000))
    assert large - small < 5400 * 200


@pytest.mark.slow
def test_a_map_that_does_not_collect_keeps_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr("tellask.actors.services.subscriber.MAX_BUFFERED_BYTES", 1 << 20)
    agents = topology(main=Map(agent="work", collect=False, max_concurrency=4), work=lambda ctx, n: f"{n:50000}")
    assert peak_bytes(tmp_path / "s.db", agents, list(range(1000))) < 1000 * 50_000 / 2
