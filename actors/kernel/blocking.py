"""The inbox of an actor that blocks on a thread of its own, made to share the GIL well with the loop."""

import queue
import threading
import time
from typing import Any

from .core import Kernel

MAX_GATHERED = 128
"""With this much in hand, the thread may as well work while the loop makes more."""
BUSY_LOOK_SECONDS = 0.0005
CALM_LOOK_SECONDS = 0.02
COURTESY_SECONDS = 0.00002


class BlockingInbox:
    """What the loop sends in one turn is handed over together, so the thread wakes once and finds all of it.

    A busy loop lets go of the GIL in each turn, and has it back before a thread that waits for it has woken. Python
    counts that as a turn for the thread, and so never forces a switch: beside a coroutine that computes, the thread
    would starve. So while it has work and the loop is busy, the loop now and then stays away for long enough.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.closed = False
        self._kernel = kernel
        self._loop = kernel.loop
        self._queue: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._gathered: list[Any] = []
        self._taken: list[Any] = []
        self._idle = True
        self._due = self._watching = False
        self._look_seconds = CALM_LOOK_SECONDS
        self._handed_at = self._looked_at = self._cpu_seconds = 0.0

    def put(self, envelope: Any) -> None:
        if threading.get_ident() != self._kernel.thread or self._kernel.closed:
            self._queue.put([envelope])
            return
        self._gathered.append(envelope)
        if not self._kernel.mail or len(self._gathered) >= MAX_GATHERED:
            self._hand_over()
        elif not self._due:
            self._due = True
            self._loop.call_soon(self._after_turn)

    def get(self) -> Any:
        if not self._taken:
            self._idle = self._queue.empty()
            self._taken = self._queue.get()
            self._idle = False
            self._taken.reverse()
        return self._taken.pop()

    def empty(self) -> bool:
        return not self._taken and self._queue.empty()

    def _after_turn(self) -> None:
        self._due = False
        if self._gathered:
            self._hand_over()

    def _hand_over(self) -> None:
        envelopes, self._gathered = self._gathered, []
        self._queue.put(envelopes)
        self._handed_at = time.monotonic()
        if not self._watching and self._loop.is_running():
            self._watching = True
            self._look_later()

    def _look_later(self) -> None:
        self._looked_at, self._cpu_seconds = time.monotonic(), time.thread_time()
        waited = self._looked_at - self._handed_at  # Work that takes long is waiting for something else.
        self._loop.call_later(min(max(self._look_seconds, waited / 20), CALM_LOOK_SECONDS), self._look)

    def _look(self) -> None:
        # Low, since on a crowded machine a busy loop gets only a part of the time.
        busy = time.thread_time() - self._cpu_seconds > (time.monotonic() - self._looked_at) * 0.4
        self._look_seconds = BUSY_LOOK_SECONDS if busy else min(self._look_seconds * 2, CALM_LOOK_SECONDS)
        self._watching = not (self.closed or (self._idle and self._queue.empty()))
        if self._watching:
            time.sleep(COURTESY_SECONDS)
            self._look_later()
