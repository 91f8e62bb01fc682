"""The future of a step, a call or a wait. It reports when user code waits for it and when that gets its result."""

import asyncio
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

from ...kernel.future import Future
from ...log.branch import Outcome
from ...log.failure import Failure

T = TypeVar("T")

Waiter: TypeAlias = "asyncio.Future[Any] | int"
"""A task, or the id of a thread."""


class Watcher(Protocol):
    def waiting(self, waiter: Waiter, future: "EffectFuture[Any] | None") -> None:
        """A task or thread has begun to wait for a future, or has stopped waiting if it is None."""

    def taken(self, future: "EffectFuture[Any]", waiter: Waiter) -> None:
        """A task or thread is being handed this future's value or error."""


class EffectFuture(Future[T]):
    failure: Failure | None = None
    """How the log describes `error`."""
    outcome: Outcome | None = None
    """For a call, the called agent's outcome."""
    seen_at: int | None = None
    """How many effects the code had started when it got the answer."""

    def __init__(self, watcher: Watcher | None = None, ordinal: int = 0, *, may_idle: bool = False) -> None:
        """Pykka's `map` and `join` create futures with no arguments."""
        super().__init__()
        self.ordinal = ordinal
        self._watcher = watcher
        self._may_idle = may_idle

    def get(self, timeout: float | None = None) -> T:
        with self._watched(threading.get_ident()):
            return super().get(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        with self._watched(asyncio.current_task() or 0):
            return (yield from super().__await__())

    __iter__ = __await__

    @contextmanager
    def _watched(self, waiter: Waiter) -> Iterator[None]:
        watcher, waits = self._watcher, self._may_idle and not self.done
        if watcher and waits:
            watcher.waiting(waiter, self)
        try:
            yield
        finally:
            if watcher and waits:
                watcher.waiting(waiter, None)
            if watcher and self.done:
                watcher.taken(self, waiter)


def gather_of(task: object) -> "asyncio.Future[Any] | None":
    """The `asyncio.gather` that a task is waiting for. asyncio has no public way to ask."""
    inner: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return inner if hasattr(inner, "_children") else None


def parts_of(gather: "asyncio.Future[Any] | None") -> "list[asyncio.Future[Any]]":
    return list(getattr(gather, "_children", ()))
