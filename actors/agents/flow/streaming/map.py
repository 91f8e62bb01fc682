"""One attempt of a streaming map.

    source --> items_read --> the item's branches --> item_finished --> sink --> items_delivered

An item starts only once its input is in the log, and its result reaches the sink only once that is. So replay calls
neither the source nor the sink for what the log has. Items that are to be retried go before the source's next ones.
"""

from array import array
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from .....topology import specs
from .....topology.values import Json, encode
from .....topology.views import SharedJson
from ....kernel.actor import Ref
from ....kernel.future import Future
from ....log.events import ItemFinished, ItemRetried, ItemsRead
from ....log.failure import Failed
from ....log.folds.branch import Outcome
from ....log.folds.stream import QueuedItem, StreamHistory
from ....log.result import Ack
from ....session.messages import Append, ReadRetries
from ...activation import Activation
from ..composite import Composite
from ..items import too_many
from .sink import Sink
from .source import Source, require_same_list

MAX_UNDELIVERED = 1_000_000
"""How far the map runs ahead of a slow item, or of a slow sink."""
MAX_WAITING = 10_000
"""How many items may wait, as for an approval, besides those at work."""
_LEAST_BATCH = 16


class StreamingMap:
    def __init__(self, actor: Composite[specs.Map]) -> None:
        spec, history = actor.spec, actor.history.stream or StreamHistory()
        self._actor, self._spec = actor, spec
        self._batch = max(spec.max_concurrency, _LEAST_BATCH)
        self._max_failures = spec.max_failures or 0 if spec.join == "all" else spec.max_failures
        self._max_open = max(spec.max_concurrency + MAX_WAITING, history.started)
        self._read, self._queued, self._failures = history.read, history.queued, history.failures
        self._position, self._exhausted = history.position, history.exhausted
        self._to_retry = array("q", history.to_retry)
        self._ready = deque(history.unfinished)
        self._open: dict[int, QueuedItem] = {}
        """By the order in which they started."""
        self._source: Source | None = None
        self._sink = Sink(actor, history, 4 * self._batch)
        self._reading: Future[None] | None = None
        self._delivering: Future[None] | None = None

    async def run(self) -> Json:
        actor = self._actor
        if self._exhausted and self._spec.source is None:
            require_same_list(actor, self._position)
        try:
            await actor.supervise(self._children(), self._spec.max_concurrency, self._on_end, background=self)
        except Failed:
            # The sink ends its batch, so that the next attempt cannot call it while this one's call is under way.
            actor.abort()
            if self._delivering:
                with suppress(Exception):
                    await self._delivering
            raise
        finally:
            self._sink.close()
            if self._source:
                self._source.close()
            actor.cancel_background()
        actor.join([Outcome(writes=self._sink.writes())])
        return encode({"items": self._read, "failed": self._failures})

    def advance(self, working: int, wake: Callable[[], None]) -> bool:
        """After an error of the source or the sink, the items at work finish before the map fails."""
        if _is_free(self._reading) and self._wants_items():
            self._reading = self._start(self._retry() if self._to_retry else self._read_source(), wake)
        if _is_free(self._delivering) and self._sink.may_have_more:
            self._delivering = self._start(self._sink.deliver(), wake)
        tasks = [task for task in (self._delivering, self._reading) if task]
        is_busy = not all(task.done for task in tasks)
        # A source may never give its next item, so the sink's error does not wait for it.
        if not working and (not is_busy or self._has_sink_failed):
            for task in tasks:
                if task.error:
                    raise task.error
        return is_busy

    @property
    def _has_sink_failed(self) -> bool:
        return self._delivering is not None and self._delivering.error is not None

    def _wants_items(self) -> bool:
        has_room = len(self._ready) <= self._batch // 2 and self._queued - self._sink.delivered < MAX_UNDELIVERED
        return has_room and not self._has_sink_failed and (bool(self._to_retry) or not self._exhausted)

    def _start(self, work: Coroutine[Any, Any, None], wake: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        done.on_done(wake)
        self._actor.start_background(work, done, None)
        return done

    async def _read_source(self) -> None:
        actor = self._actor
        self._source = self._source or Source(actor, self._position, self._batch)
        items, position, total, is_last = await self._source.read()
        event = ItemsRead(
            run=actor.run.id,
            branch=actor.path,
            first=self._read,
            items=items,
            position=position,
            total=total,
            last=is_last,
            tolerant=self._max_failures != 0,
            isolate=self._spec.isolate,
        )
        ack: Ack = await actor.ask_session(Append(event))
        self._ready += (QueuedItem(n, item.input_json, ack.seq, item.error) for n, item in enumerate(items, self._read))
        self._read += len(items)
        self._queued += len(items)
        self._exhausted, self._sink.opened = is_last, self._sink.opened or ack.seq

    async def _retry(self) -> None:
        seqs = tuple(reversed(self._to_retry[-self._batch :]))
        retries: tuple[ItemRetried, ...] = await self._actor.ask_session(ReadRetries(seqs))
        acks = [self._actor.ask_session(Append(event)) for event in retries]
        for event, ack in zip(retries, acks, strict=True):
            self._ready.append(QueuedItem(event.index, event.input_json, (await ack).seq, retried=True))
        del self._to_retry[-self._batch :]
        self._queued += len(retries)

    def _children(self) -> Iterator[Ref | None]:
        actor, isolate, started = self._actor, self._spec.isolate, 0
        me, state, run = actor.me, actor.state.fork(), actor.run
        concurrent = me.concurrent or not isolate
        while True:
            if not self._ready or len(self._open) >= self._max_open or self._has_sink_failed:
                yield None
            elif (item := self._ready.popleft()).error:
                self._finish(item, Outcome(error=item.error))
            else:
                self._open[started], started = item, started + 1
                place = self._spec.agent, self._path_of(item), item.index
                child = Activation(*place, item.input, state, me.exchanges, me.round, concurrent, me.depth + 1)
                own = replace(run, task=self._task_of(item)) if isolate else run
                yield actor.spawn(child, own)

    def _task_of(self, item: QueuedItem) -> SharedJson:
        whole, source = SharedJson(item.input), self._spec.task
        return whole if source is None else SharedJson(self._actor.evaluate("task", source, input=whole))

    def _path_of(self, item: QueuedItem) -> str:
        return f"{self._actor.path}/{self._spec.agent}[{item.index}]"

    def _on_end(self, started: int, outcome: Outcome) -> None:
        self._finish(self._open.pop(started), outcome)

    def _finish(self, item: QueuedItem, outcome: Outcome) -> None:
        """A failure that ends the map is not a result. The item stays open, and the map's next attempt redoes it."""
        actor, most = self._actor, self._max_failures
        if error := outcome.error:
            self._failures += 1
            if most == 0:
                raise Failed(error)
            if most is not None and self._failures > most:
                raise too_many(actor.path, f"{self._failures} items failed, and max_failures is {most}", error)
        result = ItemFinished(
            run=actor.run.id,
            branch=actor.path,
            index=item.index,
            input_json=item.input,
            output_json=outcome.output,
            error=error and replace(error, traceback=None),
            child="" if item.error else self._path_of(item),
            since=item.since,
            retried=item.retried,
            writes=() if self._spec.isolate else outcome.writes,
        )
        self._sink.add(result)


def _is_free(task: Future[None] | None) -> bool:
    return task is None or (task.done and task.error is None)
