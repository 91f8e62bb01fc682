"""The PostgreSQL store's listings."""

from collections.abc import Sequence

from ....actors.log.addresses import tenant_prefix_in
from ....actors.ports.listing import OldSession, Range, SessionQuery
from ....actors.ports.store import SessionInfo
from ..checksums import checked_mark, of_mark
from ..listing import FEW_MATCHES, POSTGRES, bounds_of, is_narrower_than_tenant, position_of
from .client import Client
from .database import byte_strings, numbers, texts

_UNINDEXED = f"""id = ANY (ARRAY(
    SELECT id FROM sessions WHERE unindexed AND {POSTGRES.in_range} AND last_seq > 0 LIMIT %(limit)b
))"""
# One session at a time, so that it holds no lock while it waits for another.
_INDEX = """
    WITH indexed AS (UPDATE sessions SET unindexed = false WHERE name = %(name)b AND unindexed RETURNING id)
    INSERT INTO marks SELECT id, m.* FROM indexed,
        unnest(%(keys)s::bytea[], %(values)s::bytea[], %(checksums)s::bigint[]) AS m
    ON CONFLICT DO NOTHING
"""


class PostgresListing:
    """The methods of `IndexedStore`."""

    _client: Client

    def recent(self, query: SessionQuery) -> list[SessionInfo] | None:
        if not self._client.is_migrated():
            return None
        if is_narrower_than_tenant(query.prefix):
            ((matches,),) = self._client.read(POSTGRES.count_matches(), **_range_of(query.prefix))
            if matches <= FEW_MATCHES:
                return None
        time, after = position_of(query)
        values = {"tenant": tenant_prefix_in(query.prefix).encode(), "time": float(time), "after": after.encode()}
        values |= {"topologies": texts(query.topologies or ()), "limit": query.limit, **_range_of(query.prefix)}
        return query.page_of(self._list(POSTGRES.conditions(query), **values))

    def sorted_marks(self, ranges: Sequence[Range], limit: int) -> list[bytes]:
        rows = self._client.read(POSTGRES.marks_in_ranges(len(ranges)), limit=limit, **bounds_of(ranges))
        with self._client.database.using("read"):
            return [checked_mark((name or b"").decode(), key.decode(), *rest) for name, key, *rest in rows]

    def count_marks(self, ranges: Sequence[Range], limit: int) -> int:
        count = f"SELECT count(*) FROM ({POSTGRES.in_ranges(len(ranges))}) AS parts"
        return int(self._client.read(count, limit=limit, **bounds_of(ranges))[0][0])

    def unindexed(self, prefix: str, limit: int) -> list[SessionInfo] | None:
        return self._list([_UNINDEXED], limit=limit, **_range_of(prefix)) if self._client.is_migrated() else None

    def index(self, sessions: Sequence[OldSession]) -> None:
        for session, marks in sessions:
            self._client.write(
                _INDEX,
                name=session.encode(),
                keys=texts(key for key, _ in marks),
                values=byte_strings(value for _, value in marks),
                checksums=numbers(of_mark(session, key, value) for key, value in marks),
            )

    def _list(self, conditions: Sequence[str], **values: object) -> list[SessionInfo]:
        raise NotImplementedError


def _range_of(prefix: str) -> dict[str, object]:
    return {"name": prefix.encode(), "beyond": prefix.encode() + b"\xff"}
