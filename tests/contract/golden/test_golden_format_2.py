"""What format 2 added. Its sessions of the shop are in test_golden_store.py."""

from datetime import timedelta
from pathlib import Path

import pytest
from desk import BATCH, CHAT, COUNTERS, ECHO, LARGE, MODELS, WRITTEN
from shop import SHOP
from support import WAIT, completed, events, finish
from support.postgres import copy_format_2

import tellask
from tellask.runtime.console.store.check import check_store
from tellask.testing import VirtualClock, replay


@pytest.fixture
def where(shared):
    return str(copy_format_2(Path(__file__).with_name("format2"), shared))


@pytest.fixture
def clock():
    return VirtualClock(WRITTEN + timedelta(seconds=10))


@pytest.fixture
def system(where, clock):
    with tellask.System(where, MODELS, clock=clock) as system:
        yield system


def test_it_is_whole(where):
    assert check_store(where, None, as_json=False)


def test_entities_keep_their_state_receipts_failed_messages_and_timers(system, clock):
    counter = system.entity(COUNTERS, "counter", "a")
    assert system.info(counter.session).get(WAIT).trimmed
    assert counter.ask(1, request_id="fourth").get(WAIT) == 4
    (failed,) = counter.failed().get(WAIT)
    counter.resend(failed.id).get(WAIT)
    assert counter.ask(0).get(WAIT) == 104
    clock.advance(timedelta(days=2)).get(WAIT)
    assert counter.state().get(WAIT) == {"total": 114}
    assert system.entity(COUNTERS, "counter", "daily", tenant="acme").state().get(WAIT) == {"total": 2}


def test_sleeping_runs_wake_for_their_time_and_their_answer(system, clock):
    system.host(COUNTERS).get(WAIT)
    assert [system.info(f"asleep {key}").get(WAIT).asleep for key in ("later", "held")] == [True, True]
    system.attach(COUNTERS, system.entity(COUNTERS, "counter", "held").session).send(5).get(WAIT)
    clock.advance(3600).get(WAIT)
    assert [completed(system.status(f"asleep {key}").get(WAIT)) for key in ("later", "held")] == [1, 6]


def test_a_streaming_map_goes_on_behind_its_waiting_item(system):
    run = system.attach(BATCH, "batch", deps=(results := []))
    run.send("five")
    assert (completed(run.result().get(WAIT)), results) == ({"items": 8, "failed": 0}, ["five", 36, 49, 64])


def test_large_and_masked_values_come_back(system):
    assert system.status("large").get(WAIT).state == {"last": [LARGE, "[masked]"]}
    assert events(system, "large")[0].masked
    assert completed(finish(system, ECHO, LARGE, session="large")) == LARGE


def test_a_clients_history_tools_and_edits_hold(system):
    run = system.attach(CHAT, "chat")
    run.answer(run.result().get(WAIT).waiting[0].id, "Oslo")
    assert completed(run.result().get(WAIT)) == "Kindly. I am Ann. Oslo"
    assert system.status("edited").get(WAIT).state["refunded"] == 120
    replay(SHOP, recorded=(system, "edited"))
