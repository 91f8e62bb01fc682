"""The future of a step, a call or a wait. It tells when the user's code waits for it, and when that gets the answer."""

import asyncio
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

from ...kernel.future import Future
from ...log.failure import Failure
from ..activation import Outcome

T = TypeVar("T")

Waiter: TypeAlias = "asyncio.Future[Any] | int"
"""A task, or the id of a thread."""


class Watcher(Protocol):
    def waiting(self, waiter: Waiter, pending: "EffectFuture[Any] | None") -> None:
        """A task or thread has begun to wait for a future, or with None, has stopped."""

    def taken(self, pending: "EffectFuture[Any]", waiter: Waiter) -> None:
        """A task or thread is being handed this future's value or error."""


class EffectFuture(Future[T]):
    failure: Failure | None = None
    """How the log describes `error`."""
    outcome: Outcome | None = None
    """For a call, all that came of it."""
    seen_at: int | None = None
    """How many effects the code had started when it got the answer."""

    def __init__(self, watcher: Watcher | None = None, ordinal: int = 0, *, may_idle: bool = False) -> None:
        """Pykka's `map` and `join` make theirs with no arguments."""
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


def obstacle(waiter: Waiter, waiting: Mapping[Waiter, EffectFuture[Any]]) -> "Waiter | None":
    """None if a task or thread cannot move until some Pending is answered, and otherwise the part of it that can.

    Whatever is neither a Pending nor a `gather` counts as able to move, which at worst keeps a run live.
    """
    if waiter in waiting:
        return waiter if waiting[waiter].done else None
    parts = [part for part in parts_of(gather_of(waiter)) if not part.done()]
    if not parts:
        return waiter
    return next((found for part in parts if (found := obstacle(part, waiting)) is not None), None)
