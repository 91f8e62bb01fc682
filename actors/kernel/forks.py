"""A mutex that a fork waits for.

A child process gets a copy of every lock and none of the threads that would release them, and some resources,
such as a database connection, must not be copied at all. So the thread that forks first takes every guard.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack

_FIRST_TIMEOUT_SECONDS = 0.02


class ForkGuard:
    """A reentrant mutex that no other thread holds when the process forks.

    `before` runs just before a fork and `in_child` just after it, in the child, both with every guard held.
    Guards may be nested in any one order, and made while another is held. One that is dropped is forgotten.
    """

    def __init__(self, before: Callable[[], None] | None = None, in_child: Callable[[], None] | None = None) -> None:
        self._lock = threading.RLock()
        self._before = before
        self._in_child = in_child
        with _registry:
            _guards.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class _Fork(threading.local):
    """What a thread holds while it forks."""

    def __init__(self) -> None:
        self.guards: list[ForkGuard] = []
        self.held = ExitStack()


_guards: weakref.WeakSet[ForkGuard] = weakref.WeakSet()
_registry = threading.RLock()
_fork = _Fork()


def _take_all(held: ExitStack) -> list[ForkGuard]:
    """Take every guard and then the registry, and leave their release to `held`.

    The order in which other threads nest guards is unknown, so the holder of one that stays busy may be waiting
    for one that is already taken here. Then all are given back, and the next try starts with the busy one.
    """
    first: ForkGuard | None = None
    timeout = _FIRST_TIMEOUT_SECONDS
    while True:
        with _registry:
            guards = sorted(_guards, key=lambda guard: guard is not first)
        for guard in guards:
            if not guard._lock.acquire(timeout=-1 if guard is guards[0] else timeout):
                first = guard
                timeout = min(timeout * 2, 1.0)
                break
            held.push(guard)
        else:
            held.enter_context(_registry)
            if set(_guards) <= set(guards):
                return guards
        held.close()


def _call_all(callbacks: Iterable[Callable[[], None] | None]) -> None:
    """Call every callback, even if an earlier one raises."""
    with ExitStack() as stack:
        for callback in filter(None, callbacks):
            stack.callback(callback)


def _before_fork() -> None:
    _fork.guards = _take_all(_fork.held)
    _call_all(guard._before for guard in _fork.guards)


def _release_all() -> None:
    _fork.guards = []
    _fork.held.close()


def _after_fork_in_child() -> None:
    try:
        _call_all(guard._in_child for guard in _fork.guards)
    finally:
        _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_release_all, after_in_child=_after_fork_in_child)
