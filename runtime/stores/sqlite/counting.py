"""The SQLite store's counts. Each page is one query that gives a few rows, so it hardly needs the GIL."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from ....actors.log.addresses import MARKER
from ....actors.ports.counting import Depth, MailboxCounts, Resting, RunCounts
from ....actors.ports.store import SessionInfo
from ..formats import UNSETTLED
from .database import Database

_OF_STATE = f"FROM sessions INDEXED BY recent WHERE status = :state AND NOT {UNSETTLED} AND updated < :before"
_LAST_RUN = f"SELECT updated {_OF_STATE} ORDER BY updated DESC LIMIT 1 OFFSET :limit - 1"
_RUNS = f"SELECT topology, count(*) {_OF_STATE} AND updated >= coalesce(:last, -1e999) GROUP BY topology"
_RUNS_IN_FORMAT_1 = "SELECT topology, count(*) FROM sessions WHERE status = :state GROUP BY topology"

_LAST_MAILBOX = "SELECT address FROM mailboxes WHERE address > :after ORDER BY address LIMIT 1 OFFSET :limit - 1"
# An entity's address goes on with TOPOLOGY:NAME:KEY. Each LIMIT keeps SQLite from computing `rest` again for each use.
_DEPTHS = f"""
    SELECT topology, substr(rest, 1, instr(rest, ':') - 1), sum(messages), sum(failed), max(messages) FROM (
        SELECT topology, substr(rest, instr(rest, ':') + 1) AS rest, messages, failed FROM (
            SELECT topology, substr(address, instr(address, '{MARKER}') + {len(MARKER)}) AS rest, messages, failed
            FROM mailboxes WHERE address > :after AND address <= coalesce(:last, x'') AND (messages OR failed) LIMIT -1
        ) LIMIT -1
    ) GROUP BY 1, 2
"""


class SqliteCounting:
    _database: Database

    def unsettled(self) -> list[SessionInfo]:
        return self._list([UNSETTLED], "")

    def count_runs(self, state: Resting, before: float, limit: int) -> RunCounts:
        if not self._database.is_migrated():  # It has no index to page by.
            return RunCounts(tuple(self._select(_RUNS_IN_FORMAT_1, state=state)), None)
        ((last,),) = self._select(f"SELECT ({_LAST_RUN})", state=state, before=before, limit=limit)
        return RunCounts(tuple(self._select(_RUNS, state=state, before=before, last=last)), last)

    def count_mailboxes(self, after: str, limit: int) -> MailboxCounts:
        if not self._database.is_migrated():
            return MailboxCounts((), None)
        ((last,),) = self._select(f"SELECT ({_LAST_MAILBOX})", after=after, limit=limit)
        rows = self._select(_DEPTHS, after=after, last=last)
        return MailboxCounts(tuple(Depth(topology, unquote(name), *rest) for topology, name, *rest in rows), last)

    def _select(self, statement: str, **values: object) -> list[Any]:
        raise NotImplementedError

    def _list(self, conditions: Sequence[str], name: str, **values: object) -> list[SessionInfo]:
        raise NotImplementedError
