"""Gives a function its results one at a time, in the order of the log, live and on replay.

A result is delivered only while some code waits for one, and only once the function has run as far as the last result
lets it. So what the function sees depends on the log alone, however it waits:

    slow, fast = ctx.step(a), ctx.step(b)    The log has b's end, and then a's. On replay both are there at once, but
    await asyncio.wait([slow, fast],         `a` is held back until the function has come out of `wait` and has
        return_when=FIRST_COMPLETED)         blocked again. So `done` holds `fast` alone, as it did live.

A thread has run as far as it can when it blocks in `.get()`. asyncio does not say when tasks have, so we let the loop
take `SETTLE_TURNS` turns after the last sign of activity.

The function may also be moved on by something that the log does not hold, such as the timer of `asyncio.wait_for`.
That is logged as `woken`. Replay then holds back all later results until the function has moved on again by itself.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ...kernel.actor import logger
from ...log.events import Woken
from ...session.messages import Append
from ..branch import BranchActor
from .asyncio_internals import AnyFuture, Parts, blocked_on, children_of, gather_of, only_awaits, parts_of
from .results import Results

SETTLE_TURNS = 10
"""A result takes three turns to reach a task through `asyncio.wait`, and two more for each task in between."""
MAX_BUSY_TURNS = 1000
"""A function that polls with `sleep(0)` gets its next result after this many turns."""
HOLD_SECONDS = 5.0
"""Replay waits for a logged wake for twice as long as it took, and for this long besides."""


class Order:
    """It lives on the loop. `owner` is the function's task, or None if the function runs on a thread."""

    def __init__(
        self, actor: BranchActor, wakes: Iterable[Woken] | None, recorded: int, on_rest: Callable[[set[Hashable]], None]
    ) -> None:
        """`recorded` is the number of effects in the log. With no `wakes`, as for a tool, none are logged.

        `on_rest` is called when the function can get no further, with the waiters that were woken since the last call.
        """
        self.results = Results()
        self.owner: asyncio.Task[Any] | None = None
        self.effects = 0
        """How many effects the function has started."""
        self.timed_out_at: int | None = None
        """How many effects it had started when a timer of its own last cut a wait short."""
        self.diverged = False
        """Whether the function was woken otherwise than the log says."""
        self.wakes = deque(wakes or ())
        self._actor = actor
        self._loop = actor.kernel.loop
        self._recorded = recorded
        self._on_rest: Callable[[set[Hashable]], None] | None = on_rest
        self._logs_wakes = wakes is not None
        self._turns = self._busy_turns = 0
        self._woken: set[Hashable] = set()
        self._watched: tuple[AnyFuture, Parts | None] | None = None
        self._gather: tuple[object, set[AnyFuture]] = None, set()
        self._moved_itself = self._warned = self._delivering = False
        self._active_at = self._loop.time()
        self._hold: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._on_rest = self._watched = self.owner = None
        self._logs_wakes = False
        self._release_hold()

    def wait_began(self, id: int, waiter: Hashable) -> None:
        self.results.add_waiter(id, waiter)
        if self.owner is None or (waiter is self.owner and len(self.results.outstanding) == 1):
            self.advance()  # No other code can be waiting for a result, so nothing has to settle.
        else:
            self.settle()

    def wait_abandoned(self, id: int, waiter: Hashable, *, delivered: bool) -> None:
        """An await was cancelled, or a `.get` timed out. A result that came at that instant was not seen."""
        self.results.remove_waiter(id, waiter)
        self._woken.add(waiter)
        self._wait_cut_short(not self._turns, self.results.previous_seq if delivered else self.results.last_seq)
        self.settle()

    def before_effect(self, ordinal: int) -> None:
        """The function starts or cancels an effect, or returns. From here on, the log depends on what it has seen."""
        self._check_owner()
        wake, self.effects = None, ordinal
        while self.wakes and self.wakes[0].effects <= ordinal:
            wake = self.wakes.popleft()
        if wake:
            self.diverged |= self._is_behind(wake.after)
            self._release_hold()
            self.settle()
        elif self.results.wanted and self.owner and (self._moved_itself or not self._turns):
            self._log_wake(self.results.last_seq)  # It slept or did I/O, and may have looked at what was done.
            self.settle()
        self._moved_itself, self._active_at = False, self._loop.time()

    def end(self, ordinal: int, value: object) -> None:
        """End an effect out of order, because the function has cancelled it or the run is stopping."""
        if woken := self.results.end(ordinal, value):
            self._woken |= woken
            self.settle()

    def settle(self) -> None:
        """Deliver nothing until the function's tasks have come to rest."""
        if self.owner is None:
            self.advance()
            return
        if not self._turns:
            self._loop.call_soon(self._turn)
        self._turns = SETTLE_TURNS

    def advance(self) -> None:
        """Deliver results, until one wakes a task."""
        if self._turns or self._delivering or self._on_rest is None:
            return
        self._check_owner()
        self._delivering = True
        try:
            while not self._turns and self._deliver_next():
                pass
        finally:
            self._delivering = False
        if not self._turns and self._on_rest is not None:
            woken, self._woken = self._woken, set()
            self._on_rest(woken)

    def _deliver_next(self) -> bool:
        results = self.results
        if not results.wanted or (first := results.first()) is None or (value := results.value(first[1])) is None:
            return False
        if self.wakes and first[0] > self.wakes[0].after:
            self._hold = self._hold or self._loop.call_later(2 * self.wakes[0].seconds + HOLD_SECONDS, self._give_up)
            return False
        woken = results.deliver()
        self._woken |= woken
        self._moved_itself, self._active_at = False, self._loop.time()
        if self.owner and woken and (results.wanted or woken != {self.owner}) and not self._only_gathers(woken, value):
            self.settle()
        return True

    def _only_gathers(self, woken: set[Hashable], value: object) -> bool:
        """Whether a result only fills its place in the gather that the function awaits, and so runs no code."""
        gather = gather_of(self.owner)
        if gather is None or len(woken) > 1 or isinstance(value, Exception) or getattr(value, "error", None):
            return False
        if self._gather[0] is not gather:
            self._gather = gather, {part for part in children_of(gather) if not part.done()}
        part, unfilled = next(iter(woken)), self._gather[1]
        if part not in unfilled or not only_awaits(part):
            return False
        unfilled.remove(part)
        return next(iter(unfilled), None) is not None and only_awaits(next(iter(unfilled))) and self.results.wanted

    def _turn(self) -> None:
        if (owner := self.owner) is None:
            self._turns = 0
            return
        self._check_owner()
        inner = blocked_on(owner)
        is_asyncio = isinstance(inner, asyncio.Future)
        if (inner is None or (is_asyncio and inner.done())) and self._busy_turns < MAX_BUSY_TURNS:
            self._busy_turns += 1
            self._turns = SETTLE_TURNS
        elif is_asyncio and self._watched is None and self.results.wanted:
            self._watched = inner, parts_of(owner, self.results.blocked)
            inner.add_done_callback(self._check_owner)
        self._turns -= 1
        if self._turns:
            self._loop.call_soon(self._turn)
        else:
            self._busy_turns = 0
            self.advance()

    def _check_owner(self, _: object = None) -> None:
        """If the function's own task has been woken, find out whether a result did that."""
        if self._watched is None or not self._watched[0].done():
            return
        (inner, parts), self._watched, at_rest = self._watched, None, not self._turns
        timed_out = parts is not None and parts.deadline is not None and self._loop.time() >= parts.deadline
        if timed_out or (at_rest and (inner.cancelled() or (parts and parts.is_race))):
            self._wait_cut_short(True, self.results.last_seq)
        else:
            self._moved_itself |= at_rest
        self.settle()

    def _wait_cut_short(self, by_timer: bool, after: int) -> None:
        """Code has stopped waiting for a result that it has not got. Unless `by_timer`, another result may be why."""
        if not self._logs_wakes or self._actor.is_ending:
            return
        self.timed_out_at = self.effects if by_timer else self.timed_out_at
        wake = self.wakes.popleft() if self.wakes and self.wakes[0].effects <= self.effects else None
        self._release_hold()
        if by_timer and self._is_behind(wake.after if wake else None):
            self._give_up()
        elif wake is None and self._log_wake(after) and by_timer and not self._warned:
            self._warned = True
            logger.warning(
                "%s stopped waiting for a step, call or message because of a timer or event that the log does not "
                "hold. Each replay has to wait for that again, and fails if it does not come. Use "
                "ctx.wait(futures, timeout=) or ctx.receive(timeout=), and put other I/O inside ctx.step",
                self._actor.path,
            )
        self._active_at = self._loop.time()

    def _is_behind(self, after: int | None) -> bool:
        """Whether the function, when it ran live, had a result by now that it has not got yet."""
        first, limit = self.results.first(), self.wakes[0].after if after is None and self.wakes else after
        return first is not None and first[1] in self.results.recorded and (limit is None or first[0] <= limit)

    def _log_wake(self, after: int) -> bool:
        actor, seconds = self._actor, round(self._loop.time() - self._active_at, 3)
        if not self._logs_wakes or self.wakes or self.effects < self._recorded or actor.is_ending:
            return False
        event = Woken(run=actor.run.id, branch=actor.path, effects=self.effects, after=after, seconds=seconds)
        actor.ask_session(Append(event))
        return True

    def take_over(self) -> None:
        """The rest of the record has been discarded."""
        self.wakes.clear()
        self._recorded, self.diverged = 0, False
        self._release_hold()
        self.settle()

    def _give_up(self) -> None:
        self.diverged = True
        self.wakes.clear()
        self._release_hold()
        self.settle()

    def _release_hold(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
