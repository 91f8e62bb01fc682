"""Which model an llm agent gets, and what becomes of a model that misbehaves."""

import asyncio

import msgspec
import pytest
from support import WAIT, completed, events, finish, topology
from support.provider import Provider

import tellask
from tellask import LLM, ModelSpec, Reply, Text, Usage
from tellask.testing import ScriptedModel, simulate

AGENT = topology(main=LLM())


class Custom:
    def __init__(self, reply, *reports):
        self.reply, self.reports, self.asked = reply, reports, 0

    async def respond(self, request, report):
        self.asked += 1
        for progress in self.reports:
            report(progress)
        if isinstance(self.reply, BaseException):
            raise self.reply
        return self.reply


def test_an_agents_params_lie_over_its_models_key_by_key(system):
    model = ScriptedModel(lambda request: "Fine.")
    spec = ModelSpec(provider="openai", name="any", params={"temperature": 1, "seed": 7, "extra": {"a": 1}})
    pair = topology(
        main=tellask.Sequence(steps=["own", "plain"]),
        own=LLM(params={"temperature": 0, "seed": None, "extra": {"b": 2}}),
        plain=LLM(),
        models={"default": spec},
    )
    completed(finish(system, pair, model=model))
    assert [request.params for request in model.requests] == [
        {"temperature": 0, "seed": None, "extra": {"b": 2}},
        {"temperature": 1, "seed": 7, "extra": {"a": 1}},
    ]


def test_a_runs_models_win_over_the_systems_which_win_over_the_topologys():
    def saying(text):
        return ScriptedModel(lambda request: text)

    with (
        Provider("topology") as provider,
        tellask.System("memory", {"b": saying("system"), "c": saying("-")}) as system,
    ):
        agents = {name: LLM(model=name) for name in "abc"}
        trio = topology(
            main=tellask.Parallel(branches=list(agents)), **agents, models=dict.fromkeys(agents, provider.spec())
        )
        result = system.start(trio, models={"c": saying("run")}).result().get(WAIT)
    assert completed(result) == {"a": "topology", "b": "system", "c": "run"}


@pytest.mark.parametrize(
    ("given", "used"),
    [
        *((typo, "default") for typo in ("defualt", "Default", "defalt", "defaults", "dafault", "edfault")),
        ("fast-model", "fast_model"),
        ("fastmodel", "fast_model"),
        ("modle1", "model1"),
    ],
)
def test_a_typo_in_a_systems_models_is_refused_before_the_declared_provider_is_called(given, used):
    with Provider("Real.") as provider, tellask.System("memory", {given: ScriptedModel({"main": "Fake."})}) as system:
        agent = topology(main=LLM(model=used), models={used: provider.spec()})
        with pytest.raises(tellask.Refused, match=f"replaces the model '{given}'.*did you mean '{used}'"):
            system.start(agent)
        assert provider.requests == []
        assert completed(system.start(agent, models=agent.models).result().get(WAIT)) == "Real."


@pytest.mark.parametrize(
    "pair",
    [
        *("model1 model2", "model_a model_b", "modelA modelB", "gpt4 gpt4o", "v1.1 v11", "default2 default"),
        *("fast last", "xlarge large", "larger large", "rewriter writer", "reviewer review", "模型一 模型二"),
    ],
)
def test_a_systems_model_for_another_topology_may_have_a_similar_name(pair):
    given, used = pair.split()
    with Provider("Real.") as provider, tellask.System("memory", {given: ScriptedModel({})}) as system:
        assert completed(finish(system, topology(main=LLM(model=used), models={used: provider.spec()}))) == "Real."


def test_a_simulation_has_one_topology_so_it_refuses_any_unknown_model():
    with Provider("Real.") as provider, pytest.raises(tellask.Refused, match="no model 'mine' to replace"):
        simulate(topology(main=LLM(), models={"default": provider.spec()}), models={"mine": ScriptedModel({})})


def test_a_models_name_is_text():
    with pytest.raises(tellask.Refused, match="a model's name is text"):
        tellask.System("memory", {None: ScriptedModel({})})


def test_a_name_replaces_the_model_and_keeps_its_address_and_params_but_not_its_price(system):
    with Provider("Fine.") as provider:
        spec = provider.spec(params={"seed": 7}, price=tellask.Price(input=1))
        result = finish(system, topology(main=LLM(), models={"default": spec}), model="openai/other")
    assert (provider.requests[0].body["model"], provider.requests[0].body["seed"]) == ("other", 7)
    assert result.usage == Usage(10, 5, 0)
    assert [event.model for event in events(system, result.session, "model_called")] == ["openai/other"]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (None, "the agent 'main' needs the model 'default'"),
        ({"defualt": Custom(None)}, "the topology has no model 'defualt' to replace; it has default"),
        ({"default": "gpt"}, "'gpt' does not name a model"),
        ({"default": print}, "has no `respond` method"),
        ({"default": Custom}, "the model 'default' is the class Custom; give an instance of it"),
    ],
)
def test_a_model_that_is_missing_or_is_none_is_refused_at_the_start(system, models, message):
    with pytest.raises(tellask.Refused, match=message):
        system.start(AGENT, models=models)


@pytest.mark.parametrize("limit", [{"max_concurrency": 0}, {"rpm": -1}, {"max_retries": "3"}], ids=str)
def test_a_replacing_spec_is_checked_as_a_declared_one_is(system, limit):
    with Provider("Fine.") as provider, pytest.raises(tellask.TopologyError, match=f"models.default.{min(limit)}: "):
        system.start(AGENT, models={"default": provider.spec(**limit)})


