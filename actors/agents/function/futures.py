"""The future of a step, a call or a wait. It tells its execution who waits for it, and who has seen its answer."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import pykka

from ...kernel.future import Future, fail_inherited, refuse_to_block_the_loop, this_thread
from ...log.failure import Failure
from ...log.folds.branch import Outcome

T = TypeVar("T")

Waiter: TypeAlias = "asyncio.Future[Any] | int"
"""A task, or the id of a thread."""
OBSERVER = 0
"""The waiter that stands for callbacks, and for a coroutine that polls. It never stops waiting."""
RECHECK_SECONDS = 0.01
_NOT_DONE = "the future is not done: await it, or give it to ctx.wait"


class Watcher(Protocol):
    def wait_began(self, future: "EffectFuture[Any]", waiter: Waiter, timeout: float | None = None) -> None: ...

    def wait_abandoned(self, future: "EffectFuture[Any]", waiter: Waiter) -> None: ...

    def time_out(self, future: "EffectFuture[Any]") -> bool:
        """This thread's time is up. False if it has to wait on, for a result that it had when it ran live."""

    def polled(self, future: "EffectFuture[Any]") -> None:
        """The code looks whether a future is done, which it is not yet."""

    def is_own_thread(self) -> bool:
        """Whether this is the thread of a plain function."""

    def seen(self, future: "EffectFuture[Any]", taker: "Waiter | None") -> None:
        """The code knows that the future is done. A `taker` is being handed its value or its error."""

    def cancel(self, future: "EffectFuture[Any]") -> None: ...


class _Flag(int):
    """`done` is an attribute of our futures and a method of asyncio's. This is both."""

    def __call__(self) -> bool:
        return bool(self)


class EffectFuture(Future[T]):
    """`await` it, `.get()` it, or give it to `ctx.wait` or to asyncio's ways of waiting.

    Only `cancel` stops its work. Cancelling an await of it, or a task that wraps it, cancels nothing else.
    """

    failure: Failure | None = None
    """How the log describes `error`."""
    outcome: Outcome | None = None
    """For a call, the called agent's outcome."""
    seen_at: int | None = None
    """How many effects the code had started when it learnt of the answer."""
    position = 0
    """Counts the function's futures in the order in which they were answered, from 1."""
    can_cancel = was_cancelled = _observed = False
    _listeners: tuple[tuple[Callable[[Self], object], Callable[[], object]], ...] = ()

    def __init__(self, watcher: Watcher | None = None, ordinal: int = 0) -> None:
        """Pykka's `map` and `join` create futures with no arguments."""
        super().__init__()
        self.ordinal = ordinal
        self.watcher = watcher

    def __hash__(self) -> int:
        return self.ordinal  # `asyncio.wait` gives sets, whose order must not depend on addresses.

    def cancel(self, msg: object = None) -> bool:
        """Stop this step, call or receive, which then fails with `Cancelled`. False if it was done already."""
        if self._done or not (self.can_cancel and self.watcher):
            return False
        self.watcher.cancel(self)
        return self.was_cancelled

    def cancelled(self) -> bool:
        return self.was_cancelled

    @property
    def done(self) -> _Flag:  # type: ignore[override]
        if (watcher := self.watcher) and not self._done:
            watcher.polled(self)
            with suppress(pykka.Timeout):  # A thread gets results only while it waits, so its look is a short wait.
                self._wait(watcher, 0) if watcher.is_own_thread() else self._observe()
        if watcher and self._done:
            watcher.seen(self, None)
        return _Flag(self._done)

    def result(self) -> T:
        """The value of a future that is done."""
        if not self._done:
            raise asyncio.InvalidStateError(_NOT_DONE)
        return self.get()

    def exception(self) -> BaseException | None:
        """The error of a future that is done, or None."""
        if not self._done:
            raise asyncio.InvalidStateError(_NOT_DONE)
        if self.error and self.watcher:
            self.watcher.seen(self, threading.get_ident())
        return self.error

    def on_done(self, callback: Callable[[], object]) -> None:
        super().on_done(callback)
        self._observe()

    def add_done_callback(
        self, callback: Callable[[Self], object], *, context: contextvars.Context | None = None
    ) -> None:
        loop = asyncio.get_running_loop()
        schedule = partial(loop.call_soon_threadsafe, callback, self, context=context or contextvars.copy_context())
        self._listeners += ((callback, schedule),)
        self.on_done(schedule)

    def remove_done_callback(self, callback: Callable[[Self], object]) -> int:
        removed = [schedule for each, schedule in self._listeners if each == callback]
        self._listeners = tuple(pair for pair in self._listeners if pair[0] != callback)
        for schedule in removed:
            self._forget(schedule)
        return len(removed)

    def get(self, timeout: float | None = None) -> T:
        if self.watcher:
            self._wait(self.watcher, timeout)
            self.watcher.seen(self, threading.get_ident())
        return super().get(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        if (watcher := self.watcher) is None:
            return (yield from super().__await__())
        waiter: Waiter = asyncio.current_task() or threading.get_ident()
        if not self._done:
            watcher.wait_began(self, waiter)
        try:
            value = yield from super().__await__()
        except BaseException as error:
            (watcher.seen if error is self.error else watcher.wait_abandoned)(self, waiter)
            raise
        watcher.seen(self, waiter)
        return value

    __iter__ = __await__

    def _observe(self) -> None:
        if self.watcher and not (self._done or self._observed):
            self._observed = True
            self.watcher.wait_began(self, OBSERVER)

    def _wait(self, watcher: Watcher, timeout: float | None) -> None:
        if not self._done:
            refuse_to_block_the_loop()
            fail_inherited()
            watcher.wait_began(self, threading.get_ident(), timeout)
            this_thread.wait(self, timeout)
        while not self._done:
            if watcher.time_out(self):
                raise pykka.Timeout(f"{timeout} seconds")
            this_thread.wait(self, RECHECK_SECONDS)
