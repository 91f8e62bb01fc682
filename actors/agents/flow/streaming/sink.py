"""Gives a streaming map's results to its sink in order, and sums up what they wrote to the state."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .....topology import specs
from .....topology.functions.signatures import is_async
from .....topology.values import Json, decode, encode
from ....errors import AgentError
from ....kernel.actor import tell
from ....kernel.exits import catching_exits
from ....kernel.future import Future, value_of
from ....log.events import SINK_ORDINAL, ItemFinished, ItemsDelivered
from ....log.failure import Failed, Failure
from ....log.folds.stream import StreamHistory
from ....log.result import Ack
from ....log.state import Workspace, Write, add_up
from ....session.messages import Append, DeliveryFailed, ReadResults, StartDelivery
from ...agent import AgentActor
from ..items import settled
from .contexts import SinkContext

MAX_KEPT_BYTES = 16 << 20
"""With a count, this bounds the results that wait in memory. The others are read back from the log."""
BATCH_SECONDS = 1.0
"""About how long a batch takes at most. A pause waits for it, and a crash repeats it."""


class Sink:
    def __init__(self, actor: AgentActor[specs.Map], history: StreamHistory, count: int) -> None:
        self.opened = history.opened
        self.delivered = history.delivered
        self.may_have_more = history.delivered < history.queued
        self._actor, self._count = actor, count
        self._cursor = history.cursor
        self._totals = {write.key: write for write in history.totals}
        self._writes = list(history.writes)
        self._kept: dict[int, ItemFinished] = {}
        self._kept_bytes = 0
        self._closed: Future[None] = Future()

    def writes(self) -> tuple[Write, ...]:
        return *self._writes, *self._totals.values()

    def add(self, result: ItemFinished) -> None:
        self.may_have_more, result = True, self._actor.secrets.mask(result)
        logged: Future[Ack] = self._actor.ask_session(Append(result))
        logged.on_done(lambda: self._keep(value_of(logged), result))

    def close(self) -> None:
        """A thread makes no more calls."""
        self._closed.resolve()

    async def deliver(self) -> None:
        """Deliver a batch, if the next result has come."""
        actor, self.may_have_more = self._actor, False
        seqs: tuple[int, ...] = await actor.ask_session(StartDelivery(actor.path, self._count))
        if not seqs:
            return
        self.may_have_more = True
        try:
            await self._deliver(seqs)
        except BaseException:
            if not self._closed.done:
                tell(actor.run.session, DeliveryFailed(actor.path))
            raise

    async def _deliver(self, seqs: tuple[int, ...]) -> None:
        actor = self._actor
        missing = tuple(seq for seq in seqs if seq not in self._kept)
        read: Mapping[int, ItemFinished] = await actor.ask_session(ReadResults(missing)) if missing else {}
        results = [self._kept.get(seq) or read[seq] for seq in seqs]
        sink = actor.spec.sink and (actor.run.config.sink_override or actor.spec.sink)
        try:
            count, cursor = await self._call(sink, results) if sink else (len(seqs), self._cursor)
        except Exception as error:
            raise Failed(Failure.of(error, actor.path), (SINK_ORDINAL,)) from None
        if self._closed.done:  # The sink has swallowed its cancellation, and the map's next attempt may have begun.
            return
        for seq in seqs[:count]:
            if kept := self._kept.pop(seq, None):
                self._kept_bytes -= _size(kept)
        writes, totals = add_up(actor.run.config.topology.state, self._totals, [r.writes for r in results[:count]])
        event = ItemsDelivered(
            run=actor.run.id, branch=actor.path, count=count, cursor_json=cursor, writes=writes, totals=totals
        )
        await actor.ask_session(Append(event))
        self.delivered, self._cursor = self.delivered + count, cursor
        self._totals.update((write.key, write) for write in totals)
        self._writes += writes

    def _keep(self, ack: Ack | None, result: ItemFinished) -> None:
        if ack and len(self._kept) < 4 * self._count and self._kept_bytes < MAX_KEPT_BYTES:
            self._kept[ack.seq] = result
            self._kept_bytes += _size(result)

    async def _call(self, sink: Callable[..., Any], results: Sequence[ItemFinished]) -> tuple[int, Json]:
        """How many of the results the sink has had, and what it last returned."""
        calls = _Calls(self._actor, f"{self.opened}", self.delivered, self._cursor, results, self._closed)
        if is_async(sink):
            with catching_exits():
                for ctx, result in calls:
                    calls.cursor = await sink(ctx, result)
        else:
            await self._actor.kernel.pool.run(lambda: calls.make(sink))
        if self._actor.secrets.are_in(cursor := encode(calls.cursor, "what its `sink` returned")):
            raise AgentError("its `sink` returned a cursor that holds a secret, and could not go on from a masked one")
        return calls.count, cursor


class _Calls:
    """One batch. Until it has ended, only the sink's own thread or task uses it."""

    def __init__(
        self,
        actor: AgentActor[specs.Map],
        scope: str,
        first: int,
        cursor: Json,
        results: Sequence[ItemFinished],
        closed: Future[None],
    ) -> None:
        self.count = 0
        self.cursor = decode(cursor)
        self._place = actor.run, actor.path, Workspace(actor.state.fork(), actor.run.config.topology.state)
        self._is_settled, self._now = actor.spec.join == "settled", actor.kernel.loop.time
        self._scope, self._first, self._results, self._closed = scope, first, results, closed

    def __iter__(self) -> Iterator[tuple[SinkContext[Any], Any]]:
        deadline, more = self._now() + BATCH_SECONDS, True
        while more and not self._closed.done:
            result, key = self._results[self.count], f"{self._scope}\0{self._first + self.count}"
            self.count += 1
            more = self.count < len(self._results) and self._now() < deadline
            value = settled(result.input_json, result.output_json, result.error) if self._is_settled else None
            ctx: SinkContext[Any] = SinkContext(*self._place, key, result.index, result.retried, self.cursor, more)
            yield ctx, decode(value or result.output_json)

    def make(self, sink: Callable[..., Any]) -> None:
        for ctx, result in self:
            self.cursor = sink(ctx, result)
            if inspect.iscoroutine(self.cursor):
                self.cursor.close()
                raise AgentError("its `sink` returned a coroutine; write it with `async def`, and await that there")


def _size(result: ItemFinished) -> int:
    return len(result.input_json) + len(result.output_json) + sum(len(write.value) for write in result.writes)
