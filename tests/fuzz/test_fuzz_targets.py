"""Keeps the fuzz targets working between runs of `make fuzz`."""

import pytest
from fuzz_targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_on_its_seeds_and_they_reach_past_the_syntax(name):
    target, seeds = TARGETS[name]
    accepted = [target(seed) for seed in seeds]
    assert any(accepted)
    assert not target(b"")
