"""An approved call runs with the values that it had when approval was asked for, or does not run."""

import dataclasses
import enum
import itertools
import json
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest
from support import WAIT, check_log, completed, events, survivor, topology

import tellask
from tellask.actors.log.events import encode_event
from tellask.testing import ScriptedModel, call

REQUIRED = object()


def refund(paid, *, idempotent=False, **parameters):
    """One version of a tool that notes its arguments in `paid`. Each parameter is a type and a default."""
    scope = {"paid": paid, "p": parameters}
    declared = [f"{n}: p['{n}'][0]" + (f" = p['{n}'][1]" * (p[1] is not REQUIRED)) for n, p in parameters.items()]
    exec(f"def refund(*, {', '.join(declared)}):\n 'Refund.'\n paid.append(dict(locals()))", scope)
    return tellask.tool(needs_approval=True, idempotent=idempotent)(scope["refund"])


def clerk(tool):
    return topology(main=tellask.LLM(tools=[tool]))


def models(args):
    return {"default": ScriptedModel({"main": [call("refund", **args), "Done."]})}


def ask(system, tool, **args):
    (wait,) = system.start(clerk(tool), session="s", models=models(args)).result().get(WAIT).waiting
    assert wait.args == args
    return wait


def decide(system, tool, wait, decision="approve"):
    """Gives the call's status and what the model is told."""
    run = system.resume(clerk(tool), "s", models=models({}))
    assert run.result().get(WAIT).waiting == [wait]
    getattr(run, decision)(wait.id).get(WAIT)
    return told(system, run)


def told(system, run):
    completed(run.result().get(WAIT))
    check_log(events(system, "s"))
    (returned,) = events(system, "s", "tool_returned")
    return returned.status, returned.content[0].text


def across_a_deploy(system, old, new, **args):
    paid = []
    wait = ask(system, refund(paid, **old), **args)
    return *decide(system, refund(paid, **new), wait), paid


class Currency(enum.Enum):
    EUR, USD = "EUR", "USD"


class Account:
    def __init__(self, number):
        self.number = number


AMOUNT = {"amount": (int, REQUIRED)}


def test_a_refund_is_paid_in_the_currency_that_was_the_default_when_it_was_asked_for(system):
    old, new = AMOUNT | {"currency": (str, "EUR")}, AMOUNT | {"currency": (str, "USD")}
    assert across_a_deploy(system, old, new, amount=500)[2] == [{"amount": 500, "currency": "EUR"}]
    for kind in ("approval_requested", "tool_called"):
        (event,) = events(system, "s", kind)
        assert (event.args, event.bound) == ({"amount": 500}, {"amount": 500, "currency": "EUR"})


@pytest.mark.parametrize(
    ("type_", "old", "new"),
    [
        (str | None, None, "x"),
        (str, "x", REQUIRED),
        (float, 0, 1),
        (Currency, Currency.EUR, Currency.USD),
        (Decimal, Decimal("1.10"), Decimal("1.2")),
        (date, date(2020, 1, 1), date(2021, 1, 1)),
        (Path, Path("a"), Path("b")),
        (bytes, b"\xff", b""),
        (frozenset[str], frozenset("abc"), frozenset("ab")),
        (tuple[int, ...], (1, 2), ()),
        (dict[int, str], {1: "a"}, {1: "a", 2: "b"}),
    ],
)
def test_a_default_of_any_type_that_json_can_hold_is_restored(system, type_, old, new):
    status, text, paid = across_a_deploy(system, {"x": (type_, old)}, {"x": (type_, new)})
    assert (status, paid) == ("ok", [{"x": old}]), text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ({"fee": (int, 1)}, {}, "it no longer takes 'fee'"),
        ({}, {"fee": (int, 1)}, "it now also takes 'fee'"),
        ({}, {"fee": (int, REQUIRED)}, "missing argument 'fee'"),
        ({}, {"amount": (str, REQUIRED)}, "Expected `str`, got `int`"),
        ({}, {"amount": (Decimal, REQUIRED)}, "the value or the type of 'amount' differs"),
        ({"fee": (str, "none")}, {"fee": (int, 0)}, "of 'fee' differs"),
        ({"fee": (object, Decimal(1))}, {"fee": (object, Decimal(2))}, "of 'fee' differs"),
        ({"fee": (float, float("inf"))}, {"fee": (float, 5.0)}, "of 'fee' differs"),
        ({"to": (object, Account(1))}, {"to": (object, Account(2))}, "of 'to' differs"),
        ({"to": (object, min)}, {"to": (object, max)}, "of 'to' differs"),
    ],
)
def test_a_call_that_cannot_be_given_what_was_approved_does_not_run_and_says_why(system, old, new, cause):
    status, text, paid = across_a_deploy(system, AMOUNT | old, AMOUNT | new, amount=500)
    assert (status, paid, events(system, "s", "tool_called")) == ("invalid", [], [])
    assert "the tool has changed since approval was asked for" in text
    assert cause in text


@pytest.mark.parametrize("make", [object, partial(Account, 1), lambda: lambda: None, lambda: float("nan")])
def test_a_default_that_is_not_json_and_has_not_changed_stops_nothing(system, make):
    old, new = ({"to": (object, make()), "currency": (str, currency)} for currency in ("EUR", "USD"))
    assert across_a_deploy(system, old, new)[2] == [{"to": new["to"][1], "currency": "EUR"}]


