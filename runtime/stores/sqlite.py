"""A store in one SQLite file, which many processes can share.

Each call into SQLite, and each row fetched, releases the GIL and may wait long to get it back. So a commit is a single
statement, and the queries that a run makes return their results packed into a single row.
"""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import chain, compress
from typing import TypeAlias

from ...actors.errors import SessionBusy
from ...actors.ports.store import Batch, Lease, SessionInfo, Status
from .chunks import MAX_SEQ, chunks
from .database import Database, error_code, transaction
from .locks import SessionLocks
from .refusals import Unusable, check_form, locked, refusal, replaced
from .schema import REFUSED, UNSETTLED

_Row: TypeAlias = tuple[object, ...]

# Limits for one statement. They bound memory, since a cached statement keeps its program and its last values.
_STATEMENT_ROWS = 2048
_STATEMENT_BYTES = 2 << 20
_MAIL_TTL_SECONDS = 60

_INSERT = "INSERT INTO incoming VALUES {}"
_CLAIM = """
    INSERT INTO sessions (name, epoch) SELECT column1, latest FROM (VALUES {}), epochs WHERE typeof(column1) = 'text'
    ON CONFLICT (name) DO UPDATE SET epoch = excluded.epoch
"""
_LEASES = """
    SELECT group_concat(column1 || ' ' || epoch || ' ' || last_seq)
    FROM (VALUES {}) CROSS JOIN sessions ON name = column2 WHERE typeof(column2) = 'text'
"""
_PAGE = f"""
    SELECT min(first_seq), max(last_seq), CAST(group_concat(lines, char(10)) AS BLOB) FROM (
        SELECT first_seq, events.last_seq, lines FROM sessions JOIN events ON session = id
        WHERE name = :name AND events.last_seq > :after AND events.last_seq <= coalesce(
            (SELECT min(last_seq) FROM events WHERE session = id AND last_seq >= :end), {MAX_SEQ}
        )
        ORDER BY events.last_seq
    )
"""
_MARK = "SELECT value FROM sessions JOIN marks ON session = id WHERE name = ? AND key = ?"
_ENDS = "SELECT json_group_object(name, last_seq) FROM json_each(?) CROSS JOIN sessions ON name = value"
_POST = """
    INSERT INTO mail (address, epoch, posted, data)
    VALUES (:address, (SELECT epoch FROM sessions WHERE name = :address), :now, :data)
"""
_WAITING_MAIL = """
    SELECT json_group_object(CAST(id AS TEXT), address) FROM mail
    WHERE epoch IS (SELECT epoch FROM sessions WHERE name = address)
"""
_MAIL_BY_ID = "FROM mail WHERE id IN (SELECT value FROM json_each(?))"
_LISTING = """
    SELECT name, epoch, status, topology, last_seq, created, updated FROM sessions
    WHERE last_seq > 0 AND {} ORDER BY updated DESC, name
"""


