"""Specs built in Python get the checks that files get, and end up frozen."""

import functools
import math

import pytest

from tellask import (
    LLM,
    Function,
    Limits,
    Loop,
    Map,
    ModelSpec,
    Parallel,
    Retry,
    Route,
    Router,
    Sequence,
    StateKey,
    Topology,
    TopologyError,
)
from tellask.topology.values import decode, encode


def work(ctx, input):
    return input


LEAF = Function(run=work)


def test_the_root_is_the_only_agent_that_none_runs_or_else_main():
    assert Topology(agents={"main": LEAF, "top": Map(agent="main")}).root == "top"
    assert Topology(agents={"spare": LEAF, "main": LEAF}).root == "main"
    assert Topology(root="spare", agents={"spare": LEAF, "main": LEAF}).root == "spare"


def test_the_constructor_reports_every_mistake_at_once():
    with pytest.raises(TopologyError) as caught:
        Topology(
            agents={
                "main": Sequence(steps="ab"),
                "a": LLM(max_turns=True, params={"top_p": math.nan}, retry=Limits(), output={"type": "object"}),
                "b": Function(run=lambda input: input, timeout=-1),
                "c": work,
                "d": LLM,
                5: LEAF,
            },
            state={"seen": StateKey(default={1})},
        )
    assert str(caught.value).splitlines() == [
        "agents: expected text, not 5; put it in quotes",
        "agents.main.steps: expected a list, not the text 'ab'; write ['ab']",
        "agents.a.retry: expected a mapping of attempts, backoff, max_backoff and jitter, not a value of type Limits",
        "agents.a.params.top_p: it is not JSON: JSON has no nan",
        "agents.a.output: expected a type or module:name, not a mapping",
        "agents.a.max_turns: expected a whole number, not true",
        "agents.b.timeout: must be above 0, not -1",
        "agents.b.run: <lambda>(input) cannot be called with (ctx, input)",
        "agents.c: expected an agent, with a 'kind', not a value of type function",
        "agents.d: expected an agent, with a 'kind', not the class LLM",
        "state.seen.default: it is not JSON: a set has no order; use sorted(...)",
    ]


def test_a_value_that_contains_itself_is_a_mistake():
    loop = []
    loop.append(loop)
    with pytest.raises(TopologyError, match="contains itself"):
        Topology(agents={"a": LEAF}, state={"x": StateKey(default=loop)})


def test_nothing_is_shared_with_the_caller_and_nothing_can_be_changed():
    steps, params = ["a"], {"format": {"stop": ["x"]}}
    agents = {"main": Sequence(steps=steps), "a": LLM(params=params)}
    topology = Topology(agents=agents, state={"k": StateKey(default=params)})
    steps.append("b")
    params["format"]["stop"].append("y")
    agents.clear()

    assert topology.agents["main"].steps == ("a",)
    assert decode(encode(topology.agents["a"].params)) == {"format": {"stop": ["x"]}}
    assert decode(encode(topology.state["k"].default)) == {"format": {"stop": ["x"]}}
    for mapping in (topology.agents, topology.models, topology.tools, topology.agents["a"].params["format"]):
        with pytest.raises(TypeError):
            mapping["x"] = 1
    with pytest.raises(AttributeError):
        topology.root = "a"


def test_replace_checks_its_changes_and_keeps_the_rest():
    topology = Topology(name="t", agents={"a": LLM(retry=Retry(attempts=2), params={"stop": ["x"]}, output=int)})
    changed = topology.replace(limits=Limits(max_tokens=5))
    assert (changed.name, changed.agents, changed.limits.max_tokens) == ("t", topology.agents, 5)
    assert topology.limits == Limits()
    with pytest.raises(TopologyError, match=r"limits\.max_tokens: must be at least 1, not 0"):
        topology.replace(limits=Limits(max_tokens=0))


def test_a_model_must_be_declared_unless_it_is_the_default_or_none_is():
    models = {"fast": ModelSpec(provider="ollama", name="small")}
    assert Topology(agents={"a": LLM(model="later")}).agents["a"].model == "later"
    assert Topology(agents={"a": LLM()}, models=models).agents["a"].model == "default"
    with pytest.raises(TopologyError, match="there is no model 'fsat' under 'models'; did you mean 'fast'"):
        Topology(agents={"a": LLM(model="fsat")}, models=models)


def test_round_is_available_at_any_depth_inside_a_loop():
    topology = Topology(
        agents={
            "again": Loop(body="both", until="round > 2 or output.done", result="output"),
            "both": Parallel(branches=["pick"]),
            "pick": Router(routes=[Route(when="round > 1", to="ask")]),
            "ask": LLM(prompt="{{ round }} {{ task }} {{ state }}", result="[output, round]"),
        }
    )
    assert topology.root == "again"


def test_only_a_usable_annotation_gives_an_input_a_shape():
    def typed(extra, ctx: "Unknown", input: "list[int]"): ...  # noqa: F821
    def unknown(ctx, input: "Unknown"): ...  # noqa: F821
    def opaque(ctx, input: Topology): ...

    runs = {"main": functools.partial(typed, 1), "unknown": unknown, "opaque": opaque, "bare": work}
    topology = Topology(agents={name: Function(run=run) for name, run in runs.items()})
    assert {name: repr(shape) for name, shape in topology.inputs.items()} == {"main": "Shape(list[int])"}


def test_a_long_chain_of_agents_needs_no_recursion():
    agents = {f"a{n}": Sequence(steps=[f"a{n + 1}", f"a{n + 1}"]) for n in range(1500)}
    assert Topology(agents={**agents, "a1500": LEAF}).root == "a0"


def test_a_low_max_backoff_may_cut_the_default_backoff_short():
    retry = Retry(max_backoff=0.1)
    assert Topology(agents={"a": LLM(retry=retry)}).agents["a"].retry == retry
