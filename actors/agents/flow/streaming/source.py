"""Runs a map's source a little ahead of the map.

A plain generator stays on one thread for its whole life, since it may hold something that is bound to its thread, such
as a SQLite connection. It passes each item on at once, in a chain of futures, because its next one may be long in
coming. Every so often it waits until the map has taken an earlier one.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import reduce
from typing import Any, NamedTuple

from .....topology import specs
from .....topology.functions.signatures import is_async_generator
from .....topology.values import NULL, Json, decode, encode
from ....errors import AgentError, ReplayError
from ....kernel.exits import catching_exits
from ....kernel.future import Future, answered, value_of
from ....log.events import SOURCE_ORDINAL, SourceItem, SourcePosition
from ....log.failure import Failed, Failure, storable
from ....log.state import Workspace
from ....masking import masked
from ...agent import AgentActor
from ..items import listed
from .contexts import Item, SourceContext

MAX_READ_BYTES = 4 << 20
"""With `count`, this bounds both a batch of items and each half of what is read ahead."""
_SKIPS_A_TURN = 1000


class SourceBatch(NamedTuple):
    items: tuple[SourceItem, ...]
    position: SourcePosition
    total: int | None
    last: bool


class EncodedItem(NamedTuple):
    """What the runtime's own sources yield."""

    item: SourceItem
    cursor: Json | None = None
    total: int | None = None


class _Link(NamedTuple):
    item: SourceItem
    position: SourcePosition
    total: int | None
    taken: Future[None] | None
    next: "Future[_Link | None]"


class Source:
    def __init__(self, actor: AgentActor[specs.Map], position: SourcePosition, count: int) -> None:
        self._position, self._count, self._path = position, count, actor.path
        self._total: int | None = None
        self._closed: Future[None] = Future()
        self._next: Future[_Link | None] = Future()
        producer = _Producer(actor, position, count, self._next, self._closed)
        source, done = actor.spec.source, Future[None]()
        if source is None:
            work = producer.read_async(_items_of(actor))
        elif override := actor.run.config.source_override:
            work = producer.read_async(override)
        elif is_async_generator(source):
            work = producer.read_async(source)
        else:
            actor.holds_thread = True
            work = actor.kernel.pool.run(lambda: producer.read(source))
        done.on_done(lambda: producer.end(done.error))
        actor.start_background(work, done, None)

    async def read(self) -> SourceBatch:
        """The items that have come, or the next one to come."""
        try:
            await self._next
        except Exception as error:
            raise Failed(Failure.of(error, self._path), (SOURCE_ORDINAL,)) from None
        items, size = list[SourceItem](), 0
        while len(items) < self._count and size < MAX_READ_BYTES and (link := self._take()):
            items.append(link.item)
            size += len(link.item.input_json)
        is_last = self._next.done and self._next.error is None and self._next.get() is None
        return SourceBatch(tuple(items), self._position, self._total, is_last)

    def close(self) -> None:
        """A thread ends when its generator next yields."""
        self._closed.resolve()
        while self._take():
            pass

    def _take(self) -> _Link | None:
        if link := value_of(self._next):
            self._next, self._position, self._total = link.next, link.position, link.total
            if link.taken:
                link.taken.resolve()
        return link


def require_same_list(actor: AgentActor[specs.Map], logged: SourcePosition) -> None:
    """For a map that has read all of its `over`, and so does not read it again."""
    _, items = listed(actor)
    if SourcePosition(NULL, len(items), reduce(_digest, map(actor.secrets.mask, items), 0)) != logged:
        raise _changed(f"it had {logged.skip:,}, and `over` now gives others")


def _digest(before: int, input: Json) -> int:
    return zlib.crc32(input, zlib.crc32(b"\n", before))


def _changed(how: str) -> ReplayError:
    return ReplayError(
        f"its items are not those that the log has: {how}. Give it the same items again, with the same secrets "
        "if they hold any, or start a new run"
    )


def _items_of(actor: AgentActor[specs.Map]) -> Callable[..., AsyncIterator[EncodedItem]]:
    async def source(ctx: object, input: object) -> AsyncIterator[EncodedItem]:
        _, items = listed(actor)
        for item in items:
            yield EncodedItem(SourceItem(item), total=len(items))

    return source


