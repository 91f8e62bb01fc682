"""The code that made a log never departs from it, wherever the run was cut off."""

import pytest
from hypothesis import HealthCheck, given, settings
from support import events
from topologies import World, build, descriptions

import tellask
from tellask.runtime.simulation.real_run import run_to_horizon
from tellask.testing import VirtualClock, replay


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(descriptions)
@pytest.mark.slow
def test_a_generated_topology_replays_its_own_log_and_each_prefix_of_it(description):
    topology, model = build(description)
    with tellask.System("memory", {"default": model}, clock=(clock := VirtualClock())) as system:
        results = []
        for _ in range(2):
            run = system.start(topology, description["input"], session="s", deps=World())
            results.append(run_to_horizon(system, clock, run))  # `advance` would wait for an agent that hangs.
        log = events(system, "s")
    assert replay(topology, log, session="s").runs == 2
    for end in range(1, results[0].seq + 1):
        assert replay(topology, log[:end], session="s").runs == 1
