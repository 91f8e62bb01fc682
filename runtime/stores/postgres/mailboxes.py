"""The mailboxes of the PostgreSQL store."""

from collections.abc import Sequence

from ....actors.errors import Refused
from ....actors.ports.mailbox import Applied, Due, Edit, MailboxInfo, Request, Row, RowKind
from ..checksums import checked_row
from ..operations import DONE, applied, of_requests
from ..pages import EXPIRED_AT_ONCE, PEEK_BYTES, PEEK_SIGNALS, due_page, least_address
from ..refusals import Corrupt, Unusable, check_requests
from . import database, edits
from .address import Address
from .client import Client
from .database import numbers, texts
from .locks import OWNER_GONE, SessionLocks
from .notifier import Notifier

_REQUESTS_AT_ONCE = 1000
"""Small enough that the result fits the socket's buffer. Otherwise a frozen client would keep the rows locked."""

_EDIT = f"SELECT * FROM {edits.CALL.format(outcomes=f'array_fill({DONE}, ARRAY[%(count)s::int])')}"
_ROW = "position, kind, due, name, checksum, data"
_INFO = "address, topology, messages, failed, blocked, due"
_TOPOLOGY = "(SELECT topology FROM mailboxes WHERE address = {})"
_GROUP = f"""
    SELECT {_ROW} FROM (
        SELECT *, sum(length(data)) OVER (ORDER BY due, position ROWS UNBOUNDED PRECEDING) - length(data) AS before
        FROM (
            SELECT * FROM mailbox_rows WHERE address = wanted.address AND due <= %(now)s::float8 AND {{}}
            ORDER BY due, position LIMIT {{}}
        ) AS page
    ) AS sized WHERE before < {PEEK_BYTES}
"""
_PEEK = f"""
    SELECT index, {_TOPOLOGY.format("wanted.address")}, {_ROW}
    FROM unnest(%(addresses)s::bytea[], %(limits)s::bigint[]) WITH ORDINALITY AS wanted (address, most, index),
    LATERAL (
        {_GROUP.format("kind = 'signal'", PEEK_SIGNALS)}
        UNION ALL {_GROUP.format("kind = 'message' AND due = 0", "most")}
        UNION ALL {_GROUP.format("kind = 'message' AND due > 0", "most")}
    ) AS r ORDER BY index, kind = 'message', due, position
"""
_OF_ADDRESS = f"SELECT {_TOPOLOGY.format('%(address)b')}, {_ROW} FROM mailbox_rows WHERE address = %(address)b"
_FIND = f"{_OF_ADDRESS} AND name = %(name)b"
_ROWS = f"""
    {_OF_ADDRESS} AND kind = %(kind)s AND (due, position) > (%(due)s::float8, %(position)s::bigint)
    ORDER BY due, position LIMIT %(limit)s::bigint
"""
# The row with no address has the earliest `due` that lies in the future.
_DUE = f"""
    (
        SELECT due, address, (
            SELECT <owner> <> %(token)s::bigint AND NOT {OWNER_GONE} FROM sessions AS s WHERE name = address
        ) FROM mailboxes
        WHERE topology = %(topology)b AND (due, address) > (%(due)s::float8, %(address)b) AND due <= %(now)s::float8
        ORDER BY due, address LIMIT %(limit)s::bigint + 1
    ) UNION ALL (
        SELECT due, NULL, NULL FROM mailboxes WHERE topology = %(topology)b AND due > %(now)s::float8
        ORDER BY due LIMIT 1
    )
"""
_MAILBOX = f"SELECT {_INFO} FROM mailboxes WHERE address = ANY (%(addresses)s::bytea[])"
_MAILBOXES = f"""
    SELECT {_INFO} FROM mailboxes WHERE address >= %(least)b AND address < %(beyond)b
    ORDER BY address LIMIT %(limit)s::bigint
"""
# SKIP LOCKED is safe here: a receipt is locked only by a statement that is deleting it.
_EXPIRE_RECEIPTS = f"""
    WITH deleted AS (
        DELETE FROM receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM receipts WHERE until <= %(now)s::float8
            ORDER BY until LIMIT {EXPIRED_AT_ONCE} FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ) SELECT count(*) FROM deleted
"""
_UNCLAIMED = f"""
    SELECT m.address, position FROM mailboxes AS m, LATERAL (
        SELECT position FROM unnest(ARRAY['message', 'signal']) AS kinds (wanted), LATERAL (
            SELECT position FROM mailbox_rows WHERE address = m.address AND kind = wanted AND due < %(before)s::float8
            LIMIT {EXPIRED_AT_ONCE}
        ) AS of_kind OFFSET 0
    ) AS r WHERE topology = '' AND due < %(before)s::float8 LIMIT {EXPIRED_AT_ONCE}
"""


