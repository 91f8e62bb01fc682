"""The background tasks of one actor."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from .actor import LoopActor
from .future import Future

T = TypeVar("T")


class TaskSet:
    """Each task's result or error goes to its `reply`. A task that is cancelled fails it with `cancelled()`."""

    def __init__(self, cancelled: Callable[[], Exception], after_each: Callable[[], None]) -> None:
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._cancelled = cancelled
        self._after_each = after_each

    def __len__(self) -> int:
        return len(self._tasks)

    def start(
        self,
        actor: LoopActor,
        work: Coroutine[Any, Any, T],
        reply: Future[T],
        context: contextvars.Context | None = None,
    ) -> asyncio.Task[T]:
        task = actor.start_task(work, context)
        self._tasks[task] = None
        task.add_done_callback(partial(self._finish, reply))
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            if not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()

    async def join(self, seconds: float | None) -> None:
        """Wait until the tasks have ended, or for that long."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    def _finish(self, reply: Future[T], task: asyncio.Task[T]) -> None:
        del self._tasks[task]
        error = self._cancelled() if task.cancelled() else task.exception()
        if error is None:
            reply.resolve(task.result())
        else:
            reply.fail(error)
        self._after_each()
