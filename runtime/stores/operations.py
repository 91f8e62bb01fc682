"""Turns mailbox edits into a flat list of operations, which the SQLite and PostgreSQL stores run in the database.

An edit's tests come before its changes. The first test that fails decides the outcome, and the rest of that edit is
skipped, so nothing ever has to be undone.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from ...actors.ports.mailbox import Applied, Edit, Request
from . import checksums

Action: TypeAlias = Literal[
    "test receipt", "test name", "test room", "test row", "take", "remove", "put", "block", "put receipt"
]

DONE, REPEAT, FULL, GONE = range(4)
_OUTCOMES: tuple[Literal["done", "repeat", "full", "gone"], ...] = ("done", "repeat", "full", "gone")


class Operation(NamedTuple):
    action: Action
    edit: int
    address: str
    name: str | None = None
    """A row's name, or a receipt's id."""
    number: int = 0
    """A position, the most messages, whether to block, or the checksum of a new row or receipt."""
    time: float = 0
    """When a row is due, or when a receipt ends."""
    topology: str = ""
    kind: str = ""
    data: bytes = b""


def of_requests(requests: Iterable[Request]) -> Iterator[Operation]:
    """The operations of the requests, whose edits are numbered from 1."""
    for number, request in enumerate(requests, 1):
        if request.edit.put:
            row = request.edit.put[0]
            if request.receipt:
                yield Operation("test receipt", number, row.address, request.receipt[0])
            if request.if_absent:
                yield Operation("test name", number, row.address, row.name)
            if request.max_messages is not None:
                yield Operation("test room", number, row.address, row.name, request.max_messages)
        yield from of_edit(number, request.edit)
        if request.receipt:
            id, until = request.receipt
            yield Operation("put receipt", number, row.address, id, checksums.of_receipt(row.address, id, until), until)


def of_edit(number: int, edit: Edit) -> Iterator[Operation]:
    for address, position in edit.take:
        yield Operation("test row", number, address, None, position)
    for address, position in edit.take:
        yield Operation("take", number, address, None, position)
    for address, name in edit.remove:
        yield Operation("remove", number, address, name)
    for row in edit.put:
        checksum = checksums.of_row(row)
        yield Operation("put", number, row.address, row.name, checksum, abs(row.due), row.topology, row.kind, row.data)
    if edit.block:
        address, topology, blocked = edit.block
        yield Operation("block", number, address, None, int(blocked), 0, topology)


def applied(outcome: int = DONE, position: int = 0, removed: int = 0) -> Applied:
    return Applied(_OUTCOMES[outcome], position, removed)