class PostgresMailboxes:
    """The methods of `MailboxStore` that do not touch a log."""

    def __init__(self, address: Address, *, create: bool) -> None:
        self._address = address
        self._client = Client(address, create=create)
        self._locks = SessionLocks(address, self._client.format)
        self._notifier = Notifier(address)

    def require_mailboxes(self) -> None:
        if obstacle := self._client.migrate():
            raise Refused(f"the store {self._address.shown} cannot be used for this: {obstacle}")

    def edit(self, requests: Sequence[Request]) -> list[Applied]:
        if not requests:
            return []
        check_requests(requests)
        self._require_format_2()
        answers: list[Applied] = []
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            group = requests[start : start + _REQUESTS_AT_ONCE]
            (columns,) = self._client.write(_EDIT, count=str(len(group)), **edits.arguments(of_requests(group)))
            self._notifier.notify()
            answers += map(applied, *columns)
        return answers

    def peek(self, wanted: Sequence[tuple[str, int]], now: float) -> list[list[Row]]:
        addresses, limits = texts(address for address, _ in wanted), numbers(limit for _, limit in wanted)
        found: list[list[Row]] = [[] for _ in wanted]
        rows = self._read(_PEEK, addresses=addresses, limits=limits, now=str(now))
        with self._client.database.using("read"):
            for row in rows:
                found[row[0] - 1].append(_row(wanted[row[0] - 1][0], row[1:]))
        return found

    def due(self, topology: str, now: float, after: tuple[float, str] | None, limit: int) -> Due:
        due, address = after or (-1, "")
        values = {"now": str(now), "due": str(due), "limit": str(limit), "token": str(self._locks.token)}
        rows = self._read(_DUE, topology=topology.encode(), address=address.encode(), **values)
        found = sorted((due, address.decode()) for due, address, _ in rows if address is not None)
        locked = {address.decode() for _, address, is_locked in rows if is_locked}
        return due_page(found, locked, after, limit, next((due for due, address, _ in rows if address is None), None))

    def find(self, address: str, name: str) -> Row | None:
        return next(iter(self._rows(_FIND, address, name=name.encode())), None)

    def rows(self, address: str, kind: RowKind, after: tuple[float, int] | None, limit: int) -> list[Row]:
        due, position = after or (0, 0)
        return self._rows(_ROWS, address, kind=kind, due=str(due), position=str(position), limit=str(limit))

    def mailbox(self, addresses: Sequence[str]) -> list[MailboxInfo | None]:
        infos = {info.address: info for info in map(_info, self._read(_MAILBOX, addresses=texts(addresses)))}
        return list(map(infos.get, addresses))

    def mailboxes(self, prefix: str, after: str, limit: int) -> list[MailboxInfo]:
        least, beyond = least_address(prefix, after).encode(), prefix.encode() + b"\xff"
        return list(map(_info, self._read(_MAILBOXES, least=least, beyond=beyond, limit=str(limit))))

    def expire(self, now: float, unclaimed_before: float) -> bool:
        if not self._client.is_migrated():
            return False
        ((receipts,),) = self._client.write(_EXPIRE_RECEIPTS, now=str(now))
        rows = self._read(_UNCLAIMED, before=str(unclaimed_before))
        self.edit([Request(edit=Edit(take=((address.decode(), position),))) for address, position in rows])
        return EXPIRED_AT_ONCE in (receipts, len(rows))

    def _require_format_2(self) -> None:
        if obstacle := self._client.migrate():
            with self._client.database.using("write to"):
                raise Unusable(obstacle)

    def _read(self, statement: str, **values: object) -> list[database.Row]:
        return self._client.read(statement, **values) if self._client.is_migrated() else []

    def _rows(self, statement: str, address: str, **values: object) -> list[Row]:
        rows = self._read(statement, address=address.encode(), **values)
        with self._client.database.using("read"):
            return [_row(address, row) for row in rows]


def _row(address: str, stored: database.Row) -> Row:
    topology, position, kind, due, name, checksum, data = stored
    if topology is None:
        raise Corrupt(f"the mailbox {address!r} is missing, though it has row {position}")
    row = Row(
        address=address,
        topology=topology.decode(errors="replace"),
        kind=kind,
        data=data,
        due=due,
        name=None if name is None else name.decode(errors="replace"),
        position=position,
    )
    return checked_row(row, checksum)


def _info(stored: database.Row) -> MailboxInfo:
    address, topology, messages, failed, blocked, due = stored
    return MailboxInfo(
        address=address.decode(), topology=topology.decode(), messages=messages, failed=failed, blocked=blocked, due=due
    )
