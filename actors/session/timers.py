"""The timers of a live run. Each tells the session actor a `Timeout`."""

import asyncio
import math
from typing import Literal, TypeAlias

from ..kernel.actor import LoopActor
from ..kernel.clock import Timer
from ..message import Frozen

Reason: TypeAlias = Literal["max_seconds", "grace", "deadline", "idle"]


class Timeout(Frozen, frozen=True):
    """A timer of the live run went off. `serial` tells it from a late one that an earlier run had set."""

    serial: int
    reason: Reason
    time: float = 0


class RunTimers:
    """At most one timer for each reason. Of two, the earlier stays."""

    def __init__(self, actor: LoopActor) -> None:
        self.serial = 0
        self._actor = actor
        self._timers: dict[Reason, Timer] = {}
        self._deadline = math.inf

    def set(self, seconds: float, reason: Reason) -> None:
        timer = self._timers.get(reason)
        if (
            not isinstance(timer, asyncio.TimerHandle)
            or not 0 < timer.when() - self._actor.kernel.loop.time() < seconds
        ):
            self.cancel(reason)
            self._timers[reason] = self._actor.tell_later(seconds, Timeout(self.serial, reason))

    def set_deadline(self, time: float) -> None:
        """A deadline is a time of the system's clock, which may be a virtual one."""
        if time < self._deadline:
            self.cancel("deadline")
            self._deadline = time
            self._timers["deadline"] = self._actor.tell_at(time, Timeout(self.serial, "deadline", time))

    def cancel(self, reason: Reason) -> None:
        if reason == "deadline":
            self._deadline = math.inf
        if timer := self._timers.pop(reason, None):
            timer.cancel()

    def cancel_all(self) -> None:
        self._deadline = math.inf
        while self._timers:
            self._timers.popitem()[1].cancel()
