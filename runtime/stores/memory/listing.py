"""The memory store's listings."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import SupportsBytes, TypeAlias, get_args

from ....actors.log.addresses import tenant_prefix_in
from ....actors.ports.listing import SORTED, OldSession, Range, SessionQuery
from ....actors.ports.store import SessionInfo, Status
from ..listing import FEW_MATCHES, is_narrower_than_tenant, position_of
from .sorted_list import SortedList

_Entry: TypeAlias = tuple[str, str, float, str]
"""A tenant's prefix, or none for all sessions, a status, the negative of `updated`, and a session."""


class MemoryListing:
    """The methods of `IndexedStore`. As in the SQL stores, a running session is not kept in order of time."""

    _unsettled: set[str]

    def __init__(self) -> None:
        super().__init__()
        self._recent: SortedList[_Entry] = SortedList()
        self._settled: dict[str, tuple[Status, float] | None] = {}
        self._names: SortedList[str] = SortedList()
        self._values: SortedList[tuple[bytes, str, str]] = SortedList()

    def recent(self, query: SessionQuery) -> list[SessionInfo]:
        prefix = query.prefix
        if is_narrower_than_tenant(prefix):
            matches = takewhile(lambda name: name.startswith(prefix), self._names.starting_at(prefix))
            if len(few := list(islice(matches, FEW_MATCHES + 1))) <= FEW_MATCHES:
                return self._page(query, few)
        ranges = [self._range(query, status) for status in get_args(Status) if query.status in (None, status)]
        infos = filter(None, (self.info(name) for _, name in heapq.merge(*ranges)))
        settled = [info.session for info in islice(filter(query.matches, infos), query.limit)]
        return self._page(
            query, [*settled, *(self._unsettled if query.status in (None, "running", "interrupted") else ())]
        )

    def sorted_marks(self, ranges: Sequence[Range], limit: int) -> list[bytes]:
        below = (self._between(low, high) for low, high in ranges)
        return [value for values in below for value in islice(values, limit)]

    def count_marks(self, ranges: Sequence[Range], limit: int) -> int:
        rank = self._values.rank
        return sum(min(limit, max(0, rank((high, "", "")) - rank((low, "", "")))) for low, high in ranges)

    def unindexed(self, prefix: str, limit: int) -> list[SessionInfo]:
        return []

    def index(self, sessions: Sequence[OldSession]) -> None:
        """Do nothing: no session is older than the index."""

    def info(self, session: str) -> SessionInfo | None:
        raise NotImplementedError

    def _list_session(self, session: str, settled: tuple[Status, float] | None) -> None:
        """Note a session's status and `updated`, or with None, that it is among the `_unsettled`."""
        if session not in self._settled:
            self._names.add(session)
        for entry in _entries(session, self._settled.get(session)):
            self._recent.remove(entry)
        for entry in _entries(session, settled):
            self._recent.add(entry)
        self._settled[session] = settled

    def _sort_marks(
        self, session: str, old: Mapping[str, SupportsBytes], new: Iterable[tuple[str, bytes | None]]
    ) -> None:
        """Note the marks that replace a session's old ones, or with None, remove them."""
        for key, value in dict(new).items():
            if key.startswith(SORTED):
                if key in old:
                    self._values.remove((bytes(old[key]), session, key))
                if value is not None:
                    self._values.add((value, session, key))

    def _unlist_session(self, session: str, marks: Mapping[str, SupportsBytes]) -> None:
        self._sort_marks(session, marks, dict.fromkeys(marks).items())
        self._list_session(session, None)
        self._names.remove(session)
        del self._settled[session]

    def _page(self, query: SessionQuery, names: Iterable[str]) -> list[SessionInfo]:
        return query.page_of(filter(None, map(self.info, names)))

    def _range(self, query: SessionQuery, status: Status) -> Iterator[tuple[float, str]]:
        (time, after), scope = position_of(query), (tenant_prefix_in(query.prefix), status)
        entries = self._recent.starting_at((*scope, -time, after))
        return (entry[2:] for entry in takewhile(lambda entry: entry[:2] == scope, entries))

    def _between(self, low: bytes, high: bytes) -> Iterator[bytes]:
        return takewhile(low.__le__, (value for value, _, _ in self._values.below((high, "", ""))))


def _entries(session: str, settled: tuple[Status, float] | None) -> list[_Entry]:
    return [(scope, settled[0], -settled[1], session) for scope in {"", tenant_prefix_in(session)}] if settled else []