class _Producer:
    """The source's side. Until it has ended, only the source's own thread or task uses it."""

    def __init__(
        self,
        actor: AgentActor[specs.Map],
        logged: SourcePosition,
        count: int,
        first: "Future[_Link | None]",
        closed: Future[None],
    ) -> None:
        topology = actor.run.config.topology
        state = Workspace(actor.state.fork(), topology.state)
        self._ctx: SourceContext[Any] = SourceContext(actor.run, actor.path, state, logged.cursor_json)
        self._input = actor.me.input if actor.spec.source else NULL
        self._readers, self._agent, self._path = topology.readers, actor.spec.agent, actor.path
        self._logged, self._count, self._next, self._closed = logged, count, first, closed
        self._secrets = actor.secrets
        self._position = SourcePosition(logged.cursor_json)
        self._is_catching_up = logged.skip > 0
        self._total: int | None = None
        self._unmarked = self._unmarked_bytes = 0
        self._marked = answered(None)

    def read(self, source: Callable[..., Any]) -> None:
        with ExitStack() as stack:
            items = source(self._ctx, decode(self._input))
            if isinstance(items, str | bytes | dict) or not hasattr(items, "__iter__"):
                raise AgentError(f"its `source` must yield its items, but it returned {items!r:.60}")
            if isinstance(items, Iterator) and hasattr(items, "close"):
                stack.callback(items.close)
            for value in items:
                room = self._put(value)
                if room and not self._closed.done:
                    room.get()
                if self._closed.done:
                    return
        self._require_caught_up()

    async def read_async(self, source: Callable[..., Any]) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(catching_exits())
            items = source(self._ctx, decode(self._input))
            stack.push_async_callback(items.aclose)
            async for value in items:
                if room := self._put(value):
                    await room
                elif self._is_catching_up and not self._position.skip % _SKIPS_A_TURN:
                    await asyncio.sleep(0)
        self._require_caught_up()

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self._next.resolve(None)
        else:
            self._next.fail(error)

    def _put(self, value: object) -> Future[None] | None:
        """Pass an item on, unless the log has it. Gives what to wait for before the next."""
        item, cursor = self._encode(value)
        item = self._secrets.mask(item)
        if self._secrets.are_in(cursor):
            raise AgentError("its `source` gave a cursor that holds a secret, and could not go on from a masked one")
        before = self._position
        digest = _digest(before.digest, item.input_json)
        self._position = (
            SourcePosition(cursor) if cursor else SourcePosition(before.cursor_json, before.skip + 1, digest)
        )
        if not self._ctx._is_cursor_read and self._logged.cursor_json != NULL:
            raise AgentError("its `source` gives cursors, but did not read `ctx.cursor`, so it would start over")
        if self._is_catching_up:
            if cursor or self._position.skip == self._logged.skip:
                self._is_catching_up = self._position != self._logged
                self._require_caught_up()
            return None
        self._unmarked += 1
        self._unmarked_bytes += len(item.input_json)
        room = taken = None
        if self._unmarked >= self._count or self._unmarked_bytes >= MAX_READ_BYTES:
            room, taken = self._marked, Future[None]()
            self._marked, self._unmarked, self._unmarked_bytes = taken, 0, 0
        link, self._next = self._next, Future()
        link.resolve(_Link(item, self._position, self._total, taken, self._next))
        return room

    def _encode(self, value: object) -> tuple[SourceItem, Json | None]:
        if isinstance(value, EncodedItem):
            self._total = value.total
            return value.item, value.cursor
        item = value if isinstance(value, Item) else Item(value)
        input = self._readers.encode_input(self._agent, item.value, "what its `source` gave")
        if item.total is not None:
            self._total = int(item.total)
        error = None if item.error is None else Failure("Unreadable", storable(masked(str(item.error))), self._path)
        return SourceItem(input, error), None if item.cursor is None else encode(item.cursor, "its source's cursor")

    def _require_caught_up(self) -> None:
        if self._is_catching_up:
            where = "first" if self._logged.cursor_json == NULL else "after its last cursor"
            raise _changed(f"the {self._logged.skip:,} that came {where} have changed")
