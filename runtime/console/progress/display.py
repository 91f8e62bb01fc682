"""A run's progress on standard error: a live tree on a terminal, a plain line now and then elsewhere, and notices."""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Self

from ....actors.log.events import Event, RunSlept
from ..terminal import is_screen
from ..text import one_line, wait_line
from . import tree
from .counts import ProgressCounts

MAX_NOTICES = 20
NOTICE_CHARACTERS = 300
FIRST_LINE_SECONDS = 10.0
MAX_LINE_SECONDS = 3600.0
"""The time between plain lines doubles up to this, so a long run leaves few."""


class ProgressDisplay:
    """The tree is shown inside a `with` block. The counts carry over from one such block to the next."""

    def __init__(self, *, quiet: bool = False, now: Callable[[], float] = time.time) -> None:
        self.counts = ProgressCounts()
        self._now = now
        self._notices = 0
        self._caught_up = False
        self._line_seconds = FIRST_LINE_SECONDS
        self._next_line = now() + FIRST_LINE_SECONDS
        self._screen = None
        if not quiet and is_screen(sys.stderr):
            from .screen import Screen

            self._screen = Screen(sys.stderr)

    def __enter__(self) -> Self:
        self._caught_up = False
        if self._screen:
            self._screen.show()
        return self

    def stop(self, *exc_info: object) -> None:
        if self._screen:
            self._screen.hide()

    __exit__ = stop

    def print(self, text: str) -> None:
        """Print a line above the tree. Any thread may call this."""
        sys.stderr.write(f"{text}\n")

    def add(self, events: Iterable[Event], resumed_at: int) -> None:
        """Count events. Those up to the seq `resumed_at` were logged before this command, and get no notices."""
        for event in events:
            notice = self.counts.add(event)
            self._caught_up = event.seq > resumed_at
            if notice:
                self._notice(f"{event.branch}: {one_line(notice, NOTICE_CHARACTERS)}")
            elif type(event) is RunSlept and not self._screen:  # The tree lists the waits.
                for wait in islice(self.counts.projection.waits.values(), tree.MAX_WAITS):
                    self._notice(wait_line(wait))

    def _notice(self, line: str) -> None:
        if self._caught_up and self._notices <= MAX_NOTICES:
            self._notices += 1
            self.print("(more in `tellask log`)" if self._notices > MAX_NOTICES else line)

    def draw(self) -> None:
        now = self._now()
        clock = self.counts.projection.seconds(now)
        if self._screen:
            width, height = self._screen.usable_size()
            lines = tree.frame(self.counts, clock, width, height) if self._caught_up else [[("starting", "dim")]]
            self._screen.draw(lines[:height], width)
        elif self._caught_up and now >= self._next_line:
            self._line_seconds = min(2 * self._line_seconds, MAX_LINE_SECONDS)
            self._next_line = now + self._line_seconds
            self.print(tree.summary(self.counts, clock))
