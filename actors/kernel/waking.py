"""Suspends and wakes the tasks that await a tellask future.

An `asyncio.Future` for each wait would do, but waking through one costs a sixth of an append. A `Sleeper` is the
least that asyncio accepts in its place, and one callback of the loop wakes all the sleepers that are ready.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any, NoReturn, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")


class RunQueue(Protocol[T]):
    """Items that are ready to run, in the order in which they will be. Any thread may append."""

    def append(self, item: T, /) -> None: ...

    def popleft(self) -> T: ...

    def __len__(self) -> int: ...


class Waker:
    """Wakes the sleepers of one loop. It must be created on that loop's thread."""

    __slots__ = ("context", "due", "loop", "ready", "thread")

    def __init__(self, loop: asyncio.AbstractEventLoop, ready: "RunQueue[Sleeper] | None" = None) -> None:
        self.loop = loop
        self.thread = threading.get_ident()
        self.context = contextvars.Context()
        self.ready: RunQueue[Sleeper] = deque[Sleeper]() if ready is None else ready
        self.due = False

    def schedule(self) -> None:
        self.due = True
        call = self.loop.call_soon if threading.get_ident() == self.thread else self.loop.call_soon_threadsafe
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is left to wake.
            call(self.wake_all, context=self.context)

    def wake_all(self) -> None:
        ready = self.ready
        try:
            for _ in range(len(ready)):
                sleeper = ready.popleft()
                if (resume := sleeper.resume) is not None:
                    sleeper.resume = None
                    sleeper.context.run(resume, sleeper)
        finally:
            # No sleeper is missed: it appends itself and then reads `due`, and this does the reverse.
            self.due = False
            if ready:
                self.schedule()


class Sleeper(Struct, eq=False):
    """What one task yields to its loop for one wait. Calling it, from any thread, wakes the task."""

    _waker: Waker
    _loop: asyncio.AbstractEventLoop
    _asyncio_future_blocking: bool = True
    resume: "Callable[[Sleeper], object] | None" = None
    context: Any = None
    result: Callable[[], None] = NoneType
    """The task calls this as it wakes. `NoneType` is the cheapest callable that returns None."""

    def __call__(self) -> None:
        waker = self._waker
        waker.ready.append(self)
        if not waker.due:
            waker.schedule()

    def add_done_callback(self, resume: Callable[["Sleeper"], object], *, context: contextvars.Context) -> None:
        self.resume = resume
        self.context = context

    def cancel(self, msg: object = None) -> bool:
        self.result = partial(_raise_cancelled, () if msg is None else (msg,))
        self()
        return True


def _raise_cancelled(args: tuple[object, ...]) -> NoReturn:
    raise asyncio.CancelledError(*args)
