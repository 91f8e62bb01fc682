"""Handles Ctrl-C, whatever the user's code is doing."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import TypeVar

STOP_SECONDS = 1.0
"""After a second Ctrl-C, how long the run gets to stop cleanly. The log is safe even if it does not."""
GRACE_SECONDS = 86400.0
"""After a first Ctrl-C, calls in flight finish however long they take."""
STOPPING = "Stopping: calls in flight will finish first. Press Ctrl-C again to stop at once."
WAKE_SECONDS = 0.1

T = TypeVar("T")


async def interruptibly(work: Awaitable[T]) -> T:
    """Wakes the loop now and then, since a signal that comes just before a wait does not interrupt it."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=WAKE_SECONDS)
    return task.result()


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