class SqliteStore:
    """A `Store` whose commits survive a crash. A call after `close` opens the file again."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._database = Database(path, create=create)
        self._locks = SessionLocks(self._database.path)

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
            try:
                _insert(connection, batches)
                return [None] * len(batches)
            except sqlite3.IntegrityError as error:
                if str(error) != REFUSED:
                    raise
            with transaction(connection):
                leases = _leases(connection, [batch.session for batch in batches])
                answers = [refusal(batch, leases.get(batch.session)) for batch in batches]
                accepted = [batch for batch, answer in zip(batches, answers, strict=True) if answer is None]
                _insert_many(connection, _rows(accepted)[0])
            return answers

    def read(self, session: str, after: int, limit: int) -> list[bytes]:
        after = max(after, 0)
        end = min(after + limit, MAX_SEQ)
        return self._database.read(lambda connection: _page(connection, session, after, end)) if end > after else []

    def mark(self, session: str, key: str) -> bytes | None:
        row = self._database.read(lambda connection: connection.execute(_MARK, (session, key)).fetchone())
        return row[0] if row else None

    def sessions(self, prefix: str, status: Status | None = None) -> list[SessionInfo]:
        # Match the prefix as a range, since LIKE and GLOB have wildcards. The byte FF sorts after all UTF-8 text.
        condition = "name >= :name AND name < :name || x'ff'"
        if status in ("running", "interrupted"):
            condition += f" AND {UNSETTLED}"
        return [info for info in self._list(condition, prefix) if status in (None, info.status)]

    def info(self, session: str) -> SessionInfo | None:
        return next(iter(self._list("name = :name", session)), None)

    def delete(self, session: str, epoch: int) -> None:
        with self._database.writing() as connection, transaction(connection):
            key = connection.execute(
                "SELECT id FROM sessions WHERE name = ? AND epoch = ?", (session, epoch)
            ).fetchone()
            if key is None:
                raise replaced(session)
            connection.execute("DELETE FROM events WHERE session = ?", key)
            connection.execute("DELETE FROM marks WHERE session = ?", key)
            connection.execute("DELETE FROM sessions WHERE id = ?", key)
            connection.execute("DELETE FROM mail WHERE address = ?", (session,))

    def ends(self, sessions: Sequence[str]) -> dict[str, int]:
        names = (json.dumps(sessions, ensure_ascii=False),)
        return dict(json.loads(self._database.read(lambda connection: connection.execute(_ENDS, names).fetchone()[0])))

    def post(self, address: str, data: bytes) -> None:
        with self._database.writing() as connection, transaction(connection):
            connection.execute("DELETE FROM mail WHERE posted < ?", (time.time() - _MAIL_TTL_SECONDS,))
            connection.execute(_POST, {"address": address, "now": time.time(), "data": data})

    def collect(self, addresses: Collection[str]) -> list[tuple[str, bytes]]:
        waiting = json.loads(self._database.read(lambda connection: connection.execute(_WAITING_MAIL).fetchone()[0]))
        if not (ours := [int(id) for id, address in waiting.items() if address in addresses]):
            return []
        with self._database.writing() as connection, transaction(connection):
            mail = connection.execute(f"SELECT address, data {_MAIL_BY_ID} ORDER BY id", (json.dumps(ours),)).fetchall()
            connection.execute(f"DELETE {_MAIL_BY_ID}", (json.dumps(ours),))
        return [(address, data) for address, data in mail if address in addresses]

    def hint(self, callback: Callable[[], None], on: bool) -> None:
        """Do nothing: SQLite cannot notify one process of another's commit."""

    def close(self) -> None:
        try:
            self._database.close()
        finally:
            self._locks.release_all()

    def _list(self, condition: str, name: str) -> list[SessionInfo]:
        def query(connection: sqlite3.Connection) -> list[sqlite3.Row]:
            return connection.execute(_LISTING.format(condition), {"name": name}).fetchall()

        rows = self._database.read(query)
        running = {session: epoch for session, epoch, status, *_ in rows if status == "running"}
        # A writer locks before it gets its epoch, so a free lock means that the epoch's owner is gone. But it may have
        # finished the run first, or a new owner may have followed. So read again before reporting "interrupted".
        gone = {(session, running[session]) for session in self._locks.free(list(running))} if running else set()
        if gone:
            rows = self._database.read(query)
        return [
            SessionInfo(
                session=session,
                status="interrupted" if status == "running" and (session, epoch) in gone else status,
                topology=topology,
                events=events,
                created=created,
                updated=updated,
            )
            for session, epoch, status, topology, events, created, updated in rows
        ]


def _claim(connection: sqlite3.Connection, sessions: Sequence[str]) -> dict[str, Lease]:
    with transaction(connection):
        connection.execute("UPDATE epochs SET latest = latest + 1")
        for statement in _statements(connection, _CLAIM, [(session,) for session in sessions]):
            connection.execute(*statement)
        return _leases(connection, sessions)


