"""Bad input gets one message that names the cause. Only a fault in the user's own code gets a traceback."""

import json
import os
import re
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from cli_support import STORE
from cli_support import project as project
from support.provider import Provider

RUN = ["run", "t.yaml"]

WITH_SMALL_FILES = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
os.execv(sys.argv[1], sys.argv[1:])
"""

# Root may write any file, unless it gives up its capabilities for the program that it starts next.
WITHOUT_PRIVILEGE = """
import ctypes, os, sys
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
if os.geteuid() == 0 and ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0):
    sys.exit(77)
os.execv(sys.argv[1], sys.argv[1:])
"""


def the_message(ended, status):
    assert (ended.status, ended.out) == (status, "")
    assert "Traceback" not in ended.err
    (message,) = re.findall(r"^error: (.*)", ended.err, re.MULTILINE | re.IGNORECASE)
    assert ended.err.count(message.rpartition(": ")[2]) == 1
    return message


def frames(text):
    return [(Path(file).name, name) for file, name in re.findall(r'File "(.*)", line \d+, in (\S+)', text)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "tt.yaml"], "tt.yaml: no such file; did you mean 't.yaml'?"),
        (["run", "."], "this is a folder"),
        ([*RUN, "--input-json", "{'a': 1}"], "--input-json: JSON is malformed"),
        ([*RUN, "--input-json", "NaN"], "--input-json: JSON is malformed"),
        ([*RUN, "x", "--input-json", "1"], "give only one of INPUT, --input-json and --input-file"),
        ([*RUN, "\udcff"], "the input"),
        ([*RUN, "--session", ""], "a session id must be"),
        ([*RUN, "--model", "gpt"], "'gpt' does not name a model"),
        ([*RUN, "--deps", "steps:make_dep"], "did you mean 'make_deps'?"),
        ([*RUN, "--deps", "steps:ESCAPES"], "--deps needs a function"),
        ([*RUN, "--store", ""], "the name of the store is empty"),
        ([*RUN, "--store", "."], "folder"),
        (["resume", "t.yaml", "--session", "nobody"], "there is no session 'nobody'"),
        (["log", "nobody"], "there is no session 'nobody'"),
        (["cancel", "nobody"], "there is no session 'nobody'"),
        (["sessions", "--prune", "30"], "--prune needs an age with a unit"),
        (["simulate", "t.yaml", "--seed", "3", "--seeds", "100"], "give --seeds to search, or --seed to replay"),
        (["serve", "t.yaml", "--port", "0", "--public", "--token", "t0k"], "and --token only some"),
        (["bench", "--latency", "nan"], "--latency"),
    ],
)
def test_a_wrong_call_exits_with_2_and_changes_nothing(project, arguments, cause):
    project.function("echo")
    project.call(*RUN, "--session", "s")
    assert cause in the_message(project.call(*arguments), 2)
    assert project.statuses() == {"s": "completed"}


@pytest.mark.parametrize("command", [["log"], ["sessions"], ["cancel", "s"], ["resume", "t.yaml", "--session", "s"]])
def test_looking_for_a_store_does_not_make_one(project, command):
    project.function("echo")
    assert STORE in the_message(project.call(*command), 2)
    assert not Path(".tellask").exists()


def test_a_token_in_the_environment_is_named_when_it_contradicts_public(project, monkeypatch):
    project.function("echo")
    monkeypatch.setenv("TELLASK_TOKEN", "t0k")
    assert "$TELLASK_TOKEN only some" in the_message(project.call("serve", "t.yaml", "--port", "0", "--public"), 2)


def test_a_missing_key_is_named_before_any_request(project):
    with Provider("unused") as provider:
        model = f"{{provider: openai, name: m, base_url: '{provider.url}', api_key_env: TELLASK_TEST_NO_KEY}}"
        project.write(f"models: {{default: {model}}}\nagents: {{main: {{kind: llm}}}}")
        assert "TELLASK_TEST_NO_KEY" in the_message(project.call(*RUN, "hi"), 2)
    assert provider.requests == []


def test_an_agent_with_no_model_is_told_how_to_get_one(project):
    project.write("agents: {main: {kind: llm}}")
    assert "give one with --model" in the_message(project.call(*RUN, "hi"), 2)


def test_an_unreachable_model_is_named_by_its_address(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It is ours, and never listens.
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        project.write(
            f"models: {{default: {{provider: openai, name: m, base_url: '{url}', max_retries: 0}}}}\n"
            "agents: {main: {kind: sequence, steps: [ask]}, ask: {kind: llm}}"
        )
        message = the_message(project.call(*RUN, "hi"), 1)
    assert message.startswith("main/ask: ModelError: ")
    assert url in message


def test_a_value_that_is_not_json_is_named_by_its_place(project):
    project.fan_out("not_json")
    message = the_message(project.call(*RUN, "--input-json", "[1]"), 1)
    assert message.startswith("main/item[0]: NotJSON: what the function returned")
    assert "when" in message


def test_a_fault_in_the_users_code_shows_only_the_users_frames(project):
    project.fan_out("crash")
    ended = project.call(*RUN, "--input-json", "[0]")
    assert (ended.status, ended.out) == (1, "")
    assert frames(ended.err) == [("steps.py", "crash"), ("steps.py", "_divide")]
    assert "\nerror: main/item[0]: ZeroDivisionError: division by zero\n" in ended.err


def test_a_fault_that_surfaces_through_the_context_shows_only_the_users_frames(project):
    project.function("square")
    ended = project.call(*RUN, "not a number")
    assert ended.status == 1
    assert {file for file, _ in frames(ended.err)} == {"steps.py"}


def test_a_fault_in_the_deps_factory_shows_only_the_users_frames(project):
    project.function("echo")
    ended = project.call(*RUN, "--deps", "steps:broken_deps")
    assert (ended.status, frames(ended.err)) == (2, [("steps.py", "broken_deps")])
    assert ended.err.endswith("ConnectionError: the database is down\n")


@pytest.mark.parametrize("store", ["steps.py", "other.db"])
def test_a_store_that_is_not_ours_is_left_as_it_was(project, store):
    project.function("echo")
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE customers (name)")
    before = Path(store).read_bytes()
    for command in (RUN, ["sessions"]):
        assert store in the_message(project.call(*command, "--store", store), 2)
    assert Path(store).read_bytes() == before


@pytest.mark.slow
def test_a_read_only_store_can_be_read_and_refuses_a_run(project):
    project.function("echo")
    project.call(*RUN, "first", "--session", "s")
    os.chmod(STORE, 0o444)
    wrapper = [sys.executable, "-c", WITHOUT_PRIVILEGE]
    log = project.run("log", "s", before=wrapper)
    if log.status == 77:
        pytest.skip("root cannot give up its right to write here")
    assert (log.status, len(log.out.splitlines())) == (0, 4)
    message = the_message(project.run(*RUN, "second", before=wrapper), 2)
    assert STORE in message
    assert "read-only" in message
    assert project.notes() == ["first"]


@pytest.mark.slow
def test_a_full_store_interrupts_the_run_which_resumes_once_there_is_room(project):
    project.fan_out("bulky", "max_concurrency: 1")
    wrapper = [sys.executable, "-c", WITH_SMALL_FILES]
    full = project.run(*RUN, "--input-json", json.dumps(list(range(40))), "--session", "s", before=wrapper)
    assert STORE in the_message(full, 1)
    assert project.statuses() == {"s": "interrupted"}
    kept, begun = len(project.events("s", "step_finished")), len(project.notes())
    assert 0 < kept <= begun <= kept + 1 < 40

    assert project.call(*full.hint).json == [20_000] * 40
    assert project.notes()[begun:] == [str(n) for n in range(kept, 40)]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_result_that_cannot_be_written_fails_and_stays_in_the_log(project):
    project.function("echo")
    with open("/dev/full", "w") as full:
        ended = project.run(*RUN, "precious", "--session", "s", stdout=full)
    assert ended.status == 1
    assert re.fullmatch(r"completed after .*; session s\nerror: .*No space left on device\n", ended.err)
    assert project.call("resume", "t.yaml", "--session", "s").out == "precious\n"
