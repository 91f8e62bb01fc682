"""Runs that release 0.1.0 left waiting, or was killed in, go on with what they had seen."""

import json
from pathlib import Path

import pytest
from support import completed, survivor
from support.cold import Cold
from waits import CLEAR, WAITS, dead_heat, timed_out_unseen

from tellask.runtime.simulation.scheduling import EPOCH

LINES = (Path(__file__).parent / "waits-0.1.0.jsonl").read_bytes().splitlines()
LOGS = {
    first["input"]: [line for line in LINES if json.loads(line)["run"] == first["run"]]
    for first in map(json.loads, LINES)
    if first["kind"] == "run_started"
}


def left_with(lines):
    session = Cold(**WAITS.agents)
    session.store, session.now = survivor(lines), json.loads(lines[-1])["time"] - EPOCH + 60
    return session


def seen_live(lines):
    return next(event["data"] for event in map(json.loads, lines) if event["kind"] == "emitted")


@pytest.mark.parametrize("function", CLEAR)
@pytest.mark.slow
def test_cut_after_each_append_a_run_goes_on_as_it_was(function):
    lines = LOGS[function.__name__]
    for length in range(1, len(lines) + 1):
        session = left_with(lines[:length])
        assert session.resume().status == "waiting", length
        output = completed(session.send("go"))
        assert [event.data for event in session.events("emitted")] == [output], length
    assert output == seen_live(lines)


@pytest.mark.parametrize(
    ("function", "unknown"),
    [(timed_out_unseen, "whether a timeout of the code's own came"), (dead_heat, "which of two results")],
)
def test_a_log_that_does_not_say_what_the_function_saw_fails_and_says_where(function, unknown):
    session = left_with(LOGS[function.__name__])
    message = session.send("go").error.message
    assert "main cannot be replayed for certain at ordinal 2" in message
    assert f"release 0.1.0 wrote the log, and did not record {unknown}" in message
    completed(session.resume())
    assert (len(session.events("emitted")), session.events("discarded")) == (1, [])
