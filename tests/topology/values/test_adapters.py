"""`@tool(description=, parameters=)` gives a model a tool that another library describes."""

from datetime import date

import pytest
from support import WAIT, completed, finish, topology

from tellask import LLM, TopologyError, tool
from tellask.testing import ScriptedModel, call

SCHEMA = {
    "type": "object",
    "properties": {"from": {"type": "string"}, "on": {"type": "string"}, "seats": {"type": "integer", "default": 1}},
    "required": ["from"],
}


def book(ctx, on: date | None = None, **arguments):
    return repr((on, arguments))


def adapter(fn=book, **options):
    return tool(**{"name": "book", "description": "Book a seat.", "parameters": SCHEMA} | options)(fn)


def script(arguments):
    return ScriptedModel({"main": [call("book", **arguments), lambda request: request.messages[-1].text]})


def test_the_model_is_shown_the_description_and_the_schema_as_given(system):
    model = script({"from": "Rome", "on": "2020-01-02"})
    output = completed(finish(system, topology(main=LLM(tools=[adapter()])), model=model))
    assert output == repr((date(2020, 1, 2), {"from": "Rome"}))
    [shown] = model.requests[0].tools
    assert (shown.description, shown.parameters) == ("Book a seat.", SCHEMA)


def test_a_description_replaces_the_docstring_but_not_its_notes(system):
    @tool(description="Book a seat.")
    def book(seats: int):
        """For people.

        Args:
            seats: How many.
        """

    finish(system, topology(main=LLM(tools=[book])), model=(model := script({})))
    [shown] = model.requests[0].tools
    assert (shown.description, shown.parameters["properties"]["seats"]["description"]) == ("Book a seat.", "How many.")


@pytest.mark.parametrize(
    ("more", "arguments", "told"),
    [
        ({}, {}, "missing argument 'from'"),
        ({}, {"from": "Rome", "seets": 2}, "unknown argument 'seets'; did you mean 'seats'?"),
        ({}, {"from": "Rome", "on": "soon"}, "at `$.on`"),
        ({"additionalProperties": True}, {"from": "Rome", "meal": 2}, "'meal': 2"),
        ({"additionalProperties": True}, {"from": "Rome", "ctx": 2}, "unknown argument 'ctx'"),
    ],
)
def test_the_names_of_the_arguments_are_checked_against_the_schema(system, more, arguments, told):
    agents = topology(main=LLM(tools=[adapter(parameters=SCHEMA | more)]))
    assert told in completed(finish(system, agents, model=script(arguments)))


def test_an_approved_call_keeps_the_default_that_the_schema_had(system):
    def agents(seats):
        schema = SCHEMA | {"properties": SCHEMA["properties"] | {"seats": {"default": seats}}}
        return topology(main=LLM(tools=[adapter(parameters=schema, needs_approval=lambda seats: seats > 1)]))

    model = script({"from": "Rome"})
    [wait] = finish(system, agents(2), session="s", model=model).waiting
    run = system.resume(agents(9), "s", models={"default": model})
    run.approve(wait.id)
    assert completed(run.result().get(WAIT)) == repr((None, {"from": "Rome", "seats": 2}))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (adapter(description=" "), "description must be text"),
        (adapter(parameters=date), "must be the JSON Schema of an object"),
        (adapter(parameters={"type": "string"}), "must be the JSON Schema of an object"),
        (adapter(parameters={"required": "from"}), "must be the JSON Schema of an object"),
        (adapter(parameters={"enum": {1}}), "parameters is not JSON"),
        (adapter(lambda on=None: None), "has 'from' and 'seats', which the function cannot be given"),
        (adapter(lambda to, **rest: None), "the function needs 'to'"),
        (adapter(parameters=None), "'arguments' is variadic"),
    ],
)
def test_an_adapter_that_could_never_be_called_is_a_mistake(fn, message):
    with pytest.raises(TopologyError, match=message):
        topology(main=LLM(tools=[fn]))
