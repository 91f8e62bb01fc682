"""Functions as tools."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Annotated

import pytest
from msgspec import Meta

from tellask import tool
from tellask.topology.errors import ShapeError, SignatureError
from tellask.topology.functions.signatures import ToolSignature, check_call, is_async
from tellask.topology.values import decode


@dataclass
class Payee:
    name: str


def pay(ctx: Unknown, amount: int, to: Payee, note=None, *, currency: Annotated[str, Meta(description="ISO")] = "EUR"):  # noqa: F821
    """Send money.

    Args:
        amount (int): In cents,
            that is: not in euros.
        note: Anything.

    Returns:
        The amount.
    """
    return amount


def test_the_model_is_shown_the_docstring_and_the_parameters_but_not_ctx():
    signature = ToolSignature.of(pay)
    assert (signature.name, signature.takes_ctx, signature.idempotent, signature.timeout) == ("pay", True, False, None)
    assert signature.description == "Send money.\n\nReturns:\n    The amount."
    payee = {"title": "Payee", "type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert decode(signature.parameters) == {
        "type": "object",
        "properties": {
            "amount": {"type": "integer", "description": "In cents, that is: not in euros."},
            "to": payee,
            "note": {"description": "Anything.", "default": None},
            "currency": {"type": "string", "description": "ISO", "default": "EUR"},
        },
        "required": ["amount", "to"],
        "additionalProperties": False,
    }


def test_arguments_are_decoded_leniently_by_their_annotations():
    bound = ToolSignature.of(pay).bind('{"amount": "3", "to": {"name": "Al"}, "note": {"a": ["1"]}}')
    assert bound == {"amount": 3, "to": Payee("Al"), "note": {"a": ["1"]}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('{"amuont": 1}', "unknown argument 'amuont'; did you mean 'amount'?; missing argument 'amount'"),
        ("", "missing argument 'amount'; missing argument 'to' (it takes amount, to, note and currency)"),
        ('{"amount": 1, "to": {"name": 2}}', "Expected `str`, got `int` - at `$.to.name`"),
        ("[1]", "Expected `object`, got `array`"),
        ('{"amount": ', "not valid JSON"),
    ],
)
def test_wrong_arguments_tell_the_model_what_to_mend(arguments, message):
    with pytest.raises(ShapeError) as caught:
        ToolSignature.of(pay).bind(arguments)
    assert str(caught.value).startswith(f"wrong arguments for pay: {message}")


def test_options_are_set_on_a_copy_that_is_called_like_the_function():
    marked = tool(name="wire", idempotent=True, timeout=2)(pay)
    signature = ToolSignature.of(marked)
    assert (signature.name, signature.idempotent, signature.timeout) == ("wire", True, 2)
    assert marked(None, 5, Payee("Al")) == 5
    assert ToolSignature.of(pay).name == "pay"


class Shelf:
    """Count the books."""

    @tool
    async def find(self, title: str):
        """Find a book."""

    @tool(idempotent=True)
    @staticmethod
    def hours():
        """Give the opening hours."""

    async def __call__(self, floor: int): ...


@pytest.mark.parametrize(
    ("fn", "name", "description", "parameters", "asynchronous"),
    [
        (Shelf().find, "find", "Find a book.", ["title"], True),
        (tool(name="seek")(Shelf().find), "seek", "Find a book.", ["title"], True),
        (functools.partial(Shelf().find, title="fixed"), "find", "Find a book.", [], True),
        (Shelf().hours, "hours", "Give the opening hours.", [], False),
        (Shelf(), "Shelf", "Count the books.", ["floor"], True),
    ],
)
def test_methods_partials_and_callable_objects_are_tools(fn, name, description, parameters, asynchronous):
    signature = ToolSignature.of(fn)
    assert (signature.name, signature.description, is_async(fn)) == (name, description, asynchronous)
    assert list(decode(signature.parameters)["properties"]) == parameters


@pytest.mark.parametrize(
    ("rule", "answers"),
    [
        (False, [False, False]),
        (True, [True, True]),
        (lambda amount: amount > 10, [False, True]),
        (lambda currency, amount, limit=10: currency == "EUR" and amount > limit, [False, True]),
        (lambda arguments: arguments["currency"] == "EUR" and arguments["amount"] > 10, [False, True]),
        (lambda **all: all["note"] is None and all["amount"] > 10, [False, True]),
    ],
)
def test_an_approval_rule_gets_the_arguments_that_it_names(rule, answers):
    signature = ToolSignature.of(tool(needs_approval=rule)(pay))
    assert [signature.needs_approval({"amount": amount, "to": Payee("Al")}) for amount in (5, 50)] == answers


def unusable(a: Shelf, ctx, b: Unknown, *rest): ...  # noqa: F821


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (unusable, "no docstring.*type of 'a' is unusable.*ctx must be its first.*'Unknown'.*'rest' is variadic"),
        (lambda: 1, "set one with @tool"),
        (Payee, "wrap it in a function"),
        (tool(timeout=0)(pay), "timeout must be a number of seconds above 0"),
        (tool(needs_approval="yes")(pay), "needs_approval must be True, False or a plain function"),
        (tool(needs_approval=Shelf())(pay), "needs_approval must be True, False or a plain function"),
        (tool(needs_approval=lambda amount, cost: True)(pay), "does not match the tool's arguments"),
    ],
)
def test_a_function_that_cannot_be_a_tool_gets_every_reason(fn, message):
    with pytest.raises(SignatureError, match=message):
        ToolSignature.of(fn)


def test_a_decorator_that_supplies_an_argument_is_judged_by_its_own_signature():
    def inner(ctx, input, pool): ...

    check_call(functools.wraps(inner)(lambda ctx, input: None), "ctx", "input")
    with pytest.raises(SignatureError, match=r"inner\(ctx, input, pool\) cannot be called with \(ctx, input\)"):
        check_call(functools.wraps(inner)(lambda *args: None), "ctx", "input")
