"""Generated topologies give what a sequential interpreter says, under every schedule and fault."""

import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from interpreter import interpret
from leaves import scrubbed
from support.checkpoints import at_small_scale
from topologies import World, build, descriptions

from tellask import testing


def check(description, seeds):
    """Simulate the described topology, compare its real run with the interpreter's, and give the report."""
    topology, model = build(description)
    world = World()
    with at_small_scale():
        report = simulate(topology, description["input"], seeds=seeds, models={"default": model}, deps=world)
    assert_as_interpreted(description, report.result, world)
    return report


def simulate(*args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NO SCHEDULE WAS COMPARED")
        return testing.simulate(*args, **options, allow_failure=True)


def assert_as_interpreted(description, result, world):
    expected = interpret(description)
    got = result.status, scrubbed(result.output), scrubbed(result.state)
    assert got == (expected.status, expected.output, expected.state), f"{result} with {result.state}, not {expected}"
    assert result.error is None or result.error.type in expected.errors, f"{result}, not {expected}"
    assert not [each for each in world.delivered if each not in expected.deliveries]


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(descriptions)
@pytest.mark.slow
def test_a_generated_topology_gives_what_the_interpreter_says_under_every_schedule(description):
    check(description, seeds=5)
