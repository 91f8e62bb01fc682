"""An llm agent's tools: how they are called, and what the model is told."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from support import WAIT, Gate, check_conversation, check_log, completed, events, finish, forever, topology

import tellask
from tellask import LLM
from tellask.testing import ScriptedModel, call


def use(system, tools, *calls, **options):
    """The results that the model gets for one turn of calls, and the events that hold them, in call order."""
    model = ScriptedModel({"main": [calls, "Done."]})
    result = finish(system, topology(main=LLM(tools=tools)), "Go.", model=model, **options)
    assert completed(result) == "Done."
    check_conversation(model.requests[-1].messages)
    check_log(events(system, result.session))
    returned = sorted(events(system, result.session, "tool_returned"), key=lambda event: event.index)
    return model.requests[-1].messages[-1].content, returned


@dataclass
class Point:
    x: int
    y: int


def move(point: Point, by: int = 1) -> Point:
    """Move a point.

    Args:
        by: How far.
    """
    return Point(point.x + by, point.y + by)


def test_the_model_sees_the_instruction_the_prompt_and_each_tools_signature(system):
    model = ScriptedModel({"main": "Fine."})
    agent = LLM(instruction="Work on {{ task.name }}.", prompt="Move {{ input.at }}.", tools=[move])
    completed(finish(system, topology(main=agent), {"name": "{{ x }}", "at": [1, 2]}, model=model))
    [request] = model.requests
    assert (request.agent, request.branch, request.instruction) == ("main", "main", "Work on {{ x }}.")
    assert [(message.role, message.text) for message in request.messages] == [("user", "Move [1, 2].")]
    [tool] = request.tools
    assert (tool.name, tool.description, tool.parameters["required"]) == ("move", "Move a point.", ["point"])
    assert tool.parameters["properties"]["by"] == {"type": "integer", "description": "How far.", "default": 1}


@pytest.mark.parametrize(
    ("input", "prompt"), [("Hi", "Hi"), ({"a": 1}, '{"a":1}'), (None, "(no input)"), (" ", "(no input)")]
)
def test_with_no_prompt_the_input_is_the_prompt(system, input, prompt):
    model = ScriptedModel(lambda request: request.messages[0].text)
    assert completed(finish(system, topology(main=LLM()), input, model=model)) == prompt


def test_arguments_are_decoded_by_their_annotations_and_the_result_goes_back_as_json(system):
    results, _ = use(system, [move], call("move", point={"x": 1, "y": 2}), call("move", point={"x": 0, "y": 0}, by="5"))
    assert [(result.text, result.is_error) for result in results] == [
        ('{"x":2,"y":3}', False),
        ('{"x":5,"y":5}', False),
    ]


def test_an_async_tool_runs_on_the_loop_and_a_plain_one_off_it(system):
    def plain() -> bool:
        """Say where this runs."""
        return threading.current_thread().name == "tellask-loop"

    async def on_loop() -> bool:
        """Say where this runs."""
        return plain()

    results, _ = use(system, [plain, on_loop], call("plain"), call("on_loop"))
    assert [result.text for result in results] == ["false", "true"]


def test_a_tool_that_takes_ctx_gets_its_own_branch_the_deps_and_the_state(system):
    def note(ctx, key: str) -> list:
        """Take a note."""
        ctx.set(key, ctx.state["base"] + 1).get()
        return [ctx.branch, ctx.deps, ctx.task, sorted(ctx.state)]

    options = {"deps": "pool", "state": {"base": 1}, "session": "s"}
    results, _ = use(system, [note], call("note", key="a"), call("note", key="b"), **options)
    assert [result.text for result in results] == [
        '["main/note#1","pool","Go.",["a","base"]]',
        '["main/note#2","pool","Go.",["b","base"]]',
    ]
    assert system.status("s").get(WAIT).state == {"base": 1, "a": 2, "b": 2}


@pytest.mark.parametrize("error", [KeyError("gone"), TimeoutError("gone"), SystemExit("gone")])
def test_a_tools_error_goes_to_the_model_its_traceback_to_the_log_and_its_writes_nowhere(system, error):
    def fail(ctx) -> None:
        """Fail."""
        ctx.set("half", "done").get()
        raise error

    [result], [returned] = use(system, [fail], call("fail"), session="s")
    assert (result.is_error, returned.status) == (True, "error")
    assert type(error).__name__ in result.text
    assert "Traceback" not in result.text
    assert "raise error" in returned.error.traceback
    assert system.status("s").get(WAIT).state == {}


def test_a_cancellation_that_is_a_tools_own_is_an_error_like_any_other(system):
    async def fail() -> None:
        """Fail."""
        raise asyncio.CancelledError

    [result], [returned] = use(system, [fail], call("fail"))
    assert (result.text, returned.status) == ("CancelledError", "error")


@pytest.mark.parametrize("name", ["mvoe", "a/b c", ""])
def test_a_call_to_an_unknown_tool_is_answered_with_the_known_ones(system, name):
    [result], [returned] = use(system, [move], call(name))
    assert (result.text, returned.status) == (f"There is no tool named {name!r}. The tools are: move.", "invalid")


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({}, "missing argument 'point'"),
        ({"piont": {"x": 1, "y": 2}}, "unknown argument 'piont'; did you mean 'point'?"),
        ({"point": {"x": "far", "y": 2}}, "Expected `int`, got `str` - at `$.point.x`"),
    ],
)
def test_wrong_arguments_are_explained_and_the_tool_does_not_run(system, arguments, fault):
    [result], [returned] = use(system, [move], call("move", **arguments), session="s")
    assert result.text.startswith(f"The tool did not run: wrong arguments for move: {fault}")
    assert (result.is_error, returned.status, events(system, "s", "tool_called")) == (True, "invalid", [])


@pytest.mark.parametrize("value", [object(), {1, 2}, b"bytes", float("nan"), "\ud800"], ids=type)
def test_a_result_that_is_not_json_is_an_error(system, value):
    def odd() -> object:
        """Return something odd."""
        return value

    [result], [returned] = use(system, [odd], call("odd"))
    assert result.text.startswith("NotJSON: what the tool returned is not JSON: ")
    assert (result.is_error, returned.status, returned.error.traceback) == (True, "error", None)


def test_a_tool_that_times_out_has_an_unknown_outcome_whether_it_is_plain_or_async(system):
    gate = Gate()

    @tellask.tool(timeout=0.01)
    def stuck() -> None:
        """Block."""
        gate.block()

    @tellask.tool(timeout=0.01, name="idle")
    async def wait() -> None:
        """Wait."""
        await forever()

    results, returned = use(system, [stuck, wait], call("stuck"), call("idle"))
    gate.open()
    told = "The call timed out. Its outcome is unknown: it may or may not have taken effect."
    assert [result.text for result in results] == [told, told]
    assert [(event.status, event.error.type) for event in returned] == [("unknown", "TimeoutError")] * 2


def test_a_turns_calls_run_at_once_up_to_max_concurrency_and_are_answered_in_call_order(system):
    gates = [Gate() for _ in range(4)]

    async def hold(n: int) -> int:
        """Wait for a gate."""
        await gates[n].wait()
        return n

    model = ScriptedModel({"main": [[call("hold", n=n) for n in range(4)], lambda request: request.messages[-1].text]})
    run = system.start(topology(main=LLM(tools=[hold], max_concurrency=2)), models={"default": model})
    gates[0].reached()
    for n in (1, 2, 3):
        gates[n].reached()
        assert len(events(system, run.session, "tool_called")) == n + 1
        gates[n].open()
    gates[0].open()
    assert completed(run.result().get(WAIT)) == "0\n1\n2\n3"


def test_a_model_that_never_stops_calling_fails_at_max_turns_and_its_last_calls_do_not_run(system):
    model = ScriptedModel({"main": call("move", point={"x": 0, "y": 0})})
    result = finish(system, topology(main=LLM(tools=[move], max_turns=3)), model=model)
    assert str(result.error) == "main: MaxTurns: it had no answer after max_turns: 3"
    assert (len(model.requests), len(events(system, result.session, "tool_called"))) == (3, 2)


def test_an_answer_on_the_last_allowed_turn_counts(system):
    model = ScriptedModel({"main": [call("move", point={"x": 0, "y": 0}), "Moved."]})
    assert completed(finish(system, topology(main=LLM(tools=[move], max_turns=2)), model=model)) == "Moved."
