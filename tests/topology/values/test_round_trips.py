"""A value that passes through the log comes back equal, or is refused at once with the reason."""

import json
import math
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
import typing_extensions
from pydantic import AliasPath, BaseModel, Field
from support import WAIT, completed, events, finish, survivor, topology

import tellask
from tellask import LLM, Entity, Function, Graph, Loop, Map, NotJSON, Parallel, Sequence
from tellask.actors.log.events import encode_event
from tellask.testing import ScriptedModel


class Order(BaseModel):
    order_id: int = Field(0, validation_alias="orderId")


class Camel(BaseModel):
    order_id: int = Field(0, serialization_alias="orderId")


class Deep(BaseModel):
    order_id: int = Field(0, validation_alias=AliasPath("orders", 0, "id"))


class Plan(BaseModel):
    orders: list[Order]


class Person(BaseModel):
    name: str


class Firm(BaseModel):
    name: str
    vat: str = ""


class Partner(Person):
    share: int = 0


class Login(BaseModel):
    token: str = Field("", exclude=True)
    key: pydantic.SecretStr | None = None
    _seen: int = 0
    _lock: object = pydantic.PrivateAttr(default_factory=threading.Lock)


class Price(BaseModel):
    cents: int
    _from_euros = pydantic.field_validator("cents")(lambda euros: euros * 100)


class Loose(BaseModel):
    data: Any


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str
    tricks: list[str] = field(default_factory=list)


@dataclass
class Fox:
    name: str


@dataclass
class Tally:
    counts: Counter[int]


@dataclass
class Seeded:
    seed: InitVar[int]


class Asked(typing_extensions.TypedDict):
    on: date


@dataclass
class Question:
    kind: Literal["question"]
    asked: Asked


@dataclass
class Answer:
    kind: Literal["answer"]


class Row(TypedDict):
    on: date


def seen_login():
    login = Login()
    login._seen = 1
    return login


def step_result(system, hint, value):
    """What the agent gets live, and again on replay."""
    seen = []

    def make() -> hint:
        return value

    async def main(ctx, input):
        seen.append(await ctx.step(make))
        await ctx.receive()

    if error := finish(system, topology(main=main), session="s").error:
        return error
    with tellask.System(survivor(list(map(encode_event, events(system, "s"))))) as second:
        second.attach(topology(main=main), "s").send("go").get(WAIT)
        completed(second.resume(topology(main=main), "s").result().get(WAIT))
    live, replayed = seen
    assert repr(live) == repr(replayed)
    return live


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Order, Order(orderId=17)),
        (Camel, Camel(order_id=17)),
        (Deep, Deep(orders=[{"id": 17}])),
        (dict[int, Plan], {1: Plan(orders=[Order(orderId=17)])}),
        (Person | Firm, Firm(name="Acme", vat="1")),
        (list[Person | Firm], [Person(name="Al"), Firm(name="Acme")]),
        (Cat | Dog | None, Dog("Rex")),
        (Cat | Person, Cat("Tom")),
        (Annotated[Question | Answer, pydantic.Discriminator("kind")], Question("question", {"on": date(2020, 1, 1)})),
        (set[int], {1, 2}),
        (Counter[int], Counter([7, 7, 8])),
        (Counter | None, Counter(a=0.5)),
        (OrderedDict[str, Cat], OrderedDict(b=Cat("Tom"), a=Cat("Kit"))),
        (defaultdict[date, list[int]], defaultdict(list, {date(2020, 1, 1): [1]})),
        (Tally, Tally(Counter([7]))),
        (bytes, b"\xff"),
        (Path, Path("a/b")),
        (int, 10**100),
        (Row, {"on": date(2020, 1, 1), "undeclared": 1}),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_steps_result_comes_back_equal(system, hint, value):
    back = step_result(system, hint, value)
    assert (type(back), back) == (type(value), value)


def test_a_partial_update_that_is_passed_as_a_dict_has_only_its_own_fields_set(system):
    assert step_result(system, Firm, Firm(name="Acme").model_dump(exclude_unset=True)).model_fields_set == {"name"}


@pytest.mark.parametrize(
    ("hint", "value", "reason"),
    [
        (Login, Login(token="hunter2"), "`.token` is excluded"),
        (Login, Login(key="hunter2"), "`.key` is a secret"),
        (Login, seen_login(), "`._seen` is private"),
        (list[Price], [Price(cents=5)], "`[0].cents` would come back with another value"),
        (Person, Partner(name="Al"), "type Partner, and would come back as Person: name its class"),
        (Cat | Fox, Fox("Tod"), "type Fox, and would come back as Cat"),
        (date | str, date(2020, 1, 1), "type date, and would come back as str"),
        (Loose, Loose(data=[math.nan]), "JSON has no nan at ['data'][0]"),
        (Loose, Loose(data={1: "a", "1": "b"}), "are the same as text"),
        (dict, {1: "a", "1": "b"}, "is the same as another once both are text"),
        (dict, {"a": b"x"}, "`['a']` is of type bytes, which needs an annotation"),
        (float, 2**60 + 1, "another value"),
        (Seeded, Seeded(1), "as plain data, since Seeded cannot be decoded"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_steps_result_that_would_change_is_refused_and_not_logged(system, hint, value, reason):
    error = step_result(system, hint, value)
    assert error.type == "NotJSON"
    assert reason in error.message
    assert b"hunter2" not in b"".join(map(encode_event, events(system, "s")))


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Price, {"cents": 5}, Price(cents=5)),
        (list[int], (1, 2), [1, 2]),
        (dict, {1: (date(2020, 1, 1), Cat("Tom"))}, {"1": ["2020-01-01", {"name": "Tom"}]}),
        (Loose, Loose(data=(1, 2)), Loose(data=[1, 2])),
    ],
)
def test_a_value_of_another_type_is_converted_to_what_the_annotation_asks_for(system, hint, value, expected):
    assert step_result(system, hint, value) == expected


