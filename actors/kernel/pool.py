"""Threads for plain functions. The pool bounds those that run, not those that exist."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from .future import Future, block, this_thread

T = TypeVar("T")

IDLE_SECONDS = 1.0


class Place:
    """The right to run one function: `async with` waits for it, and `run` uses it.

    A thread cannot be stopped, so one that is still running when the block is left is abandoned, with its result.
    """

    __slots__ = ("_pool", "abandoned", "call", "grant", "held", "result")

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self.held = self.abandoned = False
        self.grant: Future[None] = Future()
        self.result: Future[Any] = Future()

    async def __aenter__(self) -> Self:
        self._pool._queue_up(self)
        try:
            await self.grant
        except asyncio.CancelledError:
            self._pool._abandon(self)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if not self.result.done:
            self._pool._abandon(self)

    async def run(self, function: Callable[[], T]) -> T:
        """Call the function on a thread, with the caller's context variables."""
        self.call: Callable[[], Any] = partial(contextvars.copy_context().run, function)
        self._pool._launch(self)
        result: T = await self.result
        return result


class _Worker:
    __slots__ = ("place", "wake")

    def __init__(self) -> None:
        self.place: Place | None = None
        self.wake = threading.Event()


class Pool:
    """Runs at most `size` functions at a time, on daemon threads that end soon after they fall idle.

    A function that waits on a future gives up its place meanwhile, or waiting parents would starve their children.
    Only a place's own task starts its function, so one that was cancelled in the queue never runs.
    """

    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._free = size
        self._queue: deque[Place] = deque()
        self._idle: dict[_Worker, None] = {}
        self._closed = False

    def place(self) -> Place:
        return Place(self)

    async def run(self, function: Callable[[], T]) -> T:
        async with Place(self) as place:
            return await place.run(function)

    def close(self) -> None:
        """End the idle threads now, and the others when their functions return."""
        with self._lock:
            self._closed = True
            for worker in self._idle:
                worker.wake.set()

    def _queue_up(self, place: Place) -> None:
        with self._lock:
            self._queue.append(place)
            self._admit()

    def _abandon(self, place: Place) -> None:
        with self._lock:
            place.abandoned = True
            place.grant.set()
            self._vacate(place)

    def _vacate(self, place: Place) -> None:
        if place.held:
            place.held = False
            self._free += 1
            self._admit()

    def _admit(self) -> None:
        while self._free and self._queue:
            place = self._queue.popleft()
            if not place.abandoned:
                place.held = True
                self._free -= 1
                place.grant.set()

    def _launch(self, place: Place) -> None:
        with self._lock:
            if self._idle:
                worker, _ = self._idle.popitem()
                worker.place = place
                worker.wake.set()
                return
        worker = _Worker()
        worker.place = place
        threading.Thread(target=self._work, args=(worker,), name="tellask-worker", daemon=True).start()

    def _work(self, worker: _Worker) -> None:
        while self._run_next(worker):
            worker.wake.wait(IDLE_SECONDS)

    def _run_next(self, worker: _Worker) -> bool:
        with self._lock:
            place, worker.place = worker.place, None
            worker.wake.clear()
            if place is None:
                self._idle.pop(worker, None)
                return False
        answer = self._call(place)
        with self._lock:
            self._idle[worker] = None
            self._vacate(place)
            if self._closed:
                worker.wake.set()
        answer()
        return True

    def _call(self, place: Place) -> Callable[[], None]:
        """Run a place's function on this thread. Gives what delivers its result."""
        this_thread.wait = partial(self._wait, place)
        try:
            return partial(place.result.set, place.call())
        except BaseException as error:
            return partial(place.result.fail, _catchable(error))
        finally:
            this_thread.wait = block

    def _wait(self, place: Place, future: Future[Any], timeout: float | None) -> None:
        self._step_aside(place)
        try:
            block(future, timeout)
        finally:
            block(self._step_back(place), None)

    def _step_aside(self, place: Place) -> None:
        with self._lock:
            self._vacate(place)

    def _step_back(self, place: Place) -> Future[None]:
        with self._lock:
            if not place.abandoned:
                # Ahead of new functions, so that threads which exist finish before more are made.
                place.grant = Future()
                self._queue.appendleft(place)
                self._admit()
            return place.grant


def _catchable(error: BaseException) -> BaseException:
    """Some exceptions mean something else once they are raised in a coroutine."""
    if isinstance(error, StopIteration | KeyboardInterrupt | GeneratorExit):
        wrapped = RuntimeError(f"the function raised {type(error).__name__}")
        wrapped.__cause__ = error
        return wrapped
    return error
