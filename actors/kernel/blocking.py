"""The inbox of an actor that blocks on a thread of its own. It keeps that thread from starving for the GIL."""

import queue
import threading
import time
from typing import Any

from .dispatcher import LOOP_ENDED, Kernel

MAX_BUFFERED = 128
"""This many messages are handed to the thread at once, without waiting for the loop's turn to end."""
BUSY_CHECK_SECONDS = 0.0005
CALM_CHECK_SECONDS = 0.02
YIELD_SECONDS = 0.00002
LOOP_CHECK_SECONDS = 0.5
"""How often the idle thread looks whether the loop has been closed, of which asyncio tells nobody."""


class BlockingInbox:
    """Buffers what the loop sends in one turn, so that the thread wakes once and finds all of it.

    A busy loop releases the GIL in each turn and retakes it before a waiting thread has woken. Python counts that as
    a switch and never forces one, so the thread would starve. While the thread has work, the loop therefore sleeps
    for `YIELD_SECONDS` now and then.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.closed = False
        self._kernel = kernel
        self._loop = kernel.loop
        self._queue: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._buffer: list[Any] = []
        self._taken: list[Any] = []
        self._idle = True
        self._due = self._watching = False
        self._check_seconds = CALM_CHECK_SECONDS
        self._handed_at = self._checked_at = self._cpu_seconds = 0.0

    def put(self, envelope: Any) -> None:
        if self.closed:
            self._kernel.refuse(envelope.reply_to)
        elif threading.get_ident() != self._kernel.thread or self._kernel.closed:
            self._queue.put([envelope])
        else:
            self._buffer.append(envelope)
            if not self._kernel.run_queue or len(self._buffer) >= MAX_BUFFERED:
                self._hand_over()
            elif not self._due:
                self._due = True
                self._loop.call_soon(self._after_turn)

    def get(self) -> Any:
        if not self._taken:
            self._idle = self._queue.empty()
            self._taken = self._next_envelopes()
            self._idle = False
            self._taken.reverse()
        return self._taken.pop()

    def empty(self) -> bool:
        return not self._taken and self._queue.empty()

    def _next_envelopes(self) -> list[Any]:
        while True:
            try:
                return self._queue.get(timeout=LOOP_CHECK_SECONDS)
            except queue.Empty:
                if self._loop.is_closed():
                    self._kernel.close(LOOP_ENDED)

    def _after_turn(self) -> None:
        self._due = False
        if self._buffer:
            self._hand_over()

    def _hand_over(self) -> None:
        envelopes, self._buffer = self._buffer, []
        self._queue.put(envelopes)
        self._handed_at = time.monotonic()
        if not self._watching and self._loop.is_running():
            self._watching = True
            self._check_later()

    def _check_later(self) -> None:
        self._checked_at, self._cpu_seconds = time.monotonic(), time.thread_time()
        waited = self._checked_at - self._handed_at  # Slow work is blocked on I/O, so check less often.
        self._loop.call_later(min(max(self._check_seconds, waited / 20), CALM_CHECK_SECONDS), self._check)

    def _check(self) -> None:
        # The threshold is low because a busy loop on a loaded machine gets only part of a core.
        busy = time.thread_time() - self._cpu_seconds > (time.monotonic() - self._checked_at) * 0.4
        self._check_seconds = BUSY_CHECK_SECONDS if busy else min(self._check_seconds * 2, CALM_CHECK_SECONDS)
        self._watching = not (self.closed or (self._idle and self._queue.empty()))
        if self._watching:
            time.sleep(YIELD_SECONDS)
            self._check_later()
