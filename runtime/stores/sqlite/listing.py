"""The SQLite store's listings."""

import json
from collections.abc import Sequence
from typing import Any

from ....actors.log.addresses import tenant_prefix_in
from ....actors.ports.listing import OldSession, Range, SessionQuery
from ....actors.ports.store import SessionInfo
from ..checksums import checked_mark, of_mark
from ..listing import FEW_MATCHES, SQLITE, bounds_of, is_narrower_than_tenant, position_of
from .database import Database, transaction

_UNINDEXED = f"""id IN (
    SELECT id FROM sessions INDEXED BY unindexed_sessions WHERE unindexed AND {SQLITE.in_range} AND last_seq > 0
    LIMIT :limit
)"""
_ID_IF_UNINDEXED = "SELECT id FROM sessions WHERE name = ? AND unindexed"


class SqliteListing:
    """The methods of `IndexedStore`."""

    _database: Database

    def recent(self, query: SessionQuery) -> list[SessionInfo] | None:
        if not self._database.is_migrated():
            return None
        if is_narrower_than_tenant(query.prefix):
            ((matches,),) = self._select(SQLITE.count_matches(), name=query.prefix)
            if matches <= FEW_MATCHES:
                return None
        time, after = position_of(query)
        values = {"tenant": tenant_prefix_in(query.prefix), "time": time, "after": after, "limit": query.limit}
        topologies = json.dumps(query.topologies, ensure_ascii=False)
        return query.page_of(self._list(SQLITE.conditions(query), query.prefix, topologies=topologies, **values))

    def sorted_marks(self, ranges: Sequence[Range], limit: int) -> list[bytes]:
        query = SQLITE.marks_in_ranges(len(ranges)), {"limit": limit, **bounds_of(ranges)}
        return self._database.read(
            lambda connection: [checked_mark(*row) for row in connection.execute(*query).fetchall()]
        )

    def count_marks(self, ranges: Sequence[Range], limit: int) -> int:
        count = f"SELECT count(*) FROM ({SQLITE.in_ranges(len(ranges))})"
        return int(self._select(count, limit=limit, **bounds_of(ranges))[0][0])

    def unindexed(self, prefix: str, limit: int) -> list[SessionInfo] | None:
        return self._list([_UNINDEXED], prefix, limit=limit) if self._database.is_migrated() else None

    def index(self, sessions: Sequence[OldSession]) -> None:
        with self._database.writing() as connection, transaction(connection):
            for session, marks in sessions:
                for (id,) in connection.execute(_ID_IF_UNINDEXED, (session,)).fetchall():
                    rows = [(id, key, value, of_mark(session, key, value)) for key, value in marks]
                    connection.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?, NULL)", rows)
                    connection.execute("UPDATE sessions SET unindexed = 0 WHERE id = ?", (id,))

    def _select(self, statement: str, **values: object) -> list[Any]:
        return self._database.read(lambda connection: connection.execute(statement, values).fetchall())

    def _list(self, conditions: Sequence[str], name: str, **values: object) -> list[SessionInfo]:
        raise NotImplementedError
