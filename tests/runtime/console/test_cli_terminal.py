"""The command on a pseudo-terminal."""

import io
import re
import signal

import pyte
import pytest
from cli_steps import ESCAPES
from cli_support import project as project
from support.provider import Answer, Call, Provider, Status

from tellask.runtime.console.progress.screen import Screen
from tellask.runtime.console.text import inert, one_line

SHOWN = r"\x1b]0;title\x07\x1b[5m\x9b5m\u202e"


def assert_inert(text):
    assert not [live for live in ("\x1b]", "\x07", "\x1b[5m", "\x9b", "\u202e") if live in text]


@pytest.fixture
def payer(project):
    calls = Answer(calls=[Call("pay", {"amount": 5, "memo": ESCAPES}), Call("pay", {"amount": 7})])
    with Provider(lambda request: " / ".join(request.results) or calls) as provider:
        project.payer(provider.url)
        yield project.on_terminal("run", "t.yaml", "Pay.", "--session", "s")


@pytest.mark.slow
def test_progress_is_a_tree_that_follows_the_window_and_leaves_only_what_was_printed(project):
    project.fan_out("uneven", "join: settled, collect: false")
    terminal = project.on_terminal("run", "t.yaml", "--input-json", "[1, 2, 0, 20]")
    lines = terminal.shows("1 running  2 done  1 failed")
    assert lines[-3].endswith("2 done, 1 running, 1 failed")
    assert re.match(r"● main +█{15}▒{7}░{8} 2/4  1 failed", lines[-2])
    assert {"green", "red"} <= terminal.colours()

    terminal.resize(26, 24)
    assert terminal.shows(r"^● main +2/4")[-1] == "● └ item  1 running  2 d…"
    terminal.resize(120, 24)
    terminal.shows("█")
    terminal.type("\n")
    assert terminal.end().status == 0
    *printed, last = filter(None, terminal.lines)
    assert sorted(line[:20] for line in printed) == ["[red]item 1", "[red]item 2", "main/item[2]: failed"]
    assert last.startswith("completed after")


@pytest.mark.slow
def test_a_resumed_run_counts_its_past_and_no_color_keeps_the_tree(project):
    project.fan_out("escapes", "max_concurrency: 1")
    assert project.call("run", "t.yaml", "--input-json", "[0, 20]", "--session", "s").status == 1
    project.fan_out("uneven", "max_concurrency: 1")
    terminal = project.on_terminal("resume", "t.yaml", "--session", "s", NO_COLOR="1")
    terminal.shows("█+░+ 1/2\n.*1 running  1 done$")
    assert not re.search(r"\x1b\[[\d;]*m", terminal.heard)


@pytest.mark.slow
def test_a_dumb_terminal_gets_no_escapes(project):
    project.fan_out("uneven", "join: settled")
    ended = project.on_terminal("run", "t.yaml", "--input-json", "[1, 0]", TERM="dumb").end()
    assert (ended.status, "\x1b" in ended.err, "main/item[1]: failed" in ended.err) == (0, False, True)


def test_quiet_shows_nothing_and_still_stops_at_a_second_ctrl_c(project):
    project.function("block_the_loop")
    terminal = project.on_terminal("run", "t.yaml", "--quiet")
    terminal.until("at the gate")
    terminal.signal(signal.SIGINT)
    terminal.until("Pausing")
    terminal.insist(signal.SIGINT)
    ended = terminal.end()
    assert (ended.status, "\x1b" in ended.err, ended.hint[0]) == (3, False, "resume")


@pytest.mark.slow
def test_quiet_still_asks_for_approvals(project):
    with Provider(Answer(calls=[Call("pay", {"amount": 7})]), Status(500), "Paid.") as provider:
        project.payer(provider.url)
        terminal = project.on_terminal("run", "t.yaml", "Pay.", "-q")
        terminal.until("Approve? [y/n]")
        terminal.type("y\n")
        assert terminal.end().status == 0
    assert terminal.lines[1:] == ["Approve? [y/n], or edit [e]: y", "Paid."]


@pytest.mark.slow
def test_a_call_may_be_edited_until_its_arguments_fit(project, payer):
    for typed in ('{"amount": "all"}', '{"amount": 2}'):
        payer.until("Approve? [y/n]")
        payer.type("e\n")
        payer.until("as JSON")
        payer.type(f"{typed}\n")
    payer.until('pay({"amount":7})')
    payer.until("Approve? [y/n]")
    payer.type("y\n")
    assert (payer.end().status, sorted(project.notes())) == (0, ["paid 2", "paid 7"])
    assert any("do not fit pay" in line for line in payer.lines)


@pytest.mark.slow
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
@pytest.mark.slow
def test_a_signal_at_a_question_keeps_the_answers_so_far_and_leaves_the_rest_waiting(project, payer, number):
    payer.until("Approve? [y/n]")
    payer.type("y\n")
    payer.until("Approve? [y/n]")
    payer.signal(number)
    ended = payer.end()
    assert (ended.status, project.notes(), project.statuses()) == (3, ["paid 5"], {"s": "waiting"})
    assert project.call(*ended.hint).out == "paid 5 / paid 7\n"


@pytest.mark.slow
def test_escape_sequences_in_a_result_are_shown_on_a_terminal_and_kept_in_a_pipe(project):
    project.function("escapes")
    shown = project.on_terminal("run", "t.yaml").end().err
    assert SHOWN in shown
    assert_inert(shown)
    assert project.call("run", "t.yaml").out == f"{ESCAPES}\n"


@pytest.mark.slow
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


def test_crlf_is_a_line_end_and_a_lone_return_is_shown():
    assert (inert("a\r\nb\rc"), one_line("a\r\nb")) == ("a\nb\\rc", r"a\r\nb")


def test_the_tree_leaves_an_unfinished_line_alone():
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="\r\n")
    screen = Screen(stream)
    screen.show()
    try:
        for text in ("0123456789", "ab", "\n"):
            screen.write(text)
            screen.draw([[("tree", "")]], 9)
        written = stream.buffer.getvalue()
    finally:
        screen.hide()
    shown = pyte.Screen(10, 5)
    pyte.ByteStream(shown).feed(written)
    assert b"0123456789ab" in written
    assert [line.strip() for line in shown.display] == ["0123456789", "ab", "", "tree", ""]
