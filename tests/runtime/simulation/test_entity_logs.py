"""The checks of entities' logs fail on logs that have been tampered with."""

import pytest
from msgspec.structs import replace
from support import WAIT, events
from support.entities import Handler, collect, entities

import tellask
from tellask.testing import VirtualClock, check_log, check_messages

BOX = "@entity:shop:box:a"


@pytest.fixture(scope="module")
def logs():
    async def main(ctx, input):
        for word in ("one", "two"):
            await ctx.tell("box", word, key="a")
        await ctx.wait([ctx.ask("box", "three", key="a")], timeout=5)
        await ctx.sleep(1)
        for _ in range(3):
            await ctx.tell("kept", None, key="a")
            await ctx.sleep(50)

    sender = tellask.Function(run=main, tells=["box", "kept"], asks=["box"])
    agents = entities("main", main=sender, box=Handler(collect), kept=Handler(collect, keep=100))
    with tellask.System("memory", clock=(clock := VirtualClock())) as system:
        system.start(agents, session="s")
        clock.advance(130).get(WAIT)
        return {info.session: events(system, info.session) for info in system.sessions().get(WAIT)}


def first(log, kind):
    return next(n for n, event in enumerate(log) if event.kind == kind)


def renumbered(log):
    return [replace(event, seq=seq) for seq, event in enumerate(log, 1)]


def test_sound_logs_pass_and_a_missing_start_needs_a_trimmed_event(logs):
    assert [check_log(log) for log in logs.values()] == [[]] * 3
    assert check_messages(logs, delivered=True) == {}
    kept = logs["@entity:shop:kept:a"]
    assert kept[0].seq > 1
    assert "has a gap" in check_log(kept[: first(kept, "trimmed")])[0].rule


@pytest.mark.parametrize(
    ("kind", "copies", "rule"),
    [
        ("entity_told", 2, "is sent twice"),
        ("entity_asked", 0, "answers no ask"),
        ("entity_answered", 2, "answers no ask"),
        ("timer_started", 0, "stops without having started"),
        ("timer_stopped", 2, "happens twice"),
        ("run_resumed", 0, "while the run sleeps"),
    ],
)
def test_an_event_that_is_lost_or_doubled_breaks_a_rule(logs, kind, copies, rule):
    log, n = list(logs["s"]), first(logs["s"], kind)
    log[n : n + 1] = [log[n]] * copies
    assert rule in check_log(renumbered(log))[0].rule


@pytest.mark.parametrize(
    ("order", "session", "rule"),
    [
        ([0, 0, 1, 2], BOX, "is handled again"),
        ([1, 0, 2], BOX, "sent later"),
        ([0, 2], "s", "never reached"),
        ([0, 1], "s", "ended with this answer"),
    ],
)
def test_a_message_that_is_doubled_overtaken_or_lost_is_found(logs, order, session, rule):
    ids = list(dict.fromkeys(event.run for event in logs[BOX]))
    log = renumbered(event for n in order for event in logs[BOX] if event.run == ids[n])
    assert any(rule in each.rule for each in check_messages({**logs, BOX: log}, delivered=True)[session])


@pytest.mark.parametrize(
    ("kind", "change", "rule"),
    [
        ("entity_told", {"data_json": b'"other"'}, "sent other data"),
        ("entity_told", {"id": "other"}, "never sent"),
        ("entity_answered", {"output_json": b"7"}, "ended with this answer"),
    ],
)
def test_a_message_or_an_answer_that_has_changed_on_its_way_is_found(logs, kind, change, rule):
    log, n = list(logs["s"]), first(logs["s"], kind)
    log[n] = replace(log[n], **change)
    ((violation,),) = check_messages({**logs, "s": log}).values()
    assert rule in violation.rule
