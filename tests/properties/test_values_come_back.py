"""A value of any type comes back from the log equal, live and on replay, or is refused at once."""

import dataclasses
from datetime import UTC, datetime

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from support import WAIT, completed, finish, topology
from value_types import annotations, records, with_a_value

import tellask

pytestmark = pytest.mark.slow
EXAMPLES = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
    phases=[Phase.generate],  # Each example makes classes, so shrinking takes minutes.
)


@pytest.fixture(scope="module")
def system():
    with tellask.System("memory", cache_seconds=0) as system:
        yield system


def exactly(value):
    """Stricter than `==`, for which 1 is True and an enum may be its value."""
    match value:
        case pydantic.BaseModel():
            parts = [vars(value), value.model_extra, value.__pydantic_private__]
        case msgspec.Struct():
            parts = msgspec.structs.astuple(value)
        case _ if dataclasses.is_dataclass(value):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        case dict():
            return dict, {(type(key), key): exactly(item) for key, item in value.items()}
        case list() | tuple():
            parts = value
        case datetime(tzinfo=zone) if zone:
            return datetime, value.astimezone(UTC)
        case _:
            return type(value), value
    return type(value), [exactly(part) for part in parts]


def check_refusal(error, typed):
    assert typed.lossy, error
    assert error.type in ("NotJSON", "ShapeError")
    assert error.traceback is None


@EXAMPLES
@given(with_a_value(annotations(2)))
def test_a_steps_result_is_equal_live_and_on_replay_or_the_step_fails(system, case):
    typed, value = case
    seen = []

    def make() -> typed.hint:
        return value

    async def main(ctx, input):
        seen.append(await ctx.step(make))
        await ctx.receive()

    run = system.start(topology(main=main))
    if (result := run.result().get(WAIT)).error:
        assert not seen
        return check_refusal(result.error, typed)
    run.send("go")
    completed(run.result().get(WAIT))
    assert list(map(exactly, seen)) == [exactly(value)] * 2
    return None


@EXAMPLES
@given(with_a_value(records(["model", "model", "checked", "dataclass", "struct"], 2)))
def test_a_record_reaches_the_next_agent_equal_or_fails_the_agent_that_returns_it(system, case):
    typed, value = case
    seen = []

    async def make(ctx, input):
        return [value]

    async def take(ctx, input: typed.hint):
        seen.append(input)

    agents = topology(
        main=tellask.Sequence(steps=["make", "each"]), make=make, each=tellask.Map(agent="take"), take=take
    )
    if error := finish(system, agents).error:
        assert error.branch == "main/make"
        check_refusal(error, typed)
    else:
        assert list(map(exactly, seen)) == [exactly(value)]
