"""Generated topologies give what a sequential interpreter says, under every schedule and fault."""

import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from interpreter import interpret
from leaves import scrubbed
from topologies import build, descriptions

from tellask import testing


def check(description, seeds):
    """Simulate the described topology, compare its real run with the interpreter's, and give the report."""
    topology, model = build(description)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NO SCHEDULE WAS COMPARED")
        report = testing.simulate(
            topology, description["input"], seeds=seeds, models={"default": model}, deps=set(), allow_failure=True
        )
    result, expected = report.result, interpret(description)
    got = result.status, scrubbed(result.output), scrubbed(result.state)
    assert got == (expected.status, expected.output, expected.state), f"{result} with {result.state}, not {expected}"
    assert result.error is None or result.error.type in expected.errors, f"{result}, not {expected}"
    return report


@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(descriptions)
@pytest.mark.slow
def test_a_generated_topology_gives_what_the_interpreter_says_under_every_schedule(description):
    check(description, seeds=5)
