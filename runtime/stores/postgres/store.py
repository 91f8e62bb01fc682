"""The `SharedStore` protocol on PostgreSQL."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from operator import attrgetter

import psycopg

from ....actors.errors import SessionBusy, StoreError
from ....actors.ports.store import Batch, Lease, SessionInfo, Status
from ..chunks import MAX_SEQ
from ..refusals import Unusable, check_form, locked, refusal, replaced
from ..schema import UNSETTLED
from .address import Address
from .commit import COMMIT, values_of
from .database import Database, Row, numbers, texts
from .locks import OWNER_GONE, SessionLocks
from .notifier import Notifier
from .schema import prepare

_PAGE = f"""
    SELECT first_seq, e.last_seq, lines FROM sessions AS s, LATERAL (
        SELECT * FROM events WHERE session = s.id AND last_seq > %(after)s::bigint AND last_seq <= coalesce(
            (SELECT min(last_seq) FROM events WHERE session = s.id AND last_seq >= %(end)s::bigint), {MAX_SEQ}
        ) ORDER BY last_seq
    ) AS e WHERE name = %(name)b ORDER BY e.last_seq
"""
_MARK = "SELECT value FROM marks WHERE session = (SELECT id FROM sessions WHERE name = %(name)b) AND key = %(key)b"
_LATEST = "SELECT name, epoch, last_seq FROM sessions WHERE name = ANY (%(names)s::bytea[])"
_LISTING = f"""
    SELECT name, CASE WHEN status = 'running' THEN CASE WHEN {OWNER_GONE} THEN concat(epoch, ' ', owner) END END,
        status, topology, last_seq, created, updated
    FROM sessions WHERE last_seq > 0 AND {{}} ORDER BY updated DESC, name
"""
# SKIP LOCKED is safe here: a row of mail is locked only by a statement that is deleting it.
_DROP_MAIL = "DELETE FROM mail WHERE id = ANY (ARRAY(SELECT id FROM mail WHERE {} FOR UPDATE SKIP LOCKED))"
_DELETE = f"""
    WITH deleted AS (DELETE FROM sessions WHERE name = %(name)b AND epoch = %(epoch)s::bigint RETURNING id),
    deleted_events AS (DELETE FROM events WHERE session = (SELECT id FROM deleted)),
    deleted_marks AS (DELETE FROM marks WHERE session = (SELECT id FROM deleted)),
    deleted_mail AS ({_DROP_MAIL.format("address = %(name)b AND EXISTS (SELECT FROM deleted)")})
    SELECT id FROM deleted
"""
_POST = f"""
    WITH expired AS ({_DROP_MAIL.format("posted < now() - interval '1 minute'")})
    INSERT INTO mail (address, epoch, data)
    VALUES (%(address)b, (SELECT epoch FROM sessions WHERE name = %(address)b), %(data)b)
"""
_WAITING_MAIL = """
    SELECT id, address, epoch FROM mail
    WHERE epoch IS NOT DISTINCT FROM (SELECT epoch FROM sessions WHERE name = address)
