"""A clock for tests, under which three days pass in an instant."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta

from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.clock import ManualClock
from ..actors.kernel.future import Future, answered
from ..topology import timing


class VirtualClock:
    """Stands still until it is advanced. Give it to a `System`, or to one after another to test a restart.

    It times events, `ctx.sleep`, the timeouts of `ctx`'s waits and of asks, and delayed messages. It starts at `start`,
    a datetime or seconds since the epoch, and by default now.
    """

    def __init__(self, start: datetime | float | None = None) -> None:
        try:
            at = timing.checked(None, start, None, None, None).at
        except ValueError as error:
            raise Refused(str(error).replace("`at`", "a clock's start")) from None
        self._clock = ManualClock(time.time() if at is None else at)
        self._systems: list[Callable[[], Future[None]]] = []
        self._last: Future[None] = answered(None)

    def now(self) -> float:
        """In seconds since the epoch."""
        return self._clock.now()

    def advance(self, seconds: float | timedelta) -> Future[None]:
        """Move on by this much. All that falls due on the way is handled in order, each to its end, at its own time."""
        try:
            span = timing.seconds(seconds, "the time to advance by") or 0
        except ValueError as error:
            raise Refused(str(error)) from None
        before, done = self._last, Future[None]()
        self._last = done
        threading.Thread(target=self._advance, args=(before, span, done), name="tellask-clock", daemon=True).start()
        return done

    def _advance(self, before: Future[None], seconds: float, done: Future[None]) -> None:
        try:
            with suppress(Exception):
                before.get()
            until = self.now() + seconds
            self._wait_until_idle()
            while self._clock.step(until):
                self._wait_until_idle()
        except Exception as error:
            done.fail(error)
        else:
            done.resolve()

    def _wait_until_idle(self) -> None:
        """One system may give another work, so each is asked once for each of them."""
        for idle in list(self._systems) * len(self._systems):
            try:
                idle().get()
            except SystemClosed:
                with suppress(ValueError):
                    self._systems.remove(idle)
