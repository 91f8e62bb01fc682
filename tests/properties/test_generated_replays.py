"""The code that made a log never departs from it, wherever the run was cut off."""

import pytest
from hypothesis import HealthCheck, given, settings
from support import events, finish
from topologies import build, descriptions

import tellask
from tellask.testing import replay


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(descriptions)
@pytest.mark.slow
def test_a_generated_topology_replays_its_own_log_and_each_prefix_of_it(description):
    topology, model = build(description)
    with tellask.System("memory") as system:
        first = finish(system, topology, description["input"], model=model, session="s", deps=set())
        finish(system, topology, description["input"], model=model, session="s", deps=set())
        log = events(system, "s")
    assert replay(topology, log, session="s").runs == 2
    for end in range(1, first.seq + 1):
        assert replay(topology, log[:end], session="s").runs == 1
