"""The `SharedStore` and `MailboxStore` protocols on PostgreSQL."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter

from ....actors.errors import SessionBusy, StoreError
from ....actors.ports.store import Batch, Lease, SessionInfo, Status
from ..blobs.packing import EVENTS, rereading, rows_of, unpacked_chunks, unpacked_mark
from ..blobs.splitting import Splitter
from ..checksums import intact_mail, sealed_mail
from ..chunks import MAX_SEQ, events_of, rest_of
from ..formats import FORMAT, session_info, status_conditions
from ..integrity import damage
from ..operations import of_edit
from ..refusals import check_form, check_trim, locked, refusal, replaced, row_gone
from . import edits
from .address import Address
from .commit import statement, values_of
from .counting import PostgresCounting
from .database import Database, Row, byte_strings, numbers, texts
from .listing import PostgresListing
from .locks import OWNER_GONE
from .mailboxes import PostgresMailboxes

_PAGE = f"""
    SELECT s.last_seq, <trimmed>, e.* FROM sessions AS s LEFT JOIN LATERAL (
        SELECT first_seq, last_seq, lines, <checksum>, <full_size> FROM events
        WHERE session = s.id AND last_seq > %(after)s::bigint AND last_seq <= coalesce((
            SELECT last_seq FROM events WHERE session = s.id AND last_seq >= %(end)s::bigint ORDER BY last_seq LIMIT 1
        ), {MAX_SEQ}) ORDER BY last_seq
    ) AS e ON true WHERE name = %(name)b ORDER BY e.last_seq
"""
_FITTING = """
    SELECT (
        SELECT last_seq FROM (
            SELECT last_seq, sum(coalesce(<full_size>, octet_length(lines))) OVER (ORDER BY last_seq) AS size
            FROM events WHERE session = s.id AND last_seq > %(after)s::bigint
        ) AS e
        WHERE size >= %(bytes)s::bigint OR last_seq - greatest(%(after)s::bigint, <trimmed>) >= %(limit)s::bigint
        LIMIT 1
    ) - greatest(%(after)s::bigint, <trimmed>) FROM sessions AS s WHERE name = %(name)b
"""
_MARK = """
    SELECT m.* FROM sessions AS s, LATERAL (
        SELECT value, <checksum>, <full_size> FROM marks WHERE session = s.id AND key = %(key)b LIMIT 1
    ) AS m WHERE name = %(name)b
"""
_BLOBS = """
    SELECT b.data FROM unnest(%(digests)s::bytea[]) AS wanted, LATERAL (
        SELECT data FROM blobs WHERE session = (SELECT id FROM sessions WHERE name = %(name)b) AND digest = wanted
        LIMIT 1
    ) AS b
"""
_LATEST = "SELECT name, <epoch>, last_seq FROM sessions WHERE name = ANY (%(names)s::bytea[])"
_LISTING = f"""
    SELECT name, CASE WHEN status = 'running' THEN CASE WHEN {OWNER_GONE} THEN concat(<epoch>, ' ', <owner>) END END,
        status, topology, last_seq, created, updated, <trimmed>
    FROM sessions AS s WHERE last_seq > 0 AND {{}}
"""
# SKIP LOCKED is safe here: a row of mail is locked only by a statement that is deleting it.
_DROP_MAIL = "DELETE FROM mail WHERE id = ANY (ARRAY(SELECT id FROM mail WHERE {} FOR UPDATE SKIP LOCKED))"
_DELETE = f"""
    WITH deleted AS (DELETE FROM sessions WHERE name = %(name)b AND <epoch> = %(epoch)s::bigint RETURNING id, name),
    deleted_events AS (DELETE FROM events WHERE session = (SELECT id FROM deleted)),
    deleted_marks AS (DELETE FROM marks WHERE session = (SELECT id FROM deleted)),
    deleted_mail AS ({_DROP_MAIL.format("address = %(name)b AND EXISTS (SELECT FROM deleted)")})
"""
_DELETE_IN = {
    1: f"{_DELETE} SELECT id FROM deleted",
    2: f"""{_DELETE},
        deleted_blobs AS (DELETE FROM blobs WHERE session = (SELECT id FROM deleted)),
        deleted_uses AS (DELETE FROM blob_uses WHERE session = (SELECT id FROM deleted))
        SELECT delete_mailbox(name)::text FROM deleted
    """,
}
# The chunk that ends at `last` becomes what is left of it, unpacked, unless another trim has cut it further.
_TRIM = f"""
    WITH cut AS (
        UPDATE sessions SET trimmed = greatest(trimmed, %(through)s::bigint)
        WHERE name = %(name)b AND lease_epoch = %(epoch)s::bigint RETURNING id
    ), deleted_events AS (
        DELETE FROM events WHERE session = (SELECT id FROM cut) AND last_seq <= %(through)s::bigint
    ), shortened AS (
        UPDATE events
        SET first_seq = %(through)s::bigint + 1, lines = %(lines)b, checksum = %(checksum)s::bigint, full_size = NULL
        WHERE session = (SELECT id FROM cut) AND last_seq = %(last)s::bigint AND first_seq <= %(through)s::bigint
    ), deleted_uses AS (
        DELETE FROM blob_uses WHERE session = (SELECT id FROM cut) AND holder = '{EVENTS}'
            AND last_seq <= greatest(%(through)s::bigint, %(last)s::bigint)
    ), deleted_marks AS (
        DELETE FROM marks WHERE session = (SELECT id FROM cut) AND key = ANY (%(keys)s::bytea[])
    ) SELECT id FROM cut
