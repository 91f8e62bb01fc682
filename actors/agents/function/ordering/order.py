"""Gives a function its results one at a time, in the order of the log, live and on replay.

A result is delivered only while some code waits for one, and only once the function has run as far as the last result
lets it. So what the function sees depends on the log alone, however it waits:

    slow, fast = ctx.step(a), ctx.step(b)    The log has b's end, and then a's. On replay both are there at once, but
    await asyncio.wait([slow, fast],         `a` is held back until the function has come out of `wait` and has
        return_when=FIRST_COMPLETED)         blocked again. So `done` holds `fast` alone, as it did live.

A thread has run as far as it can when it blocks in `.get()`. asyncio does not say when tasks have, so we let the loop
take `SETTLE_TURNS` turns after the last sign of activity.

The function may also be moved on by something that the log does not hold, such as the timer of `asyncio.wait_for`.
This module notices that, and wakes.py logs it.
"""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any

from ....kernel.actor import logger
from ....log.folds.branch import BranchHistory
from ...branch import BranchActor
from .. import asyncio_internals as tasks
from ..asyncio_internals import AnyFuture, Parts, blocked_on, gather_of, only_awaits
from ..futures import OBSERVER, EffectFuture
from .results import Results
from .unordered import Sensitivity, UnorderedLog
from .wakes import Wakes

SETTLE_TURNS = 10
"""A result takes three turns to reach a task through `asyncio.wait`, and two more for each task in between."""
MAX_BUSY_TURNS = 1000
"""A function that polls with `sleep(0)` gets its next result after this many turns."""
_LOOSE_TASKS = (
    "has tasks that go on with other work after their results, or that nothing awaits when those come. They may end in "
    "another order on replay, which fails if a later step or call then gets other arguments. Give the futures "
    "themselves to ctx.wait or asyncio.wait, and do a task's other work inside its step"
)
_NOT_GIVEN = (
    "is told that a future is not done, though its work has ended: a function is given results only while it waits. "
    "Use ctx.wait(futures, timeout=0)"
)
_TIMEOUT_OR_RESULT = "whether a timeout of the code's own came before a result"


