"""A subscriber: a cursor on one session's log.

The session tells it of each commit, and it keeps a bounded number of those events. Whatever it lacks, because its
reader is slow or another process is the writer, it reads from the store. So no agent ever waits for a reader.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from ..errors import StoreError, SystemClosed
from ..kernel.actor import LoopActor, Ref, Stop, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..log.events import Event, ReasoningToken, Token, decode_event
from ..log.result import Result
from ..message import Frozen
from ..session.messages import Opened, Published
from ..session.reading import PAGE, POLL_SECONDS
from .poller import LogChanged, WatchLog
from .store import Read

MAX_HEARD = 8192
"""How many events and tokens are kept for a slow reader. Beyond that, tokens are lost, and events are read again."""
MAX_FAREWELL = 20_000
"""How many unread events a subscription is handed when its system closes."""
CALLBACK_GRACE_SECONDS = 2.0
OUTAGE_SECONDS = 30.0
"""How long the rest of a run that has stopped is waited for, while the store fails."""


class Span(Frozen, frozen=True):
    """Limits a subscription to one run, up to the point where `stopped` says that it stopped."""

    opened: Future[Opened | None]
    stopped: Future[Result]


class FinalPage(Frozen, frozen=True):
    """The last events of a subscription, and whether the log had still more."""

    events: tuple[Event, ...] = ()
    truncated: bool = False


class Next(Frozen, frozen=True):
    """Answered with the next events, as soon as there are any, or with none once `farewell` is answered."""


class Finish(Frozen, frozen=True):
    """The system is closing, and nothing more will be appended through it."""


class _Stir(Frozen, frozen=True):
    look: bool = False


class Subscriber(LoopActor):
    def __init__(
        self,
        kernel: Kernel,
        parent: Ref,
        store: Ref,
        lookout: Ref,
        session: str,
        after: int,
        farewell: Future[FinalPage],
        *,
        span: Span | None = None,
        tokens: bool = False,
        reasoning: bool = False,
        lingers: bool = False,
    ) -> None:
        """One that `lingers` has a callback, and gives it a moment to catch up when the system closes."""
        super().__init__(kernel, parent)
        self._store = store
        self._lookout = lookout
        self._expecting = False
        self._session = session
        self._cursor = after
        self._anchor: tuple[int, float] | None = None
        """The seq and time of the event at the cursor. Another time there means another session of this name."""
        self._deleted = False
        self._farewell = farewell
        self._span = span
        self._streamed = {Token: tokens, ReasoningToken: reasoning}
        self._lingers = lingers
        self._heard: deque[Event] = deque(maxlen=MAX_HEARD)
        self._readers: deque[Future[tuple[Event, ...]]] = deque()
        self._reading = TaskSet(SystemClosed, partial(tell, self.actor_ref, _Stir()))
        self._timer: asyncio.TimerHandle | None = None
        self._look = True
        self._finishing = False
        self._begun = False
        self._deadline: float | None = None

    def on_start(self) -> None:
        if self._span:
            self._span.opened.on_done(partial(tell, self.actor_ref, _Stir()))
            self._span.stopped.on_done(partial(tell, self.actor_ref, _Stir(look=True)))

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Published(events) if not isinstance(events[0], Token) or self._streamed[type(events[0])]:
                self._heard.extend(events)
            case Next() if self._farewell.done:
                return ()
            case Next():
                self._readers.append(self.defer())
            case _Stir(look):
                self._look |= look
            case LogChanged(seq):
                self._expecting = False
                self._look |= seq != self._cursor
            case Finish():
                self._finishing = True
            case Stop():
                self._reading.cancel()
                self._lingers = False
                self._farewell.resolve(FinalPage())
        self._advance()
        return None

    def clean_up(self) -> None:
        self._set_timer(None)

    def _advance(self) -> None:
        if self._reading:
            return
        if self._farewell.done:
            while self._readers:
                self._readers.popleft().resolve(())
            if not self._lingers or self._farewell.error:
                self.terminate()
            elif self._finishing:
                self._finishing = False
                self._set_timer(self.tell_later(CALLBACK_GRACE_SECONDS, Stop()))
        elif self._finishing or self._is_over():
            self._reading.start(self, self._take_leave(), self._farewell)
        elif self._readers and (self._span is None or self._span.opened.done):
            self._serve()

    def _serve(self) -> None:
        if events := self._select(self._take_heard()):
            self._begun = True
            self._readers.popleft().resolve(events)
            self.tell_self(_Stir())
        elif self._look or self._heard:
            self._look = False
            self._reading.start(self, self._catch_up(), Future())
        elif self._is_over():
            self._advance()
        elif not self._expecting:
            self._expecting = True
            tell(self._lookout, WatchLog(self.actor_ref, self._session, self._cursor, self._anchor is not None))

    async def _catch_up(self) -> None:
        try:
            try:
                lines = await self._read()
            except StoreError:
                if not self._can_wait():
                    raise
                self._look = True
                await asyncio.sleep(POLL_SECONDS)
                return
            page = self._take_read(lines)
        except Exception as error:
            self._farewell.fail(error)
            return
        self._begun, self._deadline = True, None
        if events := self._select(page):
            self._readers.popleft().resolve(events)

    def _can_wait(self) -> bool:
        """Whether to outlast a store that fails. The events of a run must end when it has stopped."""
        if not (self._begun and self._span and self._span.stopped.done):
            return self._begun
        stopped, now = self._span.stopped, self.kernel.loop.time()
        if self._deadline is None:
            self._deadline = now + OUTAGE_SECONDS
        return not stopped.error and stopped.get().status != "interrupted" and now < self._deadline

    async def _take_leave(self) -> FinalPage:
        span, rest = self._span, list[Event]()
        if span and (error := span.stopped.error or span.opened.error):
            raise error
        while not self._is_over() and len(rest) < MAX_FAREWELL:
            page = self._take_heard() or self._take_read(await self._read())
            if not page and not self._heard:
                return FinalPage(tuple(rest))
            rest += self._select(page)
        return FinalPage(tuple(rest), truncated=not self._is_over())

    async def _read(self) -> tuple[bytes, ...]:
        if self._span and (opened := await self._span.opened):
            self._cursor = max(self._cursor, opened.after)
        overlap = min(self._cursor, 1)
        lines: tuple[bytes, ...] = await ask(self._store, Read(self._session, self._cursor - overlap, PAGE + overlap))
        return lines

    def _take_read(self, lines: tuple[bytes, ...]) -> list[Event]:
        page = [decode_event(line) for line in lines]
        if self._cursor:
            self._check_anchor(page.pop(0) if page else None)
        self._look |= len(page) == PAGE
        self._drop_stale()
        if self._deleted:
            return []
        if not page and self._heard and self._gap() > 0:
            self._heard.popleft()  # The log no longer has what came before: the session was deleted.
        elif self._heard and self._gap() < len(page):
            # What was heard has the tokens in their places, so it takes over from here.
            page, self._look = page[: self._gap()], True
        if page:
            self._cursor, self._anchor = page[-1].seq, (page[-1].seq, page[-1].time)
        return page

    def _check_anchor(self, at_cursor: Event | None) -> None:
        found = (at_cursor.seq, at_cursor.time) if at_cursor else None
        self._deleted |= self._anchor is not None and self._anchor[0] == self._cursor and self._anchor != found
        self._anchor = found

    def _take_heard(self) -> list[Event]:
        events: list[Event] = []
        while len(events) < PAGE and self._drop_stale() and not self._gap():
            events.append(event := self._heard.popleft())
            if not isinstance(event, Token):
                self._cursor, self._anchor = event.seq, (event.seq, event.time)
        return events

    def _gap(self) -> int:
        """How many events lie between the cursor and the first thing heard."""
        first = self._heard[0]
        return first.seq - self._cursor - (not isinstance(first, Token))

    def _drop_stale(self) -> bool:
        while self._heard and self._gap() < 0:
            if (stale := self._heard.popleft()).seq == self._cursor:
                self._check_anchor(stale)
        return bool(self._heard) and not self._deleted

    def _select(self, events: list[Event]) -> tuple[Event, ...]:
        if self._span is None:
            return tuple(events)
        opened, stopped = self._span.opened, self._span.stopped
        run = opened.get() if opened.done and not opened.error else None
        end = stopped.get().seq if stopped.done and not stopped.error else None
        return tuple(e for e in events if run and e.run == run.run and (end is None or e.seq <= end))

    def _is_over(self) -> bool:
        if (span := self._span) is None or self._deleted:
            return self._deleted
        failed = span.opened.error or span.stopped.error
        return bool(failed or (span.stopped.done and self._cursor >= span.stopped.get().seq))

    def _set_timer(self, timer: asyncio.TimerHandle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer
