"""What the SQLite and PostgreSQL stores have in common: the indexes, and the query for a page of sessions.

A running session's `updated` changes with every commit, so it is in neither index by time, and an append costs no
more for them. Those few sessions are found by the index `unsettled` and sorted. Each other status is one range of an
index, which gives at most a page, and the ranges are merged.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

from ...actors.log.addresses import tenant_prefix_in
from ...actors.ports.listing import SORTED, Range, SessionQuery
from ...actors.ports.store import Status
from .formats import ASLEEP, UNSETTLED

FEW_MATCHES = 1000
"""The sessions of a prefix are sorted if they are no more than this. Otherwise the latest are searched for them."""

IS_SORTED = f"key >= '{SORTED}' AND key < '{SORTED[:-1]};'"
SORTED_INDEX = f"CREATE INDEX sorted_marks ON marks (value) WHERE {IS_SORTED}"
_SETTLED = [*(status for status in get_args(Status) if status not in ("running", "interrupted")), ASLEEP]


class Dialect(NamedTuple):
    """Pieces of SQL. `parameter` and `hint` are templates for a name."""

    parameter: str
    hint: str
    time: str
    """The column that has the `updated` of a settled session."""
    is_settled: str
    latest: str
    tenant: str
    in_range: str
    of_topologies: str
    among_ids: str

    def indexes(self) -> tuple[str, ...]:
        by_time, tenant = f"status, {self.time}) WHERE {self.is_settled}", self.tenant
        return (
            f"CREATE INDEX recent ON sessions ({by_time}",
            f"CREATE INDEX recent_of_tenant ON sessions (({tenant}), {by_time} AND {tenant} != ''",
            "CREATE INDEX unindexed_sessions ON sessions (name) WHERE unindexed",
            SORTED_INDEX,
        )

    def count_matches(self) -> str:
        return f"SELECT count(*) FROM (SELECT 1 FROM sessions WHERE {self.in_range} LIMIT {FEW_MATCHES + 1}) AS few"

    def conditions(self, query: SessionQuery) -> list[str]:
        """Disjoint conditions on sessions, which hold for all of the page and for few others."""
        name, tenant, time, after, limit = map(self.parameter.format, ("name", "tenant", "time", "after", "limit"))
        wanted = f"(updated < {time} OR updated = {time} AND name > {after})"
        if query.topologies is not None:
            wanted += f" AND (topology IS NULL OR {self.of_topologies})"
        index, scope = "recent", ""
        if tenant_prefix_in(query.prefix):
            index, scope = "recent_of_tenant", f"{self.tenant} = {tenant} AND {self.tenant} != '' AND"
        ranges = [
            f"""SELECT id, name, updated FROM sessions {self.hint.format(index)}
            WHERE {scope} status = '{status}' AND {self.is_settled} AND {self.time} <= {time}
                AND substr(name, 1, length({name})) = {name} AND {wanted}
            {self.latest}"""
            for status in _SETTLED
            if query.status in (None, "running" if status == ASLEEP else status)
        ]
        unsettled = f"{UNSETTLED} AND {self.in_range} AND {wanted}"
        if query.status is None:
            ranges.append(f"SELECT id, name, updated FROM sessions {self.hint.format('unsettled')} WHERE {unsettled}")
        merged = " UNION ALL ".join(f"SELECT * FROM ({each}) AS part" for each in ranges)
        page = self.among_ids.format(f"SELECT id FROM ({merged}) AS parts ORDER BY updated DESC, name LIMIT {limit}")
        # Only the lock tells these two statuses apart, so SQL cannot say how many rows make a page.
        return [page] * bool(ranges) + [unsettled] * (query.status in ("running", "interrupted"))

    def in_ranges(self, count: int, columns: str = "value") -> str:
        """The highest values of the sorted marks in each range, from `low0` and below `high0`, and so on."""
        each = (
            f"""SELECT * FROM (
                SELECT {columns} FROM marks {self.hint.format("sorted_marks")} WHERE {IS_SORTED}
                    AND value >= {self.parameter.format(f"low{n}")} AND value < {self.parameter.format(f"high{n}")}
                ORDER BY value DESC LIMIT {self.parameter.format("limit")}
            ) AS part"""
            for n in range(count)
        )
        return " UNION ALL ".join(each)

    def marks_in_ranges(self, count: int) -> str:
        """The same, as the arguments of `checked_mark`. The name is null if the session's row is lost."""
        marks = self.in_ranges(count, "session, key, value, checksum")
        return f"SELECT (SELECT name FROM sessions WHERE id = session), key, value, checksum FROM ({marks}) AS found"


SQLITE = Dialect(
    parameter=":{}",
    hint="INDEXED BY {}",
    time="updated",
    is_settled=f"NOT {UNSETTLED}",
    latest="ORDER BY updated DESC, name LIMIT :limit",
    tenant="substr(name, 1, instr(name, ':'))",
    in_range="name >= :name AND name < :name || x'ff'",
    of_topologies="topology IN (SELECT value FROM json_each(:topologies))",
    among_ids="id IN ({})",
)
SQLITE_MIGRATION = (
    "ALTER TABLE sessions ADD COLUMN unindexed INTEGER NOT NULL DEFAULT 0",
    "UPDATE sessions SET unindexed = 1",
    *SQLITE.indexes(),
)

POSTGRES = Dialect(
    parameter="%({})b",
    hint="",
    time="settled",
    is_settled="settled IS NOT NULL",
    # With `name` in the order, a plan that was made for an empty table would sort the whole range.
    latest="ORDER BY settled DESC FETCH FIRST (%(limit)b) ROWS WITH TIES",
    tenant="substr(name, 1, position(':'::bytea IN name))",
    in_range="name >= %(name)b AND name < %(beyond)b",
    of_topologies="topology = ANY (%(topologies)s::bytea[])",
    among_ids="id = ANY (ARRAY({}))",
)
# An index that named `updated`, even a partial one, would make each commit add an entry to every index of `sessions`.
POSTGRES_MIGRATION = f"""
    ALTER TABLE sessions ADD COLUMN unindexed boolean NOT NULL DEFAULT true,
        ADD COLUMN settled float8 GENERATED ALWAYS AS (CASE WHEN NOT {UNSETTLED} THEN updated END) STORED;
    ALTER TABLE sessions ALTER COLUMN unindexed SET DEFAULT false;
    {"; ".join(POSTGRES.indexes())};
"""


def is_narrower_than_tenant(prefix: str) -> bool:
    return prefix != tenant_prefix_in(prefix)


def position_of(query: SessionQuery) -> tuple[float, str]:
    return query.after or (math.inf, "")


def bounds_of(ranges: Sequence[Range]) -> dict[str, bytes]:
    return {
        f"{end}{n}": bound for n, pair in enumerate(ranges) for end, bound in zip(("low", "high"), pair, strict=True)
    }
