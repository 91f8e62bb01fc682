"""Raises the threshold of Python's cyclic collector, which is the whole process's, for as long as someone asks.

A live agent is some fifteen objects that make no garbage, so at the default threshold the collector spends much of a
wide run in looking at them again and again.
"""

import gc
import threading
from collections.abc import Callable

_lock = threading.RLock()
_asked: list[int] = []
_before = 0


def raise_threshold(threshold: int) -> Callable[[], None]:
    """The highest that is asked for holds. Call what this gives, once, to take the request back."""
    global _before

    def take_back() -> None:
        with _lock:
            in_force = max([_before, *_asked])
            _asked.remove(threshold)
            if gc.get_threshold()[0] == in_force:  # Otherwise the host has set its own since.
                _apply()

    with _lock:
        _before = _before if _asked else gc.get_threshold()[0]
        _asked.append(threshold)
        _apply()
    return take_back


def _apply() -> None:
    if _before:  # At 0 the collector is off.
        gc.set_threshold(max([_before, *_asked]))
