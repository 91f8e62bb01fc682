"""The package's version and entry point, and the values that reach users: how they print, and how one is changed."""

import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from rich.pretty import pretty_repr
from support import WAIT, completed, events, finish, topology

import tellask
from tellask import LLM, Function, Message, NotJSON, Refused, Request, Text, tool
from tellask.testing import ScriptedModel, call


@tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay."""
    return "paid"


def look() -> str:
    """Look."""
    return "nothing"


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=60)


def test_the_version_is_the_installed_one_and_no_other_name_is_made_up():
    assert tellask.__version__ == metadata.version("tellask")
    assert not hasattr(tellask, "version")


@pytest.mark.slow
def test_the_package_runs_as_the_command(tmp_path):
    assert python("-m", "tellask", "--version", cwd=tmp_path).stdout == f"tellask {tellask.__version__}\n"
    wrong = python("-m", "tellask", "run", cwd=tmp_path)
    assert wrong.returncode == 2
    assert wrong.stderr.startswith("Usage: tellask run")


@pytest.mark.parametrize("show", [repr, lambda value: pretty_repr(value, max_width=10_000)], ids=["repr", "rich"])
def test_what_reaches_users_prints_its_values(system, show):
    model = ScriptedModel({"main": [call("pay", amount=5)]})
    agents = topology(main=LLM(tools=[pay], params={"seed": 7}))
    run = system.start(agents, "Pay", session="s", state={"owed": [5]}, models={"default": model})
    assert isinstance(run.accepted().get(WAIT), tellask.Opened)
    result = run.result().get(WAIT)
    assert show(result) == "Result(session='s', status='waiting', output=None)"
    assert show(result.waiting[0]).endswith("branch='main/pay#1', agent='main', tool='pay', args={'amount': 5})")
    assert "params={'seed': 7}" in show(model.requests[0])
    assert "Change(key='owed', op='set', value=[5])" in show(events(system, "s")[0])
    assert "Raw" not in show([events(system, "s"), model.requests])


def test_a_steps_exception_is_read_from_its_event_as_plain_values(system):
    def fail():
        raise KeyError("k")

    finish(system, topology(main=Function(run=lambda ctx, input: ctx.step(fail).get())), session="s")
    [raised] = [event.raised for event in events(system, "s") if event.kind == "step_finished"]
    assert (raised.args, raised.attributes) == (["k"], {})


def test_a_hook_replaces_the_parts_of_a_request():
    def before_model(site, request):
        return request.replace(
            instruction=request.instruction + " Be kind.",
            messages=[Message("user", [Text("First")]), *request.messages],
            tools=[tool for tool in request.tools if tool.name != "pay"],
            params=request.params | {"temperature": 0},
        )

    model = ScriptedModel({"main": "Done."})
    with tellask.System("memory", {"default": model}, hooks=[SimpleNamespace(before_model=before_model)]) as system:
        agent = LLM(instruction="Help.", tools=[pay, look], params={"seed": 7})
        assert completed(finish(system, topology(main=agent), "Second")) == "Done."
    [sent] = model.requests
    assert sent.instruction == "Help. Be kind."
    assert sent.messages == (Message("user", (Text("First"),)), Message("user", (Text("Second"),)))
    [definition] = sent.tools
    assert isinstance(definition, tellask.ToolDefinition)
    assert (definition.name, definition.description, definition.parameters["type"]) == ("look", "Look.", "object")
    assert sent.params == {"seed": 7, "temperature": 0}
    assert sent.replace() == sent
    emptied = sent.replace(instruction="", tools=[], params={})
    assert (emptied.instruction, emptied.tools, emptied.params, emptied.messages) == ("", (), {}, sent.messages)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("instruction", 1, Refused),
        ("messages", "Hello", Refused),
        ("messages", [{"role": "user", "content": []}], Refused),
        ("messages", [Message("user", "Hello")], Refused),
        ("messages", [Message("system", (Text("Hello"),))], Refused),
        ("tools", [look], Refused),
        ("params", ["seed"], Refused),
        ("params", {"stop": {"a"}}, NotJSON),
    ],
)
def test_a_wrong_part_of_a_request_is_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"`{name}`"):
        Request(agent="main", branch="main", instruction="", messages=()).replace(**{name: value})