def _leases(connection: sqlite3.Connection, sessions: Sequence[str]) -> dict[str, Lease]:
    """The latest epoch and seq of each of the sessions that has a row."""
    leases = {}
    for statement in _statements(connection, _LEASES, list(enumerate(sessions))):
        (found,) = connection.execute(*statement).fetchone()
        for entry in found.split(",") if found else ():
            position, epoch, last_seq = map(int, entry.split())
            leases[sessions[position]] = Lease(epoch, last_seq)
    return leases


def _insert(connection: sqlite3.Connection, batches: Sequence[Batch]) -> None:
    """Commit all of the batches, or none."""
    rows, size = _rows(batches)
    if size <= _STATEMENT_BYTES and len(rows) <= _max_rows(connection, len(rows[0])):
        connection.execute(*next(_statements(connection, _INSERT, rows)))
    else:
        with transaction(connection):
            _insert_many(connection, rows)


def _insert_many(connection: sqlite3.Connection, rows: Sequence[_Row]) -> None:
    used = {}
    for sql, values in _statements(connection, _INSERT, rows):
        connection.execute(sql, values)
        used[sql] = len(values)
    # Run each statement again with zeros. That inserts nothing, and frees the large values that the cache holds.
    for sql, count in used.items():
        connection.execute(sql, [0] * count)


def _rows(batches: Sequence[Batch]) -> tuple[list[_Row], int]:
    """The rows to insert into the `incoming` view for the batches, and the size of their data in bytes.

    They use 0 for None and `bytearray` for `bytes`, since `sqlite3` binds None and `bytes` twenty times more slowly.
    """
    rows: list[_Row] = []
    size = 0
    for batch in batches:
        status, topology = batch.status or 0, 0 if batch.topology is None else batch.topology
        for first, last, lines in chunks(batch.events, batch.first_seq):
            rows.append((batch.session, batch.epoch, first, last, batch.time, status, topology, 0, bytearray(lines)))
            size += len(lines)
        # Marks come after chunks, because only a chunk's trigger rejects a stale writer.
        for key, value in batch.marks:
            rows.append((batch.session, 0, 0, 0, 0, 0, 0, key, bytearray(value)))
            size += len(value)
    return rows, size


def _page(connection: sqlite3.Connection, session: str, after: int, end: int) -> list[bytes]:
    try:
        first, last, joined = connection.execute(_PAGE, {"name": session, "after": after, "end": end}).fetchone()
    except sqlite3.DataError as error:
        if error_code(error) != sqlite3.SQLITE_TOOBIG or end - after == 1:
            raise
        middle = (after + end) // 2
        events = _page(connection, session, after, middle)
        return events + _page(connection, session, middle, end) if len(events) == middle - after else events
    if first is None:
        return []
    lines: list[bytes] = (joined or b"").split(b"\n")
    if first > after + 1 or len(lines) != last - first + 1:
        raise Unusable(f"it is corrupt: session {session!r} has lost events between {after + 1} and {last}")
    return lines[after + 1 - first : end + 1 - first]


def _statements(
    connection: sqlite3.Connection, template: str, rows: Sequence[_Row]
) -> Iterator[tuple[str, list[object]]]:
    """Yield (SQL, values) that put the rows into `template`, in as few statements as SQLite's limits allow.

    Preparing a statement costs more than running it. So each is padded with rows of zeros to a power of two, which
    leaves a dozen distinct statements, and they all stay in the connection's cache.
    """
    if not rows:
        return
    width = len(rows[0])
    most = _max_rows(connection, width)
    for start in range(0, len(rows), most):
        part = rows[start : start + most]
        count = 1 << (len(part) - 1).bit_length()
        values = list(chain.from_iterable(part))
        values += [0] * (count * width - len(values))
        yield _sql(template, width, count), values


def _max_rows(connection: sqlite3.Connection, width: int) -> int:
    allowed = connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width
    return min(1 << (allowed.bit_length() - 1), _STATEMENT_ROWS)


@cache
def _sql(template: str, width: int, count: int) -> str:
    return template.format(",".join([f"({','.join('?' * width)})"] * count))
