"""The simulator and the log's checker on streaming maps."""

import tracemalloc

import pytest
from msgspec.structs import replace
from stream_support import Results, Rows, streaming
from support import WAIT, events, finish, forever

import tellask
from tellask import Function, Item, Retry, Sequence
from tellask.actors.agents.flow.streaming.contexts import SinkContext
from tellask.actors.agents.flow.streaming.sink import Sink
from tellask.actors.log import events as kinds
from tellask.testing import Divergence, check_log, simulate
from tellask.topology.values import encode


async def work(ctx, number):
    return await ctx.step(abs, number)


def test_only_the_real_run_calls_the_source_and_the_sink_and_batches_are_no_difference():
    rows, results = Rows(20, every=3), Results()
    report = simulate(streaming(work, rows, results, form="plain", max_concurrency=3), seeds=4)
    assert (report.compared, rows.given, len(results.calls)) == (4, list(range(20)), 20)


def test_a_race_that_only_the_sink_would_see_is_found():
    last = {}

    async def racy(ctx, number):
        last["number"] = number
        await ctx.step(abs, 0)
        return last["number"] if ctx.branch.endswith("[0]") else 0

    with pytest.raises(Divergence, match="the result of item 0 differs"):
        simulate(streaming(racy, Rows(4), Results()), seeds=20)


def test_a_race_in_the_input_of_a_source_is_found():
    last = {}

    async def note(ctx, number):
        await ctx.step(abs, 0)
        last["number"] = number

    agents = streaming(work, Rows(1), Results())
    before = {"notes": tellask.Map(agent="note"), "note": Function(run=note), "read": Function(run=lambda *_: last)}
    whole = agents.replace(
        root="all", agents={**agents.agents, **before, "all": Sequence(steps=["notes", "read", "main"])}
    )
    with pytest.raises(Divergence, match="the input of the source differs"):
        simulate(whole, [1, 2, 3], seeds=20, faults=False)


def test_an_item_that_the_recorded_run_never_began_may_take_the_slot_of_the_one_that_fails(system):
    async def fails(ctx, number):
        await ctx.step(abs, number)
        await ctx.sleep(0.001)
        raise ValueError("no")

    async def held(ctx, number):
        await (ctx.step(forever) if number else fails(ctx, number))

    agents = streaming(held, Rows(2), Results(), max_concurrency=1)
    finish(system, streaming(held, Rows(2), Results(), max_concurrency=2), session="s")
    with pytest.warns(RuntimeWarning, match="NO SCHEDULE WAS COMPARED"):
        assert simulate(agents, seeds=2, recorded=(system, "s"), faults=False, allow_failure=True).schedules == 2


def test_a_source_and_a_sink_fail_where_the_recorded_ones_did():
    troubles = ["source", "sink"]

    def fail_once(name):
        if name in troubles:
            troubles.remove(name)
            raise OSError(name)

    def rows(ctx, input):
        yield 0
        fail_once("source")
        yield 1

    agents = streaming(work, rows, lambda ctx, _: ctx.index and fail_once("sink"), retry=Retry(attempts=3))
    report = simulate(agents, seeds=3, faults=False)
    assert report.compared == 3
    assert [e.error.message for e in report.log if e.kind == "agent_finished" and e.error] == ["source", "sink"]


@pytest.mark.parametrize(
    ("owner", "name", "planted", "says"),
    [
        (Sink, "_call", lambda self, sink, results, call=Sink._call: call(self, sink, results[::-1]), "out of turn"),
        (SinkContext, "idempotency_key", "always the same", "is another's"),
    ],
)
def test_a_fault_in_the_delivery_is_caught(system, monkeypatch, owner, name, planted, says):
    agents = streaming(work, Rows(4), Results())
    finish(system, agents, session="s")
    monkeypatch.setattr(owner, name, planted)
    with pytest.raises(Divergence, match=says):
        simulate(agents, seeds=10, recorded=(system, "s"))


