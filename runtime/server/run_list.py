"""Pages of the runs that a caller may read, latest change of status first."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from ...actors.kernel.future import Future
from ...actors.log.addresses import Address
from ...actors.log.events import RunStarted
from ...actors.log.run_index import LAST_TIME, Position, RunEntry, entry_of, ranges_of
from ...actors.ports.store import SessionInfo, Status
from ...actors.services.listing_calls import AddToIndex, ListUnindexed, ReadSortedMarks
from ..arguments import MAX_ID_LENGTH
from ..reading import events_between
from ..run import FINAL
from ..system import System
from .caller import Caller
from .documents import MAX_PAGE

MAX_COUNTED = 100_000
MAX_COUNTED_BY_HOST = 1000
"""With `authorize`, each run that is counted costs a call of the host's."""
_INDEXED_AT_ONCE = 200
_END = Position(LAST_TIME, "")


class RunQuery(NamedTuple):
    """`session` is empty for all. Positions have the caller's names for sessions."""

    topology: str
    session: str
    statuses: Sequence[Status]
    since_milliseconds: int
    before: Position | None
    limit: int


async def list_runs(caller: Caller, query: RunQuery) -> tuple[list[Position], int]:
    """The page, and how many runs there are on all pages."""
    if not query.session and await _catch_up(caller.service.system, caller.prefix):
        return await _Index(caller, query).page()
    found = sorted([position async for position in _from_logs(caller, query)], reverse=True)
    return [each for each in found if each < (query.before or _END)][: query.limit], len(found)


class _Index:
    def __init__(self, caller: Caller, query: RunQuery) -> None:
        self._caller, self._query = caller, query
        self._may_list: dict[str, bool] = {}

    async def page(self) -> tuple[list[Position], int]:
        query, page = self._query, list[Position]()
        before, size = query.before or _END, query.limit
        while len(page) < query.limit and (found := await self._read(before, size)):
            for position in found:
                if len(page) < query.limit and await self._is_allowed(position):
                    page.append(position)
            before, size = found[-1], min(2 * size, MAX_PAGE)
        if self._caller.service.authorize is None:
            total = min(await self._ask(_END, MAX_COUNTED, only_count=True), MAX_COUNTED)
        else:
            total = sum([await self._is_allowed(each) for each in await self._read(_END, MAX_COUNTED_BY_HOST)])
        return page, max(total, len(page))

    async def _read(self, before: Position, limit: int) -> list[Position]:
        stored = sorted(map(Position.of, await self._ask(before, limit)), reverse=True)[:limit]
        return [each._replace(name=self._caller.name_of(each.name)) for each in stored]

    def _ask(self, before: Position, limit: int, *, only_count: bool = False) -> Future[Any]:
        query, prefix = self._query, self._caller.prefix
        low, high = Position(query.since_milliseconds, ""), before._replace(name=prefix + before.name)
        ranges = ranges_of(query.topology, prefix, query.statuses, low, high)
        return self._caller.service.system._ask(ReadSortedMarks(tuple(ranges), limit, only_count))

    async def _is_allowed(self, position: Position) -> bool:
        if (session := position.session) not in self._may_list:
            self._may_list[session] = await self._caller.may_list(session)
        return self._may_list[session]


async def _catch_up(system: System, prefix: str) -> bool:
    """Index the runs that an earlier release has logged. False if the store has no index."""
    while old := await system._ask(ListUnindexed(prefix, _INDEXED_AT_ONCE)):
        marked = [
            (info.session, tuple(mark for entry in await _entries(system, info) for mark in entry.marks()))
            for info in old
        ]
        await system._ask(AddToIndex(tuple(marked)))
    return old is not None


async def _from_logs(caller: Caller, query: RunQuery) -> AsyncIterator[Position]:
    of_last_runs = not set(query.statuses) & set(FINAL)
    system, stored = caller.service.system, caller.prefix + query.session
    if query.session:
        infos = [await system.info(stored)] if stored.isprintable() and len(stored) <= MAX_ID_LENGTH else []
    else:
        infos = list(await system.sessions(None, stored))
    for info in filter(None, infos):
        if of_last_runs and info.status not in query.statuses:
            continue
        if (info.updated + 1) * 1000 < query.since_milliseconds:  # `updated` can be a little before the last event.
            continue
        if not (caller.is_served(info) and await caller.may_list(caller.name_of(info.session))):
            continue
        for entry in await _entries(system, info):
            is_recent = entry.position.milliseconds >= query.since_milliseconds
            if is_recent and entry.topology == query.topology and entry.status in query.statuses:
                yield entry.position._replace(name=caller.name_of(entry.position.name))


async def _entries(system: System, info: SessionInfo) -> list[RunEntry]:
    entries, topology = dict[str | None, RunEntry](), ""
    async for event in events_between(system, info.session, 0, 0 if Address.of(info.session) else info.events):
        topology = event.topology if isinstance(event, RunStarted) else topology
        if entry := entry_of(info.session, topology, event):
            entries[event.run] = entry
    return list(entries.values())
