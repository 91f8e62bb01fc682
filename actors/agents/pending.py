"""The future of a step, a call or a wait. It tells when the user's code waits for it, and when that gets the answer."""

import asyncio
import threading
from collections.abc import Generator, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from ..failure import Failure
from ..kernel.future import Future
from ..scene import Outcome

T = TypeVar("T")

Waiter: TypeAlias = "asyncio.Future[Any] | int"
"""A task, or the id of a thread."""


class Watcher(Protocol):
    def waiting(self, waiter: Waiter, pending: "Pending[Any] | None") -> None:
        """A task or thread has begun to wait for a future, or with None, has stopped."""

    def answered(self, pending: "Pending[Any]") -> None:
        """The user's code is being handed this future's value or error, for the first time."""


class Pending(Future[T]):
    failure: Failure | None = None
    """How the log describes `error`."""
    outcome: Outcome | None = None
    """For a call, all that came of it."""
    seen_at: int | None = None
    """How many effects the code had started when it got the answer."""

    def __init__(self, watcher: Watcher, ordinal: int, *, may_idle: bool) -> None:
        super().__init__()
        self.ordinal = ordinal
        self._watcher = watcher
        self._may_idle = may_idle

    def get(self, timeout: float | None = None) -> T:
        waiter = threading.get_ident() if self._may_idle and not self.done else None
        self._enter(waiter)
        try:
            return super().get(timeout)
        finally:
            self._leave(waiter)

    def __await__(self) -> Generator[Any, None, T]:
        waiter = asyncio.current_task() if self._may_idle and not self.done else None
        self._enter(waiter)
        try:
            return (yield from super().__await__())
        finally:
            self._leave(waiter)

    __iter__ = __await__

    def _enter(self, waiter: "Waiter | None") -> None:
        if waiter is not None:
            self._watcher.waiting(waiter, self)

    def _leave(self, waiter: "Waiter | None") -> None:
        if waiter is not None:
            self._watcher.waiting(waiter, None)
        if self.done and self.seen_at is None:
            self._watcher.answered(self)


def obstacle(waiter: Waiter, waiting: Mapping[Waiter, Pending[Any]]) -> "Waiter | None":
    """None if a task or thread cannot move until some Pending is answered, and otherwise the part of it that can.

    asyncio has no public way to ask what a task waits for, so this looks inside tasks and `gather`. What it does not
    recognise counts as able to move, which at worst keeps a run live.
    """
    if waiter in waiting:
        return waiter if waiting[waiter].done else None
    inner = getattr(waiter, "_fut_waiter", None)
    parts = [part for part in getattr(inner, "_children", ()) if not part.done()]
    if not parts:
        return waiter
    return next((found for part in parts if (found := obstacle(part, waiting)) is not None), None)
