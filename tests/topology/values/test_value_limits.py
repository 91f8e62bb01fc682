"""A value past a limit is refused quickly and by name, also if it takes little memory itself."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import pytest
from support import completed, finish, topology
from support.capped import capped

import tellask
from tellask.testing import ScriptedModel, call


@dataclass
class Box:
    inside: Any


def nested(wrap, times, value=0):
    return reduce(lambda value, _: wrap(value), range(times), value)


def refusals():
    import pydantic

    model = pydantic.create_model("Model", inside=(Any, ...))
    ring, megabyte = [], "x" * 2**20
    ring += [ring, ring]
    values = {
        "deep lists": nested(lambda x: [x], 100_000),
        "deep dataclasses": nested(Box, 1000),
        "deep models": nested(lambda x: model(inside=x), 1000),
        "deep ring": ring,
        "large by doubling": nested(lambda x: [x, x], 60),
        "large by doubling dataclasses": nested(lambda x: Box([x, x]), 60),
        "large by doubling models": nested(lambda x: model(inside=[x, x]), 60),
        "large by one string": dict.fromkeys(map(str, range(5000)), megabyte),
        "large by one row": [[0.123456789012345] * 1000] * 100_000,
    }
    found = {}
    with tellask.System("memory") as system:
        for name, value in values.items():
            with pytest.raises(tellask.NotJSON) as refusal:
                system.publish("s", value)
            found[name] = str(refusal.value)
    return found


@pytest.mark.slow
def test_a_value_that_is_too_deep_or_too_large_is_refused_with_the_limit():
    limits = {"deep": "nested more than 200 deep", "large": "the limit is 256 MiB"}
    assert {name: text for name, text in capped(refusals).items() if limits[name.split()[0]] not in text} == {}


def test_an_integer_that_could_not_be_read_again_is_refused(system):
    assert completed(finish(system, topology(main=lambda ctx, n: n), 10**4000)) == 10**4000
    for value in (10**5000, [-(10**4299)]):
        with pytest.raises(tellask.NotJSON, match="digits"):
            system.publish("s", value)


def test_a_steps_typed_result_may_be_nested_as_deep_as_any_value(system):
    def make() -> Box:
        return nested(Box, 200)

    assert completed(finish(system, topology(main=lambda ctx, _: ctx.step(make).get()))) == nested(
        lambda x: {"inside": x}, 200
    )


@pytest.mark.parametrize("depth", [201, 100_000])
def test_a_model_is_told_that_its_arguments_or_its_answer_are_too_deep(system, depth):
    def keep(data):
        """Keep it."""

    deep = "[" * depth + "]" * depth
    model = ScriptedModel({"main": [call("keep"), tellask.ToolCall("keep", f'{{"data": {deep}}}'), deep, "[]"]})
    assert completed(finish(system, topology(main=tellask.LLM(tools=[keep], output=list)), model=model)) == []
    assert ["nested more than 200 deep" in request.messages[-1].text for request in model.requests[2:]] == [True] * 2
