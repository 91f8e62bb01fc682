"""A Pykka future that can be awaited from any loop, or read from any thread."""

import asyncio
import contextlib
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import pykka

from .waking import Sleeper, Waker

T = TypeVar("T")


def block(future: "Future[Any]", timeout: float | None) -> None:
    """Block the thread until the future is answered, or the time is up."""
    gate = threading.Lock()
    gate.acquire()
    Future.on_done(future, gate.release)  # A subclass may take its own `on_done` for a user's callback.
    try:
        gate.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
    finally:
        future._forget(gate.release)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # One for each open kernel whose loop is on this thread.
        self.wakers: list[Waker] = []
        # How this thread waits for a future. A pool's thread gives up its slot meanwhile.
        self.wait: Callable[[Future[Any], float | None], None] = block


this_thread = _ThisThread()

inherited: "deque[tuple[Future[Any], Exception]]" = deque()
"""In a forked child, the futures that only the parent can answer, each with the error that it gets here."""


def fail_inherited() -> None:
    """Called before a wait. In the fork itself, the futures' callbacks could deadlock a child that only execs."""
    with contextlib.suppress(IndexError):
        while inherited:
            future, error = inherited.popleft()
            future.fail(error)


def refuse_to_block_the_loop() -> None:
    if any(waker.loop.is_running() for waker in this_thread.wakers):
        raise RuntimeError(".get() would block the loop that has to produce the answer; use `await` here")


class Future(pykka.Future[T]):
    """The answer to a call: `await` it in a coroutine, or `.get()` it in a thread.

    Giving up on it, by a timeout or by cancelling the await, cancels nothing else.
    """

    # There is no lock. The setter stores the outcome and then empties `_callbacks`; a listener adds itself and then
    # looks for an outcome. At least one of them sees the other, and `pop` gives each callback to only one.
    __slots__ = ("_callbacks", "_derive", "_value", "done", "error")
    done: bool
    _done: bool

    def __init__(self) -> None:
        self._done = False
        self.error: BaseException | None = None
        self._value: Any = None
        self._derive: Callable[[float | None], T] | None = None
        self._callbacks: list[Callable[[], object]] = []

    def __repr__(self) -> str:
        return f"<tellask.Future {'done' if self._done else 'pending'}>"

    def resolve(self, value: T | None = None) -> None:
        """Answer with a value, unless there is an answer already."""
        if not self._done:
            self._value = value
            self._done = True
            callbacks = self._callbacks
            while callbacks:  # `_notify`, inlined because every acknowledgment passes here.
                try:
                    callback = callbacks.pop(0)
                except IndexError:
                    return
                if type(callback) is Sleeper:  # Its `__call__`, inlined too.
                    (waker := callback._waker).ready.append(callback)
                    if not waker.due:
                        waker.schedule()
                else:
                    callback()

    def fail(self, error: BaseException) -> None:
        """Answer with an error, unless there is an answer already."""
        if not self._done:
            self.error = error
            self._done = True
            self._notify()

    def set(self, value: T | None = None) -> None:
        """Pykka's form of `resolve`, which raises `queue.Full` for a second answer, as do the next two methods."""
        self._require_unset()
        self.resolve(value)

    def set_exception(self, exc_info: Any = None) -> None:
        self._require_unset()
        kind, error, _ = exc_info or sys.exc_info()
        self.fail(error if error is not None else (kind or RuntimeError)())

    def set_get_hook(self, func: Callable[[float | None], T]) -> None:
        """Pykka's `map`, `filter`, `join` and `reduce` make their futures this way."""
        if self._done:
            raise queue.Full
        self._derive = func

    def on_done(self, callback: Callable[[], object]) -> None:
        """Call back once, on the thread that answers, or at once. The callback must be quick and must not raise."""
        self._callbacks.append(callback)
        if self._done:
            self._notify()

    def pipe(self, other: "Future[T]") -> None:
        """Give `other` this future's answer."""
        self.on_done(lambda: other.resolve(self._value) if self.error is None else other.fail(self.error))

    def get(self, timeout: float | None = None) -> T:
        """Wait for the answer. Raises `pykka.Timeout` after `timeout` seconds."""
        if not self._done:
            if self._derive is not None:
                self.resolve(self._derive(timeout))
            else:
                self._block(timeout)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            if inherited:
                fail_inherited()
            if self._derive is not None:
                threading.Thread(target=self._get_quietly, name="tellask-derived", daemon=True).start()
            # Before Python 3.12, get_running_loop makes a system call, which would be a seventh of an append's cost.
            wakers = this_thread.wakers
            waker = wakers[-1] if wakers and wakers[-1].loop.is_running() else Waker(asyncio.get_running_loop())
            sleeper = Sleeper(waker, waker.loop)
            self._callbacks.append(sleeper)
            if self._done:
                self._notify()
            try:
                yield sleeper
            except BaseException:
                self._forget(sleeper)
                raise
        return self._value if self.error is None else self._outcome()

    __iter__ = __await__

    def _require_unset(self) -> None:
        if self._done or self._derive is not None:
            raise queue.Full

    def _outcome(self) -> T:
        if self.error is not None:
            raise self.error
        value: T = self._value
        return value

    def _block(self, timeout: float | None) -> None:
        refuse_to_block_the_loop()
        fail_inherited()
        this_thread.wait(self, timeout)
        if not self._done:
            raise pykka.Timeout(f"{timeout} seconds")

    def _get_quietly(self) -> None:
        try:
            self.get()
        except Exception as error:
            self.fail(error)

    def _notify(self) -> None:
        callbacks = self._callbacks
        while callbacks:
            try:
                callback = callbacks.pop(0)
            except IndexError:
                return
            callback()

    def _forget(self, callback: Callable[[], object]) -> None:
        # `remove` compares in C, so no other thread changes the list while it looks.
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)


# One slot under two names. The methods above use `_done`, so that a subclass can notice who else reads `done`.
Future._done = Future.done


def answered(value: T) -> Future[T]:
    """A future that has its value already."""
    future: Future[T] = Future()
    future.resolve(value)
    return future


def value_of(future: Future[T]) -> T | None:
    """The future's value, or None if it has none yet or has failed."""
    return future._value if future.done else None


def copy_of(source: Future[T]) -> Future[T]:
    """A future that gets the same answer, for code that must not be able to answer `source`."""
    copy: Future[T] = Future()
    source.pipe(copy)
    return copy


def mapped(source: Future[Any], convert: Callable[[Future[Any]], T]) -> Future[T]:
    """A future with what `convert` makes of the answered `source`, or with what it raises. It must be quick."""
    result: Future[T] = Future()

    def finish() -> None:
        try:
            result.resolve(convert(source))
        except Exception as error:
            result.fail(error)

    source.on_done(finish)
    return result