class Order:
    """It lives on the loop. `owner` is the function's task, or None if the function runs on a thread."""

    def __init__(
        self, actor: BranchActor, history: BranchHistory, on_rest: Callable[[set[Hashable]], None], *, is_tool: bool
    ) -> None:
        """`on_rest` is called when the function can get no further, with the waiters woken since the last call."""
        self.results = Results()
        self.wakes = Wakes(actor, history, self.results, self.settle)
        self.owner: asyncio.Task[Any] | None = None
        self.effects = 0
        """How many effects the function has started."""
        self.timed_out_at: int | None = None
        """How many effects it had started when a timer of its own last cut a wait short."""
        self.unplaced = 0
        """How many replayed receives may yet turn out to have a result that comes before the live ones."""
        self.is_unsure = False
        """Whether the function may see its tasks end in an order that the log does not hold."""
        self.unknown: str | None = None
        """What a log of release 0.1.0 would have to say for this replay to be certain."""
        self._may_guess = history.notes.may_guess
        self._first_task: object = None
        self._has_loose_task, self._unawaited = False, 0
        self._warned: tuple[str, ...] = ()
        self._actor = actor
        self._loop = actor.kernel.loop
        self._on_rest: Callable[[set[Hashable]], None] | None = on_rest
        self._is_tool = is_tool
        """A tool that runs again is free to take another path, so its wakes are not logged."""
        self._old_log = history.notes.unordered and UnorderedLog(history.notes.unordered, self._loop.time())
        self._turns = self._busy_turns = 0
        self._woken: set[Hashable] = set()
        self._last_woken: set[Hashable] = set()
        self._watched: tuple[AnyFuture, Parts | None] | None = None
        self._gather: tuple[object, set[AnyFuture]] = None, set()
        self._thread_deadline: float | None = None
        self._moved_itself = self._delivering = False

    def close(self) -> None:
        self._on_rest = self._watched = self.owner = self._first_task = None
        self.wakes.close()

    def wait_began(self, id: int, waiter: Hashable, timeout: float | None = None) -> None:
        """`timeout` is that of a thread's `.get`."""
        self.results.add_waiter(id, waiter)
        self._thread_deadline = None if timeout is None else self._loop.time() + timeout
        if self.owner is None or (waiter is self.owner and len(self.results.outstanding) == 1 and not self._old_log):
            self.advance()  # No other code can be waiting for a result, so nothing has to settle.
        else:
            self._watch_owner()
            self.settle()

    def wait_abandoned(self, id: int, waiter: Hashable, *, missed: bool = False) -> None:
        """An await was cancelled, or a `.get` timed out. With `missed`, its result had just come, and was not seen."""
        self.results.remove_waiter(id, waiter)
        self._woken.add(waiter)
        self._wait_cut_short(by_timer=not self._turns, missed=missed)
        self.settle()

    def may_time_out(self, id: int, thread: int) -> bool:
        """A thread's `.get` may not time out once it has its answer, nor before the results that it had live."""
        if thread not in self.results.waiters(id):
            return False
        if self._old_log and (first := self.results.first()):
            return self._old_log.came_later(first[0], self.effects) is not None
        return not self.wakes.is_behind()

    @property
    def thread_has_timeout(self) -> bool:
        return self._thread_deadline is not None

    def polled(self, ordinal: int) -> None:
        """The function has found a future not done. If it had slept before, replay must let it find that again."""
        self._check_owner()
        if self._moved_itself and not self._is_tool:
            self.wakes.warn()
            self.wakes.waits_again(self.effects, by_itself=True)
            self._moved_itself = False
        elif self.results.value(ordinal) is not None and ordinal not in self.results.recorded and not self._turns:
            self._warn(_NOT_GIVEN)

    def started(self, effects: int) -> None:
        """The function has started this many effects."""
        self.effects = effects
        if self._old_log and self._old_log.covers(effects):
            self._old_log.started(effects - 1, self._loop.time())
        else:
            self._old_log = None

    def before_acting(self, effects: int, until: int | None = None) -> None:
        """The function starts an effect, cancels one that was logged at `until`, or returns."""
        self._check_owner()
        self.effects = effects
        by_itself = self._moved_itself or (self.results.wanted and self.owner is not None and not self._turns)
        if not self._is_tool and (by_itself or self.wakes.ahead):
            self.wakes.went_on(effects, by_itself=by_itself, until=until)
        self._moved_itself, self.wakes.active_at = False, self._loop.time()
        if self._old_log:
            self.wakes.release()
        elif self.results.wanted:
            self.settle()

    def take_over(self, ordinal: int) -> None:
        """The record has been discarded from this ordinal on."""
        self._old_log = None
        self.wakes.take_over(ordinal)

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
            while not self._turns and self.results.wanted and self._is_next_due():
                self._deliver()
        finally:
            self._delivering = False
        if not self._turns and self._on_rest is not None:
            woken, self._woken = self._woken, set()
            self._check_tasks(self._last_woken, at_rest=True)
            self._last_woken = set()
            self._on_rest(woken)

    def _is_next_due(self) -> bool:
        first, wakes = self.results.first(), self.wakes
        if first is None or self.results.value(first[1]) is None:
            return False
        if self.unplaced and first[1] not in self.results.recorded:
            return False
        may_have_looked = self._moved_itself or (wakes.ahead and not wakes.ahead[0].cut_short)
        if may_have_looked and not self._is_tool and self._waits_for_a_result():
            wakes.waits_again(self.effects, by_itself=self._moved_itself)
            self._moved_itself = False
        if self._old_log and not wakes.diverged:
            return self._is_due_in(self._old_log, first[0])
        return not self._turns and not wakes.holds(first[0])

    def _deliver(self) -> None:
        results = self.results
        self._check_tasks(self._last_woken, at_rest=True)
        woken, value = results.deliver()
        self._last_woken = woken
        self._woken |= woken
        self._check_tasks(woken, at_rest=False)
        self.wakes.active_at = self._loop.time()
        if self._old_log:
            self._old_log.reached(results.last_seq, self._loop.time())
        if self.owner and woken and (results.wanted or woken != {self.owner}) and not self._only_gathers(woken, value):
            self.settle()

    def _only_gathers(self, woken: set[Hashable], value: object) -> bool:
        """Whether a result only fills its place in the gather that the function awaits, and so runs no code."""
        gather = gather_of(self.owner)
        if gather is None or len(woken) > 1 or _is_failure(value):
            return False
        if self._gather[0] is not gather:
            parts = {part for part in tasks.children_of(gather) if not part.done()}
            self._gather = gather, parts if all(map(only_awaits, parts)) else set()
        part, unfilled = next(iter(woken)), self._gather[1]
        if part not in unfilled:
            return False
        unfilled.remove(part)
        return bool(unfilled) and self.results.wanted

    def _waits_for_a_result(self) -> bool:
        blocked = self.results.blocked
        return self.owner is None or any(
            part in blocked or (isinstance(part, EffectFuture) and part.ordinal in self.results.outstanding)
            for part, _ in tasks.walk(self.owner, blocked)
        )

    def _is_due_in(self, log: UnorderedLog, seq: int) -> bool:
        """Hold back a result that the function went on without. Fail if the log does not say what it saw."""
        now, deadlines = self._loop.time(), self._deadlines()
        if (seconds := log.came_later(seq, self.effects)) is not None:
            if deadlines or self.owner is None or not self._waits_for_a_result() or self._sensitivity() == "batch":
                self.wakes.hold_for(max([seconds, *(deadline - now for deadline in deadlines)]))
                return False
            self.wakes.diverge("the code now waits for a result that it had not had by then")
        elif log.may_have_timed_out(seq, self.effects, deadlines, now):
            self._does_not_know(_TIMEOUT_OR_RESULT)
        elif self.results.is_first_wanted() and (sees := self._sensitivity()) != "nothing":
            other = self.results.next_wanted()
            if other and log.may_have_come_with(seq, other, self.effects, sees, now):
                self._does_not_know("which of two results that came together the code saw first", sees=sees)
        return True

    def _does_not_know(self, what: str, *, sees: Sensitivity = "batch") -> None:
        """Tasks that merely end in another order seldom matter, so such a run goes on, as it did in that release."""
        if sees == "ends":
            self._warn(f"is replayed in the order of the log, since release 0.1.0 did not record {what}")
        elif not self._may_guess:
            self.unknown = self.unknown or what
            self.wakes.diverge()

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned += (what,)
            logger.warning("%s %s", self._actor.path, what)

    def _check_tasks(self, woken: set[Hashable], *, at_rest: bool) -> None:
        """Notice tasks that can end in another order on replay, although they get their results in the same."""
        blocked = self.results.blocked
        for task in () if self._is_tool or self.is_unsure else woken:
            if not isinstance(task, asyncio.Task) or task is self.owner:
                continue
            self._first_task = self._first_task or task
            if at_rest:
                self._has_loose_task |= not (
                    task.done() or task in blocked or only_awaits(task) or tasks.parts_of(task, blocked)
                )
            else:
                self._unawaited += not tasks.is_awaited(task)
            if (self._has_loose_task and task is not self._first_task) or self._unawaited > 1:
                self.is_unsure = True
                self._warn(_LOOSE_TASKS)

    def _deadlines(self) -> list[float]:
        if self.owner is None:
            return [] if self._thread_deadline is None else [self._thread_deadline]
        agents_own = self._actor.clock and self._actor.clock.when()
        return [each for each in tasks.deadlines_of(self.owner, self.results.blocked) if each != agents_own]

    def _sensitivity(self) -> Sensitivity:
        blocked, first = self.results.blocked, self.results.first()
        if self.owner is None or self.owner in blocked:
            return "nothing"
        nested = [parts for _, parts in tasks.walk(self.owner, blocked) if parts]
        fails = first is not None and _is_failure(self.results.value(first[1]))
        runs_code = not all(only_awaits(waiter) for waiter in blocked if waiter != OBSERVER)
        if any(parts.gives_batches(on_failure=fails) for parts in nested):
            return "batch"
        if any(parts.is_race and parts.return_when is None for parts in nested):
            return "order"
        return "ends" if fails or runs_code else "nothing"

    def _turn(self) -> None:
        if (owner := self.owner) is None:
            self._turns = 0
            return
        self._check_owner()
        inner = blocked_on(owner)
        if (
            inner is None or (isinstance(inner, asyncio.Future) and inner.done())
        ) and self._busy_turns < MAX_BUSY_TURNS:
            self._busy_turns += 1
            self._turns = SETTLE_TURNS
        elif self._watched is None:
            self._watch_owner()
        self._turns -= 1
        if self._turns:
            self._loop.call_soon(self._turn)
        else:
            self._busy_turns = 0
            self.advance()

    def _watch_owner(self) -> None:
        inner = blocked_on(self.owner)
        if self._watched is None and isinstance(inner, asyncio.Future) and not inner.done() and self.results.wanted:
            self._watched = inner, tasks.parts_of(self.owner, self.results.blocked)
            inner.add_done_callback(self._check_owner)

    def _check_owner(self, _: object = None) -> None:
        """If the function's own task has been woken, find out whether a result did that."""
        if self._watched is None or not self._watched[0].done():
            return
        (inner, parts), self._watched, at_rest = self._watched, None, not self._turns
        if parts is None:
            self._moved_itself = True
        elif parts.has_timed_out(self._loop.time()) or (at_rest and parts.is_race):
            self._wait_cut_short(by_timer=True)
        elif inner.cancelled():
            self._wait_cut_short(by_timer=at_rest)
        else:
            self._moved_itself |= at_rest
        self.settle()

    def _wait_cut_short(self, *, by_timer: bool, missed: bool = False) -> None:
        """Code has stopped waiting for a result that it has not got. Unless `by_timer`, another result may be why."""
        if self._is_tool or self._on_rest is None or self._actor.is_ending:
            return
        self.timed_out_at = self.effects if by_timer else self.timed_out_at
        self._moved_itself = False
        if self._old_log:
            first = self.results.first()
            if by_timer and first and self._old_log.came_later(first[0], self.effects) is None:
                self._does_not_know(_TIMEOUT_OR_RESULT)
        elif self.wakes.cut_short(self.effects, missed=missed, warn=by_timer):
            first = self.results.first()
            if first and self.results.value(first[1]) is not None:
                self._deliver()
            else:
                self.wakes.diverge()


def _is_failure(value: object) -> bool:
    return isinstance(value, Exception) or bool(getattr(value, "error", None)) or getattr(value, "sent", 0) is None
