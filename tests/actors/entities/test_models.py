"""The tools with which a model tells and asks entities, and which keys it can reach."""

import json

import pytest
from support import WAIT, completed, events, finish
from support.entities import Handler, check_logs, collect, entities, seen

import tellask
from tellask import LLM
from tellask.testing import ScriptedModel, call


def calling(*calls):
    """A model that makes these calls in turn, and answers with their results."""

    def results(request):
        return "|".join(
            part.content[0].text for each in request.messages if each.role == "tool" for part in each.content
        )

    return ScriptedModel({"main": [*calls, results]})


def test_the_key_comes_from_the_run_whatever_the_model_says(system):
    agents = entities("main", main=LLM(asks=["box"]), box=Handler(collect, key="task.user"))
    model = calling(call("ask_box", message="theirs", key="bob"), call("ask_box", message="mine"))
    output = completed(finish(system, agents, {"user": "ann"}, model=model))
    assert output == "The tool did not run: it takes no 'key'; it takes message|1"
    assert [each.key for each in system.entities().get(WAIT)] == ["ann"]
    check_logs(system)


def test_under_any_key_the_model_chooses_and_hears_of_failures(system):
    agents = entities("main", main=LLM(asks=["box"]), box=Handler(collect, any_key=True))
    model = calling(call("ask_box", message="x"), call("ask_box", message="boom", key="b"))
    output = completed(finish(system, agents, model=model))
    assert output == "The tool did not run: 'key' is missing|ValueError: it went off"


def test_a_model_schedules_messages_and_is_told_what_is_wrong_with_a_time(system, clock):
    agents = entities("main", main=LLM(tells=["box"]), box=Handler(collect, key="task"))
    model = calling(
        call("tell_box", message="naive", at="2030-03-18T09:00:00"),
        call("tell_box", message="at", at="2030-03-18T09:00:00+01:00"),
        call("tell_box", message="daily", cron="0 13 * * *", after_seconds=None),
        call("tell_box", message="soon", after_seconds=60),
        call("tell_box", message="now"),
    )
    refusal, *others = completed(finish(system, agents, "ann", model=model)).split("|")
    assert ("no time zone" in refusal, others) == (True, ["Scheduled."] * 3 + ["Sent."])
    clock.advance(86400).get(WAIT)
    assert seen(system, system.entity(agents, "box", "ann")) == ["now", "soon", "daily", "at"]


def test_the_model_is_shown_the_handlers_type(system):
    async def typed(ctx, message: list[int]):
        return sum(message)

    shown = []
    agents = entities("main", main=LLM(asks=["adder"]), adder=Handler(typed, key="task", description="It adds."))
    finish(system, agents, "a", model=ScriptedModel({"main": lambda request: shown.extend(request.tools) or "ok"}))
    (tool,) = shown
    assert tool.description == "Ask adder, and wait for its answer. It adds."
    assert json.loads(bytes(tool.parameters_json))["properties"] == {
        "message": {"type": "array", "items": {"type": "integer"}}
    }


def test_a_run_sleeps_while_its_model_waits_for_an_answer_and_asks_once(store, clock):
    async def slow(ctx, message):
        await ctx.sleep(100)
        return await collect(ctx, message)

    agents = entities("main", main=LLM(asks=["box"]), box=Handler(slow, key="task"))
    models = {"default": calling(call("ask_box", message="x"))}
    with tellask.System(store, models, clock=clock) as system:
        system.start(agents, "a", session="s")
        system.idle().get(WAIT)
        assert system.info("s").get(WAIT).asleep
    with tellask.System(store, models, clock=clock) as system:
        system.host(agents)
        clock.advance(200).get(WAIT)
        assert (system.status("s").get(WAIT).output, len(events(system, "s", "entity_asked"))) == ("1", 1)
        check_logs(system)


def test_a_model_may_not_call_an_entity_whose_key_it_would_write():
    with pytest.raises(tellask.TopologyError, match="reads 'input', which the model would write"):
        entities("main", main=LLM(calls=["box"]), box=Handler(collect, key="input.user"))
    entities("main", main=LLM(calls=["box"]), box=Handler(collect, key="task.user"))


def test_an_entitys_model_must_be_the_systems_or_the_hosts(system):
    agents = entities("main", main=LLM(), clerk=Handler(LLM()))
    with pytest.raises(tellask.Refused, match=r"Entities get only the models of the System, or of system.host"):
        finish(system, agents, model=ScriptedModel({"main": "ok"}))
