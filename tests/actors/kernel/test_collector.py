"""`System(gc_threshold=)`."""

import gc

import pytest
from support import WAIT

import tellask


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    gc.set_threshold(700, 11, 12)
    yield
    gc.set_threshold(*before)


def test_the_highest_threshold_holds_until_its_system_closes():
    systems = [tellask.System("memory", gc_threshold=each) for each in (90_000, 50_000, 10, None)]
    seen = [gc.get_threshold()[:2]]
    for system in systems:
        system.close().get(WAIT)
        seen.append(gc.get_threshold()[:2])
    assert seen == [(each, 11) for each in (90_000, 50_000, 700, 700, 700)]


def test_what_the_host_sets_meanwhile_stays():
    with tellask.System("memory", gc_threshold=90_000):
        gc.set_threshold(1234)
    assert gc.get_threshold()[0] == 1234


@pytest.mark.parametrize("wrong", [0, True, "many"])
def test_a_wrong_threshold_is_refused(wrong):
    with pytest.raises(tellask.Refused, match="gc_threshold"):
        tellask.System("memory", gc_threshold=wrong)
