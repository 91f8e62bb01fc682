"""What each command prints, and its exit status."""

import importlib.metadata
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import STORE, TELLASK
from cli_support import project as project
from support.provider import Answer, Call, Provider, Status

import tellask

NO_USAGE = {"input_tokens": 0, "output_tokens": 0, "cost": 0, "total_tokens": 0}
NO_USAGE |= {"cached_tokens": 0, "cache_write_tokens": 0, "reasoning_tokens": 0}


@pytest.mark.slow
def test_version_is_that_of_the_installed_package(project):
    assert project.run("--version").out == f"tellask {importlib.metadata.version('tellask')}\n"


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        (["déjà vu"], "déjà vu\n"),
        (["007"], "007\n"),
        (["--input-json", '{"a": [1]}'], '{\n  "a": [\n    1\n  ]\n}\n'),
        (["--input-json", "false"], "false\n"),
        ([], ""),
    ],
)
def test_run_prints_text_as_it_is_and_other_values_as_json(project, arguments, printed):
    project.function("echo")
    ended = project.call("run", "t.yaml", "--session", "s", *arguments)
    assert (ended.status, ended.out) == (0, printed)
    assert ended.err.startswith("completed after ")
    assert ended.err.endswith("; session s\n")


def test_json_is_one_object_with_the_promised_keys(project):
    project.function("count")
    assert project.call("run", "t.yaml", "--session", "s", "--json").json == {
        "session": "s",
        "status": "completed",
        "output": 1,
        "state": {"runs": 1},
        "error": None,
        "usage": NO_USAGE,
        "reused": 0,
        "waiting": [],
    }


def test_what_the_users_code_prints_goes_to_standard_error(project):
    project.function("chatter")
    Path("steps.py").write_text(Path("steps.py").read_text() + "\nprint('from an import')\n")
    ended = project.run("run", "t.yaml", "--json")
    assert (ended.status, ended.json["output"]) == (0, "the result")
    assert ended.err.splitlines()[:4] == ["from an import", "from print", "from a descriptor", "from a child"]


def test_a_pipe_gets_utf_8_whatever_the_locale(project, monkeypatch):
    project.function("echo")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert project.run("run", "t.yaml", "café ☕", "--json").json["output"] == "café ☕"


def test_a_named_session_keeps_its_state_and_an_unnamed_one_is_new(project):
    project.function("count")
    outputs = [project.call("run", "t.yaml", *named).out for named in (["--session", "s"], ["--session", "s"], [])]
    assert outputs == ["1\n", "2\n", "1\n"]


def test_a_repeated_request_id_gives_the_first_result_without_running(project):
    project.function("echo")
    first, again = (project.call("run", "t.yaml", word, "--request-id", "r", "--json") for word in ("one", "two"))
    assert again.json == first.json
    assert project.notes() == ["one"]


def test_the_store_is_the_option_then_the_variable_then_the_default(project, monkeypatch):
    project.function("echo")
    project.call("run", "t.yaml", "--session", "default")
    monkeypatch.setenv("TELLASK_STORE", "variable.db")
    project.call("run", "t.yaml", "--session", "variable")
    project.call("run", "t.yaml", "--session", "option", "--store", "option.db")
    for store, session in [(STORE, "default"), ("variable.db", "variable"), ("option.db", "option")]:
        assert [info["session"] for info in project.call("sessions", "--json", "--store", store).json] == [session]
    assert project.statuses() == {"variable": "completed"}


def test_deps_reach_the_agents_and_not_the_log(project):
    project.function("use_deps")
    assert project.call("run", "t.yaml", "--deps", "steps:make_deps").out == "hello\n"
    assert "not-for-the-log" not in project.call("log", "--json").out


@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
def test_model_and_base_url_supply_the_model(project, protocol):
    project.write("agents: {main: {kind: llm}}")
    with Provider(Answer("Paris.", input_tokens=1200, output_tokens=2)) as provider:
        ended = project.call("run", "t.yaml", "Capital?", "--model", f"{protocol}/tiny", "--base-url", provider.url)
    (request,) = provider.requests
    assert (request.protocol, request.body["model"], request.prompt) == (protocol, "tiny", "Capital?")
    assert (ended.status, ended.out) == (0, "Paris.\n")
    assert "1,200 tokens in, 2 out" in ended.err


