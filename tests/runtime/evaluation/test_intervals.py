"""The intervals hold the true value about 95 times in 100."""

import random
from math import comb
from statistics import fmean

import pytest

from tellask.runtime.evaluation import intervals


def holds(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize("count", [5, 10, 50])
def test_that_of_a_pass_rate_also_near_its_ends(count):
    found = [intervals.of_pass_rate([1] * passes + [0] * (count - passes)) for passes in range(count + 1)]

    def coverage(rate):
        return sum(
            comb(count, n) * rate**n * (1 - rate) ** (count - n) for n, each in enumerate(found) if holds(each, rate)
        )

    coverages = [coverage(percent / 100) for percent in range(1, 100)]
    assert (min(coverages) > 0.9, 0.95 < fmean(coverages) < 0.97) == (True, True)
    assert found[-1][0] < found[-1][1] == 1


@pytest.mark.parametrize("repeat", [1, 5])
def test_that_of_a_change_when_some_cases_are_hard_for_both_sides(repeat):
    rng = random.Random(1)

    def change():
        ease = rng.choice([0.05, 0.85])
        return sum((rng.random() < ease + 0.1) - (rng.random() < ease) for _ in range(repeat)) / repeat

    assert sum(holds(intervals.of_pass_rate_change([change() for _ in range(20)]), 0.1) for _ in range(300)) > 276


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (5, 2.776), (6, 2.571), (11, 2.228), (101, 1.984)])
def test_that_of_other_scores_is_students(count, quantile):
    """These values have a mean of 1 and a standard error of 1."""
    low, high = intervals.of_mean([count] + [0] * (count - 1))
    assert (1 - low, high - 1) == pytest.approx((quantile, quantile), rel=0.001)


def test_there_is_none_without_a_spread():
    assert intervals.of_mean([3]) is intervals.of_mean([0.1] * 9) is None
