"""Whatever Pydantic can say of a parameter, an input or an answer is shown to the model, and enforced."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PositiveInt
from support import WAIT, completed, finish, topology

from tellask import LLM, tool
from tellask.testing import ScriptedModel, call

Nights = Annotated[int, Field(description="How long.", le=14)]
NIGHTS = {"type": "integer", "description": "How long.", "maximum": 14}


class Person(BaseModel):
    kind: Literal["person"] = "person"
    name: str


class Firm(BaseModel):
    kind: Literal["firm"] = "firm"
    vat: str


@dataclass
class Stay:
    nights: Nights
    guests: list[str] = field(default_factory=list)


class StayStruct(msgspec.Struct):
    nights: Nights


class StayDict(TypedDict):
    nights: Nights


@pydantic.dataclasses.dataclass
class CheckedStay:
    nights: int = Field(description="How long.", le=14)


@dataclass
class Trip:
    nights: Nights
    then: "Trip | None" = None


def offer(system, fn, *attempts):
    """The schema of the tool's parameters, and the result of each call."""
    model = ScriptedModel({"main": [[call(fn.__name__, **each) for each in attempts], "Done."]})
    completed(finish(system, topology(main=LLM(tools=[fn])), model=model))
    return model.requests[0].tools[0].parameters, [part.text for part in model.requests[1].messages[-1].content]


def taking(hint):
    def book(x: hint):
        """Book."""
        return repr(x)

    return book


def test_a_bound_on_a_parameter_is_shown_and_enforced(system):
    schema, (good, bad) = offer(system, taking(Nights), {"x": "3"}, {"x": 400})
    assert (schema["properties"], good) == ({"x": NIGHTS}, "3")
    assert bad.endswith("wrong arguments for book: Input should be less than or equal to 14 - at `$.x`")


@pytest.mark.parametrize("cls", [Stay, StayStruct, StayDict, CheckedStay, Trip])
def test_so_is_a_bound_on_a_field_of_any_kind_of_class(system, cls):
    schema, (good, bad) = offer(system, taking(list[cls]), {"x": [{"nights": 3}]}, {"x": [{"nights": 400}]})
    assert schema["properties"]["x"]["items"]["properties"]["nights"].items() >= NIGHTS.items()
    assert good == repr([cls(nights=3)])
    assert "less than or equal to 14" in bad


@pytest.mark.parametrize(
    ("hint", "shown", "good", "value", "bad"),
    [
        (HttpUrl, '"format": "uri"', "https://example.com/a", HttpUrl("https://example.com/a"), "nowhere"),
        (PositiveInt | None, '"exclusiveMinimum": 0', None, None, 0),
        (dict[str, pydantic.constr(pattern="^a")], '"pattern": "^a"', {"k": "ab"}, {"k": "ab"}, {"k": "b"}),
        (Annotated[str, AfterValidator(lambda text: str(int(text) * 2))], '"string"', "2", "4", "two"),
        (Annotated[int, msgspec.Meta(ge=1), Field(le=2)], '"minimum": 1', 2, 2, 0),
        (Annotated[int, msgspec.Meta(ge=1), Field(le=2)], ": 2", 1, 1, 3),
        (Annotated[list[StayStruct], Field(max_length=1)], '"maxItems": 1', [], [], [{"nights": 1}] * 2),
        (Annotated[StayDict, Field(description="It.")], '"It."', {"nights": 1}, {"nights": 1}, {"nights": 15}),
        (Annotated[list[pydantic.JsonValue], Field(min_length=1)], '"minItems"', [{}], [{}], []),
        (dict[str, pydantic.JsonValue], '"object"', {"a": [1]}, {"a": [1]}, 1),
        (Person | Firm, '"anyOf"', {"vat": "1"}, Firm(vat="1"), {}),
        (Person | StayStruct, '"anyOf"', {"nights": 1}, StayStruct(1), {"nights": 15}),
        (
            Annotated[Person | Firm, Field(discriminator="kind")],
            '"propertyName": "kind"',
            {"kind": "firm", "vat": "1"},
            Firm(vat="1"),
            {"vat": "1"},
        ),
    ],
    ids=range(13),
)
def test_a_pydantic_type_is_shown_and_enforced(system, hint, shown, good, value, bad):
    schema, results = offer(system, taking(hint), {"x": good}, {"x": bad})
    assert shown in json.dumps(schema)
    assert results[0] == repr(value)
    assert results[1].startswith("The tool did not run: wrong arguments")


