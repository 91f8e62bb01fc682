"""A subscriber: a cursor on one session's log.

The session publishes each commit to it, and it buffers a bounded number of those events. What it lacks, because its
reader is slow or another process is the writer, it reads from the store. So no agent ever waits for a reader.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from ...topology.errors import TellaskError
from ..errors import StoreCorrupt, StoreError, SystemClosed
from ..kernel.actor import LoopActor, Ref, Stop, Wake, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..log.events import Event, ReasoningToken, Streamed, Token, decode_event
from ..message import Frozen
from ..session.messages import Published
from ..session.reading import OUTAGE_SECONDS, PAGE, POLL_SECONDS
from .poller import LogChanged, WatchLog
from .store import Page, Read

MAX_BUFFERED, MAX_BUFFERED_BYTES = 8192, 16 << 20
"""How many events and tokens are kept for a slow reader. Beyond that, tokens are lost, and events are read again."""
MAX_FINAL_PAGE, MAX_FINAL_BYTES = 20_000, 64 << 20
"""How many unread events a subscription is handed when its system closes."""
CALLBACK_GRACE_SECONDS = 2.0
"""How long a closing system waits for a callback to get through the final page."""


class Subscribe(Frozen, frozen=True):
    """Answered with the `FinalPage`. The sender chooses a unique `id`. One `for_run` waits for `StartAfter`."""

    id: int
    session: str
    after: int
    tokens: bool
    reasoning: bool
    for_run: bool = False
    has_callback: bool = False


class FinalPage(Frozen, frozen=True):
    """The last events of a subscription, and whether the log had still more."""

    events: tuple[Event, ...] = ()
    truncated: bool = False


class Next(Frozen, frozen=True):
    """Answered with the next events as soon as there are any, or with none once the final page has been given."""


class StartAfter(Frozen, frozen=True):
    seq: int
    run: str


class EndAt(Frozen, frozen=True):
    """The run stopped at this seq. If it was `interrupted`, a store that fails is not waited for."""

    seq: int
    interrupted: bool


class Finish(Frozen, frozen=True):
    """The system is closing, and nothing more will be appended through it."""


class _Buffer:
    """The latest events and tokens. The oldest make room for new ones, but the very last stays whatever its size."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._sizes: deque[int] = deque()
        self.bytes = 0

    def __bool__(self) -> bool:
        return bool(self._events)

    @property
    def first(self) -> Event:
        return self._events[0]

    def add(self, published: Published) -> None:
        self._events += published.events
        self._sizes += published.sizes
        self.bytes += sum(published.sizes)
        while len(self._events) > (1 if self.bytes > MAX_BUFFERED_BYTES else MAX_BUFFERED):
            self.popleft()

    def popleft(self) -> Event:
        self.bytes -= self._sizes.popleft()
        return self._events.popleft()


