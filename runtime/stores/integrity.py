"""Checks the rows of a SQLite or PostgreSQL store against their checksums and against each other.

Each query is one snapshot, so the store may be in use. Events are checked by reading their sessions, not here.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias, get_args

from ...actors.ports.mailbox import Row
from ...actors.ports.store import Status
from .blobs.packing import EVENTS, MARK, digest_of, references
from .checksums import checked_mark, checked_row, of_receipt
from .formats import ASLEEP, in_format
from .refusals import Corrupt

Scan: TypeAlias = Callable[[str], Iterable[tuple[Any, ...]]]
"""Runs a query, and gives its rows one at a time."""

_STATUSES = ", ".join(f"'{status}'" for status in (*get_args(Status), ASLEEP))
_OF_BOX = "FROM mailbox_rows AS r WHERE r.address = m.address AND kind"
_IS_DUE = "IN ('signal', CASE WHEN m.blocked THEN 'signal' ELSE 'message' END)"
# What each query finds, and the query.
_OF_LOGS = {
    "there are events or marks of a session whose row is missing, the one with the id {}": """
        SELECT session FROM (SELECT session FROM events UNION SELECT session FROM marks) AS found
        WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = session)
    """,
    "session {!r} has events outside those that its row records": """
        SELECT name FROM sessions AS s WHERE EXISTS (
            SELECT 1 FROM events AS e WHERE session = id AND (e.last_seq > s.last_seq OR first_seq <= <trimmed>)
        )
    """,
    "the row of session {!r} is damaged": f"SELECT name FROM sessions WHERE status NOT IN ({_STATUSES})",
}
_OF_MAILBOXES = {
    "the mailbox {!r} is missing, though it has rows": """
        SELECT DISTINCT address FROM mailbox_rows AS r
        WHERE NOT EXISTS (SELECT 1 FROM mailboxes AS m WHERE m.address = r.address)
    """,
    "the mailbox {!r} does not have the rows that it records": f"""
        SELECT address FROM mailboxes AS m
        WHERE messages <> (SELECT count(*) {_OF_BOX} = 'message') OR failed <> (SELECT count(*) {_OF_BOX} = 'failed')
            OR coalesce(due, -1) <> coalesce((SELECT min(r.due) {_OF_BOX} {_IS_DUE}), -1)
    """,
}
_OF_BLOBS = {
    "session {!r} has lost a stored value": """
        SELECT name FROM sessions WHERE EXISTS (
            SELECT 1 FROM blob_uses AS u WHERE session = id
            AND NOT EXISTS (SELECT 1 FROM blobs AS b WHERE b.session = u.session AND b.digest = u.digest)
        )
    """,
    "there are stored values that nothing uses, of the session with the id {}": """
        SELECT DISTINCT session FROM blobs AS b WHERE NOT EXISTS (
            SELECT 1 FROM blob_uses AS u JOIN sessions ON id = u.session WHERE id = b.session AND u.digest = b.digest
        )
    """,
}
_NAME = "(SELECT name FROM sessions WHERE id = session)"
# Each use with its digest, and each packed row with its data.
_USES = f"""
    SELECT session, {_NAME}, holder, last_seq, digest, 0 FROM blob_uses
    UNION ALL SELECT session, {_NAME}, '{EVENTS}', last_seq, lines, 1 FROM events WHERE full_size IS NOT NULL
    UNION ALL SELECT session, {_NAME}, '{MARK}' || key, 0, value, 1 FROM marks WHERE full_size IS NOT NULL
    ORDER BY 1
"""
_BLOBS = "SELECT name, digest, {} FROM blobs JOIN sessions ON id = session"
_MARKS = "SELECT name, key, value, checksum, full_size FROM marks JOIN sessions ON id = session"
_ROWS = "SELECT position, address, kind, due, name, checksum, data FROM mailbox_rows"
_RECEIPTS = "SELECT address, id, position, until, checksum FROM receipts"


def damage(scan: Scan, version: int, time_of: Callable[[Any], float], blob: str = "data") -> Iterator[str]:
    """What is wrong, a line for each. `time_of` turns a stored time into seconds, and `blob` is SQL for a blob."""
    for finding, query in (_OF_LOGS if version == 1 else _OF_LOGS | _OF_MAILBOXES | _OF_BLOBS).items():
        yield from (finding.format(_text(subject)) for (subject,) in scan(in_format(query, version)))
    if version == 1:
        return
    for (_, name), rows in groupby(scan(_USES), itemgetter(0, 1)):
        if not _uses_agree(rows) and name is not None:
            yield f"session {_text(name)!r} does not record which stored values its events and marks use"

    def check_blob(session: bytes, digest: bytes, data: bytes) -> None:
        if digest_of(data) != digest:
            raise Corrupt(f"a stored value of session {_text(session)!r} does not match its digest")

    def check_mark(session: bytes, key: bytes, value: bytes, checksum: int | None, full_size: int | None) -> None:
        checked_mark(_text(session), _text(key), value, checksum, full_size)

    def check_row(position: int, address: bytes, kind: Any, due: Any, name: Any, checksum: int, data: bytes) -> None:
        texts: dict[str, Any] = {"address": _text(address), "kind": _text(kind), "name": name and _text(name)}
        checked_row(Row(topology="", data=data, due=time_of(due), position=position, **texts), checksum)

    def check_receipt(address: bytes, id: bytes, position: int, until: Any, checksum: int) -> None:
        if checksum != of_receipt(_text(address), _text(id), time_of(until)) + position:
            raise Corrupt(f"the receipt {_text(id)!r} of the mailbox {_text(address)!r} does not match its checksum")

    checks: dict[str, Callable[..., None]] = {
        _BLOBS.format(blob): check_blob,
        _MARKS: check_mark,
        _ROWS: check_row,
        _RECEIPTS: check_receipt,
    }
    for query, check in checks.items():
        for row in scan(query):
            try:
                check(*row)
            except Corrupt as error:
                yield error.cause


def _uses_agree(rows: Iterable[tuple[Any, ...]]) -> bool:
    """Whether a session's uses are those of its packed rows. If not, trimming would free the wrong blobs."""
    recorded: dict[tuple[bytes, bytes], int] = {}
    needed: dict[tuple[bytes, bytes], int] = {}
    for _, _, holder, seq, data, is_packed in rows:
        if is_packed:
            with suppress(Corrupt):
                for digest, _ in references(data):
                    needed[holder, digest] = max(seq, needed.get((holder, digest), 0))
        else:
            recorded[holder, data] = seq if _text(holder) == EVENTS else 0
    return recorded == needed


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