"""
_POST = f"""
    WITH expired AS ({_DROP_MAIL.format("posted < now() - interval '1 minute'")})
    INSERT INTO mail (address, epoch, data)
    VALUES (%(address)b, (SELECT <epoch> FROM sessions WHERE name = %(address)b), %(data)b)
"""
_POST_IN = {1: _POST, 2: _POST.replace("%(data)b", "%(sealed)b")}
_WAITING_MAIL = """
    SELECT id, address, epoch FROM mail
    WHERE epoch IS NOT DISTINCT FROM (SELECT sessions.<epoch> FROM sessions WHERE name = address)
"""
_COLLECT = _DROP_MAIL.format("id = ANY (%(ids)s::bigint[])") + " RETURNING id, address, data"
_FOR_WHOLE_TABLES = {"statement_timeout": "0", "enable_seqscan": "on", "enable_hashjoin": "on"}


class PostgresStore(PostgresMailboxes, PostgresListing, PostgresCounting):
    """A store with up to three connections, however many sessions it owns. A call after `close` connects again."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        super().__init__(Address(url), create=create)
        self._splitter = Splitter()

    def __repr__(self) -> str:
        return f"<PostgresStore {self._address.shown}>"

    def acquire(self, sessions: Sequence[str]) -> list[Lease | SessionBusy]:
        if not sessions:
            return []
        self._client.before_writing()
        leases = self._locks.take(sessions)
        return [leases.pop(session) if session in leases else locked(session) for session in sessions]

    def release(self, *sessions: str) -> None:
        self._locks.release(sessions)

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        if not batches:
            return []
        check_form(batches)
        ordered = sorted(batches, key=attrgetter("session"))
        if any(batch.mailbox or batch.asleep for batch in batches):
            self._require_format_2()
            numbered = {batch.session: position for position, batch in enumerate(ordered, 1)}
            operations = [op for b in batches if b.mailbox for op in of_edit(numbered[b.session], b.mailbox)]
        else:
            operations = []
        splitter = self._splitter if self._client.format.version == FORMAT else None
        rows = [rows_of(batch, splitter) for batch in ordered]
        values = values_of(ordered, rows) | (edits.arguments(operations) if operations else {})
        commit = partial(statement, with_edits=bool(operations), with_blobs="digests" in values)
        ((positions,),) = self._client.write(commit, **values)
        self._notifier.notify()
        refusals = self._explain([ordered[position - 1] for position in positions]) if positions else {}
        return [refusals.get(batch.session) for batch in batches]

    def read(self, session: str, after: int, limit: int) -> list[bytes]:
        after = min(max(after, 0), MAX_SEQ)
        with self._client.database.using("read"):
            return rereading(partial(self._page, session, after, limit))

    def fitting(self, session: str, after: int, limit: int, max_bytes: int) -> int:
        bounds = {"after": str(min(after, MAX_SEQ)), "limit": str(min(limit, MAX_SEQ)), "bytes": str(max_bytes)}
        rows = self._client.read(_FITTING, name=session.encode(), **bounds)
        return min(int(rows[0][0]), limit) if rows and rows[0][0] else limit

    def mark(self, session: str, key: str) -> bytes | None:
        def read() -> bytes | None:
            for data, checksum, size in self._client.read(_MARK, name=session.encode(), key=key.encode()):
                return unpacked_mark(session, key, data, checksum, size, partial(self._blobs, session))
            return None

        with self._client.database.using("read"):
            return rereading(read)

    def sessions(self, prefix: str, status: Status | None = None) -> list[SessionInfo]:
        # Match the prefix as a range. The byte FF sorts after all UTF-8 text.
        in_range = "name >= %(name)b AND name < %(beyond)b"
        values: dict[str, object] = {"name": prefix.encode(), "beyond": prefix.encode() + b"\xff", "status": status}
        by_status = status_conditions(status) or ["true" if status is None else "status = %(status)s"]
        conditions = [f"{in_range} AND {condition}" for condition in by_status]
        return [info for info in self._list(conditions, **values) if status in (None, info.status)]

    def info(self, session: str) -> SessionInfo | None:
        return next(iter(self._list(["name = %(name)b"], name=session.encode())), None)

    def delete(self, session: str, epoch: int) -> None:
        if not self._client.write(_DELETE_IN.__getitem__, name=session.encode(), epoch=str(epoch)):
            raise replaced(session)

    def trim(self, session: str, epoch: int, through: int, marks: Sequence[str]) -> None:
        self._require_format_2()
        check_trim(session, epoch, through, self._latest([session]).get(session))
        # These reads need no lock: the statement below changes nothing unless the epoch is still the same.
        last, lines, checksum = 0, b"", None
        for _, _, *stored in self._chunks(session, through, through + 1):
            if stored[0] is not None and stored[0] <= through:
                with self._client.database.using("read"):
                    (whole,) = unpacked_chunks(session, [tuple(stored)], partial(self._blobs, session))
                    _, last, lines, checksum = rest_of(session, whole, through)
        values = {"epoch": str(epoch), "through": str(through), "last": str(last), "checksum": str(checksum or 0)}
        if not self._client.write(_TRIM, name=session.encode(), lines=lines, keys=texts(marks), **values):
            raise replaced(session)

    def ends(self, sessions: Sequence[str]) -> dict[str, int]:
        return {session: lease.last_seq for session, lease in self._latest(sessions).items()}

    def post(self, address: str, data: bytes) -> None:
        self._client.write(_POST_IN.__getitem__, address=address.encode(), data=data, sealed=sealed_mail(address, data))
        self._notifier.notify()

    def collect(self, addresses: Collection[str]) -> list[tuple[str, bytes]]:
        # Skip mail for an epoch other than ours: another replica has taken over that session, and must get it.
        ours = [
            id
            for id, address, epoch in self._client.read(_WAITING_MAIL)
            if address.decode() in addresses and self._locks.epoch_of(address.decode()) in (None, epoch)
        ]
        mail = sorted(self._client.write(_COLLECT, ids=numbers(ours))) if ours else []
        found = [(address.decode(), data) for _, address, data in mail]
        return found if self._client.format.version == 1 else intact_mail(found)

    def hint(self, callback: Callable[[], None], on: bool) -> None:
        self._notifier.subscribe(callback, on)

    def find_damage(self) -> list[str]:
        """What is wrong with the rows other than events. It reads whole tables, on a connection of its own."""
        self._client.is_migrated()
        with closing(Database(self._address, "check", _FOR_WHOLE_TABLES)) as database, database.using("read"):
            connection = database.open()
            connection.timeout_seconds = math.inf
            return list(damage(partial(connection.cursor().stream, binary=True), self._client.format.version, float))

    def close(self) -> None:
        self._locks.close()
        self._notifier.close()
        self._client.database.close()

    def _page(self, session: str, after: int, limit: int) -> list[bytes]:
        end = min(after + limit, MAX_SEQ)
        if end <= after or not (rows := self._chunks(session, after, end)):
            return []
        last_seq, trimmed, first_seq, *_ = rows[0]
        if trimmed > after:
            return self._page(session, trimmed, limit)
        stored = () if first_seq is None else (row[2:] for row in rows)
        return events_of(session, unpacked_chunks(session, stored, partial(self._blobs, session)), after, end, last_seq)

    def _blobs(self, session: str, digests: Sequence[bytes]) -> list[bytes]:
        return [data for (data,) in self._client.read(_BLOBS, name=session.encode(), digests=byte_strings(digests))]

    def _chunks(self, session: str, after: int, end: int) -> list[Row]:
        return self._client.read(_PAGE, name=session.encode(), after=str(after), end=str(end))

    def _latest(self, sessions: Iterable[str]) -> dict[str, Lease]:
        rows = self._client.read(_LATEST, names=texts(sessions))
        return {name.decode(): Lease(epoch, last_seq) for name, epoch, last_seq in rows}

    def _explain(self, refused: Sequence[Batch]) -> dict[str, SessionBusy]:
        latest = {}
        # The other batches are already committed, so a failed look-up must not fail the whole call.
        with suppress(StoreError):
            latest = self._latest(batch.session for batch in refused)
        return {
            b.session: refusal(b, latest.get(b.session)) or (row_gone if b.mailbox else replaced)(b.session)
            for b in refused
        }

    def _list(self, conditions: Sequence[str], **values: object) -> list[SessionInfo]:
        listing = " UNION ALL ".join(map(_LISTING.format, conditions)) + " ORDER BY updated DESC, name"
        rows = self._client.read(listing, **values)
        # The lock is tested after the row is read. In between, its owner may have finished the run, or a new owner may
        # have followed. So read again before reporting "interrupted".
        if gone := {(name, dead_owner) for name, dead_owner, *_ in rows if dead_owner is not None}:
            rows = self._client.read(listing, **values)
        return [
            session_info(
                name.decode(),
                "interrupted" if (name, dead_owner) in gone else status,
                None if topology is None else topology.decode(),
                *rest,
            )
            for name, dead_owner, status, topology, *rest in rows
        ]