class Subscriber(LoopActor):
    def __init__(self, kernel: Kernel, parent: Ref, store: Ref, poller: Ref, request: Subscribe) -> None:
        super().__init__(kernel, parent)
        self._store = store
        self._poller = poller
        self._session = request.session
        self._cursor = request.after
        self._anchor: tuple[int, float] | None = None
        """The seq and time of the event at the cursor. Another time there means another session of this name."""
        self._run: str | None = None
        self._end: EndAt | None = None
        self._streamed: dict[type[Event], bool] = {Token: request.tokens, ReasoningToken: request.reasoning}
        self._buffer = _Buffer()
        self._readers: deque[Future[tuple[Event, ...]]] = deque()
        self._final_page: Future[FinalPage] = Future()
        self._reading = TaskSet(SystemClosed, partial(tell, self.actor_ref, Wake()))
        self._timer: asyncio.TimerHandle | None = None
        self._outage_deadline: float | None = None
        self._paused, self._awaits_callback, self._must_read = request.for_run, request.has_callback, True
        self._watching = self._deleted = self._finishing = self._has_read = False

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Published(events) if not isinstance(events[0], Streamed) or self._streamed[type(events[0])]:
                self._buffer.add(message)
            case Subscribe():
                self._final_page = self.defer()
            case Next():
                self._readers.append(self.defer())
            case StartAfter(seq, run):
                self._cursor, self._run, self._paused = max(self._cursor, seq), run, False
            case EndAt():
                self._end, self._must_read = message, True
            case LogChanged(last_seq):
                self._watching = False
                self._must_read |= last_seq != self._cursor
            case Finish():
                self._finishing = True
            case Stop():
                self._reading.cancel()
                self._awaits_callback = False
                self._final_page.resolve(FinalPage())
        if not self._reading:
            self._advance()
        return None

    def clean_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        for reply in list[Future[Any]]((self._final_page, *self._readers)):  # Only a crash leaves one open.
            reply.fail(TellaskError("the subscription has failed; the program's log has the cause"))

    def _advance(self) -> None:
        if self._final_page.done:
            while self._readers:
                self._readers.popleft().resolve(())
            if not self._awaits_callback or self._final_page.error:
                self.terminate()
            elif self._finishing and not self._timer:
                self._timer = self.tell_later(CALLBACK_GRACE_SECONDS, Stop())
        elif self._finishing or self._is_over():
            self._reading.start(self, self._read_final_page(), self._final_page)
        elif self._readers and not self._paused:
            self._serve_reader()

    def _serve_reader(self) -> None:
        if events := self._take_buffered():
            self._has_read = True
            self._readers.popleft().resolve(tuple(events))
            self.tell_self(Wake())
        elif self._must_read or self._buffer:
            self._must_read = False
            self._reading.start(self, self._catch_up(), Future())
        elif self._is_over():
            self._advance()
        elif not self._watching:
            self._watching = True
            tell(self._poller, WatchLog(self.actor_ref, self._session, self._cursor, self._anchor is not None))

    async def _catch_up(self) -> None:
        try:
            try:
                read = await self._read()
            except StoreError as error:
                if isinstance(error, StoreCorrupt) or not self._can_wait_for_store():
                    raise
                self._must_read = True
                await asyncio.sleep(POLL_SECONDS)
                return
            page = self._take_read(read)
        except Exception as error:
            self._final_page.fail(error)
            return
        self._has_read, self._outage_deadline = True, None
        if page:
            self._readers.popleft().resolve(tuple(page))

    def _can_wait_for_store(self) -> bool:
        """A first read that fails is an error. A later outage is waited out, with a limit once the run has stopped."""
        if not (self._has_read and self._end):
            return self._has_read
        now = self.kernel.loop.time()
        self._outage_deadline = self._outage_deadline or now + OUTAGE_SECONDS
        return not self._end.interrupted and now < self._outage_deadline

    async def _read_final_page(self) -> FinalPage:
        rest: list[Event] = []
        bytes_read = 0
        while not self._is_over() and len(rest) < MAX_FINAL_PAGE and bytes_read < MAX_FINAL_BYTES:
            if not (page := self._take_buffered()):
                read = await self._read()
                page, bytes_read = self._take_read(read), bytes_read + sum(map(len, read.lines))
            if not page and not self._buffer:
                return FinalPage(tuple(rest))
            rest += (event for event in page if self._run in (None, event.run))
        return FinalPage(tuple(rest), truncated=not self._is_over())

    def _read(self) -> Future[Page]:
        """The next page, preceded by the event at the cursor so that the anchor can be checked."""
        overlap = min(self._cursor, 1)
        return ask(self._store, Read(self._session, self._cursor - overlap, PAGE + overlap))

    def _take_read(self, read: Page) -> list[Event]:
        page = [decode_event(line) for line in read.lines]
        if page and page[0].seq > self._cursor:  # The cursor is at the start, or its event has been trimmed.
            self._cursor, self._anchor = page[0].seq - 1, None
        elif self._cursor:
            self._check_anchor(page.pop(0) if page else None)
        self._must_read |= not read.is_last
        self._drop_stale()
        if self._deleted:
            return []
        if not page and self._buffer and self._gap() > 0:
            self._buffer.popleft()  # The log no longer has what came before: the session was deleted.
        elif self._buffer and self._gap() < len(page):
            # The buffer also has the tokens between the events, so it takes over where it begins.
            page, self._must_read = page[: self._gap()], True
        if page:
            self._cursor, self._anchor = page[-1].seq, (page[-1].seq, page[-1].time)
        return page

    def _check_anchor(self, at_cursor: Event | None) -> None:
        found = (at_cursor.seq, at_cursor.time) if at_cursor else None
        self._deleted |= self._anchor is not None and self._anchor[0] == self._cursor and self._anchor != found
        self._anchor = found

    def _take_buffered(self) -> list[Event]:
        events: list[Event] = []
        while len(events) < PAGE and self._drop_stale() and not self._gap():
            events.append(event := self._buffer.popleft())
            if not isinstance(event, Streamed):
                self._cursor, self._anchor = event.seq, (event.seq, event.time)
        return events

    def _gap(self) -> int:
        """How many events lie between the cursor and the start of the buffer."""
        first = self._buffer.first
        return first.seq - self._cursor - (not isinstance(first, Streamed))

    def _drop_stale(self) -> bool:
        """Drop what the cursor has passed, and say whether the buffer has more to give."""
        while self._buffer and self._gap() < 0:
            if (stale := self._buffer.popleft()).seq == self._cursor:
                self._check_anchor(stale)
        return bool(self._buffer) and not self._deleted

    def _is_over(self) -> bool:
        return self._deleted or (self._end is not None and self._cursor >= self._end.seq)
