"""Records a run with one topology, and replays it with another."""

import pytest
from support import events, finish

import tellask
from tellask.testing import Departure, replay


def record(topology, input=None, *, status, model=None, **options):
    with tellask.System("memory") as system:
        result = finish(system, topology, input, model=model, session="s", **options)
        assert result.status == status, result
        return events(system, "s")


def departure(topology, log, kind="departure", **options):
    with pytest.raises(Departure) as raised:
        replay(topology, log, **options)
    (finding,) = raised.value.findings
    assert finding.kind == kind, finding
    return finding


def until(log, kind, count=1):
    """The log as a crash right after that event would leave it."""
    return log[: [event.seq for event in log if event.kind == kind][count - 1]]


def charge(order=None):
    return "receipt"


def reserve(order=None):
    return "reserved"


def decline(order=None):
    raise ValueError("declined")


async def echo(ctx, input):
    return input


async def waits(ctx, input):
    await ctx.step(charge)
    return (await ctx.receive()).data


async def waits_after_another_step(ctx, input):
    await ctx.step(reserve)
    return await waits(ctx, input)


@tellask.tool(needs_approval=True)
def refund(amount: int) -> str:
    """Pay money back."""
    return "paid"
