"""What a store holds besides events and marks, in a form that is the same for every database and format."""

from typing import NamedTuple

from ..formats import FORMAT


class Column(NamedTuple):
    name: str
    type: str
    """`integer`, `real`, `boolean`, `bytes`, `text`, a `word` that is ours and not a user's, or a mailbox's `time`."""
    is_optional: bool = False


def _columns(**types: str) -> tuple[Column, ...]:
    return tuple(Column(name, type.removesuffix("?"), type.endswith("?")) for name, type in types.items())


class Table(NamedTuple):
    name: str
    columns: tuple[Column, ...]
    key: str
    """The columns of a unique index, by which it is read in pages."""
    size: str = "0"
    """SQL for the size of a row's large value."""
    since_format: int = FORMAT


class SessionRecord(NamedTuple):
    name: str
    last_seq: int
    trimmed: int
    status: str
    topology: str | None
    created: float
    updated: float
    unindexed: bool


SESSIONS = Table(
    "sessions",
    _columns(
        name="text",
        last_seq="integer",
        trimmed="integer",
        status="word",
        topology="text?",
        created="real",
        updated="real",
        unindexed="boolean",
    ),
    key="name",
    since_format=1,
)
# Rows keep their positions, which are what senders got as an `Ack`, and their checksums, which cover those positions.
ROWS = Table(
    "mailbox_rows",
    _columns(
        position="integer", address="text", kind="word", due="time", name="text?", checksum="integer", data="bytes"
    ),
    key="position",
    size="length(data)",
)
MAILBOXES = Table(
    "mailboxes",
    _columns(address="text", topology="text", messages="integer", failed="integer", blocked="boolean", due="time?"),
    key="address",
)
RECEIPTS = Table(
    "receipts",
    _columns(address="text", id="text", position="integer", until="time", checksum="integer"),
    key="address, id",
)
MAILBOX_TABLES = (ROWS, MAILBOXES, RECEIPTS)
"""In the order of copying: SQLite's triggers would count a row twice if its mailbox were there first."""

IN_FORMAT_1 = {"trimmed": "0", "unindexed": "true"}
"""SQL for the columns that format 1 lacks, with the values that a migration gives them."""


class Totals(NamedTuple):
    sessions: int
    events: int
    marks: int
    unfinished_runs: int
    mailboxes: int = 0
    messages: int = 0
    """Those that are for at once."""
    timers: int = 0
    """Messages for later, and the next tick of each schedule."""
    failed_messages: int = 0
    receipts: int = 0


class Version(NamedTuple):
    """Equal at two moments only if nothing was written between them that a copy could have seen in part.

    A writer of a log or its marks takes a new epoch or adds to the sums. Every new mailbox row has a new position, and
    without a new row, the number of rows and of receipts can only fall.
    """

    totals: Totals
    counters: tuple[int, ...]
