"""One model takes over from another."""

import asyncio
from collections import Counter
from itertools import permutations

import pytest
from support import WAIT, check_log, completed, events, finish, survivor, topology
from support.provider import PROTOCOLS, Answer, Call, Provider, Status
from support.virtual import virtual_time

import tellask
from tellask import LLM, Map, ModelError, ModelSpec, Price, Reply, Text, Usage
from tellask.testing import ScriptedModel, call, simulate

DOWN = Status(503, "no healthy upstream")


@tellask.tool(idempotent=True)
async def look(n: int) -> str:
    """Look something up."""
    return f"found {n}"


def work(request):
    return (
        request.results[0]
        if request.results
        else Answer(calls=[Call("look", {"n": int(request.prompt)})], thinking="Hm.")
    )


def declared(**options):
    return ModelSpec(provider="openai", name="any", **options)


@pytest.mark.parametrize(("before", "after"), list(permutations(PROTOCOLS, 2)))
def test_a_fallback_takes_over_in_mid_conversation_with_its_own_params_and_price(system, before, after):
    with Provider(work, DOWN) as first, Provider(work) as second:
        models = {
            "default": first.spec(
                before, max_retries=0, fallback="backup", params={"top_p": 1}, price=Price(input=1e6)
            ),
            "backup": second.spec(after, name="spare", params={"user": "me"}, price=Price(input=2e6)),
        }
        result = finish(system, topology(main=LLM(tools=[look], params={"temperature": 0}), models=models), 7)
    assert (completed(result), result.usage.cost, second.rejections) == ("found 7", 30, [])
    (sent,) = second.requests
    assert (sent.body["user"], sent.body["temperature"], "top_p" in sent.body, "Hm." in str(sent.body)) == (
        "me",
        0,
        False,
        False,
    )
    names = [event.model.partition("/")[2] for event in events(system, result.session, "model_replied")]
    assert (names, [event.retrying for event in events(system, result.session, "model_failed")]) == (
        ["mock", "spare"],
        [True],
    )


@pytest.mark.slow
def test_a_fan_out_finishes_on_the_fallback_and_a_kill_there_repeats_no_answered_request():
    store, items = tellask.open_store("memory"), list(range(100))

    def dying(request):
        return work(request) if request.number < 60 else DOWN

    with Provider(dying) as first, Provider(work) as second:
        models = {
            "default": first.spec(max_concurrency=8, fallback="backup"),
            "backup": second.spec("anthropic", name="spare"),
        }
        agents = topology(main=Map(agent="ask"), ask=LLM(tools=[look]), models=models)
        with tellask.System(store) as system:
            expected = completed(finish(system, agents, items, session="s"))
            whole = events(system, "s")
        assert expected == [f"found {n}" for n in items]
        # Those that show the outage, those then in flight, and a later look at whether it is over.
        assert len(first.requests) <= 60 + 5 + 8 + 2

        killed_at = [e.seq for e in whole if e.kind == "model_replied" and e.model == "anthropic/spare"][70]
        answered = Counter(e.branch for e in whole[:killed_at] if e.kind == "model_replied")
        second.requests.clear()
        with tellask.System(survivor(store.read("s", 0, killed_at))) as system:
            assert completed(system.resume(agents, "s").result().get(WAIT)) == expected
            check_log(events(system, "s"))
    asked = sorted((int(request.prompt), len(request.results)) for request in second.requests)
    assert asked == [(n, turn) for n in items for turn in range(answered[f"main/ask[{n}]"], 2)]


class Flaky:
    """Raises its error until a time, and notes when it was asked."""

    def __init__(self, until=0.0, error=None):
        self.times, self._until = [], until
        self._error = error or ModelError("down", retryable=True)

    async def respond(self, request, report):
        self.times.append(asyncio.get_running_loop().time())
        if self.times[-1] < self._until:
            raise self._error
        return Reply((Text("Fine."),), usage=Usage(1, 1))


def in_turn(models, *pauses, specs=None):
    specs = specs or {"default": declared(fallback="backup"), "backup": declared()}

    async def main(system):
        results = []
        for pause in pauses:
            await asyncio.sleep(pause)
            results.append(await system.start(topology(main=LLM(), models=specs), models=models).result())
        return results

    return virtual_time(main)


def test_a_model_that_is_down_is_passed_over_then_tried_once_and_used_again_when_it_is_back():
    first, second = Flaky(until=30), Flaky()
    results = in_turn({"default": first, "backup": second}, 0, 1, 16, 1, 16, 0)
    assert [completed(result) for result in results] == ["Fine."] * 6
    assert (len(first.times), len(second.times)) == (5 + 0 + 1 + 0 + 1 + 1, 4)


