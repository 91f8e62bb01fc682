"""Generated systems of entities end as a sequential interpreter says, under every schedule and fault, and replay."""

import warnings
from functools import partial

import pytest
from entity_topologies import LONG, build, descriptions, interpret
from hypothesis import HealthCheck, given, settings
from support import WAIT, completed
from support.entities import check_logs

import tellask
from tellask import testing


def check_entities(description, seeds):
    """Run the described system, compare it with the interpreter, replay and simulate it, and give the report."""
    topology, clock = build(description), testing.VirtualClock()
    with tellask.System("memory", clock=clock) as system, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NO SCHEDULE WAS COMPARED")
        system.host(topology, deps=(tried := set()))
        run = system.start(topology, session="s", deps=tried)
        clock.advance(LONG - 1).get(WAIT)
        output, found = list(completed(run.result().get(WAIT)).values()), system.entities(topology).get(WAIT)
        assert not [each for each in found if each.busy or each.pending]
        check_logs(system)
        for info in system.sessions().get(WAIT):
            testing.replay(topology, recorded=(system, info.session), deps=tried)
        simulate = partial(testing.simulate, topology, recorded=(system, "s"), deps=tried)
        if description["racy"]:
            return check_rules(simulate, run.result().get(WAIT), seeds)
        states = {(each.entity, each.key): system.entity(topology, each.entity, each.key).state() for each in found}
        totals = {address: state.get(WAIT)["total"] for address, state in states.items() if state.get(WAIT)}
        assert (output, totals) == interpret(description)
        return simulate(seeds=seeds)


def check_rules(simulate, result, seeds):
    """A schedule may end otherwise because of the order of messages, but may not hang or break a rule."""
    report = testing.Report(result, schedules=seeds)
    for seed in range(1, seeds + 1):
        try:
            report.faults += simulate(seed=seed).faults
        except testing.Divergence as found:
            if "it depends on the order of messages" not in str(found):
                raise
    return report


@settings(max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(descriptions())
@pytest.mark.slow
def test_generated_entities_end_as_the_interpreter_says_under_every_schedule(description):
    check_entities(description, seeds=4)
