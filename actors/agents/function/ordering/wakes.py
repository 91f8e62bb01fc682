"""Logs what moves a function on besides its results, and holds a replay to that record.

There are two kinds. A wait is *cut short*, as by the timer of `asyncio.wait_for`: replay must cut it short again, at
the same point. Or the function only slept or did I/O while results came, and may have looked at which had: replay must
have given it the same ones when it goes on. Either way, later results are held back until then.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from ....kernel.actor import logger
from ....log.events import Woken
from ....log.folds.branch import BranchHistory
from ....session.messages import Append
from ...branch import BranchActor
from .results import Results

HOLD_SECONDS = 5.0
"""Replay waits for a logged wake for twice as long as it took, and for this long besides."""
WOKEN_OTHERWISE = "a timeout or event of the code's own did not come as it did before. Use ctx.wait(timeout=)"


class Wakes:
    """It lives on the loop. `on_release` is called when a result that was held back may go on."""

    def __init__(
        self, actor: BranchActor, history: BranchHistory, results: Results, on_release: Callable[[], None]
    ) -> None:
        self.ahead = deque(history.notes.wakes)
        """The logged wakes that the replay has not come to yet."""
        self.diverged: str | None = None
        """Why the function may have seen something else than it did live."""
        self.active_at = actor.kernel.loop.time()
        self._actor = actor
        self._results = results
        self._on_release: Callable[[], None] | None = on_release
        self._effects = len(history.effects)
        self._cancels = [ordinal for ordinal, _ in history.notes.cancelled]
        self._latest: list[Woken] = []
        """The wakes since the function last started an effect, whether or not they were in the log."""
        self._hold: asyncio.TimerHandle | None = None
        self._warned = False

    def close(self) -> None:
        self._on_release = None
        self._end_hold()

    def holds(self, seq: int) -> bool:
        """Whether the result with this seq came after the next wake."""
        if not self.ahead or seq <= self.ahead[0].after:
            return False
        self.hold_for(self.ahead[0].seconds)
        return True

    def hold_for(self, seconds: float) -> None:
        if self._hold is None:
            self._hold = self._actor.kernel.loop.call_later(2 * seconds + HOLD_SECONDS, self.diverge)

    def is_behind(self) -> bool:
        """Whether a logged result that comes before the next wake has not been delivered."""
        first = self._results.first()
        if first is None or first[1] not in self._results.recorded:
            return False
        return not self.ahead or first[0] <= self.ahead[0].after

    def is_replaying(self, effects: int) -> bool:
        """Whether the log has more of what the function did, after this many effects."""
        while self._cancels and self._cancels[-1] < effects and self._cancels[-1] not in self._results.outstanding:
            self._cancels.pop()
        return bool(effects < self._effects or self.ahead or self._cancels)

    def cut_short(self, effects: int, *, missed: bool, warn: bool) -> bool:
        """A wait has ended without its result. With `missed`, that had been delivered, but too late to be seen.

        True if that was so live. The result has been held back here, and the caller has to deliver it now.
        """
        after = self._results.previous_seq if missed else self._results.last_seq
        wake = self._note(effects, after, cut_short=True, missed=missed)
        if not self.is_replaying(effects):
            self._log(wake)
            if warn:
                self.warn()
            return False
        logged = self.ahead[0] if self.ahead else None
        if logged is None or not logged.cut_short or logged.effects != effects or missed or self.is_behind():
            self.diverge()
            return False
        self._latest[-1] = self._pass()
        return logged.missed

    def went_on(self, effects: int, *, by_itself: bool, until: int | None = None) -> None:
        """The function acts on what it has seen. It has passed the wakes up to here, or up to the seq `until`."""
        if by_itself and not self.is_replaying(effects):
            self._log(self._note(effects, self._results.last_seq))
        while self.ahead and self.ahead[0].effects <= effects and (until is None or self.ahead[0].seq < until):
            if self.ahead[0].cut_short or self.is_behind():
                self.diverge()
            else:
                self._pass()
                self._note(effects, self._results.last_seq)

    def waits_again(self, effects: int, *, by_itself: bool) -> None:
        """The function now waits for a result. Any look that it took after a sleep or I/O is behind it."""
        if not self.ahead:
            self.went_on(effects, by_itself=by_itself)
        elif not (wake := self.ahead[0]).cut_short and wake.effects <= effects and not self.is_behind():
            self.went_on(effects, by_itself=False, until=wake.seq + 1)

    def take_over(self, ordinal: int) -> None:
        """The record has been discarded from this ordinal on, and with it the wakes that led there."""
        self.ahead.clear()
        self._effects, self._cancels, self.diverged = 0, [], None
        latest, self._latest = self._latest, []
        for wake in latest:
            if wake.effects == ordinal:
                self._log(wake)
        self.release()

    def diverge(self, why: str = WOKEN_OTHERWISE) -> None:
        """The function runs freely until it next acts, and fails there."""
        self.diverged = self.diverged or why
        self.ahead.clear()
        self.release()

    def release(self) -> None:
        self._end_hold()
        if self._on_release:
            self._on_release()

    def _pass(self) -> Woken:
        wake = self.ahead.popleft()
        self.release()
        return wake

    def _note(self, effects: int, after: int, *, cut_short: bool = False, missed: bool = False) -> Woken:
        actor, now = self._actor, self._actor.kernel.loop.time()
        wake = Woken(
            run=actor.run.id,
            branch=actor.path,
            effects=effects,
            after=after,
            seconds=round(now - self.active_at, 3),
            cut_short=cut_short,
            missed=missed,
        )
        if self._latest and self._latest[-1].effects != effects:
            self._latest.clear()
        self._latest.append(wake)
        self.active_at = now
        return wake

    def _log(self, wake: Woken) -> None:
        if self._on_release and not self.diverged and not self._actor.is_ending:
            self._actor.ask_session(Append(wake))

    def warn(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "%s stopped waiting for a step, call or message, or polled one, on a timer or event that the log "
                "does not hold. Each replay has to wait for that again, and fails if it does not come. Use "
                "ctx.wait(futures, timeout=) or ctx.receive(timeout=), and put other I/O inside ctx.step",
                self._actor.path,
            )

    def _end_hold(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