@pytest.fixture(scope="module")
def log():
    """Item 0 completes, item 1 fails and is retried, and item 2 cannot be read."""

    async def fails(ctx, number):
        assert await ctx.step(abs, number) != 1

    agents = streaming(fails, lambda *_: [0, 1, Item(2, error="torn")], Results(), join="settled")
    with tellask.System("memory") as system:
        finish(system, agents, session="s")
        system.resume(agents, "s", retry_failed=True).result().get(WAIT)
        return events(system, "s")


@pytest.mark.parametrize(
    ("kind", "where", "change", "rule"),
    [
        ("items_read", {}, {"first": 1}, "item 0 should come next"),
        ("items_read", {}, {"branch": "other"}, "is not open"),
        ("agent_started", {"index": 1}, {"index": 7}, "starts an item that is not queued"),
        ("item_finished", {"index": 0}, {"input_json": encode(9)}, "is not the one that"),
        ("item_finished", {"index": 0}, {"child": "main/work[9]"}, "whose branch has not ended"),
        ("item_finished", {"index": 1}, {"error": None}, "does not fit its branch"),
        ("item_finished", {"index": 2}, {"error": None}, "fails without running"),
        ("item_finished", {"index": 2}, {"index": 7}, "is not queued"),
        ("item_retried", {}, {"history": ()}, "its history is not that of this item"),
        ("item_retried", {}, {"history": (encode(1),)}, "is not an event"),
        ("items_delivered", {}, {"count": 4}, "an item that has not finished"),
        ("items_delivered", {}, {"count": 0}, "delivers nothing"),
    ],
)
def test_the_checker_finds_an_event_that_was_tampered_with(log, kind, where, change, rule):
    assert check_log(log) == []
    target = next(e for e in log if e.kind == kind and all(getattr(e, key) == where[key] for key in where))
    assert rule in check_log(replace(event, **change) if event is target else event for event in log)[0].rule


@pytest.mark.parametrize(
    ("kind", "rule"),
    [("items_read", "after the source has ended"), ("item_retried", "queued already"), ("item_finished", "item")],
)
def test_the_checker_finds_an_event_that_comes_twice(log, kind, rule):
    event = [event for event in log if event.kind == kind][-1]
    assert rule in check_log([*log[: event.seq], replace(event, seq=event.seq + 1)])[0].rule


def test_the_checker_finds_a_result_that_was_never_delivered(log):
    last = [event for event in log if event.kind == "items_delivered"][-1]
    rest = [replace(event, seq=event.seq - 1) for event in log[last.seq :]]
    assert "completes before all of its items" in check_log([*log[: last.seq - 1], *rest])[0].rule


def long_log(count):
    """Every item tells itself something, and fails."""
    place, error, position = {"run": "r", "branch": "main"}, tellask.Failure("E", "no"), kinds.SourcePosition()
    yield kinds.RunStarted(run="r", branch="", topology="t", input_json=encode(None))
    yield kinds.AgentStarted(**place, agent="main", type="map", index=0, attempt=1)
    for index in range(count):
        item, input, since = {"run": "r", "branch": f"main/work[{index}]"}, encode(index), 3 + 7 * index
        yield kinds.ItemsRead(**place, first=index, items=(kinds.SourceItem(input),), position=position)
        yield kinds.AgentStarted(**item, agent="work", type="function", index=index, attempt=1)
        yield kinds.MessageSent(**item, to="work", ordinal=0, data_json=input)
        yield kinds.MessageReceived(**item, ordinal=1, sent=since + 2, data_json=input)
        yield kinds.AgentFinished(**item, agent="work", status="failed", error=error)
        yield kinds.ItemFinished(**place, index=index, input_json=input, child=item["branch"], since=since, error=error)
        yield kinds.ItemsDelivered(**place, count=1)


@pytest.mark.slow
def test_the_checker_keeps_neither_the_log_nor_its_finished_items():
    def peak(count):
        tracemalloc.start()
        try:
            assert check_log(replace(event, seq=seq) for seq, event in enumerate(long_log(count), 1)) == []
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) + 5000 > peak(200)
