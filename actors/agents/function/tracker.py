"""Makes the futures that a function gets, and follows what its code does with them: who waits, and who has seen."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from ....topology.errors import TellaskError
from ...errors import ContextError, ReplayError
from ...kernel.future import Future
from ...log.events import EntityAnswered
from ...log.folds.branch import Outcome
from . import effects as requests
from .asyncio_internals import gather_of, only_awaits
from .blame import EffectFailures
from .calls import Calls
from .channel import Channel
from .futures import EffectFuture, Waiter

T = TypeVar("T")

Waited: TypeAlias = tuple[list[EffectFuture[T]], list[EffectFuture[T]]]


class Tracker:
    """It is made with the function's first step, call or wait, and is the `Watcher` of their futures."""

    def __init__(self, channel: Channel) -> None:
        self.failures = EffectFailures()
        self.calls: Calls | None = None
        self.has_tasks = False
        """Whether two tasks have awaited futures at once, other than for a gather of the function's own."""
        self.sent: Counter[tuple[str, str]] | None = None
        """How many messages the function has sent to each entity."""
        self._channel = channel
        self._answered = self._waits = 0

    def close(self) -> None:
        """The futures refer to this object, and a cycle would wait for the garbage collector."""
        self.calls = None
        self.failures.failed.clear()

    def future(self, ordinal: int, answer: Future[Any], result: Callable[[Any], T]) -> EffectFuture[T]:
        """The future for user code. Its result is made from `answer` in the same way, live and on replay."""
        future: EffectFuture[T] = EffectFuture(self, ordinal)

        def complete() -> None:
            if future.was_cancelled:
                return
            future.position = self._answered = self._answered + 1
            if answer.error:
                future.fail(answer.error)
                return
            end, channel = answer.get(), self._channel
            future.failure = None if isinstance(end, EntityAnswered) else getattr(end, "error", None)
            future.outcome = end if isinstance(end, Outcome) else None
            try:
                value = result(end)
            except Exception as error:
                self.failures.failed.append(future)
                if future.outcome and future.failure and future.failure.type == ReplayError.__name__:
                    future.seen_at, channel.fault = channel.ordinal, channel.fault or error  # No handler may hide that.
                future.fail(error)
            else:
                future.resolve(value)

        answer.on_done(complete)
        return future

    def wait(
        self, futures: list[EffectFuture[T]], count: int, timer: int | None, fired: Future[Any]
    ) -> Future[Waited[T]]:
        """The future of a `ctx.wait`. `timer` is the ordinal of its timeout, which answers `fired`."""

        def split(_: object) -> Waited[T]:
            done = sorted((future for future in futures if future.position), key=attrgetter("position"))
            for future in done:
                self.seen(future, None)
            if timer is not None and len(done) < count and fired.done and not fired.error:
                self.failures.given_up.append((timer, self._channel.ordinal))
            return done, [future for future in futures if not future.position]

        self._waits += 1
        request = requests.StartWait(-self._waits, tuple(future.ordinal for future in futures), count, timer)
        return self.future(request.id, self._channel.send(request), split)

    def merge_calls(self, *, returning: bool = False) -> None:
        """Only the function's own thread may change its state. Results that another thread took merge later."""
        channel = self._channel
        if self.calls and (returning or channel.is_on_its_thread()):
            try:
                self.calls.merge(channel.state, channel.ordinal, returning=returning)
            except Exception as error:
                channel.fault = channel.fault or error

    def wait_began(self, future: EffectFuture[Any], waiter: Waiter, timeout: float | None = None) -> None:
        if (channel := self._channel).closed:
            return
        self._note_race(future, waiter)
        if isinstance(waiter, asyncio.Future) and waiter is not channel.task:
            self._note_gather(future, waiter)
            others = channel.effects.order.results.blocked if channel.effects else ()
            self.has_tasks |= len(others) > (channel.task in others) and gather_of(channel.task) is None
        if channel.effects and channel.task and channel.is_on_its_thread():
            channel.effects.order.wait_began(future.ordinal, waiter)
        else:
            effects = channel.ordinal if waiter == channel.thread else None
            channel.post(requests.WaitBegan(future.ordinal, _id_of(waiter), timeout, effects))

    def wait_abandoned(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if (channel := self._channel).closed:
            return
        if channel.effects and channel.task and channel.is_on_its_thread():
            missed = bool(future.position) and future.seen_at is None
            channel.effects.wait_abandoned(future.ordinal, waiter, missed=missed)
        else:
            channel.post(requests.AbandonWait(future.ordinal, _id_of(waiter)))

    def time_out(self, future: EffectFuture[Any]) -> bool:
        """The loop decides, so that the result cannot come between the timeout and its being logged."""
        return bool(self._channel.post(requests.AbandonWait(future.ordinal, threading.get_ident())).get())

    def polled(self, future: EffectFuture[Any]) -> None:
        channel = self._channel
        if channel.effects and channel.task and channel.is_on_its_thread() and not channel.closed:
            channel.effects.order.polled(future.ordinal)

    def is_own_thread(self) -> bool:
        return self._channel.task is None and self._channel.is_on_its_thread()

    def seen(self, future: EffectFuture[Any], taker: "Waiter | None") -> None:
        channel = self._channel
        if future.seen_at is None:
            future.seen_at = channel.ordinal
        self._note_race(future, taker)
        if isinstance(future.error, TellaskError) and not future.failure and isinstance(taker, asyncio.Task):
            taker.add_done_callback(_read_error)
        if taker is not None and future.outcome is not None and self.calls:
            self._note_gather(future, taker)
            self.calls.took(future, by_owner=taker in (channel.task, channel.thread))
            self.merge_calls()

    def cancel(self, future: EffectFuture[Any]) -> None:
        if (channel := self._channel).closed:
            return
        if not channel.is_on_its_thread():
            raise ContextError("only the thread that runs the agent or tool may cancel one of its effects")
        channel.before_cancel(future.ordinal)
        self.failures.given_up.append((future.ordinal, channel.ordinal))
        future.position = self._answered = self._answered + 1
        future.was_cancelled, future.seen_at = True, channel.ordinal
        future.fail(requests.cancelled())
        channel.cancel(future.ordinal)

    def _note_gather(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if self.calls and self._channel.is_on_its_thread():
            self.calls.awaited(future, waiter, self._channel.task)

    def _note_race(self, future: EffectFuture[Any], waiter: "Waiter | None") -> None:
        """Only the function's own await, and its own gather of futures, hide when a result came."""
        channel = self._channel
        if (raced := channel.actor.kernel.raced) is None or (waiter and waiter in (channel.task, channel.thread)):
            return
        if not (only_awaits(waiter) and gather_of(channel.task) and future.error is None):
            raced.add((channel.actor.path, future.ordinal))


def _read_error(task: "asyncio.Task[Any]") -> None:
    """asyncio logs the error of a task that nobody awaits, but a cancel or a run that has stopped is not its fault."""
    if not task.cancelled():
        task.exception()


def _id_of(waiter: Waiter) -> int:
    return waiter if isinstance(waiter, int) else id(waiter)
