"""The caller's end of a subscriber: an iterator for threads and coroutines alike, or the source for a callback."""

import asyncio
import contextvars
import inspect
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, cast

import pykka

from ..actors.errors import Refused, SystemClosed
from ..actors.kernel.actor import Ref, Stop, ask_from_outside, logger
from ..actors.kernel.dispatcher import Kernel
from ..actors.kernel.exits import UsersCoroutine, catching_exits
from ..actors.kernel.future import Future, value_of
from ..actors.log.events import AnyEvent, Event
from ..actors.log.result import Result
from ..actors.services.subscriber import EndAt, FinalPage, Next, StartAfter, Subscribe
from ..actors.services.system import ToSubscriber
from ..actors.session.messages import Opened
from .arguments import count

_ids = itertools.count()


def new_request(session: str, after: int, tokens: bool, reasoning: bool, **flags: bool) -> Subscribe:
    return Subscribe(next(_ids), session, count(after, "after"), tokens, reasoning, **flags)


class Subscription:
    """A session's events in order, with no gap and no repeat. One reader iterates it, with `for` or `async for`.

    It ends when it is closed, when its run stops, when its session is deleted, or when the system closes. In that
    last case it first gives what it had not given yet, and raises `SystemClosed` if that was too much to keep.
    """

    def __init__(
        self,
        system: Ref,
        request: Subscribe,
        final_page: Future[FinalPage],
        run: tuple[Future[Opened | None], Future[Result]] | None = None,
    ) -> None:
        """With `run`, the futures of a run's acceptance and of its stop, it gives only that run's events."""
        send = self._send = partial(_send, system, request)
        self._final_page = final_page
        self._run = run
        self._ready: deque[AnyEvent] = deque()
        self._asked: deque[Future[tuple[AnyEvent, ...] | None]] = deque()
        """Requests whose reader was cancelled. The next reader takes them over, so that nothing is lost."""
        self._closed = self._on_final_page = self._has_callback = False
        # An iterator that is dropped, as by `break`, must not leave its actor behind.
        self._stop = weakref.finalize(self, send, Stop())
        self._stop.atexit = False
        if run:
            accepted, stop = run
            accepted.on_done(lambda: send(StartAfter(got.after, got.run) if (got := value_of(accepted)) else Stop()))
            stop.on_done(
                lambda: send(EndAt(end.seq, end.status == "interrupted") if (end := value_of(stop)) else Stop())
            )

    def close(self) -> None:
        """Stop at once. This may be called from anywhere, also from the callback, and more than once."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        if self._has_callback:
            raise Refused("this subscription gives its events to a callback, so it cannot be iterated")
        return self

    def __aiter__(self) -> Self:
        return self.__iter__()

    def __next__(self) -> AnyEvent:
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

    async def __anext__(self) -> AnyEvent:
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
            events: list[Event] = [await self.__anext__(), *self._ready]
        except StopAsyncIteration:
            return []
        self._ready.clear()
        return events

    def _step(self) -> AnyEvent | Future[Any] | None:
        """The next event, or a future to wait for first, or None at the end."""
        while not self._closed:
            if self._ready:
                return self._ready.popleft()
            if self._asked:
                page = self._asked.popleft()
                if not page.done:
                    return page
                if events := value_of(page):
                    self._add(events)
                    continue
                if not self._final_page.done:
                    raise SystemClosed
            elif not self._final_page.done:
                return self._send(Next())
            if self._run and (error := self._run[1].error or self._run[0].error):
                raise error
            final_page = self._final_page.get()
            if not self._on_final_page:
                self._on_final_page = True
                self._add(cast(tuple[AnyEvent, ...], final_page.events))
            elif final_page.truncated:
                raise SystemClosed("the system closed before this subscription had caught up; the rest is in the log")
            else:
                break
        return None

    def _add(self, events: Iterable[AnyEvent]) -> None:
        if self._run:
            opened, stop = value_of(self._run[0]), value_of(self._run[1])
            events = (e for e in events if opened and e.run == opened.run and (stop is None or e.seq <= stop.seq))
        self._ready.extend(events)

    def _feed(self, callback: Callable[[AnyEvent], object], kernel: Kernel) -> None:
        """Feed a callback from a thread of its own, so that however long it takes, nothing else waits for it."""
        self._has_callback = True

        def feed() -> None:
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
            target=contextvars.copy_context().run, args=(feed,), name="tellask-callback", daemon=True
        ).start()


def _call_back(callback: Callable[[AnyEvent], object], event: AnyEvent, kernel: Kernel) -> None:
    try:
        with catching_exits():
            if inspect.iscoroutine(work := callback(event)):
                asyncio.run_coroutine_threadsafe(UsersCoroutine(work), kernel.loop).result()
    except SystemClosed:
        pass  # The callback used the system while that was closing.
    except Exception:
        logger.exception("a subscriber's callback failed on event %d", event.seq)


def _send(system: Ref, request: Subscribe, message: Next | StartAfter | EndAt | Stop) -> Future[Any]:
    return ask_from_outside(system, ToSubscriber(request.session, request.id, message))