"""
_COLLECT = _DROP_MAIL.format("id = ANY (%(ids)s::bigint[])") + " RETURNING id, address, data"


class PostgresStore:
    """A store with up to three connections, however many sessions it owns. A call after `close` connects again."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        self._address = address = Address(url)
        self._database = Database(address, "store", {})
        self._locks = SessionLocks(address)
        self._notifier = Notifier(address)
        with self._database.using("open"):
            prepare(self._database, address.schema, create=create)

    def __repr__(self) -> str:
        return f"<PostgresStore {self._address.shown}>"

    def acquire(self, sessions: Sequence[str]) -> list[Lease | SessionBusy]:
        leases = self._locks.take(sessions) if sessions else {}
        return [leases.pop(session) if session in leases else locked(session) for session in sessions]

    def release(self, *sessions: str) -> None:
        self._locks.release(sessions)

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        if not batches:
            return []
        check_form(batches)
        ordered = sorted(batches, key=attrgetter("session"))
        ((positions,),) = self._write(COMMIT, **values_of(ordered))
        self._notifier.notify()
        refusals = self._explain([ordered[position - 1] for position in positions]) if positions else {}
        return [refusals.get(batch.session) for batch in batches]

    def read(self, session: str, after: int, limit: int) -> list[bytes]:
        after = max(after, 0)
        end = min(after + limit, MAX_SEQ)
        rows = self._read(_PAGE, name=session.encode(), after=str(after), end=str(end)) if end > after else []
        if not rows:
            return []
        first, last = rows[0][0], rows[-1][1]
        lines = [line for _, _, chunk in rows for line in chunk.split(b"\n")]
        if first > after + 1 or len(lines) != last - first + 1:
            with self._database.using("read"):
                raise Unusable(f"it is corrupt: session {session!r} has lost events between {after + 1} and {last}")
        return lines[after + 1 - first : end + 1 - first]

    def mark(self, session: str, key: str) -> bytes | None:
        rows = self._read(_MARK, name=session.encode(), key=key.encode())
        return rows[0][0] if rows else None

    def sessions(self, prefix: str, status: Status | None = None) -> list[SessionInfo]:
        # Match the prefix as a range. The byte FF sorts after all UTF-8 text.
        condition = "name >= %(name)b AND name < %(beyond)b"
        values: dict[str, object] = {"name": prefix.encode(), "beyond": prefix.encode() + b"\xff"}
        if status in ("running", "interrupted"):
            condition += f" AND {UNSETTLED}"
        elif status is not None:
            condition += " AND status = %(status)s"
            values["status"] = status
        return [info for info in self._list(condition, **values) if status in (None, info.status)]

    def info(self, session: str) -> SessionInfo | None:
        return next(iter(self._list("name = %(name)b", name=session.encode())), None)

    def delete(self, session: str, epoch: int) -> None:
        if not self._write(_DELETE, name=session.encode(), epoch=str(epoch)):
            raise replaced(session)

    def ends(self, sessions: Sequence[str]) -> dict[str, int]:
        return {name.decode(): last_seq for name, _, last_seq in self._read(_LATEST, names=texts(sessions))}

    def post(self, address: str, data: bytes) -> None:
        self._write(_POST, address=address.encode(), data=data)
        self._notifier.notify()

    def collect(self, addresses: Collection[str]) -> list[tuple[str, bytes]]:
        # Skip mail for an epoch other than ours: another replica has taken over that session, and must get it.
        ours = [
            id
            for id, address, epoch in self._read(_WAITING_MAIL)
            if address.decode() in addresses and self._locks.epoch_of(address.decode()) in (None, epoch)
        ]
        mail = sorted(self._write(_COLLECT, ids=numbers(ours))) if ours else []
        return [(address.decode(), data) for _, address, data in mail]

    def hint(self, callback: Callable[[], None], on: bool) -> None:
        self._notifier.subscribe(callback, on)

    def close(self) -> None:
        self._locks.close()
        self._notifier.close()
        self._database.close()

    def _write(self, statement: str, **values: object) -> list[Row]:
        """Run a write with no retry, since a statement whose response was lost may have been committed."""
        with self._database.using("write to"):
            return self._database.run(statement, values)

    def _read(self, statement: str, **values: object) -> list[Row]:
        with self._database.using("read"):
            try:
                return self._database.run(statement, values)
            except psycopg.OperationalError:
                if self._database.connection is None or not self._database.connection.broken:
                    raise
            self._database.close()
            return self._database.run(statement, values)

    def _explain(self, refused: Sequence[Batch]) -> dict[str, SessionBusy]:
        latest = {}
        # The other batches are already committed, so a failed look-up must not fail the whole call.
        with suppress(StoreError):
            rows = self._read(_LATEST, names=texts(batch.session for batch in refused))
            latest = {name.decode(): Lease(epoch, last_seq) for name, epoch, last_seq in rows}
        return {b.session: refusal(b, latest.get(b.session)) or replaced(b.session) for b in refused}

    def _list(self, condition: str, **values: object) -> list[SessionInfo]:
        rows = self._read(_LISTING.format(condition), **values)
        # The lock is tested after the row is read. In between, its owner may have finished the run, or a new owner may
        # have followed. So read again before reporting "interrupted".
        if gone := {(name, dead_owner) for name, dead_owner, *_ in rows if dead_owner is not None}:
            rows = self._read(_LISTING.format(condition), **values)
        return [
            SessionInfo(
                session=name.decode(),
                status="interrupted" if (name, dead_owner) in gone else status,
                topology=None if topology is None else topology.decode(),
                events=events,
                created=created,
                updated=updated,
            )
            for name, dead_owner, status, topology, events, created, updated in rows
        ]
