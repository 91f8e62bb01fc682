"""Emits that reach the session one after another are logged in one step, and behave as if each had come alone."""

import asyncio
import json
import re

import msgspec
import pytest
from support import WAIT, Gate, HookedStore, check_log, completed, events, finish, holds, survivor, topology

import tellask
from tellask import Map, System
from tellask.actors.kernel.dispatcher import MAX_FOLLOWING
from tellask.actors.session.journal import Journal
from tellask.testing import simulate


@pytest.fixture
def series(monkeypatch):
    """The length of each series that was logged in one step."""
    lengths, append_emits = [], Journal.append_emits

    def counted(journal, emits, acks):
        lengths.append(len(emits))
        append_emits(journal, emits, acks)

    monkeypatch.setattr(Journal, "append_emits", counted)
    return lengths


async def emit_all(ctx, values):
    acks = [ctx.emit(value) for value in values]
    return [(await ack).seq for ack in acks]


def emitted(system):
    return [(event.seq, event.data) for event in events(system, "s", "emitted")]


def test_each_emit_is_acknowledged_with_its_own_seq_and_reaches_a_subscriber(system, series):
    values = [f"line {n}\nand\r\u2028another" for n in range(MAX_FOLLOWING + 10)]
    with system.subscribe("s") as subscription:
        result = finish(system, topology(main=emit_all), values, session="s")
        streamed = [next(subscription) for _ in range(result.seq)]
    assert series == [MAX_FOLLOWING + 1, 9]
    assert emitted(system) == list(zip(completed(result), values, strict=True))
    assert streamed == events(system, "s")


def test_encoded_json_is_refused_since_a_line_break_in_it_would_split_its_event(system):
    class Holder(msgspec.Struct):
        raw: msgspec.Raw

    for value in (msgspec.Raw(b"[\n]"), Holder(msgspec.Raw(b"[\n]"))):
        result = finish(system, topology(main=lambda ctx, _, value=value: emit_all(ctx, [1, value, 2])))
        assert result.error.type == "NotJSON"


def test_secrets_are_masked_in_a_series(series):
    async def main(ctx, _):
        await emit_all(ctx, ["plain", "a long password", {"sk-123": 1}])

    with System("memory", secrets=["long password", re.compile(r"sk-\d+")]) as system:
        completed(finish(system, topology(main=main), session="s"))
        logged = [(event.data, event.masked) for event in events(system, "s", "emitted")]
    assert series == [3]
    assert logged == [("plain", False), ("a [masked]", True), ({"[masked]": 1}, True)]


@pytest.mark.logs_errors
def test_a_failed_commit_acknowledges_none_of_a_series_and_a_resume_logs_it_once(series):
    def fail_once(batches):
        if holds(batches, "emitted"):
            store.before = None
            raise tellask.StoreError("the disk is full")

    store, agents = HookedStore(before=fail_once), topology(main=emit_all)
    with System(store) as system:
        assert finish(system, agents, [1, 2, 3], session="s").status == "interrupted"
        assert (series, emitted(system)) == ([3], [])
        seqs = completed(system.resume(agents, "s").result().get(WAIT))
        assert emitted(system) == list(zip(seqs, [1, 2, 3], strict=True))
        check_log(events(system, "s"))


@pytest.mark.parametrize(("command", "status"), [("pause", "paused"), ("cancel", "cancelled")])
@pytest.mark.parametrize("turns", range(4))
def test_a_run_that_is_halted_amid_its_emits_logs_none_twice(system, command, status, turns):
    gate, halted = Gate(), []

    async def main(ctx, _):
        await gate.wait()
        acks = [ctx.emit(n) for n in range(3)]
        if not halted:
            halted.append(getattr(run, command)())
        for _ in range(turns):
            await asyncio.sleep(0)
        acks += [ctx.emit(n) for n in range(3, 6)]
        return [(await ack).seq for ack in acks]

    agents = topology(main=main)
    run = system.start(agents, session="s")
    gate.open()
    assert run.result().get(WAIT).status == status
    logged = [data for _, data in emitted(system)]
    assert logged == list(range(len(logged)))
    if command == "pause":
        seqs = completed(system.resume(agents, "s").result().get(WAIT))
        assert emitted(system) == list(zip(seqs, range(6), strict=True))
    check_log(events(system, "s"))


@pytest.mark.parametrize("ordered", [True, False], ids=["this release", "release 0.1.0"])
def test_a_log_that_ends_within_a_series_is_resumed_with_the_rest(store, series, ordered):
    agents = topology(main=emit_all)
    with System(store) as system:
        first, second, *_ = completed(finish(system, agents, list(range(5)), session="s"))
    started, *rest = store.read("s", 0, second)
    fields = {key: value for key, value in json.loads(started).items() if ordered or key != "ordered"}
    with System(survivor([msgspec.json.encode(fields), *rest])) as system:
        seqs = completed(system.resume(agents, "s").result().get(WAIT))
        assert emitted(system) == list(zip(seqs, range(5), strict=True))
        check_log(events(system, "s"))
    assert (series, seqs[:2]) == ([5, 3], [first, second])


def test_an_event_that_cannot_be_logged_does_not_fail_the_emits_around_it(system):
    def step():
        pass

    step.__name__ = "\ud800"

    async def main(ctx, _):
        before, refused, after = ctx.emit("before"), ctx.step(step), ctx.emit("after")
        with pytest.raises(UnicodeEncodeError):
            await refused
        return [(await before).seq, (await after).seq]

    seqs = completed(finish(system, topology(main=main), session="s"))
    assert emitted(system) == list(zip(seqs, ["before", "after"], strict=True))


def test_the_simulator_logs_series_too(series):
    async def worker(ctx, _):
        await emit_all(ctx, range(4))

    agents = topology(main=Map(agent="worker"), worker=worker)
    with System("memory") as system:
        completed(finish(system, agents, [0] * 4, session="s"))
        series.clear()
        simulate(agents, recorded=(system, "s"), seeds=3)
    assert series
