"""Threads for plain functions. The pool bounds those that run, not those that exist."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from .future import Future, this_thread

T = TypeVar("T")

IDLE_SECONDS = 1.0


class _Job:
    __slots__ = ("abandoned", "call", "future", "placed", "turn")

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.future: Future[Any] = Future()
        self.placed = False
        self.abandoned = False
        self.turn: threading.Event | None = None


class _Worker:
    __slots__ = ("job", "wake")

    def __init__(self) -> None:
        self.job: _Job | None = None
        self.wake = threading.Event()


class Pool:
    """Runs at most `size` functions at a time, on daemon threads that end soon after they fall idle.

    A function that waits on a future gives up its place meanwhile, or waiting parents would starve their children.
    So does one whose caller was cancelled: a thread cannot be stopped, so it is abandoned and its result dropped.
    """

    def __init__(self, size: int) -> None:
        self._lock = threading.Lock()
        self._places = size
        self._queue: deque[_Job] = deque()
        self._idle: dict[_Worker, None] = {}
        self._closed = False

    async def run(self, function: Callable[[], T]) -> T:
        """Call the function on a thread, with the caller's context variables."""
        job = _Job(partial(contextvars.copy_context().run, function))
        with self._lock:
            self._queue.append(job)
            self._admit()
        try:
            result: T = await job.future
            return result
        finally:
            if not job.future.done:
                with self._lock:
                    job.abandoned = True
                    self._vacate(job)
                    if job.turn is not None:
                        job.turn.set()

    def close(self) -> None:
        """End the idle threads now, and the others when their functions return."""
        with self._lock:
            self._closed = True
            for worker in self._idle:
                worker.wake.set()

    def _vacate(self, job: _Job) -> None:
        if job.placed:
            job.placed = False
            self._places += 1
            self._admit()

    def _admit(self) -> None:
        while self._places and self._queue:
            job = self._queue.popleft()
            if job.abandoned:
                continue
            if job.turn is not None:
                job.turn.set()
            elif self._idle:
                worker, _ = self._idle.popitem()
                worker.job = job
                worker.wake.set()
            else:
                worker = _Worker()
                worker.job = job
                try:
                    threading.Thread(target=self._work, args=(worker,), name="tellask-worker", daemon=True).start()
                except RuntimeError as error:
                    job.future.fail(error)
                    continue
            job.placed = True
            self._places -= 1

    def _work(self, worker: _Worker) -> None:
        while self._run_next(worker):
            worker.wake.wait(IDLE_SECONDS)

    def _run_next(self, worker: _Worker) -> bool:
        with self._lock:
            job, worker.job = worker.job, None
            worker.wake.clear()
            if job is None:
                self._idle.pop(worker, None)
                return False
        this_thread.blocked = partial(self._step_aside, job)
        try:
            answer = partial(job.future.set, job.call())
        except BaseException as error:
            answer = partial(job.future.fail, _catchable(error))
        this_thread.blocked = contextlib.nullcontext
        with self._lock:
            self._idle[worker] = None
            self._vacate(job)
            if self._closed:
                worker.wake.set()
        answer()
        return True

    @contextlib.contextmanager
    def _step_aside(self, job: _Job) -> Iterator[None]:
        with self._lock:
            self._vacate(job)
        try:
            yield
        finally:
            turn = threading.Event()
            with self._lock:
                if job.abandoned:
                    turn.set()
                else:
                    # Ahead of new jobs, so that threads which exist finish before more are made.
                    job.turn = turn
                    self._queue.appendleft(job)
                    self._admit()
            turn.wait()


def _catchable(error: BaseException) -> BaseException:
    """Some exceptions mean something else once they are raised in a coroutine."""
    if isinstance(error, StopIteration | KeyboardInterrupt | GeneratorExit):
        wrapped = RuntimeError(f"the function raised {type(error).__name__}")
        wrapped.__cause__ = error
        return wrapped
    return error
