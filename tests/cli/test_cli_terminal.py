"""The command on a pseudo-terminal."""

import signal

import pytest
from cli_steps import ESCAPES
from cli_support import project as project
from provider import Answer, Call, Provider

SHOWN = r"\x1b]0;title\x07\x1b[5m\x9b5m\u202e"


def assert_inert(text):
    assert not [live for live in ("\x1b]", "\x07", "\x1b[5m", "\x9b", "\u202e") if live in text]


@pytest.fixture
def payer(project):
    calls = Answer(calls=[Call("pay", {"amount": 5, "memo": ESCAPES}), Call("pay", {"amount": 7})])
    with Provider(lambda request: " / ".join(request.results) or calls) as provider:
        project.payer(provider.url)
        yield project.on_terminal("run", "t.yaml", "Pay.", "--session", "s")


def test_progress_is_a_live_line_that_is_erased_at_the_end(project):
    project.fan_out("square")
    terminal = project.on_terminal("run", "t.yaml", "--input-json", "[1, 2, 20]")
    terminal.until("2 done, 2 running")
    terminal.type("\n")
    ended = terminal.end()
    assert ended.status == 0
    assert ended.err.rpartition("\x1b[2K")[2].startswith("[\r\n  1,\r\n  4,\r\n  400\r\n]\r\ncompleted after")


def test_approvals_are_asked_for_in_place(project, payer):
    payer.until('pay({"amount":5,')
    payer.until("Approve? [y/n]")
    payer.type("\n")
    payer.until("Approve? [y/n]")
    payer.type("y\ny\n")  # The second comes before its call is shown, so it counts for nothing.
    payer.until('pay({"amount":7})')
    payer.until("Approve? [y/n]")
    payer.type("n\n")
    payer.until("Why not")
    payer.type("too much\n")
    payer.until("paid 5 / Error: The call was denied: too much")
    assert payer.end().status == 0
    assert_inert(payer.heard)
    assert project.notes() == ["paid 5"]
    decisions = project.events("s", "approval_decided")
    assert [(each["approved"], each["by"]) for each in decisions] == [(True, "tester"), (False, "tester")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_a_question_keeps_the_answers_so_far_and_leaves_the_rest_waiting(project, payer, number):
    payer.until("Approve? [y/n]")
    payer.type("y\n")
    payer.until("Approve? [y/n]")
    payer.signal(number)
    ended = payer.end()
    assert (ended.status, project.notes(), project.statuses()) == (3, ["paid 5"], {"s": "waiting"})
    assert project.call(*ended.hint).out == "paid 5 / paid 7\n"


def test_escape_sequences_in_a_result_are_shown_on_a_terminal_and_kept_in_a_pipe(project):
    project.function("escapes")
    shown = project.on_terminal("run", "t.yaml").end().err
    assert SHOWN in shown
    assert_inert(shown)
    assert project.call("run", "t.yaml").out == f"{ESCAPES}\n"


def test_escape_sequences_are_inert_in_errors_notices_and_the_log(project):
    project.fan_out("escapes", "max_failures: 1, max_concurrency: 1")
    failed = project.run("run", "t.yaml", "--input-json", "[1, 2]", "--session", "s")
    lines, as_json = project.run("log").out, project.run("log", "--json").out
    for text in (failed.err, lines, as_json):
        assert_inert(text)
    assert f"main/item[0]: failed: ValueError: {SHOWN}\\nsecond line\n" in failed.err
    assert "error: main: TooManyFailures" in failed.err
    assert len(lines.splitlines()) == len(as_json.splitlines())
    assert project.events("s", "emitted")[0]["data"] == ESCAPES
