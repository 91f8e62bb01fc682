import shutil
from pathlib import Path

import pytest
from shop import MODELS, SHOP
from support import WAIT, check_log, completed, events, finish

import tellask


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format*.db")), ids=lambda path: path.stem)
def system(request, tmp_path):
    with tellask.System(shutil.copy(request.param, tmp_path), MODELS) as system:
        yield system


def test_every_session_opens_whole(system):
    sessions = system.sessions().get(WAIT)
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