def test_a_default_that_contains_itself_stops_nothing(system):
    looped = dataclasses.make_dataclass("Looped", ["me"])(None)
    looped.me = looped
    assert across_a_deploy(system, {"x": (object, looped)}, {"x": (object, looped)})[0] == "ok"


def test_a_denial_is_a_denial_whatever_has_changed(system):
    wait = ask(system, refund([], **AMOUNT), amount=500)
    assert decide(system, refund([], other=(int, 1)), wait, "deny")[0] == "denied"


def struct(currency):
    fields = [("cents", int), ("currency", str, currency), ("id", UUID, msgspec.field(default_factory=uuid4))]
    return msgspec.defstruct("Money", fields, tag=True)


def dataclass(currency):
    fields = [("cents", int), ("currency", str, currency), ("id", UUID, dataclasses.field(default_factory=uuid4))]
    return dataclasses.make_dataclass("Money", fields)


def model(default):
    class Money(pydantic.BaseModel):
        cents: int
        currency: str = pydantic.Field(default, alias="in")
        id: UUID = pydantic.Field(default_factory=uuid4)

    return Money


@pytest.mark.parametrize("money", [struct, dataclass, model])
def test_defaults_and_the_values_of_factories_are_kept_inside_nested_types(system, money):
    old, new = ({"lines": (dict[str, list[money(currency)]], REQUIRED)} for currency in ("EUR", "USD"))
    _, text, paid = across_a_deploy(system, old, new, lines={"a": [{"cents": 5}, {"cents": 6}]})
    (asked,) = events(system, "s", "approval_requested")
    first, second = (UUID(line["id"]) for line in asked.bound["lines"]["a"])
    got = [(line.cents, line.currency, line.id) for call in paid for line in call["lines"]["a"]]
    assert got == [(5, "EUR", first), (6, "EUR", second)], text


def test_a_field_that_is_added_to_a_nested_type_stops_the_call(system):
    old = msgspec.defstruct("Money", [("cents", int)])
    new = msgspec.defstruct("Money", [("cents", int), ("fee", int, 3)])
    assert across_a_deploy(system, {"m": (old, REQUIRED)}, {"m": (new, REQUIRED)}, m={"cents": 5})[0] == "invalid"


def test_restoring_validates_nothing_twice_logs_no_secret_and_leaves_unset_fields_unset(system):
    def payment(default):
        class Payment(pydantic.BaseModel):
            cents: int
            currency: str = default
            key: pydantic.SecretStr = pydantic.Field(default_factory=lambda: pydantic.SecretStr("hunter2"))
            token: str = pydantic.Field(default_factory=lambda: "hunter3", exclude=True)
            _in_cents = pydantic.field_validator("cents")(lambda value: value * 100)

        return {"p": (Payment, REQUIRED)}

    ((got,),) = map(dict.values, across_a_deploy(system, payment("EUR"), payment("USD"), p={"cents": 5})[2])
    assert (got.cents, got.currency, got.key.get_secret_value(), got.token) == (500, "EUR", "hunter2", "hunter3")
    assert got.model_dump(exclude_unset=True) == {"cents": 500}
    assert b"hunter" not in b"".join(map(encode_event, events(system, "s")))


@pytest.mark.parametrize(("currency", "status"), [("EUR", "ok"), ("USD", "invalid")])
def test_a_value_that_can_never_be_made_again_is_held_to_its_schema(system, currency, status):
    serials = itertools.count()

    def order(default):
        @dataclasses.dataclass
        class Order:
            currency: str = default
            serial: int = 0

            def __post_init__(self):
                self.serial = next(serials)

        return {"order": (Order, REQUIRED)}

    assert across_a_deploy(system, order("EUR"), order(currency), order={})[0] == status


@pytest.mark.parametrize(
    ("new", "status", "again"),
    [({"currency": (str, "USD")}, "ok", [{"currency": "EUR"}]), ({"fee": (int, 1)}, "unknown", [])],
)
def test_an_idempotent_call_that_runs_again_after_a_crash_is_held_to_its_approval(system, new, status, again):
    old, paid = refund([], idempotent=True, currency=(str, "EUR")), []
    decide(system, old, ask(system, old))
    log = events(system, "s")[: events(system, "s", "tool_called")[0].seq]
    with tellask.System(survivor(list(map(encode_event, log)))) as second:
        run = second.resume(clerk(refund(paid, idempotent=True, **new)), "s", models=models({}))
        assert (told(second, run)[0], paid) == (status, again)


def test_a_request_that_was_logged_with_no_bound_values_runs_with_todays_defaults(system):
    wait, paid = ask(system, refund([], currency=(str, "EUR"))), []
    log = [json.loads(encode_event(event)) for event in events(system, "s")]
    lines = [msgspec.json.encode({k: v for k, v in e.items() if k not in ("bound", "digests")}) for e in log]
    with tellask.System(survivor(lines)) as second:
        decide(second, refund(paid, currency=(str, "USD")), wait)
    assert paid == [{"currency": "USD"}]
