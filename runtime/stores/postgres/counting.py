"""The PostgreSQL store's counts."""

from collections.abc import Sequence
from urllib.parse import unquote

from ....actors.log.addresses import MARKER
from ....actors.ports.counting import Depth, MailboxCounts, Resting, RunCounts
from ....actors.ports.store import SessionInfo
from ..formats import UNSETTLED
from .client import Client

_RUNS = """
    SELECT topology, count(*), min(settled) FROM (
        SELECT topology, settled FROM sessions WHERE status = %(state)s AND settled < %(before)b
        ORDER BY settled DESC FETCH FIRST (%(limit)b) ROWS WITH TIES
    ) AS page GROUP BY topology
"""
_RUNS_IN_FORMAT_1 = "SELECT topology, count(*), NULL FROM sessions WHERE status = %(state)s GROUP BY topology"

_LAST_MAILBOX = "SELECT address FROM mailboxes WHERE address > %(after)b ORDER BY address OFFSET %(skip)b LIMIT 1"
# An entity's address goes on with TOPOLOGY:NAME:KEY.
_DEPTHS = f"""
    SELECT topology, split_part(split_part(encode(address, 'escape') COLLATE "C", '{MARKER}', 2), ':', 2),
        sum(messages)::bigint, sum(failed)::bigint, max(messages)
    FROM mailboxes WHERE address > %(after)b AND address <= %(last)b AND (messages > 0 OR failed > 0) GROUP BY 1, 2
"""


class PostgresCounting:
    _client: Client

    def unsettled(self) -> list[SessionInfo]:
        return self._list([UNSETTLED])

    def count_runs(self, state: Resting, before: float, limit: int) -> RunCounts:
        if not self._client.is_migrated():  # It has no index to page by.
            rows, is_last = self._client.read(_RUNS_IN_FORMAT_1, state=state), True
        else:
            rows = self._client.read(_RUNS, state=state, before=float(before), limit=limit)
            is_last = sum(count for _, count, _ in rows) < limit
        counts = tuple((None if topology is None else topology.decode(), count) for topology, count, _ in rows)
        return RunCounts(counts, None if is_last else min(time for _, _, time in rows))

    def count_mailboxes(self, after: str, limit: int) -> MailboxCounts:
        if not self._client.is_migrated():
            return MailboxCounts((), None)
        ((last,),) = self._client.read(f"SELECT ({_LAST_MAILBOX})", after=after.encode(), skip=limit - 1)
        rows = self._client.read(_DEPTHS, after=after.encode(), last=last or b"\xff")
        depths = tuple(Depth(topology.decode(), unquote(name), *rest) for topology, name, *rest in rows)
        return MailboxCounts(depths, last.decode() if last else None)

    def _list(self, conditions: Sequence[str], **values: object) -> list[SessionInfo]:
        raise NotImplementedError
