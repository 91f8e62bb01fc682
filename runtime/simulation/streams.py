"""Indexes what a log says of its streaming maps: the items, the results in their order, and what failed."""

from dataclasses import dataclass, field

from ...actors.log import events
from ...actors.log.events import Event
from ...actors.log.failure import Failure
from ...topology.specs import traits_of


@dataclass
class RecordedStream:
    """All attempts of one map. It does not say how the items or the deliveries were batched."""

    started_at: int
    """The seq at which its last attempt began."""
    items: list[events.SourceItem] = field(default_factory=list)
    cursors: set[int] = field(default_factory=set)
    """The indexes of the items that are known to have come with a cursor."""
    exhausted: bool = False
    source_failures: list[tuple[int, Failure]] = field(default_factory=list)
    """Each with the number of items that had been read."""
    results: list[events.ItemFinished | None] = field(default_factory=list)
    """In the order in which the sink is to get them, with None for an item that has not finished."""
    delivered: int = 0
    sink_failures: list[tuple[int, Failure]] = field(default_factory=list)
    """Each with the number of results that had been delivered."""
    _places: dict[int, int] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        match event:
            case events.AgentStarted():
                self.started_at = event.seq
            case events.ItemsRead():
                for index in range(event.first, event.first + len(event.items)):
                    self._queue(index)
                self.items += event.items
                self.exhausted = event.last
                if event.position.cursor is not None:
                    self.cursors.add(len(self.items) - event.position.skip - 1)
            case events.ItemRetried():
                self._queue(event.index)
            case events.ItemFinished() if event.index in self._places:
                self.results[self._places.pop(event.index)] = event
            case events.ItemsDelivered():
                self.delivered += event.count
            case events.AgentFinished(uncaught=(events.SOURCE_ORDINAL,), error=Failure() as error):
                self.source_failures.append((len(self.items), error))
            case events.AgentFinished(uncaught=(events.SINK_ORDINAL,), error=Failure() as error):
                self.sink_failures.append((self.delivered, error))

    def _queue(self, index: int) -> None:
        self._places[index] = len(self.results)
        self.results.append(None)


def record_stream(streams: dict[str, list[RecordedStream]], event: Event) -> None:
    if type(event) is events.AgentStarted and event.attempt == 1 and traits_of(event.type).per_item:
        streams.setdefault(event.branch, []).append(RecordedStream(event.seq))
    elif event.branch in streams:
        streams[event.branch][-1].add(event)
