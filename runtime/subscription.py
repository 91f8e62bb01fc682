"""The caller's end of a subscriber: an iterator for threads and coroutines alike, or a pump for a callback."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import pykka

from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.actor import Ref, Stop, logger, tell
from ..actors.kernel.dispatcher import Kernel
from ..actors.kernel.future import Future
from ..actors.log.events import Event
from ..actors.services.subscriber import FinalPage, Next


class Subscription:
    """A session's events in order, with no gap and no repeat. One reader iterates it, with `for` or `async for`.

    It ends when it is closed, when its run stops, when its session is deleted, or when the system closes. In that
    last case it first gives what it had not given yet, and raises `SystemClosed` if that was too much to keep.
    """

    def __init__(self, subscriber: Future[Ref], farewell: Future[FinalPage]) -> None:
        self._subscriber = subscriber
        self._farewell = farewell
        self._ready: deque[Event] = deque()
        self._asked: deque[Future[tuple[Event, ...]]] = deque()
        """Requests whose reader was cancelled. The next reader takes them over, so that nothing is lost."""
        self._closed = False
        self._took_leave = False
        self._pumped = False
        # An iterator that is dropped, as by `break`, must not leave its actor behind.
        self._dismiss = weakref.finalize(self, _send, subscriber, Stop(), None)
        self._dismiss.atexit = False

    def close(self) -> None:
        """Stop at once. This may be called from anywhere, also from the callback, and more than once."""
        self._closed = True
        self._dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        if self._pumped:
            raise Refused("this subscription gives its events to a callback, so it cannot be iterated")
        return self

    def __aiter__(self) -> Self:
        return self.__iter__()

    def __next__(self) -> Event:
        while isinstance(step := self._step(), Future):
            try:
                step.get()
            except (pykka.ActorDeadError, SystemClosed):
                pass
            finally:
                self._asked.appendleft(step)
        if step is None:
            raise StopIteration
        return step

    async def __anext__(self) -> Event:
        while isinstance(step := self._step(), Future):
            try:
                await step
            except (pykka.ActorDeadError, SystemClosed):
                pass
            finally:
                self._asked.appendleft(step)
        if step is None:
            raise StopAsyncIteration
        return step

    async def page(self) -> list[Event]:
        """The next event and all that have come with it, or none at the end."""
        try:
            events = [await self.__anext__(), *self._ready]
        except StopAsyncIteration:
            return []
        self._ready.clear()
        return events

    def _step(self) -> Event | Future[Any] | None:
        """The next event, or a future to wait for first, or None at the end."""
        while not self._closed:
            if self._ready:
                return self._ready.popleft()
            if self._asked:
                page = self._asked.popleft()
                if not page.done:
                    return page
                if page.error is None and (events := page.get()):
                    self._ready.extend(events)
                    continue
                if not self._farewell.done:
                    raise SystemClosed
            elif not self._farewell.done:
                page = Future()
                _send(self._subscriber, Next(), page)
                return page
            farewell = self._farewell.get()
            if not self._took_leave:
                self._took_leave = True
                self._ready.extend(farewell.events)
            elif farewell.truncated:
                raise SystemClosed("the system closed before this subscription had caught up; the rest is in the log")
            else:
                break
        return None

    def _pump(self, callback: Callable[[Event], object], kernel: Kernel) -> None:
        """Feed a callback from a thread of its own, so that however long it takes, nothing else waits for it."""
        self._pumped = True

        def pump() -> None:
            try:
                for event in iter(self.__next__, None):
                    _call_back(callback, event, kernel)
            except SystemClosed:
                pass
            except Exception:
                logger.exception("a subscription ended early")
            finally:
                self.close()

        threading.Thread(
            target=contextvars.copy_context().run, args=(pump,), name="tellask-callback", daemon=True
        ).start()


def _call_back(callback: Callable[[Event], object], event: Event, kernel: Kernel) -> None:
    try:
        if inspect.iscoroutine(work := callback(event)):
            asyncio.run_coroutine_threadsafe(work, kernel.loop).result()
    except SystemClosed:
        pass  # The callback used the system while that was closing.
    except Exception:
        logger.exception("a subscriber's callback failed on event %d", event.seq)


def _send(subscriber: Future[Ref], message: Next | Stop, reply: Future[Any] | None) -> None:
    def send() -> None:
        if subscriber.error is None:
            tell(subscriber.get(), message, reply)
        elif reply is not None:
            reply.fail(subscriber.error)

    subscriber.on_done(send)