def test_a_replacing_spec_is_read_and_copied_as_a_declared_one_is():
    params = {"seed": 7}
    with Provider("Fine.") as provider:
        spec = provider.spec("OpenAI", price={"input": 100_000}, params=params)
        with tellask.System("memory", {"default": spec}) as system:
            params["seed"] = 8
            result = finish(system, AGENT)
    assert (completed(result), result.usage.cost, provider.requests[0].body["seed"]) == ("Fine.", 1, 7)


def test_a_cost_limit_needs_a_price(system):
    limited = topology(main=LLM(), limits=tellask.Limits(max_cost=1))
    with Provider("Fine.") as provider, pytest.raises(tellask.Refused, match="has no `price`"):
        system.start(limited, models={"default": provider.spec()})


def limited_pair(**models):
    return topology(main=tellask.Sequence(steps=["a", "a"]), a=LLM(), limits=tellask.Limits(max_cost=1), models=models)


def test_a_cost_limit_pauses_at_the_first_reply_that_it_cannot_count_and_goes_on_with_a_price(system):
    model = Custom(Reply((Text("Hi"),), usage=Usage(10_000_000, 0)))
    result = finish(system, limited_pair(), session="s", model=model)
    assert (result.status, result.error.type, model.asked) == ("paused", "Unpriced", 1)
    assert "the model of 'a' (Custom) has no `price`" in result.error.message
    with Provider("unused") as provider:
        free = limited_pair(default=provider.spec(price=tellask.Price()))
        assert completed(system.resume(free, "s", models={"default": model}).result().get(WAIT)) == "Hi"
    assert model.asked == 2


@pytest.mark.parametrize(
    ("model", "error"),
    [
        (Custom(Reply((Text("Hi"),), usage=Usage(5, 5, 0.1))), None),
        (Custom(Reply((Text("Hi"),), usage=Usage(5, 5, 2))), "LimitReached"),
        (ScriptedModel({"a": "Hi"}), None),
    ],
)
def test_a_cost_limit_needs_no_price_of_a_model_that_reports_its_cost_or_is_scripted(system, model, error):
    result = finish(system, limited_pair(), model=model)
    assert (result.error and result.error.type) == error


def test_a_hooks_reply_needs_no_price():
    class Cache:
        def before_model(self, site, request):
            return Reply((Text("Kept"),), usage=Usage(5, 5))

    with tellask.System("memory", hooks=[Cache()]) as system:
        assert completed(finish(system, limited_pair(), model=Custom(None))) == "Kept"


@pytest.mark.parametrize(
    ("model", "usage"),
    [
        (Custom(Reply((Text("Hi"),), usage=Usage(3, 2, 0.5)), Usage(3, 1)), Usage(3, 2, 0.5)),
        (Custom(Reply((Text("Hi"),)), Usage(3, 1), Usage(3, 2)), Usage(3, 2)),
        (Custom(Reply((Text("Hi"),), usage=Usage(cost=0.5))), Usage(0, 0, 0.5)),
        (Custom(Reply([Text("H"), Text("i")]), None, ""), Usage()),
    ],
)
def test_a_custom_models_usage_is_its_replys_or_else_the_last_that_it_reported(system, model, usage):
    result = finish(system, AGENT, model=model)
    assert (completed(result), result.usage) == ("Hi", usage)


@pytest.mark.parametrize("error", [KeyError("choices"), asyncio.CancelledError(), SystemExit(1)], ids=type)
def test_a_custom_models_own_exception_fails_the_agent_at_once_with_its_traceback(system, error):
    model = Custom(error, Usage(3, 1))
    result = finish(system, AGENT, model=model)
    assert (result.error.type, result.usage, model.asked) == (type(error).__name__, Usage(3, 1), 1)
    assert "raise self.reply" in result.error.traceback
    assert [event.error.type for event in events(system, result.session, "model_failed")] == [type(error).__name__]


NONSENSE = {
    "nothing": Custom(None),
    "bare text": Custom("Hi"),
    "text for parts": Custom(Reply("Hi")),
    "a number for text": Custom(Reply((Text(5),))),
    "half a character": Custom(Reply((Text("\ud800"),))),
    "an object for arguments": Custom(Reply((tellask.ToolCall("f", {"a": 1}),))),
    "an unknown finish": Custom(Reply((), "tool_calls")),
    "opaque data that is not JSON": Custom(Reply((tellask.Opaque("x", msgspec.Raw(b"{")),))),
    "no count": Custom(Reply((), usage=Usage(None, None))),
    "a negative count": Custom(Reply((), usage=Usage(-5, 1))),
    "a reported fraction": Custom(Reply(()), Usage(1.5, 0)),
    "a reported None": Custom(Reply(()), Usage(None, 1)),
    "a reported chunk": Custom(Reply(()), {"delta": "Hi"}),
}


@pytest.mark.parametrize("case", NONSENSE)
def test_nonsense_from_a_custom_model_fails_the_agent_and_leaves_the_session_usable(system, case):
    result = finish(system, AGENT, session="s", model=NONSENSE[case])
    assert (result.status, result.error.type, result.error.traceback) == ("failed", "ModelError", None)
    assert result.error.message.startswith("the model ")
    assert events(system, "s")[-1].kind == "run_finished"
    assert completed(finish(system, AGENT, session="s", model=ScriptedModel({"main": "Fine."}))) == "Fine."


def test_a_script_that_lacks_an_agent_says_so(system):
    error = finish(system, AGENT, model=ScriptedModel({"mian": "Hi"})).error
    assert error.message == "the script has no reply for the agent 'main'"