def test_base_url_alone_moves_the_declared_model(project):
    with Provider("declared") as declared, Provider(Status(500, "hiccup"), "moved") as moved:
        project.payer(declared.url)
        ended = project.call("run", "t.yaml", "hi", "--base-url", moved.url)
    assert (ended.out, declared.requests) == ("moved\n", [])
    assert ended.err.startswith("main: retrying: ")


@pytest.mark.parametrize("command", [["run"], ["chat"], ["serve", "--port", "0", "--no-a2a"]])
def test_the_cluster_option_reaches_the_system(project, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "tellask.runtime.cluster.driver.dispatcher", None)
    project.function("echo")
    ended = project.call(*command, "t.yaml", "--cluster", "auto")
    assert (ended.status, "a cluster needs tellask's extra `ray`" in ended.err) == (2, True)


def test_a_waiting_run_exits_with_3_and_goes_on_with_a_message(project, monkeypatch):
    project.function("listen")
    monkeypatch.setenv("TELLASK_STORE", "my runs.db")
    waiting = project.call("run", "t.yaml", "--session", "it's")
    assert (waiting.status, waiting.out) == (3, "")
    assert waiting.err.startswith("main waits for a message\nwaiting after ")
    monkeypatch.delenv("TELLASK_STORE")
    ended = project.call(*waiting.hint)
    assert (ended.status, ended.out) == (0, "TEXT\n")


def test_a_run_in_memory_is_not_offered_for_resumption(project):
    project.function("listen")
    ended = project.call("run", "t.yaml", "--store", "memory")
    assert ended.status == 3
    assert "To go on" not in ended.err
    assert "cannot be resumed" in ended.err
    assert not Path(".tellask").exists()


def test_a_failed_run_exits_with_1_and_resumes_once_mended(project):
    project.function("crash")
    failed = project.call("run", "t.yaml", "--input-json", "0", "--json")
    assert (failed.status, failed.json["status"], failed.json["output"]) == (1, "failed", None)
    error = failed.json["error"]
    assert (error["type"], error["message"], error["branch"]) == ("ZeroDivisionError", "division by zero", "main")
    Path("mended").touch()
    assert project.call(*failed.hint).out == "0\n"


def test_a_tolerated_failure_is_a_notice_and_retry_failed_reruns_it(project):
    project.fan_out("crash", "join: settled")
    ended = project.call("run", "t.yaml", "--input-json", "[2, 0]", "--session", "s")
    assert ended.status == 0
    assert ended.err.startswith("main/item[1]: failed: ZeroDivisionError: division by zero\ncompleted")
    Path("mended").touch()
    again = project.call("resume", "t.yaml", "--session", "s", "--retry-failed")
    assert [item["output"] for item in again.json] == [0.5, 0]
    assert again.err.startswith("completed")


def test_each_new_attempt_is_a_notice(project):
    project.write("agents: {main: {kind: function, run: 'steps:crash', retry: {attempts: 2, backoff: 0}}}")
    ended = project.call("run", "t.yaml", "--input-json", "0")
    assert ended.err.startswith("main: attempt 2, after ZeroDivisionError: division by zero\nTraceback")


@pytest.fixture
def payments(project):
    """A run that waits for the approval of two calls. Gives their ids."""
    calls = Answer(calls=[Call("pay", {"amount": 5}), Call("pay", {"amount": 7})])
    with Provider(lambda request: " / ".join(request.results) or calls) as provider:
        project.payer(provider.url)
        ended = project.call("run", "t.yaml", "Pay.", "--session", "s", "--json")
        waiting = ended.json["waiting"]
        assert ended.status == 3
        assert [(wait["kind"], wait["branch"], wait["tool"], wait["args"]) for wait in waiting] == [
            ("approval", "main/pay#1", "pay", {"amount": 5}),
            ("approval", "main/pay#2", "pay", {"amount": 7}),
        ]
        yield [wait["id"] for wait in waiting]


def resume(project, *options):
    return project.call("resume", "t.yaml", "--session", "s", *options)


def test_resume_approves_and_denies(project, payments):
    ended = resume(project, "--approve", payments[0], "--deny", payments[1], "--reason", "too much")
    assert (ended.status, ended.out) == (0, "paid 5 / Error: The call was denied: too much\n")
    assert project.notes() == ["paid 5"]


