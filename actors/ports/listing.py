"""The optional protocol of a store whose listings cost a page, however many sessions it has."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from ..message import Frozen
from .store import SessionInfo, Status, Store

SORTED = "sorted:"
"""The start of the keys of those marks that an `IndexedStore` keeps in the order of their values."""

Range: TypeAlias = tuple[bytes, bytes]
"""The values from the first on, and below the second."""
OldSession: TypeAlias = tuple[str, tuple[tuple[str, bytes], ...]]
"""A session that is older than the store's index, and the sorted marks that its commits would have had."""


class SessionQuery(Frozen, frozen=True, kw_only=True):
    """A page of what `Store.sessions` gives. Sessions with the same `updated` are in the order of their ids."""

    prefix: str
    status: Status | None
    topologies: tuple[str, ...] | None
    """If given, a session must have one of these topologies, or none."""
    after: tuple[float, str] | None
    """The `updated` and the id of the last session of the page before."""
    limit: int | None
    """A store is only asked with one."""

    def matches(self, info: SessionInfo) -> bool:
        return (
            info.session.startswith(self.prefix)
            and self.status in (None, info.status)
            and (self.topologies is None or info.topology in (None, *self.topologies))
            and (self.after is None or (-info.updated, info.session) > (-self.after[0], self.after[1]))
        )

    def page_of(self, infos: Iterable[SessionInfo]) -> list[SessionInfo]:
        """The page, out of any sessions that include it."""
        return sorted(filter(self.matches, infos), key=lambda info: (-info.updated, info.session))[: self.limit]


@runtime_checkable
class IndexedStore(Store, Protocol):
    def recent(self, query: SessionQuery) -> Sequence[SessionInfo] | None:
        """The page, or None to have it picked from `sessions`."""
        ...

    def sorted_marks(self, ranges: Sequence[Range], limit: int) -> Sequence[bytes]:
        """The `limit` highest values of the sorted marks in each range, from one snapshot, in any order."""
        ...

    def count_marks(self, ranges: Sequence[Range], limit: int) -> int:
        """How many values `sorted_marks` would give."""
        ...

    def unindexed(self, prefix: str, limit: int) -> Sequence[SessionInfo] | None:
        """Some of the sessions that were written before there were sorted marks, or None if the store has no index."""
        ...

    def index(self, sessions: Sequence[OldSession]) -> None:
        """Give each session that is still `unindexed` those of the marks that it lacks. This needs no lock."""
        ...
