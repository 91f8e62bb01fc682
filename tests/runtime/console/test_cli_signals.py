"""Real signals to real processes."""

import json
import signal

import pytest
from cli_support import STORE
from cli_support import project as project
from support import WAIT, forever, topology

import tellask

ITEMS = list(range(40))
FAN_OUT = ["run", "t.yaml", "--input-json", json.dumps(ITEMS), "--session", "s", "--json"]


def held_fan_out(project):
    """Items 0 to 19 have finished, and the next four wait at the gate."""
    project.fan_out("square")
    process = project.start(*FAN_OUT)
    process.until("at the gate", times=4)
    return process


def wait_until_its_commands_are_served():
    """A session serves commands in order, so the refusal of a later one shows that those before it are in effect."""
    with tellask.System(STORE) as system, pytest.raises(tellask.Refused, match="nothing-asked"):
        system.attach(topology(main=forever), "s").approve("nothing-asked").get(WAIT)


def assert_each_item_ran_once(project, resumed):
    assert (resumed.status, resumed.json) == (0, [n * n for n in ITEMS])
    assert sorted(map(int, project.notes())) == ITEMS


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_the_first_signal_lets_calls_finish_and_prints_a_command_that_resumes(project, number):
    process = held_fan_out(project)
    process.signal(number)
    process.until("Pausing")
    wait_until_its_commands_are_served()
    process.type("....")
    paused = process.end()
    assert (paused.status, paused.json["status"]) == (3, "paused")
    assert sorted(map(int, project.notes())) == ITEMS[:24]
    assert_each_item_ran_once(project, project.run(*paused.hint))


@pytest.mark.parametrize("agent", ["block_the_loop", "block_a_thread"])
@pytest.mark.slow
def test_the_second_ctrl_c_stops_code_that_never_returns(project, agent):
    project.function(agent)
    process = project.start("run", "t.yaml", "--session", "s", "--json")
    process.until("at the gate")
    process.signal(signal.SIGINT)
    process.until("Pausing")
    process.insist(signal.SIGINT)
    stopped = process.end()
    assert (stopped.status, stopped.json["status"]) == (3, project.statuses()["s"])
    assert (stopped.err.count("To go on"), "Traceback" in stopped.err) == (1, False)
    assert project.run(*stopped.hint).out == "through\n"
    assert project.notes() == ["before"]


@pytest.mark.slow
def test_after_sigkill_in_a_fan_out_nothing_that_had_finished_runs_again(project):
    process = held_fan_out(project)
    process.signal(signal.SIGKILL)
    assert process.end().status == -signal.SIGKILL
    assert project.statuses() == {"s": "interrupted"}

    log = project.events("s")
    assert project.call("resume", "t.yaml", "--session", "s", "--approve", "wrong").status == 2
    assert project.events("s") == log

    assert_each_item_ran_once(project, project.run("resume", "t.yaml", "--session", "s"))


@pytest.mark.slow
def test_resume_sends_to_a_run_that_is_live_in_another_process_and_follows_it(project):
    project.function("listen_while_live")
    owner = project.start("run", "t.yaml", "--session", "s")
    owner.until("listening")
    sent = project.run("resume", "t.yaml", "--session", "s", "--send", "hello")
    assert (sent.status, sent.out, "listening" in sent.err) == (0, "hello\n", False)
    assert owner.end().out == "hello\n"


@pytest.mark.slow
def test_a_session_that_another_process_is_running_can_be_read_but_not_written(project):
    process = held_fan_out(project)
    for command in (FAN_OUT, ["resume", "t.yaml", "--session", "s"]):
        ended = project.call(*command)
        assert (ended.status, ended.out, ended.err) == (2, "", "error: session 's' is in use by another writer\n")
    assert project.statuses() == {"s": "running"}
    assert len(project.events("s", "step_finished")) == 20
    process.type("." * 20)
    assert process.end().json["output"] == [n * n for n in ITEMS]


def test_cancel_reaches_a_run_that_another_process_is_running(project):
    process = held_fan_out(project)
    ended = project.call("cancel", "s")
    assert (ended.status, ended.out) == (0, "the last run of s is cancelled\n")
    assert process.end().json["status"] == "cancelled"
