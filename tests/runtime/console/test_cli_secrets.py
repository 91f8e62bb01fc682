"""`--secret`, on the commands that run agents and on a server."""

from itertools import takewhile
from pathlib import Path

import pytest
from cli_support import STORE, project  # noqa: F401
from support.leaky import MASK, STRING, shows, sqlite_bytes
from support.provider import Answer, Provider
from support.servers import Server, sse

from tellask.cli import main

SECRET = ("--secret", "SHOP_PIN")
STEPS = """
import os

async def echo(ctx, input):
    await ctx.set("pin", os.environ["SHOP_PIN"])
    return [input, (await ctx.receive()).data]

def broken():
    raise ValueError(os.environ["SHOP_PIN"])
"""


@pytest.fixture
def shop(project, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SHOP_PIN", STRING)
    Path("pin_steps.py").write_text(STEPS)
    project.write("agents: {main: {kind: function, run: 'pin_steps:echo'}}")
    return project


def test_each_command_that_runs_agents_takes_the_option():
    taking = {name for name, command in main.commands.items() if "secret" in {each.name for each in command.params}}
    assert taking == {"run", "resume", "eval", "chat", "tell", "ask", "simulate", "replay", "serve"}


def test_a_run_is_masked_and_its_hint_keeps_the_option(shop):
    waiting = shop.call("run", "t.yaml", STRING, "--session", "s", *SECRET)
    hint = waiting.hint
    assert hint[hint.index("--secret") + 1] == "SHOP_PIN"
    done = shop.call("resume", "t.yaml", "--session", "s", "--send", STRING, *SECRET)
    assert done.json == [MASK, MASK]
    assert shop.call("replay", "t.yaml", "--session", "s", *SECRET).status == 0
    assert shop.call("simulate", "t.yaml", "--session", "s", "--seeds", 2, *SECRET).status == 0
    page = shop.call("show", "s", "-o", "-")
    assert MASK in page.out
    assert not shows([waiting, done, page, Path(STORE).read_bytes()])


def test_the_commands_own_errors_are_masked(shop):
    refused = shop.call("run", "t.yaml", "--deps", "pin_steps:broken", *SECRET)
    assert f"ValueError: {MASK}" in refused.err
    assert not shows(refused)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("NO_SUCH_PIN", STRING, "$NO_SUCH_PIN is not set"),
        ("SHOP_PIN", "", "$SHOP_PIN is empty"),
        ("SHOP_PIN", "Zq7vXk", "$SHOP_PIN has fewer than 8 characters"),
        (STRING, STRING, "takes the name of an environment variable"),
    ],
)
def test_a_variable_that_holds_no_secret_is_an_error(shop, monkeypatch, name, value, cause):
    monkeypatch.setenv("SHOP_PIN", value)
    refused = shop.call("run", "t.yaml", "--secret", name)
    assert (refused.status, cause in refused.err, shows(refused), Path(STORE).exists()) == (2, True, False, False)


@pytest.mark.slow
def test_no_stream_of_a_server_holds_a_secret_that_a_provider_splits_across_tokens(shop):
    text = f"The pin is {STRING}, and that is all."
    with Provider(lambda request: Answer(text)) as provider:
        shop.write(
            f"models: {{default: {{provider: openai, name: mock, base_url: '{provider.url}'}}}}\n"
            "agents: {main: {kind: llm}}"
        )
        with Server("t.yaml", "--a2a", *SECRET, cwd=".") as server:
            message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": STRING}]}
            a2a = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
            chat = {"model": "t", "stream": True, "messages": [{"role": "user", "content": STRING}]}
            said = [
                {"id": str(n), "role": role, "content": STRING} for n, role in enumerate(["user", "assistant", "user"])
            ]
            ag_ui = {"threadId": "t", "runId": "r", "messages": said, "tools": [], "context": [], "state": {}}
            run = server.http.post("/runs?tokens=true", json={"session": "s", "input": STRING})
            answers = [
                run,
                server.http.post("/", json=a2a, headers={"A2A-Version": "1.0"}),
                server.http.post("/v1/chat/completions", json=chat),
                server.http.post("/ag-ui", json=ag_ui),
                server.http.post("/ag-ui", json=ag_ui),  # A repeat gets a snapshot, with the client's own message.
                server.http.get("/sessions/s/stream?tokens=true&until=stopped"),
                server.http.get("/sessions/s/events"),
            ]
            with server.http.stream("GET", "/sessions/s/timeline/stream") as timeline:
                page = list(takewhile(lambda line: '"run_finished"' not in line, timeline.iter_lines()))
            stored = sqlite_bytes(STORE)
    assert "".join(e["text"] for _, e in sse(run) if e.get("kind") == "token") == text.replace(STRING, MASK)
    assert [MASK in answer.text for answer in answers] == [True] * len(answers)
    assert MASK in str(page)
    assert not shows([[answer.text for answer in answers], page, stored, server.log])