def test_resume_approves_with_edited_arguments(project, payments):
    ended = resume(project, "--approve", payments[0], "--args", '{"amount": 2}', "--deny", payments[1])
    assert (ended.status, project.notes()) == (0, ["paid 2"])
    assert 'Its arguments were: {"amount":2}' in ended.out


@pytest.mark.parametrize(("flag", "paid"), [("--approve", ["paid 5"]), ("--deny", [])])
@pytest.mark.slow
def test_resume_decides_for_a_run_that_is_live_in_another_process(project, flag, paid):
    with Provider(Answer(calls=[Call("pay", {"amount": 5})]), "done") as provider:
        project.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {main: {kind: parallel, branches: [payer, other], join: first},"
            " payer: {kind: llm, tools: ['steps:pay']}, other: {kind: function, run: 'steps:listen_while_live'}}"
        )
        owner = project.start("run", "t.yaml", "Pay.", "--session", "s")
        owner.until("listening")
        project.start("log", "s", "--follow", "--json", follow="stdout").until("approval_requested")
        with tellask.System(STORE) as system:
            [id] = [wait.id for wait in system.status("s").get().waiting if wait.kind == "approval"]
        ended = project.run("resume", "t.yaml", "--session", "s", flag, id)
    assert (ended.status, ended.out, owner.end().out, project.notes()) == (0, "done\n", "done\n", paid)


def test_an_approval_may_be_repeated_but_not_reversed(project, payments):
    assert resume(project, "--approve", payments[0]).hint[-2:] == ["--approve", payments[1]]
    reversed = resume(project, "--deny", payments[0])
    assert (reversed.status, reversed.err) == (2, f"error: the call {payments[0]} was already approved\n")
    assert project.statuses() == {"s": "waiting"}
    assert resume(project, "--approve", payments[0], "--approve", payments[1]).out == "paid 5 / paid 7\n"
    assert project.notes() == ["paid 5", "paid 7"]


def test_a_wrong_answer_leaves_the_run_exactly_as_it_was(project, payments):
    log, good = project.events("s"), payments[0]
    for options, cause in [
        (["--approve", "wrong"], f"no call 'wrong' waits for approval; those that do: {', '.join(payments)}"),
        (["--approve", good, "--deny", "wrong"], "no call 'wrong' waits for approval"),
        (["--approve", good, "--deny", good], "cannot be both approved and denied"),
        (["--approve", good, "--send", "hi", "--to", "nobody"], "'nobody' cannot take a message"),
        (["--deny", good, "--reason", "\udcff"], "--reason"),
        (["--to", "main"], "--to with --send"),
        (["--args", "{}"], "--args goes with one --approve"),
        (["--approve", good, "--args", "{amount: 2}"], "must be a JSON object"),
        (["--approve", good, "--args", '{"amount": "all"}'], "do not fit pay"),
    ]:
        ended = resume(project, *options)
        assert ended.status == 2
        assert cause in ended.err
        assert project.events("s") == log
    assert (project.statuses(), project.notes()) == ({"s": "waiting"}, [])


def test_a_message_that_two_agents_could_take_needs_an_addressee(project):
    project.write(
        "agents: {main: {kind: parallel, branches: [a, b]},"
        " a: {kind: function, run: 'steps:listen'}, b: {kind: function, run: 'steps:listen'}}"
    )
    assert project.call("run", "t.yaml", "--session", "s").hint[-4:] == ["--send", "TEXT", "--to", "a"]
    assert resume(project, "--send", "x").err == "error: say which agent the message is for: a, b\n"
    assert project.statuses() == {"s": "waiting"}
    assert resume(project, "--send", "x", "--to", "b").status == 3
    assert resume(project, "--send", "y").json == {"a": "y", "b": "x"}


def test_cancel_ends_a_waiting_run_and_frees_its_session(project):
    project.function("listen")
    project.call("run", "t.yaml", "--session", "s")
    refused = project.call("run", "t.yaml", "--session", "s")
    assert (refused.status, "resume it or cancel it" in refused.err) == (2, True)
    assert project.call("cancel", "s").out == "the last run of s is cancelled\n"
    ended = resume(project, "--json")
    assert (ended.status, ended.json["status"]) == (1, "cancelled")
    assert project.call("run", "t.yaml", "--session", "s").status == 3


