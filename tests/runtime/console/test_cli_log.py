"""How `tellask log` reads, and what it selects."""

import json
import re
import signal

import pytest
from cli_support import project as project
from support.provider import Answer, Provider

from tellask.actors.log.events import StepFinished, StepStarted
from tellask.runtime.console.log import LogFormatter, Selection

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