@pytest.mark.filterwarnings("error")
def test_a_field_in_place_of_a_default_gives_the_default_and_the_name(system):
    def book(start: str = Field(alias="from"), nights: int = Field(3, le=14), tags: list = Field(default_factory=list)):  # noqa: B008
        """Book."""
        return [start, nights, tags]

    schema, results = offer(system, book, {"from": "Rome"}, {"from": "Rome", "nights": 400}, {})
    assert (schema["required"], schema["properties"]["nights"]["default"]) == (["from"], 3)
    assert results[0] == '["Rome",3,[]]'
    assert ("less than or equal to 14" in results[1], "missing argument 'from'" in results[2]) == (True, True)


def test_an_approved_call_is_validated_once_and_gets_what_was_approved(system):
    @tool(needs_approval=lambda cents: cents > 100)
    def pay(cents: Annotated[int, AfterValidator(lambda euros: euros * 100), Field(alias="euros")], to: HttpUrl):
        """Pay."""
        return f"{cents} to {to.host}"

    model = ScriptedModel({"main": [call("pay", euros=5, to="https://example.com"), lambda r: r.messages[-1].text]})
    run = system.start(topology(main=LLM(tools=[pay])), models={"default": model})
    run.approve(run.result().get(WAIT).waiting[0].id)
    assert completed(run.result().get(WAIT)) == "500 to example.com"


def test_validate_call_does_not_make_a_validator_run_twice(system):
    @pydantic.validate_call
    def pay(cents: Annotated[int, Field(le=9), AfterValidator(lambda euros: euros * 100)]):
        """Pay."""
        return cents

    assert offer(system, pay, {"cents": 5})[1] == ["500"]


def test_a_union_of_models_is_an_input_and_an_answer(system):
    def main(ctx, input: Person | Firm):
        return repr(input)

    assert completed(finish(system, topology(main=main), {"vat": "1"})) == repr(Firm(vat="1"))
    model = ScriptedModel({"main": ["{}", '{"vat": "1"}']})
    assert completed(finish(system, topology(main=LLM(output=Person | Firm)), model=model)) == {
        "kind": "firm",
        "vat": "1",
    }


class Slot(NamedTuple):
    at: time
    name: str


@dataclass
class Meeting:
    starts: list[datetime] | None
    slot: Slot
    note: str


def test_a_datetime_is_shown_with_its_format_at_any_depth(system):
    def meet(when: datetime, others: dict[str, Meeting] | None = None):
        """Meet."""

    shown = offer(system, meet, {})[0]["properties"]
    assert shown["when"] == {"type": "string", "format": "date-time"}
    meeting = shown["others"]["anyOf"][0]["additionalProperties"]["properties"]
    assert meeting["starts"]["anyOf"][0]["items"] == shown["when"]
    assert meeting["slot"]["prefixItems"] == [{"type": "string", "format": "time"}, {"type": "string"}]
    assert meeting["note"] == {"type": "string"}


def test_no_optional_library_is_imported_for_a_program_that_uses_none(tmp_path):
    program = """
import dataclasses, sys, tellask
Cat, Dog = (dataclasses.make_dataclass(name, [(name.lower(), int)]) for name in ("Cat", "Dog"))
def pet() -> Cat | Dog: return Dog(1)
with tellask.System("memory") as system:
    agents = {"main": tellask.Function(run=lambda ctx, _: type(ctx.step(pet).get()).__name__)}
    print(system.start(tellask.Topology(agents=agents)).result().get().output, {"pydantic", "numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "Dog set()\n"
