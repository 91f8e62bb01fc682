"""`tellask eval`, and resuming it."""

import json
import signal
from pathlib import Path

import pytest
from cli_support import STORE, project  # noqa: F401
from support import WAIT

import tellask
from tellask.testing import evaluate

STEPS = """
import os, sys

def double(ctx, n):
    if os.path.exists(f"fail-{n}"):
        raise ValueError(f"no {n}")
    if os.path.exists(f"hold-{n}"):
        print("holding", file=sys.stderr, flush=True)
        sys.stdin.readline()
    if os.path.exists(f"wait-{n}"):
        ctx.receive().get()
    return -1 if os.path.exists(f"wrong-{n}") else n * 2

def deps():
    return 0.5

def near(output, expected, deps):
    return deps if output == expected else {"score": 0, "reason": "\\x1b[31m far"}
"""
EVAL = ["eval", "t.yaml", "cases.jsonl"]


@pytest.fixture
def cli(project):  # noqa: F811
    Path("eval_steps.py").write_text(STEPS)
    project.write("agents: {main: {kind: function, run: 'eval_steps:double'}}")
    write_cases(4)
    return project


def write_cases(count):
    Path("cases.jsonl").write_text("".join(json.dumps({"input": n, "expected": 2 * n}) + "\n" for n in range(count)))


@pytest.mark.parametrize(("least", "mean"), [(0.7, "0.6667"), (0.6667, "0.66667")])
def test_a_mean_that_is_too_low_has_only_the_digits_that_show_it(cli, least, mean):
    write_cases(3)
    Path("wrong-1").touch()
    done = cli.call(*EVAL, "--min-score", least)
    assert f"error: the mean of {mean} is below the least score of {least}" in done.out.splitlines()


def test_it_prints_the_mean_and_what_got_worse_and_exits_with_1_below_the_least_score(cli):
    options = [*EVAL, "--score", "eval_steps:near", "--deps", "eval_steps:deps", "--min-score", 0.4]
    first = cli.call(*options, "--session", "a")
    assert (first.status, Path("eval-a.html").exists()) == (0, True)
    Path("wrong-3").touch()
    second = cli.call(*options, "--baseline", "a", "--output", "b.html")
    assert second.status == 1
    assert second.out.splitlines() == [
        "mean      0.375 (95% interval -0.023 to 0.773) over 4 cases",
        "baseline  0.500 in a, over 4 cases in common",
        "change    -0.125 (95% interval -0.523 to +0.273), which may be chance; 1 worse, 0 better",
        "cost      0 tokens in, 0 out; the baseline: 0 tokens in, 0 out",
        "",
        "Got worse:",
        "  case 4 (0.5 -> 0): 3",
        "    expected  6",
        "    was       6",
        "    output    -1",
        r"    reason    \x1b[31m far",
        "",
        "error: the mean of 0.375 is below the least score of 0.4",
    ]
    whole = cli.call(*options, "--baseline", "a", "--json").json
    assert (whole["passed"], whole["mean"], whole["baseline"]["difference"]) == (False, 0.375, -0.125)
    case = whole["cases"][3]
    assert (case["change"], case["trials"][0]["output"], case["baseline"]["trials"][0]["output"]) == ("worse", -1, 6)
    assert Path(whole["report"]).exists()


def test_a_tables_text_is_read_as_json_only_on_request_and_a_bad_row_is_named(cli):
    Path("cases.csv").write_text("id;input;expected\na;1;2\nb;2;5\nc;3;6;7\n")
    options = ["eval", "t.yaml", "cases.csv", "--parse-json", "input"]
    as_text = cli.call(*options)
    assert (as_text.status, "mean      none" in as_text.out, "give --parse-json expected" in as_text.out) == (1, 1, 1)
    assert "and not 'id'" in as_text.err
    parsed = cli.call(*options, "--parse-json", "expected")
    assert (parsed.status, "over 2 of 3 cases" in parsed.out, "error     line 4: " in parsed.out) == (1, True, True)
    assert parsed.out.startswith("mean      0.500")


def test_resume_finishes_it_with_all_that_was_asked_and_redoes_failed_cases(cli):
    assert cli.call(*EVAL, "--session", "a").status == 0
    for name in "wait-1", "fail-2", "wrong-3":
        Path(name).touch()
    waiting = cli.call(*EVAL, "--baseline", "a", "--min-score", 0.75, "--session", "b", "--output", "b.html")
    assert (waiting.status, waiting.out, Path("b.html").exists()) == (3, "", False)
    failed = cli.call(*waiting.hint)
    assert (failed.status, "1 case failed" in failed.out, "1 worse" in failed.out) == (1, True, True)
    assert "--output b.html --retry-failed" in failed.err
    Path("fail-2").unlink()
    with tellask.System(STORE) as system:
        system.delete("a").get(WAIT)
    done = cli.call("resume", "t.yaml", "--session", "b", "--retry-failed", "--json")
    assert (done.status, done.json["mean"], done.json["baseline"]) == (0, 0.75, None)
    assert "nothing is compared with the baseline" in done.json["warnings"][0]


@pytest.mark.parametrize(
    "shared",
    [pytest.param("sqlite", marks=pytest.mark.slow), pytest.param("postgres", marks=pytest.mark.postgres)],
    indirect=True,
)
def test_killed_in_the_middle_of_a_cases_repeats_it_has_each_trial_once(cli, shared):
    write_cases(30)
    Path("hold-2").touch()
    first = cli.start(*EVAL, "--repeat", "3", "--concurrency", "2", "--session", "s", "--store", shared)
    first.until("holding")
    first.signal(signal.SIGKILL)
    first.popen.wait()
    Path("hold-2").unlink()
    while (done := cli.call("resume", "t.yaml", "--session", "s", "--store", shared, "--json")).status == 2:
        assert "another" in done.err  # A server takes a moment to see that a client has gone.
    outputs = [[trial["output"] for trial in case["trials"]] for case in done.json["cases"]]
    assert (done.status, outputs) == (0, [[2 * n] * 3 for n in range(30)])


def test_one_from_python_is_a_baseline_but_only_python_resumes_it(cli):
    with tellask.System(STORE) as system:
        evaluate(tellask.load("t.yaml"), "cases.jsonl", system=system, session="a")
    assert cli.call(*EVAL, "--baseline", "a", "--json").json["baseline"]["paired"] == 4
    refused = cli.call("resume", "t.yaml", "--session", "a")
    assert (refused.status, "resume=True" in refused.err) == (2, True)


def test_a_wrong_call_is_refused_before_any_work(cli):
    Path("wait-0").touch()
    assert cli.call(*EVAL, "--session", "a").status == 3
    for options, says in [
        (["--baseline", "b"], "--baseline: there is no session 'b'"),
        (["--baseline", "a"], "--baseline: the evaluation 'a' is waiting"),
        (["--session", "a"], "needs a new session"),
        (["--score", "eval_steps:neer"], "did you mean 'near'"),
        (["--score", "eval_steps:double"], "this one has (ctx, n)"),
        (["--output", "cases.jsonl"], "must end in .html"),
        (["--output", "-"], "must name a file"),
        (["--min-score", "nan"], "finite number"),
    ]:
        refused = cli.call(*EVAL, *options)
        assert (refused.status, says in refused.err) == (2, True), refused.err
    assert list(cli.statuses()) == ["a"]
