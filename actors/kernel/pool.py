"""Threads for plain functions. The pool limits how many run at once; a thread that waits does not count."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

from .exits import as_exception
from .future import Future, block, this_thread

T = TypeVar("T")

IDLE_SECONDS = 1.0


class Slot:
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
        self._pool._enqueue(self)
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
    __slots__ = ("slot", "wake")

    def __init__(self) -> None:
        self.slot: Slot | None = None
        self.wake = threading.Event()


class Pool:
    """Runs at most `size` functions at a time, on daemon threads that end soon after they fall idle.

    A function that waits on a future gives up its slot meanwhile, or waiting parents would starve their children.
    A function is started by the task that holds the slot, so it never runs if that task is cancelled in the queue.
    """

    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._free = size
        self._queue: deque[Slot] = deque()
        self._idle: dict[_Worker, None] = {}
        self._closed = False

    def slot(self) -> Slot:
        return Slot(self)

    async def run(self, function: Callable[[], T]) -> T:
        async with Slot(self) as slot:
            return await slot.run(function)

    def close(self) -> None:
        """End the idle threads now, and the others when their functions return."""
        with self._lock:
            self._closed = True
            for worker in self._idle:
                worker.wake.set()

    def _enqueue(self, slot: Slot) -> None:
        with self._lock:
            self._queue.append(slot)
            self._admit()

    def _abandon(self, slot: Slot) -> None:
        with self._lock:
            slot.abandoned = True
            slot.grant.resolve()
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        if slot.held:
            slot.held = False
            self._free += 1
            self._admit()

    def _admit(self) -> None:
        while self._free and self._queue:
            slot = self._queue.popleft()
            if not slot.abandoned:
                slot.held = True
                self._free -= 1
                slot.grant.resolve()

    def _launch(self, slot: Slot) -> None:
        with self._lock:
            if self._idle:
                worker, _ = self._idle.popitem()
                worker.slot = slot
                worker.wake.set()
                return
        worker = _Worker()
        worker.slot = slot
        threading.Thread(target=self._work, args=(worker,), name="tellask-worker", daemon=True).start()

    def _work(self, worker: _Worker) -> None:
        while self._run_next(worker):
            worker.wake.wait(IDLE_SECONDS)

    def _run_next(self, worker: _Worker) -> bool:
        with self._lock:
            slot, worker.slot = worker.slot, None
            worker.wake.clear()
            if slot is None:
                self._idle.pop(worker, None)
                return False
        answer = self._call(slot)
        with self._lock:
            self._idle[worker] = None
            self._release(slot)
            if self._closed:
                worker.wake.set()
        answer()
        return True

    def _call(self, slot: Slot) -> Callable[[], None]:
        """Run a slot's function on this thread, and return a callback that publishes its result."""
        this_thread.wait = partial(self._wait, slot)
        try:
            return partial(slot.result.resolve, slot.call())
        except BaseException as error:
            return partial(slot.result.fail, _catchable(error))
        finally:
            this_thread.wait = block

    def _wait(self, slot: Slot, future: Future[Any], timeout: float | None) -> None:
        self._suspend(slot)
        try:
            block(future, timeout)
        finally:
            block(self._resume(slot), None)

    def _suspend(self, slot: Slot) -> None:
        with self._lock:
            self._release(slot)

    def _resume(self, slot: Slot) -> Future[None]:
        with self._lock:
            if not slot.abandoned:
                # Ahead of new functions, so that threads which exist finish before more are made.
                slot.grant = Future()
                self._queue.appendleft(slot)
                self._admit()
            return slot.grant


def _catchable(error: BaseException) -> BaseException:
    """Wrap the exceptions that would end a coroutine or its loop if they were raised there."""
    return as_exception(error) if isinstance(error, StopIteration | KeyboardInterrupt | GeneratorExit) else error
