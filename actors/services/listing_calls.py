"""The requests to the store actor for listings. They use the store's index if it has one."""

from ..message import Frozen
from ..ports.listing import IndexedStore, OldSession, Range, SessionQuery
from ..ports.store import Store


class ListingCall(Frozen, frozen=True):
    def call(self, store: Store, indexed: IndexedStore | None) -> object:
        raise NotImplementedError


class ListPage(ListingCall, frozen=True):
    query: SessionQuery

    def call(self, store: Store, indexed: IndexedStore | None) -> object:
        page = indexed.recent(self.query) if indexed and self.query.limit is not None else None
        return tuple(self.query.page_of(store.sessions(self.query.prefix, self.query.status)) if page is None else page)


class ListUnindexed(ListingCall, frozen=True):
    """Answered with None if the store has no index. The calls below may then not be made."""

    prefix: str
    limit: int

    def call(self, store: Store, indexed: IndexedStore | None) -> object:
        found = indexed.unindexed(self.prefix, self.limit) if indexed else None
        return None if found is None else tuple(found)


class AddToIndex(ListingCall, frozen=True):
    sessions: tuple[OldSession, ...]

    def call(self, store: Store, indexed: IndexedStore | None) -> None:
        assert indexed is not None
        indexed.index(self.sessions)


class ReadSortedMarks(ListingCall, frozen=True):
    ranges: tuple[Range, ...]
    limit: int
    only_count: bool = False

    def call(self, store: Store, indexed: IndexedStore | None) -> object:
        assert indexed is not None
        if self.only_count:
            return indexed.count_marks(self.ranges, self.limit)
        return tuple(indexed.sorted_marks(self.ranges, self.limit))
