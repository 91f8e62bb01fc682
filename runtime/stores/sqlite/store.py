"""A store in one SQLite file, which many processes can share.

Each call into SQLite, and each row fetched, releases the GIL and may wait long to get it back. So a commit is a single
statement, and the queries that a run makes return their results packed into a single row.
"""

import json
import os
import sqlite3
import struct
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, compress, pairwise
from operator import itemgetter
from typing import TypeVar

from msgspec.json import Decoder

from ....actors.errors import SessionBusy
from ....actors.ports.mailbox import Request
from ....actors.ports.store import Batch, Lease, SessionInfo, Status
from ..blobs.packing import EVENTS, SizedChunk, rereading, rows_of, unpacked_chunks, unpacked_mark
from ..blobs.splitting import MIN_BYTES, Splitter
from ..checksums import intact_mail, of_chunk, sealed_mail
from ..chunks import MAX_SEQ, events_of, rest_of
from ..formats import in_format, session_info, status_conditions, stored_status
from ..integrity import damage
from ..operations import of_edit
from ..refusals import Corrupt, check_form, check_trim, locked, refusal, replaced, row_gone
from .counting import SqliteCounting
from .database import Database, error_code, transaction
from .deflating import INFLATED
from .listing import SqliteListing
from .mailboxes import SqliteMailboxes, apply_requests, operation_rows, time_of
from .schema import least_due
from .statements import Values, insert, statements
from .views import REFUSED

T = TypeVar("T")

_MAIL_TTL_SECONDS = 60

_decode_chunks = Decoder(list[tuple[int, int, int, int | None, int | None]]).decode
_decode_sizes = Decoder(list[int]).decode

_CLAIM = """
    INSERT INTO sessions (name, lease_epoch)
    SELECT column1, latest FROM (VALUES {}), epochs WHERE typeof(column1) = 'text'
    ON CONFLICT (name) DO UPDATE SET lease_epoch = excluded.lease_epoch
"""
_LEASES = """
    SELECT group_concat(column1 || ' ' || lease_epoch || ' ' || last_seq)
    FROM (VALUES {}) CROSS JOIN sessions ON name = column2 WHERE typeof(column2) = 'text'
"""
# The chunks' lines, with nothing between them, and a list of the chunks in that same order.
_PAGE = f"""
    SELECT sessions.last_seq, <trimmed>, CAST(group_concat(lines, '') AS BLOB),
        json_group_array(json_array(first_seq, events.last_seq, length(lines), <checksum>, <full_size>))
    FROM sessions LEFT JOIN events ON session = id AND events.last_seq > :after AND events.last_seq <= coalesce(
        (SELECT min(last_seq) FROM events WHERE session = id AND last_seq >= :end), {MAX_SEQ}
    ) WHERE name = :name
"""
_FITTING = """
    SELECT (
        SELECT last_seq FROM (
            SELECT last_seq, sum(coalesce(<full_size>, length(lines))) OVER (ORDER BY last_seq) AS size FROM events
            WHERE session = id AND last_seq > :after
        ) WHERE size >= :bytes OR last_seq - max(:after, <trimmed>) >= :limit LIMIT 1
    ) - max(:after, <trimmed>) FROM sessions WHERE name = :name
"""
_MARK = """
    SELECT CAST(value AS BLOB), <checksum>, <full_size> FROM sessions JOIN marks ON session = id
    WHERE name = ? AND key = ?
"""
# The LIMIT keeps SQLite from flattening the inner query, which would inflate each blob twice.
_BLOBS = f"""
    SELECT CAST(group_concat(blob, '') AS BLOB), json_group_array(length(blob)) FROM (
        SELECT {INFLATED} AS blob FROM (SELECT id FROM sessions WHERE name = ?) CROSS JOIN (VALUES {{}})
        CROSS JOIN blobs ON session = id AND digest = column1 LIMIT -1
    )
"""
_FIRST_CHUNK = """
    SELECT first_seq, last_seq, CAST(lines AS BLOB), checksum, full_size FROM events
    WHERE session = ? ORDER BY last_seq LIMIT 1
"""
_DELETE_USES = f"DELETE FROM blob_uses WHERE session = ? AND holder = '{EVENTS}' AND last_seq <= ?"
_DELETE_MARKS = """
    DELETE FROM marks WHERE rowid IN (
        SELECT marks.rowid FROM (VALUES {}) CROSS JOIN marks ON session = column1 AND key = column2
    )
"""
_DELETE_MAILBOX = (
    "DELETE FROM mail WHERE address = ?",
    "DELETE FROM receipts WHERE address = ?",
    "DELETE FROM mailbox_rows WHERE address = ? AND kind != 'message'",
    "DELETE FROM mailboxes WHERE address = ? AND messages = 0",
    f"UPDATE mailboxes SET blocked = 0, due = {least_due('0')} WHERE address = ?",
)
_ENDS = "SELECT json_group_object(name, last_seq) FROM json_each(?) CROSS JOIN sessions ON name = value"
_POST = """
    INSERT INTO mail (address, epoch, posted, data)
    VALUES (:address, (SELECT lease_epoch FROM sessions WHERE name = :address), :now, :data)
"""
_WAITING_MAIL = """
    SELECT json_group_object(CAST(id AS TEXT), address) FROM mail
    WHERE epoch IS (SELECT sessions.<epoch> FROM sessions WHERE name = address)
"""
_MAIL_BY_ID = "FROM mail WHERE id IN (SELECT value FROM json_each(?))"
_LISTING = """
    SELECT name, <epoch>, status, topology, last_seq, created, updated, <trimmed> FROM sessions
    WHERE last_seq > 0 AND {}
"""


