"""The inbox of an actor that blocks on a thread of its own, made to share the GIL well with the loop."""

import asyncio
import queue
import threading
import time
from typing import Any

COURTESY_EVERY_SECONDS = 0.001
COURTESY_SECONDS = 0.00002


class BlockingInbox:
    """What the loop sends in one turn is handed over together, so the thread wakes once and finds all of it.

    A busy loop lets go of the GIL in each turn, and has it back before a thread that waits for it has woken. Python
    counts that as a turn for the thread, and so never forces a switch: beside a coroutine that computes, the thread
    would starve. So while it has work, the loop now and then stays away for long enough.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        """Made on the loop's thread."""
        self._loop = loop
        self._thread = threading.get_ident()
        self._queue: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._gathered: list[Any] = []
        self._taken: list[Any] = []
        self._idle = True
        self._courteous = False
        self._handed_at = 0.0
        self.closed = False

    def put(self, envelope: Any) -> None:
        if threading.get_ident() != self._thread or not self._loop.is_running():
            self._queue.put([envelope])
            return
        if not self._gathered:
            self._loop.call_soon(self._hand_over)
        self._gathered.append(envelope)

    def get(self) -> Any:
        if not self._taken:
            self._idle = self._queue.empty()
            self._taken = self._queue.get()
            self._idle = False
            self._taken.reverse()
        return self._taken.pop()

    def empty(self) -> bool:
        return not self._taken and self._queue.empty()

    def _hand_over(self) -> None:
        envelopes, self._gathered = self._gathered, []
        self._queue.put(envelopes)
        self._handed_at = self._loop.time()
        if not self._courteous:
            self._courteous = True
            self._loop.call_later(COURTESY_EVERY_SECONDS, self._give_way)

    def _give_way(self) -> None:
        self._courteous = not (self.closed or (self._idle and self._queue.empty()))
        if self._courteous:
            time.sleep(COURTESY_SECONDS)
            waited = self._loop.time() - self._handed_at  # Work that takes long is waiting for something else.
            self._loop.call_later(min(max(COURTESY_EVERY_SECONDS, waited / 20), 0.05), self._give_way)
