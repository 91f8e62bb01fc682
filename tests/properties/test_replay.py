"""Whatever a function waits for, and wherever its run stops, it sees on replay what it saw live."""

import pytest
from functions import ASYNC, OWN_TIMERS, plain_programs, programs
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from replays import replay_everywhere

from tellask.actors.agents.function.ordering.results import Results

STEP, RECEIVE, CALL = ("step", False), ("receive", None), ("worker", [])
SEEDS = st.integers(0, 1000)


def search(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate],  # Each example is dozens of runs, so shrinking would take minutes.
    )


def functions(names, **size):
    return programs(names, **size) | plain_programs(names, **size)


@search(8)
@given(functions(ASYNC, depth=0, size=2), SEEDS)
@example([("as_completed", [STEP, CALL, STEP], STEP, True), ("take", RECEIVE, 0)], 1)
@example([("wait", [STEP, RECEIVE, STEP], 2, 0.03), ("cancel", 0), ("group", [STEP], False, 1)], 2)
def test_a_small_function_replays_truly(program, seed):
    replay_everywhere(program, seed)


@search(4)
@given(functions(OWN_TIMERS, depth=0, size=2), SEEDS)
@example([("limit", [STEP, STEP], 0.001, False), ("cancel", 0), ("cancel", 0)], 3)
@pytest.mark.slow
def test_a_small_function_with_timers_of_its_own_replays_truly_or_fails(program, seed):
    replay_everywhere(program, seed, may_fail=True)


@pytest.mark.slow
@search(20)
@given(functions(ASYNC, size=3), SEEDS)
def test_a_function_replays_truly(program, seed):
    replay_everywhere(program, seed)


@pytest.mark.slow
def test_a_function_with_timers_of_its_own_replays_truly_and_seldom_fails():
    counts = []

    @search(20)
    @given(functions((*ASYNC, *OWN_TIMERS * 2), size=3), SEEDS)
    def check(program, seed):
        counts.append(replay_everywhere(program, seed, may_fail=True))

    check()
    runs, refused = map(sum, zip(*counts, strict=True))
    assert refused < runs / 50


@pytest.mark.slow
def test_the_first_releases_order_of_delivery_is_caught(monkeypatch):
    """It gave a replay the recorded results in the order in which the function had asked for them."""
    place = Results.place

    def in_call_order(self, ordinal, seq):
        place(self, ordinal, ordinal - 1000 if ordinal in self.recorded else seq)

    def race_under_some_seeds():
        for seed in range(3):
            replay_everywhere([("race", [STEP, STEP], True, "FIRST_COMPLETED"), ("take", RECEIVE, 0)], seed)

    race_under_some_seeds()
    monkeypatch.setattr(Results, "place", in_call_order)
    with pytest.raises(AssertionError, match="worker saw something else"):
        race_under_some_seeds()
