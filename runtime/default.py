"""The one system that a process shares."""

import atexit
from contextlib import suppress

import pykka

from ..actors.kernel.forks import ForkGuard
from .system import System

EXIT_SECONDS = 10

_guard = ForkGuard()
_system: System | None = None


def default_system() -> System:
    """The process's own system, on the default store and a thread of its own, built by whichever thread asks first.

    After it is closed, and in a forked child, the next call builds a new one. It is closed when the process exits.
    """
    global _system
    with _guard:
        if _system is None or _system.closed:
            _system = System()
        return _system


@atexit.register
def _close() -> None:
    if _system is not None:
        with suppress(pykka.Timeout, RuntimeError):
            _system.close().get(timeout=EXIT_SECONDS)
