"""A fork waits for every guard, and leaves each free on both sides."""

import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tellask.actors.kernel.forks import ForkGuard

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def holds_in_a_child(check):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    passed = False
    try:
        passed = check()
    finally:
        os._exit(0 if passed else 1)


def is_free(guard):
    taken = []

    def take():
        taken.append(guard._lock.acquire(blocking=False))
        if taken[0]:
            guard._lock.release()

    other = threading.Thread(target=take)
    other.start()
    other.join()
    return taken[0]


class Watched:
    """A guard's lock, which tells when another thread has come to it and when that thread has got it."""

    def __init__(self, guard):
        self.lock, guard._lock = guard._lock, self
        self.release = self.lock.release
        self.wanted, self.taken = threading.Event(), threading.Event()

    def acquire(self, *args, **options):
        forking = "timeout" in options
        if forking:
            self.wanted.set()
        got = self.lock.acquire(*args, **options)
        if forking and got:
            self.taken.set()
        return got


def test_a_guard_excludes_other_threads_and_not_its_holder():
    guard = ForkGuard()
    with guard, guard:
        assert not is_free(guard)
    assert is_free(guard)


def test_before_runs_in_the_parent_and_in_child_only_in_the_child_and_both_end_free():
    calls = []
    guard = ForkGuard(lambda: calls.append("before"), lambda: calls.append("in_child"))
    assert holds_in_a_child(lambda: calls == ["before", "in_child"] and is_free(guard))
    assert (calls, is_free(guard)) == (["before"], True)


def test_a_fork_waits_for_the_holder_and_covers_a_guard_that_is_made_meanwhile():
    guard, calls = ForkGuard(), []
    watched = Watched(guard)
    with ThreadPoolExecutor(1) as forker, guard:
        forked = forker.submit(holds_in_a_child, lambda: calls == ["holder", "before"])
        watched.wanted.wait()
        late = ForkGuard(lambda: calls.append("before"))
        calls.append("holder")
    assert (forked.result(), is_free(late)) == (True, True)


def test_guards_nested_in_either_order_do_not_deadlock_with_a_fork():
    guards = [ForkGuard(), ForkGuard()]
    # The fork takes them in one order, so one of these is the opposite.
    for outer, inner in (guards, guards[::-1]):
        watched = Watched(outer)
        with ThreadPoolExecutor(1) as forker, outer:
            forked = forker.submit(holds_in_a_child, lambda: all(map(is_free, guards)))
            watched.wanted.wait()
            with inner:
                assert not watched.taken.is_set()
        assert forked.result()


def test_a_holder_may_fork():
    guard = ForkGuard()
    with guard:
        assert holds_in_a_child(lambda: not is_free(guard))
    assert is_free(guard)


def test_a_dropped_guard_is_not_kept_by_a_fork():
    guard = ForkGuard()
    assert holds_in_a_child(lambda: True)
    reference = weakref.ref(guard)
    del guard
    assert reference() is None
