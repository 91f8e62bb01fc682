from contextlib import closing, contextmanager
from pathlib import Path
from typing import get_args

import pytest
from shop import MODELS, SHOP
from statuses import JOB
from support import WAIT, check_log, completed, events, finish
from support.postgres import copy_format_1, copy_format_2

import tellask
from tellask.actors.ports.store import Status


@contextmanager
def opened(where, *, migrated):
    with closing(tellask.open_store(where)) as store:
        if migrated:
            store.require_mailboxes()
        with tellask.System(store, MODELS) as system:
            yield system


@pytest.fixture(params=["as it is", "migrated"])
def statuses(request, shared):
    where = copy_format_1(Path(__file__).with_name("statuses1.db"), shared)
    with opened(where, migrated=request.param == "migrated") as system:
        yield system


@pytest.fixture(params=["format 1", "format 1, migrated", "format 2"])
def system(request, shared):
    if request.param == "format 2":
        where = copy_format_2(Path(__file__).with_name("format2"), shared)
    else:
        where = copy_format_1(Path(__file__).with_name("format1.db"), shared)
    with opened(where, migrated="migrated" in request.param) as system:
        yield system


def test_a_session_in_each_status_opens_whole_and_goes_on(statuses):
    system = statuses
    assert {info.session: info.status for info in system.sessions().get(WAIT)} == {
        s: s for s in get_args(Status) if s != "running"
    }
    for session, deps in {"failed": "fail", "interrupted": "crash", "paused": "pause"}.items():
        assert completed(system.resume(JOB, session).result().get(WAIT)) == f"go by {deps}"
    run = system.resume(JOB, "waiting")
    run.send("late")
    assert completed(run.result().get(WAIT)) == ["wait by wait", "late"]
    for session in "idle", "completed", "cancelled":
        assert completed(finish(system, JOB, "again", session=session)) == "again by a later release"
    for info in system.sessions().get(WAIT):
        log = events(system, info.session)
        assert (info.status, len(log)) == ("completed", info.events)
        check_log(log)


def test_every_session_opens_whole(system):
    sessions = [info for info in system.sessions(topologies=["shop"]).get(WAIT) if info.session != "edited"]
    assert {info.session: info.status for info in sessions} == {
        "finished": "completed",
        "waiting": "waiting",
        "interrupted": "interrupted",
    }
    for info in sessions:
        log = events(system, info.session)
        assert len(log) == info.events
        check_log(log)


def test_a_finished_session_keeps_its_results_state_and_conversation(system):
    last = system.status("finished").get(WAIT)
    assert (last.output, [letter.data for letter in last.unread]) == ("refunded 70, message 7", ["jam"])
    assert finish(system, SHOP, session="finished", request_id="first").output == "refunded 30, message 3"
    result = finish(system, SHOP, ["x"], session="finished")
    assert (completed(result), result.state) == ("refunded 10, message 11", {"refunded": 110, "first": "x"})


def test_a_waiting_run_takes_its_approval(system):
    (wait,) = system.status("waiting").get(WAIT).waiting
    assert (wait.tool, wait.args) == ("refund", {"amount": 160})
    run = system.resume(SHOP, "waiting")
    run.approve(wait.id)
    assert completed(run.result().get(WAIT)) == "refunded 160, message 3"


def test_an_interrupted_run_goes_on_where_it_was(system):
    assert completed(system.resume(SHOP, "interrupted").result().get(WAIT)) == "refunded 60, message 3"
    assert [event.branch for event in events(system, "interrupted", "step_started")] == [
        "main/each/price[0]",
        "main/each/price[1]",
    ]
