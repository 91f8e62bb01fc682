"""The default `System`, which all callers in a process share."""

import atexit
from contextlib import suppress

import pykka

from ..actors.kernel.forks import ForkGuard
from .system import System

EXIT_SECONDS = 10

_guard = ForkGuard()
_system: System | None = None


def default_system() -> System:
    """The process's shared system. The first call builds it, with the default store and a thread of its own.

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
