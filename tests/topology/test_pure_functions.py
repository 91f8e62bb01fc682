"""Python functions in place of templates and expressions."""

import copy
import itertools
import json
import re
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, TypedDict

import pytest
from support import WAIT, completed, events, finish, topology
from support.cold import Cold
from support.entities import Handler, entities

import tellask
from tellask import LLM, Edge, Function, Graph, Loop, Map, Route, Router, Sequence, StateKey, TopologyError
from tellask.testing import Divergence, ScriptedModel, call, replay, simulate
from tellask.topology.export.drawing import dot, mermaid


def echo(ctx, input):
    return input


def is_large(output):
    return output > 3


async def listen(ctx, input):
    return (await ctx.receive()).data


def prompted(system, agents, input=None, **options):
    result = finish(system, agents, input, model=ScriptedModel({"a": "ok"}), **options)
    completed(result)
    return [(each.instruction, each.content[0].text) for each in events(system, result.session, "prompted")]


def everything():
    return topology(
        main=Sequence(steps=["each", "route"], result=lambda output, state: [output, state["all"]]),
        each=Map(agent="grow", over=lambda input: range(input)),
        grow=Loop(body="add", until=is_large, save_as="all"),
        add=Function(run=lambda ctx, n: n + 2),
        route=Router(routes=[Route(when=lambda input: not input, to="no"), Route(when=lambda: True, to="graph")]),
        graph=Graph(
            edges=[
                Edge(source="first", to="yes", when=lambda output, state: output == state["all"]),
                Edge(source="first", to="no", when=lambda task: re.match("x", str(task))),
            ]
        ),
        first=echo,
        yes=echo,
        no=echo,
        state={"all": StateKey(reduce="append")},
    )


def test_each_expression_may_be_a_function_and_the_run_replays(system):
    result = finish(system, everything(), 3)
    assert completed(result) == [{"yes": [4, 5, 4]}, [4, 5, 4]]
    replay(everything(), events(system, result.session))


def test_a_prompt_and_an_instruction_get_what_their_parameters_name(system):
    def prompt(task, *, round, greeting, end="!"):
        return f"{greeting} {json.dumps(task)} {round}{end}"

    agents = topology(
        main=Loop(body="a", max_rounds=2),
        a=LLM(prompt=partial(prompt, greeting="Hi"), instruction=lambda state: f"{{{{ {state['n']} }}}}"),
    )
    assert prompted(system, agents, {"a": [1]}, state={"n": 7}) == [
        ("{{ 7 }}", 'Hi {"a": [1]} 1!'),
        ("{{ 7 }}", 'Hi {"a": [1]} 2!'),
    ]


@dataclass
class Ticket:
    due: date


class Dated(TypedDict):
    due: date


def test_an_annotation_that_asks_for_more_than_json_gets_it(system):
    def prompt(input: Ticket, task: Dated, state: Ticket):
        return f"{input.due.year} {task['due'].month} {state.due.day}"

    agents, value = topology(a=LLM(prompt=prompt)), {"due": "2030-01-31"}
    assert prompted(system, agents, value, state=value) == [("", "2030 1 31")]
    error = finish(system, agents, {}, model=ScriptedModel({})).error
    assert "'input' does not fit its annotation in prompt(input, task, state)" in error.message


def test_a_function_cannot_change_what_others_read(system):
    def changes(task: dict[str, Any]):
        task["rows"][0]["n"] = 2

    def changes_a_copy(task, state):
        own = copy.deepcopy([task, state["all"]])
        own[0]["rows"].append(1)
        own[1].append(2)
        return [own, task, state["all"]]

    task, state = {"rows": [{"n": 1}]}, {"all": StateKey(reduce="append")}
    error = finish(system, topology(main=Function(run=echo, result=changes)), task).error
    assert (error.type, "read-only" in error.message, "in changes" in error.traceback) == ("TypeError", True, True)
    result = finish(system, topology(main=Function(run=echo, result=changes_a_copy), state=state), task)
    assert completed(result) == [[{"rows": [{"n": 1}, 1]}, [2]], task, []]


async def later(input):
    return False


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (LLM(prompt=lambda input: None), r"in `prompt`: lambda\(input\) must return text, not NoneType"),
        (Loop(body="b", until=lambda input: later(input)), "in `until`: .* returned a coroutine"),
        (Map(agent="b", over=lambda: 7), r"a map needs a list, but `over: lambda\(\)` gave 7"),
        (Function(run=echo, result=lambda: object()), "the value of `result` is not JSON"),
    ],
)
def test_a_wrong_result_names_the_key(system, spec, message):
    assert re.search(message, finish(system, topology(a=spec, b=echo), model=ScriptedModel({})).error.message)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (LLM(prompt=lambda ticket: ""), "a.prompt: unknown parameter 'ticket'; .* there are input, task and state"),
        (LLM(prompt=lambda output: ""), "'output' is available only in 'until'"),
        (LLM(prompt=lambda round: ""), "'round' is available only in an agent that is inside a loop"),
        (LLM(prompt=lambda **all: ""), "'all' is variadic keyword"),
        (Loop(body="b", until=later), "a.until: later must be a plain Python function"),
        (tellask.Entity(agent="b", key=lambda output: 1), "a.key: unknown name 'output'"),
    ],
)
def test_loading_checks_a_function_as_it_does_a_template(spec, message):
    with pytest.raises(TopologyError, match=message):
        topology(a=spec, b=echo)


def test_a_mapping_takes_functions_and_a_copy_keeps_them(system):
    @dataclass
    class Plus:
        amounts: list

        def __call__(self, output):
            return output + sum(self.amounts)

    agents = tellask.load({"agents": {"a": {"kind": "function", "run": echo, "result": Plus([2])}}}).replace(name="b")
    assert agents.agents["a"] == Function(run=echo, result=Plus([2]))
    assert completed(finish(system, agents, 1)) == 3


def test_a_drawing_names_each_function_and_what_it_reads():
    for drawing in (mermaid(everything()), dot(everything())):
        assert "until is_large(output)" in drawing
        assert "when lambda(output, state)" in drawing


def test_a_resumed_run_takes_the_same_way():
    session = Cold(Loop(body="a", until=is_large, result=lambda output: -output), a=listen)
    assert [session.start().status, session.send(1, "a").status] == ["waiting"] * 2
    assert completed(session.send(5, "a")) == -5


def test_the_simulator_finds_a_function_that_is_not_pure():
    simulate(everything(), 3, seeds=3)
    calls = itertools.count()
    with pytest.raises(Divergence):
        simulate(topology(main=Sequence(steps=["a"], result=lambda: next(calls)), a=echo), seeds=3)


def test_a_model_reaches_only_the_entity_that_the_function_names(system):
    account = Handler(lambda ctx, message: ctx.key, key=lambda input: input["user"])
    agents = entities(root="a", a=LLM(asks=["account"]), account=account)
    turns = [call("ask_account", message={"user": "eve"}, key="eve"), call("ask_account", message={"user": "eve"}), "."]
    run = system.start(agents, {"user": "ada"}, models={"default": ScriptedModel({"a": turns})})
    completed(run.result().get(WAIT))
    assert [event.output for event in events(system, run.session, "entity_answered")] == ["ada"]
    with pytest.raises(TopologyError, match="the key of 'account' reads 'input', which the model would write"):
        entities(root="a", a=LLM(calls=["account"]), account=account)
