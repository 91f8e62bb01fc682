"""A run's progress on standard error: a live tree on a terminal, a plain line now and then elsewhere, and notices."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import Self

from ....actors.log.events import Event
from ....actors.ports.model import Usage
from ..terminal import is_screen
from ..text import one_line
from . import tree
from .counts import ProgressCounts

MAX_NOTICES = 20
NOTICE_CHARACTERS = 300
FIRST_LINE_SECONDS = 10.0
MAX_LINE_SECONDS = 3600.0
"""The time between plain lines doubles up to this, so a long run leaves few."""


class Progress:
    """The tree is shown inside a `with` block. The counts carry over from one such block to the next."""

    def __init__(self, *, quiet: bool = False, now: Callable[[], float] = time.time) -> None:
        self._tally = ProgressCounts()
        self._now = now
        self._notices = 0
        self._is_current = False
        self._line_seconds = FIRST_LINE_SECONDS
        self._next_line = now() + FIRST_LINE_SECONDS
        self._screen = None
        if not quiet and is_screen(sys.stderr):
            from .screen import Screen

            self._screen = Screen(sys.stderr)

    @property
    def usage(self) -> Usage:
        return self._tally.usage

    def __enter__(self) -> Self:
        self._is_current = False
        if self._screen:
            self._screen.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._screen:
            self._screen.close()

    def say(self, text: str) -> None:
        """Print a line above the tree. Any thread may call this."""
        sys.stderr.write(f"{text}\n")

    def see(self, events: Iterable[Event], news_after: int) -> None:
        """Count events. Those up to the seq `news_after` are a resumed run's past, whose trouble is not told again."""
        for event in events:
            notice = self._tally.see(event)
            self._is_current = event.seq > news_after
            if notice and self._is_current and self._notices <= MAX_NOTICES:
                self._notices += 1
                line = f"{event.branch}: {one_line(notice, NOTICE_CHARACTERS)}"
                self.say("(more in `tellask log`)" if self._notices > MAX_NOTICES else line)

    def draw(self) -> None:
        now = self._now()
        clock = self._tally.clock(now)
        if self._screen:
            width, height = self._screen.room()
            lines = tree.frame(self._tally, clock, width, height) if self._is_current else [[("starting", "dim")]]
            self._screen.draw(lines[:height], width)
        elif self._is_current and now >= self._next_line:
            self._line_seconds = min(2 * self._line_seconds, MAX_LINE_SECONDS)
            self._next_line = now + self._line_seconds
            self.say(tree.summary(self._tally, clock))