def test_a_failure_that_a_retry_ends_does_not_reach_the_fallback():
    first, second = Flaky(until=0.5), Flaky()
    completed(*in_turn({"default": first, "backup": second}, 0))
    assert second.times == []


def test_a_request_that_is_itself_at_fault_is_not_passed_on():
    first, second = Flaky(until=99, error=ModelError("bad request")), Flaky()
    (result,) = in_turn({"default": first, "backup": second}, 0)
    assert (result.error.message, second.times) == ("bad request", [])


@pytest.mark.parametrize(
    "response", [Status(429, type="insufficient_quota"), Status(429, headers={"retry-after": "9999"})]
)
def test_a_model_that_is_out_of_quota_is_left_at_once(system, response):
    with Provider(response) as first, Provider("Fine.") as second:
        agents = topology(main=LLM(), models={"default": first.spec(fallback=["backup"]), "backup": second.spec()})
        assert [completed(finish(system, agents)) for _ in range(2)] == ["Fine."] * 2
    assert len(first.requests) == 1


def test_fallbacks_of_fallbacks_are_tried_once_each_and_the_last_error_says_whom_it_stood_in_for():
    specs = {"default": declared(fallback="b"), "b": declared(fallback=["default", "c"]), "c": declared(max_retries=1)}
    models = {name: Flaky(until=999) for name in specs}
    (result,) = in_turn(models, 0, specs=specs)
    assert [len(model.times) for model in models.values()] == [5, 5, 2]
    assert result.error.message == "down (gave up after 2 tries) (as the fallback of Flaky)"


def test_what_a_hook_changes_in_the_params_reaches_the_fallback():
    class Cold:
        def before_model(self, site, request):
            return request.replace(params={"temperature": 0, "own": request.params["own"]})

    specs = {
        "default": declared(fallback="backup", max_retries=0, params={"own": 1, "user": "a"}),
        "backup": declared(params={"own": 2, "user": "b", "extra": True}),
    }
    second = ScriptedModel({"main": "Fine."})
    with tellask.System("memory", {"default": Flaky(until=1e99), "backup": second}, hooks=[Cold()]) as system:
        completed(finish(system, topology(main=LLM(), models=specs)))
    assert second.requests[0].params == {"own": 2, "extra": True, "temperature": 0}


def test_a_scripted_model_needs_no_key_for_its_fallback_and_any_other_does(system):
    specs = {"default": declared(fallback="backup"), "backup": ModelSpec(provider="anthropic", name="any")}
    agents = topology(main=LLM(), models=specs)
    assert completed(finish(system, agents, model=ScriptedModel({"main": "Fine."}))) == "Fine."
    with pytest.raises(tellask.Refused, match="ANTHROPIC_API_KEY"):
        system.check(agents, {"default": Flaky()})


def test_a_budget_needs_the_fallbacks_price_too(system):
    local = {"base_url": "http://127.0.0.1:1"}
    specs = {"default": declared(fallback="backup", price=Price(), **local), "backup": declared(**local)}
    with pytest.raises(tellask.Refused, match=r"'backup' .* has no `price`"):
        system.check(topology(main=LLM(), models=specs, limits=tellask.Limits(max_cost=1)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fallback": "bakup"}, "there is no model 'bakup'.*did you mean 'backup'"),
        ({"fallback": ["backup", "default"]}, "cannot be its own fallback"),
        ({"fallback": 3}, "expected a list"),
        ({"provider": "anthropic", "protocol": "chat"}, "speaks only Messages"),
    ],
)
def test_a_mistake_in_a_model_is_named(options, words):
    models = {"default": {"provider": "openai", "name": "a", **options}, "backup": {"provider": "openai", "name": "b"}}
    with pytest.raises(tellask.TopologyError, match=words):
        tellask.load({"agents": {"main": {"kind": "llm"}}, "models": models})


@pytest.mark.slow
def test_the_simulator_takes_a_model_with_a_fallback_down():
    specs = {"default": declared(fallback="backup"), "backup": declared()}
    agents = topology(main=Map(agent="ask"), ask=LLM(tools=[look]), models=specs)
    report = simulate(
        agents, [1, 2, 3], seeds=20, models={"default": ScriptedModel({"ask": [call("look", n=1), "Done."]})}
    )
    assert report.faults["outage"] > 0
