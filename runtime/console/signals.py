"""Handles Ctrl-C, whatever the user's code is doing."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

STOP_SECONDS = 1.0
"""After a second Ctrl-C, how long the run gets to stop cleanly. The log is safe even if it does not."""


def in_a_thread(work: Callable[[], object], after: float = 0) -> None:
    timer = threading.Timer(after, work)
    timer.daemon = True
    timer.start()


@contextmanager
def on_signals(
    handler: Callable[[int, FrameType | None], object], numbers: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
) -> Iterator[None]:
    """Uses `signal.signal`, not the loop's handlers, which would not run while the user's code blocks the loop."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(partial(signal.signal, number, signal.signal(number, handler)))
        yield
