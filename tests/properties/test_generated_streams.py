"""Generated topologies with streaming maps, which wait for people, fail, and are mended and retried."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from support import WAIT, events
from support.checkpoints import assert_saved_whole, at_small_scale
from test_generated import assert_as_interpreted, check, simulate
from topologies import World, attended_descriptions, build

import tellask
from tellask.actors.log.events import encode_event
from tellask.runtime.simulation.real_run import run_to_horizon, start_real_run
from tellask.testing import VirtualClock, replay


def attend(system, clock, run):
    while (result := run_to_horizon(system, clock, run)).status == "waiting":
        wait = result.waits[-1]
        (run.approve(wait.id) if wait.kind == "approval" else run.send("go", wait.agent)).get(WAIT)
    return result


def check_streams(description, seeds):
    (topology, model), world = build(description), World()
    with (
        at_small_scale(keeps_results=description["keeps_results"]),
        tellask.System("memory", {"default": model}, clock=(clock := VirtualClock()), cache_seconds=0) as system,
    ):
        first = attend(system, clock, start_real_run(system, topology, description["input"], deps=world, session="s"))
        assert_as_interpreted(description, first, world)
        for world.is_mended in False, True:
            attend(system, clock, system.resume(topology, "s", deps=world, retry_failed=True))
        calls, log = (world.sources_begun, len(world.delivered)), events(system, "s")
        report = simulate(topology, seeds=seeds, deps=world, recorded=(system, "s"))
    for end in {first.seq, *range(len(log), 0, -(len(log) // seeds or 1))}:
        assert replay(topology, log[:end], session="s", deps=world).runs == 1
    assert (world.sources_begun, len(world.delivered)) == calls
    assert_saved_whole(map(encode_event, log))
    return report


@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(attended_descriptions)
@pytest.mark.slow
def test_a_generated_stream_is_the_same_under_every_schedule_in_replay_and_from_a_checkpoint(description):
    check_streams(description, seeds=3)


def test_a_retry_that_a_conflict_cuts_short_under_one_schedule_is_no_divergence():
    def function(name, *ops):
        return {"kind": "function", "name": name, "plain": False, "ops": list(ops)}

    writes = {"op": "set", "key": "flag", "wait": True}
    callee = function("function0", writes, {"op": "emit", "wait": True}, {"op": "broken", "every": 3})
    calls = {"op": "call", "agents": [callee], "catch": False, "meanwhile": None}
    root = {"kind": "stream", "name": "stream2", "agent": function("function1", calls, {"op": "sleep", "seconds": 0})}
    root |= {"items": 3, "join": "settled", "max_failures": None, "max_concurrency": 1, "collect": True}
    root |= {"isolate": False, "source": None, "cursor_every": 1, "unreadable": None, "sink": "async"}
    report = check_streams({"root": root, "input": 0, "attended": True, "keeps_results": False}, seeds=3)
    assert report.result.error.type == "StateConflict"
    assert report.compared


@pytest.mark.parametrize(
    "first", [{"op": "tell", "seconds": 3600}, {"op": "steps", "count": 1, "plain": False}], ids=["tell", "step"]
)
def test_items_that_only_some_schedules_begin_before_a_conflict_are_no_divergence(first):
    ops = [first, {"op": "set", "key": "plain", "wait": True}]
    root = {"kind": "stream", "name": "stream1", "agent": {"kind": "function", "name": "function0", "plain": False}}
    root |= {"items": 9, "join": "all", "max_failures": None, "max_concurrency": 1, "collect": True}
    root |= {"isolate": False, "source": None, "cursor_every": 0, "unreadable": None, "sink": "async"}
    root["agent"]["ops"] = ops
    assert check({"root": root, "input": 0}, seeds=10).result.error.type == "StateConflict"


def test_an_item_that_keeps_the_slot_from_one_that_failed_in_the_recording_is_no_divergence():
    ops = [{"op": "fail", "every": 4, "in_step": True}, {"op": "set", "key": "flag", "wait": True}]
    ops += [{"op": "sleep", "seconds": 0}, {"op": "steps", "count": 1, "plain": False}]
    agent = {"kind": "function", "name": "function0", "plain": False, "ops": ops}
    root = {"kind": "stream", "name": "m1", "agent": agent, "items": 9, "join": "all", "max_failures": None}
    root |= {"max_concurrency": 1, "collect": True, "isolate": False, "source": "async", "cursor_every": 0}
    root |= {"unreadable": None, "sink": "plain"}
    assert check({"root": root, "input": 21}, seeds=3).result.error.type == "PlannedError"
