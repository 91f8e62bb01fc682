"""The research example's planner. The tests move its clock, so that no real deadline has to pass."""

import json
from types import SimpleNamespace

import pytest
from cli_support import EXAMPLES
from support import WAIT, Gate, check_log, completed, events, finish, survivor, wait_for_event

import tellask
from tellask.actors.log.events import encode_event
from tellask.testing import ScriptedModel

PLANNER = tellask.load(EXAMPLES / "research/planner.yaml")
LATE = "(no answer by the deadline)"


@pytest.fixture
def clock(monkeypatch):
    def time():
        return clock.now

    clock, module = SimpleNamespace(now=0, time=time), PLANNER.agents["plan"].run.__globals__
    monkeypatch.setitem(module, "time", clock)
    monkeypatch.setitem(module, "DEADLINE_SECONDS", 3600)
    return clock


def team(gates):
    """Each question is the name of the gate at which its researcher waits. The writer repeats its findings."""

    async def research(request):
        question = request.messages[-1].text
        await gates[question].wait()
        if question == "bad":
            raise tellask.ModelError("no luck")
        return question.upper()

    def write(request):
        return request.messages[-1].text.partition("Findings: ")[2]

    return ScriptedModel({"split": json.dumps(list(gates)), "researcher": research, "writer": write})


def findings(result):
    return list(json.loads(completed(result)).items())


def run_with_a_straggler(system, clock):
    gates = {"slow": Gate(), "second": Gate(), "first": Gate()}
    run = system.start(PLANNER, "Why?", session="s", models={"default": team(gates)})
    gates["slow"].reached()
    gates["first"].open()
    wait_for_event(system, "s", "timer_started", 2)
    clock.now = 3600
    gates["second"].open()
    return run.result().get(WAIT)


def test_answers_are_taken_as_they_come_and_a_straggler_is_cancelled_at_the_deadline(system, clock):
    assert findings(run_with_a_straggler(system, clock)) == [("first", "FIRST"), ("second", "SECOND"), ("slow", LATE)]
    assert [event.data["question"] for event in events(system, "s", "emitted")] == ["first", "second"]
    assert [event.seconds for event in events(system, "s", "timer_started")] == [3600, 3600, 0]
    ends = [event.status for event in events(system, "s", "agent_finished") if event.agent == "researcher"]
    assert ends == ["completed", "completed", "cancelled"]
    check_log(events(system, "s"))


def test_a_run_that_is_resumed_after_the_deadline_keeps_the_answers_that_came_before_it(system, clock):
    expected, log = findings(run_with_a_straggler(system, clock)), events(system, "s")
    second_wait_ended = [event.seq for event in log if event.kind == "timer_started"][2] - 2
    for end in range(second_wait_ended, len(log)):
        with tellask.System(survivor([encode_event(event) for event in log[:end]])) as second:
            models = {"default": team({"slow": Gate()})}
            assert findings(second.resume(PLANNER, "s", models=models).result().get(WAIT)) == expected, end
            assert len(events(second, "s", "emitted")) == 2


def test_a_researcher_that_fails_is_named_and_stops_no_other(system, clock):
    gates = {"bad": Gate(), "good": Gate()}
    for gate in gates.values():
        gate.open()
    result = finish(system, PLANNER, "Why?", model=team(gates))
    assert dict(findings(result)) == {"bad": "(the researcher failed: no luck)", "good": "GOOD"}
