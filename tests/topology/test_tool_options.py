"""What `@tool` promises is never skipped in silence where the function is not a model's tool."""

import functools

import pytest
from support import completed, finish, topology

import tellask
from tellask import StateKey, tool

SAFEGUARDS = [{"needs_approval": True}, {"needs_approval": lambda amount: amount > 5}, {"timeout": 5}]


def pay(ctx, amount):
    ctx.deps.append(amount)
    return amount


def as_a_method(fn):
    return type("Till", (), {"pay": fn})().pay


def decorated(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


@pytest.mark.parametrize("options", SAFEGUARDS, ids=min)
def test_a_guarded_tool_is_refused_as_an_agent_or_a_reducer(options):
    guarded, message = tool(**options)(pay), f"pay has {min(options)} from @tool"
    with pytest.raises(tellask.TopologyError, match=f"agents.main.run: {message}"):
        topology(main=guarded)
    with pytest.raises(tellask.TopologyError, match=f"state.sum.reduce: {message}"):
        topology(main=pay, state={"sum": StateKey(reduce=guarded)})


@pytest.mark.parametrize("wrap", [lambda fn: fn, functools.partial, as_a_method, decorated])
@pytest.mark.parametrize("options", SAFEGUARDS, ids=min)
def test_a_guarded_tool_is_refused_as_a_step_and_does_not_run(system, options, wrap):
    paid = []
    result = finish(system, topology(main=lambda ctx, _: ctx.step(wrap(tool(**options)(pay)), ctx, 9).get()), deps=paid)
    assert (result.error.type, paid) == ("ContextError", [])
    assert f"pay has {min(options)} from @tool" in result.error.message


@pytest.mark.parametrize("fn", [tool(name="settle", idempotent=True)(pay), tool(tool(needs_approval=True)(pay))])
def test_a_tool_with_no_safeguard_may_be_an_agent_or_a_step(system, fn):
    assert completed(finish(system, topology(main=fn), 9, deps=[])) == 9
    assert completed(finish(system, topology(main=lambda ctx, _: ctx.step(fn, ctx, 9).get()), deps=[])) == 9