class SqliteStore(SqliteMailboxes, SqliteListing, SqliteCounting):
    """A `Store` whose commits survive a crash. A call after `close` opens the file again."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        super().__init__(Database(path, create=create))
        self._splitter = Splitter()

    def acquire(self, sessions: Sequence[str]) -> list[Lease | SessionBusy]:
        if not sessions:
            return []
        won: list[str] = []
        try:
            with self._database.writing() as connection:
                taken = self._locks.take(sessions)
                won = list(compress(sessions, taken))
                leases = _claim(connection, won) if won else {}
        except BaseException:
            self._locks.release(won)
            raise
        return [leases[session] if ours else locked(session) for session, ours in zip(sessions, taken, strict=True)]

    def release(self, *sessions: str) -> None:
        self._locks.release(sessions)

    def commit(self, batches: Sequence[Batch]) -> list[SessionBusy | None]:
        if not batches:
            return []
        check_form(batches)
        with self._database.writing() as connection:
            rows = [_values(batch, self._splitter) for batch in batches]
            try:
                _insert(connection, batches, rows)
                return [None] * len(batches)
            except sqlite3.IntegrityError as error:
                if str(error) != REFUSED:
                    raise
            with transaction(connection):
                return _commit_some(connection, batches, rows)

    def read(self, session: str, after: int, limit: int) -> list[bytes]:
        if limit <= 0:
            return []
        after = min(max(after, 0), MAX_SEQ)
        return self._read_with_blobs(lambda connection: _page(connection, self._sql(_PAGE), session, after, limit)[1])

    def fitting(self, session: str, after: int, limit: int, max_bytes: int) -> int:
        values = {"name": session, "after": min(after, MAX_SEQ), "limit": min(limit, MAX_SEQ), "bytes": max_bytes}
        row = self._database.read(lambda connection: connection.execute(self._sql(_FITTING), values).fetchone())
        return min(int(row[0]), limit) if row and row[0] else limit

    def mark(self, session: str, key: str) -> bytes | None:
        def query(connection: sqlite3.Connection) -> bytes | None:
            row = connection.execute(self._sql(_MARK), (session, key)).fetchone()
            fetch = partial(_blobs, connection, session)
            return unpacked_mark(session, key, row[0] or b"", row[1], row[2], fetch) if row else None

        return self._read_with_blobs(query)

    def sessions(self, prefix: str, status: Status | None = None) -> list[SessionInfo]:
        # Match the prefix as a range, since LIKE and GLOB have wildcards. The byte FF sorts after all UTF-8 text.
        in_range = "name >= :name AND name < :name || x'ff'"
        conditions = [f"{in_range} AND {condition}" for condition in status_conditions(status)] or [in_range]
        return [info for info in self._list(conditions, prefix) if status in (None, info.status)]

    def info(self, session: str) -> SessionInfo | None:
        return next(iter(self._list(["name = :name"], session)), None)

    def delete(self, session: str, epoch: int) -> None:
        with self._database.writing() as connection, transaction(connection):
            key = connection.execute(
                "SELECT id FROM sessions WHERE name = ? AND lease_epoch = ?", (session, epoch)
            ).fetchone()
            if key is None:
                raise replaced(session)
            for table in "events", "blobs", "blob_uses", "marks":
                connection.execute(f"DELETE FROM {table} WHERE session = ?", key)
            connection.execute("DELETE FROM sessions WHERE id = ?", key)
            for statement in _DELETE_MAILBOX:
                connection.execute(statement, (session,))
        self._database.erase_deleted()

    def trim(self, session: str, epoch: int, through: int, marks: Sequence[str]) -> None:
        with self._database.writing() as connection, transaction(connection):
            check_trim(session, epoch, through, _leases(connection, [session]).get(session))
            (id,) = connection.execute("SELECT id FROM sessions WHERE name = ?", (session,)).fetchone()
            connection.execute("UPDATE sessions SET trimmed = max(trimmed, ?) WHERE id = ?", (through, id))
            connection.execute("DELETE FROM events WHERE session = ? AND last_seq <= ?", (id, through))
            first = connection.execute(_FIRST_CHUNK, (id,)).fetchone()
            if is_cut := first and first[0] <= through:
                (whole,) = unpacked_chunks(session, [first], partial(_blobs, connection, session))
                rest = rest_of(session, whole, through)
                connection.execute("REPLACE INTO events VALUES (?, ?, ?, ?, ?, NULL)", (id, *rest))
            connection.execute(_DELETE_USES, (id, first[1] if is_cut else through))
            for statement in statements(connection, _DELETE_MARKS, [(id, key) for key in marks]):
                connection.execute(*statement)

    def ends(self, sessions: Sequence[str]) -> dict[str, int]:
        names = (json.dumps(sessions, ensure_ascii=False),)
        return dict(json.loads(self._database.read(lambda connection: connection.execute(_ENDS, names).fetchone()[0])))

    def post(self, address: str, data: bytes) -> None:
        with self._database.writing() as connection, transaction(connection):
            connection.execute("DELETE FROM mail WHERE posted < ?", (time.time() - _MAIL_TTL_SECONDS,))
            connection.execute(_POST, {"address": address, "now": time.time(), "data": sealed_mail(address, data)})

    def collect(self, addresses: Collection[str]) -> list[tuple[str, bytes]]:
        (packed,) = self._database.read(lambda connection: connection.execute(self._sql(_WAITING_MAIL)).fetchone())
        waiting = json.loads(packed)
        if not (ours := [int(id) for id, address in waiting.items() if address in addresses]):
            return []
        with self._database.writing() as connection, transaction(connection):
            mail = connection.execute(f"SELECT address, data {_MAIL_BY_ID} ORDER BY id", (json.dumps(ours),)).fetchall()
            connection.execute(f"DELETE {_MAIL_BY_ID}", (json.dumps(ours),))
        return intact_mail((address, data) for address, data in mail if address in addresses)

    def hint(self, callback: Callable[[], None], on: bool) -> None:
        """Do nothing: SQLite cannot notify one process of another's commit."""

    def find_damage(self) -> list[str]:
        """What is wrong with the file, and with the rows other than events."""

        def query(connection: sqlite3.Connection) -> list[str]:
            # The rows of a file whose structure is damaged may have any form.
            if found := [line for (line,) in connection.execute("PRAGMA integrity_check") if line != "ok"]:
                return [f"SQLite reports: {' '.join(line.split())}" for line in found]
            connection.text_factory = bytes
            try:
                return list(damage(connection.execute, self._database.format, time_of, INFLATED))
            except (TypeError, struct.error):
                raise Corrupt("a stored value has the wrong type") from None
            finally:
                connection.text_factory = str

        return self._database.read(query)

    def close(self) -> None:
        try:
            self._database.close()
        finally:
            self._locks.release_all()

    def _list(self, conditions: Sequence[str], name: str, **values: object) -> list[SessionInfo]:
        listing = " UNION ALL ".join(map(_LISTING.format, conditions)) + " ORDER BY updated DESC, name"

        def query(connection: sqlite3.Connection) -> list[sqlite3.Row]:
            return connection.execute(self._sql(listing), {"name": name, **values}).fetchall()

        rows = self._database.read(query)
        running = {session: epoch for session, epoch, status, *_ in rows if status == "running"}
        # A writer locks before it gets its epoch, so a free lock means that the epoch's owner is gone. But it may have
        # finished the run first, or a new owner may have followed. So read again before reporting "interrupted".
        gone = {(session, running[session]) for session in self._locks.free(list(running))} if running else set()
        if gone:
            rows = self._database.read(query)
        return [
            session_info(session, "interrupted" if status == "running" and (session, epoch) in gone else status, *rest)
            for session, epoch, status, *rest in rows
        ]

    def _read_with_blobs(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return self._database.read(lambda connection: rereading(partial(query, connection)))

    def _sql(self, statement: str) -> str:
        return in_format(statement, self._database.format)


def _claim(connection: sqlite3.Connection, sessions: Sequence[str]) -> dict[str, Lease]:
    with transaction(connection):
        connection.execute("UPDATE epochs SET latest = latest + 1")
        for statement in statements(connection, _CLAIM, [(session,) for session in sessions]):
            connection.execute(*statement)
        return _leases(connection, sessions)


def _leases(connection: sqlite3.Connection, sessions: Sequence[str]) -> dict[str, Lease]:
    """The latest epoch and seq of each of the sessions that has a row."""
    leases = {}
    for statement in statements(connection, _LEASES, list(enumerate(sessions))):
        (found,) = connection.execute(*statement).fetchone()
        for entry in found.split(",") if found else ():
            position, epoch, last_seq = map(int, entry.split())
            leases[sessions[position]] = Lease(epoch, last_seq)
    return leases


def _insert(connection: sqlite3.Connection, batches: Sequence[Batch], values: Iterable[list[Values]]) -> None:
    """Commit all of the batches, or none."""
    rows = list(chain.from_iterable(values))
    if edits := [operation for batch in batches if batch.mailbox for operation in of_edit(0, batch.mailbox)]:
        insert(connection, "operations", [("commit", 0, *row) for row in rows] + operation_rows(edits))
    else:
        insert(connection, "incoming", rows)


def _commit_some(
    connection: sqlite3.Connection, batches: Sequence[Batch], values: Sequence[list[Values]]
) -> list[SessionBusy | None]:
    """Commit the batches that are not refused, within the caller's transaction."""
    leases = _leases(connection, [batch.session for batch in batches])
    answers = [refusal(batch, leases.get(batch.session)) for batch in batches]
    requests = {at: Request(edit=b.mailbox) for at, b in enumerate(batches) if b.mailbox and answers[at] is None}
    for at, applied in zip(requests, apply_requests(connection, list(requests.values())), strict=True):
        if applied.outcome != "done":
            answers[at] = row_gone(batches[at].session)
    insert(connection, "incoming", [row for at, rows in enumerate(values) if answers[at] is None for row in rows])
    return answers


def _values(batch: Batch, splitter: Splitter) -> list[Values]:
    """What to insert into the `incoming` view for a batch."""
    name, time = batch.session, batch.time
    status, topology = stored_status(batch) or 0, 0 if batch.topology is None else batch.topology
    if len(batch.events) == 1 and not batch.marks and len(line := batch.events[0]) < MIN_BYTES:
        seq = batch.first_seq  # The usual batch of a run with one agent, which has nothing to join or to pack.
        checksum = of_chunk(name, seq, seq, line)
        return [(name, batch.epoch, seq, seq, time, status, topology, 0, checksum, 0, bytearray(line))]
    rows = rows_of(batch, splitter)
    values: list[Values] = []
    # Only a chunk's trigger rejects a stale writer, so chunks come first. A mark frees the uses that were not renewed.
    for first, last, data, checksum, size in rows.chunks:
        values.append((name, batch.epoch, first, last, time, status, topology, 0, checksum, size, bytearray(data)))
    for (holder, digest), (seq, blob) in rows.uses.items():
        values.append((name, 0, seq, 0, 0, 0, 0, holder, bytearray(digest), 0, bytearray(blob)))
    for key, data, checksum, size in rows.marks:
        values.append((name, 0, 0, 0, 0, 0, 0, key, checksum, size, bytearray(data)))
    return values


def _page(connection: sqlite3.Connection, sql: str, session: str, after: int, limit: int) -> tuple[int, list[bytes]]:
    """The seq after which the page starts, which is above `after` if the log is trimmed, and its events."""
    end = min(after + limit, MAX_SEQ)
    try:
        last_seq, trimmed, joined, listed = connection.execute(
            sql, {"name": session, "after": after, "end": end}
        ).fetchone()
    except sqlite3.DataError as error:
        if error_code(error) != sqlite3.SQLITE_TOOBIG or limit == 1:
            raise
        after, events = _page(connection, sql, session, after, half := limit // 2)
        if len(events) < half:
            return after, events
        middle, rest = _page(connection, sql, session, after + half, limit - half)
        return (after, events + rest) if middle == after + half else _page(connection, sql, session, middle, limit)
    if last_seq is None:
        return after, []
    if not isinstance(last_seq, int) or not isinstance(trimmed, int):
        raise Corrupt(f"the row of session {session!r} is damaged")
    if trimmed > after:
        return _page(connection, sql, session, trimmed, limit)
    stored: list[SizedChunk] = []
    start = 0
    for first, last, size, checksum, full_size in _decode_chunks(listed) if joined else ():
        stored.append((first, last, joined[start : start + size], checksum, full_size))
        start += size
    whole = unpacked_chunks(session, sorted(stored, key=itemgetter(1)), partial(_blobs, connection, session))
    return after, events_of(session, whole, after, end, last_seq)


def _blobs(connection: sqlite3.Connection, session: str, digests: Sequence[bytes]) -> Iterator[bytes]:
    for sql, values in statements(connection, _BLOBS, [(bytearray(digest),) for digest in digests]):
        joined, sizes = connection.execute(sql, [session, *values]).fetchone()
        yield from (joined[start:end] for start, end in pairwise(accumulate(_decode_sizes(sizes), initial=0)))