def test_log_shows_the_latest_session_one_event_a_line(project):
    project.function("echo")
    project.call("run", "t.yaml", "old", "--session", "first")
    project.call("run", "t.yaml", "two\nlines")
    lines = [re.sub(r" [\d.]+m?s ", " TOOK ", line).split() for line in project.call("log").out.splitlines()]
    assert [[seq, *rest] for seq, _clock, *rest in lines] == [
        ["1", "run_started", "-", "t", '"two\\nlines"'],
        ["2", "agent_started", "main", "function"],
        ["3", "agent_finished", "main", "TOOK", "completed", '"two\\nlines"'],
        ["4", "run_finished", "-", "TOOK", "completed", '"two\\nlines"'],
    ]
    last = project.events("first")[-1]
    assert (last["seq"], last["kind"], last["branch"], last["output"]) == (4, "run_finished", "", "old")


def test_log_follows_what_another_process_writes_until_ctrl_c(project):
    project.function("listen")
    project.call("run", "t.yaml", "--session", "s")
    follower = project.start("log", "s", "--follow", "--json", follow="stdout")
    follower.until("run_suspended")
    resume(project, "--send", "news")
    follower.until("run_finished")
    follower.signal(signal.SIGINT)
    assert follower.end().status == 0
    assert list(map(json.loads, follower.heard.splitlines())) == project.events("s")
    assert follower.popen.stderr.read() == b""


@pytest.mark.slow
def test_a_reader_that_leaves_early_gets_no_complaint(project):
    project.fan_out("count", "max_concurrency: 100")
    project.call("run", "t.yaml", "--input-json", json.dumps([0] * 1000))
    piped = subprocess.run(["sh", "-c", '"$0" log | head -n 1', TELLASK], capture_output=True, text=True)
    assert (piped.stdout.split()[2], piped.stderr) == ("run_started", "")


def test_sessions_are_listed_latest_first_and_filtered(project):
    for name, session in [("echo", "a-1"), ("listen", "a-2"), ("echo", "b-1")]:
        project.function(name)
        project.call("run", "t.yaml", "--session", session)

    def listed(*options):
        return [line.split()[:4] for line in project.call("sessions", *options).out.splitlines()]

    header, *rows = listed()
    assert header == ["SESSION", "STATUS", "TOPOLOGY", "EVENTS"]
    assert rows == [["b-1", "completed", "t", "4"], ["a-2", "waiting", "t", "4"], ["a-1", "completed", "t", "4"]]
    assert listed("--prefix", "a-", "--status", "completed") == [header, rows[2]]
    assert listed("--limit", "2") == [header, *rows[:2]]
    assert "cannot go with --prune" in project.call("sessions", "--limit", "1", "--prune", "0s").err


def test_prune_deletes_only_finished_sessions_that_are_old_enough(project):
    for name in ("echo", "listen"):
        project.function(name)
        project.call("run", "t.yaml", "--session", name)
    assert project.call("sessions", "--prune", "30d").out == "sessions deleted: 0\n"
    assert project.call("sessions", "--prune", "0s", "--json").json == {"deleted": ["echo"]}
    assert project.statuses() == {"listen": "waiting"}


def test_check_reports_on_every_file_and_runs_nothing(project):
    project.function("echo")
    Path("bad.yaml").write_text("agents:\n  main: {kind: sequence, steps: [ehco]}\n  echo: {kind: llm}\n")
    assert project.call("check", "t.yaml").status == 0
    ended = project.call("check", "bad.yaml", "t.yaml", "gone.yaml")
    assert (ended.status, ended.out) == (2, "t.yaml: ok, 1 agent\n")
    assert "bad.yaml:2: agents.main.steps[0]: there is no agent 'ehco'; did you mean 'echo'?\n" in ended.err
    assert "gone.yaml: no such file" in ended.err
    assert not Path(".tellask").exists()


@pytest.mark.parametrize("store", ["memory", "sqlite"])
def test_bench_counts_its_events_and_leaves_nothing_behind(project, store):
    before = set(Path().iterdir())
    size = ["--width", "5", "--steps", "3", "--store", store]
    measured = project.call("bench", *size, "--json").json
    assert (measured["store"], measured["events"]) == (store, 15)
    assert {"events_per_second", "ack_p50_ms", "ack_p99_ms", "peak_memory_mb"} < set(measured)
    assert project.call("bench", *size).out.startswith(f"5 agents x 3 steps on {store}: 15 events in ")
    assert set(Path().iterdir()) == before
