"""How `tellask log` reads, and what it selects."""

import json
import re
import signal

import pytest
from cli_support import project as project
from msgspec.structs import replace
from support.provider import Answer, Provider

from tellask.actors.log import events
from tellask.actors.log.events import StepFinished, StepStarted
from tellask.runtime.console.store.log import LogFormatter, Selection
from tellask.topology.values import encode

BRANCHES = ["", "m", "m/w1", "m/w1/a#2", "m/w10", "m/r[3]", "m/r[3]/a", "m/r[31]", "m/r3"]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        (["m/w1"], ["m/w1", "m/w1/a#2"]),
        (["m/r[3]/"], ["m/r[3]", "m/r[3]/a"]),
        (["m/r[*]"], ["m/r[3]", "m/r[3]/a", "m/r[31]"]),
        (["*/a", "m/w10"], ["m/w10", "m/r[3]/a"]),
        (["w1", "m/w.", "("], []),
    ],
)
def test_a_branch_is_a_whole_path_with_all_under_it(asked, found):
    selection = Selection(asked)
    assert [path for path in BRANCHES if StepStarted(run="r", branch=path, ordinal=0, name="") in selection] == found


def test_filters_combine_and_apply_to_json_too(project):
    project.fan_out("square")
    project.call("run", "t.yaml", "--input-json", "[1, 2]")
    filters = ["--branch", "main/item[1]", "--kind", "step_*", "--kind", "Agent-Finished"]
    kinds = ["step_started", "step_finished", "agent_finished"]
    assert [line.split()[2] for line in project.call("log", *filters).out.splitlines()] == kinds
    assert [json.loads(line)["kind"] for line in project.call("log", *filters, "--json").out.splitlines()] == kinds
    nothing = project.call("log", "--branch", "item")
    assert (nothing.status, nothing.out, nothing.err[:16]) == (0, "", "no event matches")
    assert project.call("log", "--kind", "handed_off").err == "no event matches\n"


@pytest.mark.parametrize(
    ("kind", "hint"),
    [("tool_caled", "'tool_called'?"), ("tool", "'tool_*'?"), ("token", "never logged"), ("x", "the kinds are")],
)
def test_a_wrong_kind_is_refused_with_a_hint(project, kind, hint):
    ended = project.call("log", "--kind", kind)
    assert (ended.status, hint in ended.err) == (2, True)


def test_an_old_log_has_dates_and_a_duration_needs_no_selected_beginning():
    step = {"run": "r", "branch": "m", "ordinal": 0, "name": "fetch"}
    formatter = LogFormatter(Selection(kinds=["step_finished"]), 2, columns=None, colour=False)
    (line,) = formatter.lines([StepStarted(seq=1, time=1e9, **step), StepFinished(seq=2, time=1e9 + 75, **step)])
    assert re.fullmatch(r"  2 2001-09-0\d [\d:]{8}\.000 step_finished +m  1m15s  fetch", line)


@pytest.mark.slow
def test_a_terminal_gets_colour_and_runs_set_apart_also_when_following(project):
    with Provider(Answer("Hello.", input_tokens=1200)) as provider:
        project.payer(provider.url)
        project.call("run", "t.yaml", "one", "--session", "s")
        terminal = project.on_terminal("log", "--follow", "--kind", "model_replied")
        terminal.shows("Hello")
        project.call("run", "t.yaml", "two", "--session", "s")
    first, reply, gap, second, _ = terminal.shows(r"run 2.*\n.*Hello")
    assert (first[:5], gap, second[:5], terminal.colours()) == ("run 1", "", "run 2", {"magenta"})
    assert reply.endswith("s  (1,200 tokens in, 5 out) Hello.")
    terminal.signal(signal.SIGINT)
    assert terminal.end().status == 0


def test_timers_cancels_and_changes_of_code_are_put_in_words():
    where = {"run": "r", "branch": "m", "time": 1e9}
    call = {"id": "c", "tool": "pay", "index": 1, "args_json": encode({"n": 5})}
    log = {
        StepStarted(ordinal=0, name="fetch", **where): "fetch",
        events.TimerStarted(ordinal=1, seconds=90, **where): "effect 1, due in 1m30s",
        events.TimerFired(ordinal=1, **where): "0ms  effect 1",
        events.EffectCancelled(ordinal=0, **where): "0ms  effect 0: fetch",
        events.Woken(effects=2, after=0, seconds=2, **where): "by a timer or event of its own, after 2.0s",
        events.Patched(name="fraud-check", **where): "fraud-check",
        events.Discarded(ordinals=(3, 4), **where): ("2 effects from ordinal 3, as the code has changed"),
    }.items()
    log = [*log, (events.ApprovalRequested(**call, bound_json=encode({"n": 5}), **where), 'c {"n":5}')]
    log += [(replace(log[-1][0], bound_json=encode({"n": 5, "m": 1})), 'c {"n":5}, bound to {"n":5,"m":1}')]
    lines = LogFormatter(Selection(), 9, columns=None, colour=False).lines([event for event, _ in log])
    assert [line.partition(" m ")[2].strip() for line in lines] == [words for _, words in log]