def test_a_field_that_asks_for_plain_json_gets_its_keys_as_text(system):
    assert step_result(system, Loose, Loose(data={2030: 7})) == Loose(data={"2030": 7})


def test_a_model_that_makes_its_own_lock_is_not_refused(system):
    assert type(step_result(system, Login, Login())) is Login


def test_a_time_in_the_hour_that_a_clock_repeats_is_the_same_instant(system):
    moment = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert step_result(system, datetime, moment).astimezone(UTC) == datetime(2025, 10, 26, 1, 30, tzinfo=UTC)


def routes(cls, value):
    """Each way by which an agent's value reaches a function that takes a `cls`, and gives its `order_id` or `cents`."""

    def take(ctx, input: cls):
        return next(iter(vars(input).values()))

    def join(ctx, input: dict[str, cls]):
        return take(ctx, input["make"])

    make, items = (lambda ctx, _: value), (lambda ctx, _: {"items": [value]})
    each = {"each": Map(agent="take", over="input.items", result="output[0]"), "take": take}
    entity = {"e": Entity(agent="take", key="'k'"), "take": take}
    return {
        "sequence": topology(main=Sequence(steps=["make", "take"]), make=make, take=take),
        "graph": topology(main=Graph(edges=["make -> take"]), make=make, take=take),
        "map": topology(main=Sequence(steps=["make", "each"]), make=items, **each),
        "join": topology(main=Sequence(steps=["all", "join"]), all=Parallel(branches=["make"]), make=make, join=join),
        "loop": topology(
            main=Sequence(steps=["loop", "take"]), loop=Loop(body="make", max_rounds=1), make=make, take=take
        ),
        "call": topology(main=Function(run=lambda ctx, _: ctx.call("take", value).get(), calls=["take"]), take=take),
        "ask": topology(main=Function(run=lambda ctx, _: ctx.ask("e", value).get(), asks=["e"]), **entity),
    }


@pytest.mark.parametrize("route", ["sequence", "graph", "map", "join", "loop", "call", "ask"])
def test_a_record_reaches_a_typed_function_equal_or_is_refused_where_it_is_sent(system, route):
    assert completed(finish(system, routes(Deep, Deep(orders=[{"id": 17}]))[route])) == 17
    error = finish(system, routes(Price, Price(cents=5))[route]).error
    assert error.type == "NotJSON"
    assert "which goes to" in error.message


def test_a_callers_record_is_refused_at_the_call(system):
    def take(ctx, input: Price):
        return input.cents

    with pytest.raises(NotJSON, match="which goes to 'main'"):
        system.start(topology(main=take), Price(cents=5))
    with pytest.raises(NotJSON, match="which goes to 'take'"):
        system.entity(topology(e=Entity(agent="take", key="input"), take=take), "e", "k").tell(Price(cents=5))
    assert completed(finish(system, topology(main=take), {"cents": 5})) == 500


@pytest.mark.parametrize("value", [Order(orderId=17), Camel(order_id=17), Deep(orders=[{"id": 17}])], ids=repr)
def test_a_model_that_was_plain_data_on_the_way_keeps_its_aliased_fields(system, value):
    def take(ctx, input: list[type(value)]):
        return input[0].order_id

    main = Function(run=lambda ctx, _: ctx.call("take", [ctx.call("make").get()]).get(), calls=["make", "take"])
    assert completed(finish(system, topology(main=main, make=lambda ctx, _: value, take=take))) == 17


@pytest.mark.parametrize(("cls", "answer", "expected"), [(Order, {"orderId": 17}, 17), (Price, {"cents": 5}, 500)])
def test_a_models_answer_reaches_a_typed_function_validated_once(system, cls, answer, expected):
    agents = routes(cls, None)["sequence"]
    agents = agents.replace(agents={**agents.agents, "make": LLM(output=cls)})
    model = ScriptedModel({"make": f"It is {json.dumps(answer)}."})
    assert completed(finish(system, agents, model=model)) == expected


def test_an_output_that_no_function_reads_keeps_its_public_form(system):
    def main(ctx, input: tuple[Camel, Login]):
        return [input[0], Login(token="hunter2", key="hunter2")]

    output = completed(finish(system, topology(main=main), [{"order_id": 17}, {}]))
    assert output == [{"orderId": 17}, {"key": "**********"}]


def test_a_set_keeps_the_order_that_a_serializer_gives_it(system):
    backwards = pydantic.PlainSerializer(lambda tags: sorted(tags, reverse=True), when_used="json")
    model = pydantic.RootModel[Annotated[set[int], backwards]]({1, 2, 3})
    assert completed(finish(system, topology(main=lambda ctx, _: model))) == [3, 2, 1]


@pytest.mark.parametrize("key", [True, None, (1, 2)])
def test_a_key_that_has_no_form_as_text_is_refused(system, key):
    with pytest.raises(NotJSON, match=f"a key of type {type(key).__name__}"):
        system.publish("s", {key: 1})


def test_a_set_in_a_record_is_written_in_the_same_order_in_every_process(system):
    letters = set("qwertyuiop")
    values = [Loose(data=letters), Dog("Rex", letters), msgspec.defstruct("Tags", ["tags"])(letters)]
    output = completed(finish(system, topology(main=lambda ctx, _: values)))
    assert [list(each.values())[-1] for each in output] == [sorted(letters)] * 3
