"""`tellask chat`, on a terminal and in a pipe."""

import signal

import pytest
from cli_steps import ESCAPES
from cli_support import project as project
from support.provider import Answer, Broken, Call, Held, Provider, Status

from tellask.actors.log import events
from tellask.actors.ports.model import Text, Usage
from tellask.runtime.console.chat.transcript import Transcript

CTRL_D = "\x04"
PROMPT = r"^>\Z"


def say(terminal, line, then):
    terminal.shows(PROMPT)
    terminal.type(f"{line}\n")
    return terminal.shows(then)


@pytest.mark.slow
def test_a_chat_streams_once_and_outlives_retries_failures_and_ctrl_c(project):
    slow, endless = Held(Answer("One two three four.", piece=4), after=3), Held(Answer("Never ending"), after=2)
    script = [slow, Broken(Answer("Wrong start"), after=2), Answer(f"[b]{ESCAPES}", piece=1), Status(400, "no")]
    with Provider(*script, endless, "Still here.") as provider:
        project.payer(provider.url)
        terminal = project.on_terminal("chat", "t.yaml", lines=40)
        say(terminal, "count", "^main: One two$")
        slow.gate.open()
        say(terminal, "again", r"main: \[b\]")
        say(terminal, "fail", "^error: ")
        say(terminal, "go on", "^main: Never")
        terminal.signal(signal.SIGINT)
        say(terminal, "hello?", r"Still here.\n>")
        terminal.type(CTRL_D)
        ended = terminal.end()
    lines = terminal.lines
    assert lines[1:5] == ["> count", "main: One two three four.", "> again", "main: Wrong st"]
    assert lines[5].startswith("  main: retrying, so its reply starts over")
    assert r"main: [b]\x1b]0;title\x07\x1b[5m\x9b5m\u202e" in lines
    assert lines[-7:-1] == [
        "> go on",
        "main: Never en",
        "  the turn is cancelled",
        "> hello?",
        "main: Still here.",
        ">",
    ]
    assert "One two three four." in str(provider.requests[-1].messages)
    assert (ended.status, ended.hint) == (0, ["chat", "t.yaml", "--session", *project.statuses()])


@pytest.mark.slow
def test_an_approval_that_a_pipe_left_waiting_is_asked_for_on_a_terminal(project):
    with Provider(lambda request: "".join(request.results) or Answer(calls=[Call("pay", {"amount": 7})])) as provider:
        project.payer(provider.url)
        piped = project.call("chat", "t.yaml", typed="Pay.\ny\n")
        assert (piped.status, project.notes(), "waits for approval" in piped.err) == (3, [], True)
        terminal = project.on_terminal(*piped.hint)
        terminal.until("Approve? [y/n]")
        terminal.type("y\n")
        assert terminal.shows(PROMPT)[-3:] == ['  calls pay({"amount":7})', "main: paid 7", ">"]


@pytest.mark.slow
def test_ctrl_c_at_a_question_cancels_the_turn(project):
    project.function("greet")
    terminal = project.on_terminal("chat", "t.yaml", "--session", "s")
    say(terminal, "Hello", r"^main: Who is there\?\nmain>")
    terminal.signal(signal.SIGINT)
    terminal.shows(PROMPT)
    assert project.statuses() == {"s": "cancelled"}


@pytest.mark.slow
def test_a_turn_that_blocks_the_loop_is_left_by_a_second_ctrl_c_and_gone_on_with(project):
    project.function("block_the_loop")
    process = project.start("chat", "t.yaml")
    process.type("go\n")
    process.until("at the gate")
    process.signal(signal.SIGINT)
    process.until("Cancelling")
    process.insist(signal.SIGINT)
    stopped = process.end()
    again = project.run(*stopped.hint)
    assert (stopped.status, again.status, again.out, project.notes()) == (3, 0, "through\n", ["before"])


def test_in_a_pipe_a_line_is_a_run_or_a_message_to_the_run_that_waits(project):
    project.function("greet")
    first = project.call("chat", "t.yaml", typed="Hello\n\nAda\r\nWelcome\n")
    assert (first.status, first.out) == (3, "Who is there?\nHello, Ada\nWho is there?\n")
    second = project.call(*first.hint, typed="Bob")
    assert (second.status, second.out) == (0, "Welcome, Bob\n")


def test_a_pipe_gets_only_whole_answers_and_hears_of_a_failed_turn(project):
    handoff = Answer("One moment.", calls=[Call("transfer_to_expert")])
    with Provider(Status(400, "no"), handoff, Broken(Answer("Wrong start")), "Right.") as provider:
        project.write("root: main\nagents: {main: {kind: llm, hands_off_to: [expert]}, expert: {kind: llm}}")
        ended = project.call("chat", "t.yaml", "--model", "openai/m", "--base-url", provider.url, typed="a\nb\n")
    assert (ended.status, ended.out) == (1, "Right.\n")
    assert "main: One moment.\n  main hands off to expert\n" in ended.err
    assert "Right" not in ended.err


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-16-le"])
def test_a_pipe_that_is_not_utf_8_is_refused(project, encoding):
    project.function("greet")
    ended = project.call("chat", "t.yaml", typed="Café\nAda\n".encode(encoding))
    assert (ended.status, ended.out, "not UTF-8" in ended.err, project.statuses()) == (1, "", True, {})


@pytest.mark.slow
def test_a_line_that_the_terminal_cut_is_not_sent(project):
    project.function("greet")
    terminal = project.on_terminal("chat", "t.yaml")
    say(terminal, "x" * 5000, "cuts a line at 4,095 bytes")
    assert project.statuses() == {}


def token(agent, text):
    return events.Token(run="r", branch=f"main/{agent}", agent=agent, text=text)


def reply(agent, text):
    content = (Text(text),)
    return events.ModelReplied(
        run="r", branch=f"main/{agent}", ordinal=1, content=content, finish="stop", usage=Usage()
    )


def shown(transcript, *log):
    forms = {"speaker": "{}: ", "text": "{}", "end": "\n", "note": "({})\n"}
    return "".join(forms[kind].format(text) for event in log for kind, text in transcript.add(event))


def test_parallel_replies_take_turns_and_their_join_is_not_news():
    transcript = Transcript()
    assert shown(transcript, token("a", "1"), token("b", "x"), token("a", "2"), token("b", "y")) == "a: 12"
    assert shown(transcript, reply("c", '{"n": 1}'), reply("a", "123")) == "3\nb: xy"
    assert shown(transcript, reply("b", "xy")) == '\nc: {"n": 1}\n'
    assert transcript.has_shown({"a": "123", "b": "xy", "c": {"n": 1}})
    assert not transcript.has_shown({"a": "123", "b": "other"})


def test_a_reply_whose_tokens_were_dropped_is_shown_whole():
    assert shown(Transcript(), token("a", "1"), token("a", "3"), reply("a", "123")).endswith("all of it)\na: 123\n")
