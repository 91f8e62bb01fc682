"""The mailboxes of the memory store."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from msgspec.structs import replace

from ....actors.ports.mailbox import Applied, Due, Edit, MailboxInfo, Request, Row, RowKind
from ..pages import EXPIRED_AT_ONCE, PEEK_BYTES, PEEK_SIGNALS, due_page, least_address
from ..refusals import check_requests
from .sorted_list import SortedList


@dataclass(slots=True)
class _Mailbox:
    topology: str
    blocked: bool = False
    messages: int = 0
    failed: int = 0
    due: float | None = None
    rows: dict[int, Row] = field(default_factory=dict)
    named: dict[str, int] = field(default_factory=dict)
    order: SortedList[tuple[RowKind, float, int]] = field(default_factory=SortedList)

    def add(self, row: Row) -> None:
        self.rows[row.position] = row
        self.order.add((row.kind, row.due, row.position))
        self.messages += row.kind == "message"
        self.failed += row.kind == "failed"
        if row.name is not None:
            self.named[row.name] = row.position

    def drop(self, position: int) -> None:
        row = self.rows.pop(position)
        self.order.remove((row.kind, row.due, position))
        self.messages -= row.kind == "message"
        self.failed -= row.kind == "failed"
        if row.name is not None:
            del self.named[row.name]

    def after(self, kind: RowKind, due: float = 0, position: int = 0) -> Iterator[Row]:
        for found, _, at in self.order.starting_at((kind, due, position + 1)):
            if found != kind:
                return
            yield self.row(at)

    def row(self, position: int) -> Row:
        row = self.rows[position]
        return row if row.topology == self.topology else replace(row, topology=self.topology)

    def least_due(self) -> float | None:
        kinds: tuple[RowKind, ...] = ("signal",) if self.blocked else ("signal", "message")
        return min((row.due for kind in kinds for row in islice(self.after(kind), 1)), default=None)


class MemoryMailboxes:
    """The methods of `MailboxStore` that do not touch a log."""

    def __init__(self) -> None:
        self._mailboxes: dict[str, _Mailbox] = {}
        self._addresses: SortedList[str] = SortedList()
        self._due: defaultdict[str, SortedList[tuple[float, str]]] = defaultdict(SortedList)
        self._position = 0
        # For each address and id, the position that was put and the time until which it is remembered.
        self._receipts: dict[str, dict[str, tuple[int, float]]] = {}
        self._expiries: SortedList[tuple[float, str, str]] = SortedList()

    def require_mailboxes(self) -> None:
        """Do nothing: this store has no older format."""

    def edit(self, requests: Sequence[Request]) -> list[Applied]:
        check_requests(requests)
        return [self._request(request) for request in requests]

    def peek(self, wanted: Sequence[tuple[str, int]], now: float) -> list[list[Row]]:
        return [
            _first(mailbox.after("signal"), now, PEEK_SIGNALS)
            + _first(mailbox.after("message"), min(now, 0), limit)
            + _first(mailbox.after("message", math.ulp(0)), now, limit)
            if (mailbox := self._mailboxes.get(address))
            else []
            for address, limit in wanted
        ]

    def due(self, topology: str, now: float, after: tuple[float, str] | None, limit: int) -> Due:
        index = self._due[topology]
        entries = index.starting_at((after[0], after[1] + "\0") if after else (0, ""))
        found = list(islice(takewhile(lambda entry: entry[0] <= now, entries), limit + 1))
        upcoming = next(index.starting_at((math.nextafter(now, math.inf), "")), None)
        return due_page(found, (), after, limit, upcoming[0] if upcoming else None)

    def find(self, address: str, name: str) -> Row | None:
        mailbox = self._mailboxes.get(address)
        return mailbox.row(mailbox.named[name]) if mailbox and name in mailbox.named else None

    def rows(self, address: str, kind: RowKind, after: tuple[float, int] | None, limit: int) -> list[Row]:
        mailbox = self._mailboxes.get(address)
        return list(islice(mailbox.after(kind, *after or (0, 0)), limit)) if mailbox else []

    def mailbox(self, addresses: Sequence[str]) -> list[MailboxInfo | None]:
        return [self._info(address) if address in self._mailboxes else None for address in addresses]

    def mailboxes(self, prefix: str, after: str, limit: int) -> list[MailboxInfo]:
        page = islice(self._addresses.starting_at(least_address(prefix, after)), limit)
        return [self._info(address) for address in page if address.startswith(prefix)]

    def expire(self, now: float, unclaimed_before: float) -> bool:
        for _ in range(EXPIRED_AT_ONCE):
            if (receipt := self._expiries.first()) and receipt[0] <= now:
                self._drop_receipt(*receipt[1:])
            elif (entry := self._due[""].first()) and entry[0] < unclaimed_before:
                mailbox = self._mailboxes[entry[1]]
                row = (_first(mailbox.after("signal"), entry[0], 1) or _first(mailbox.after("message"), entry[0], 1))[0]
                self._apply(Edit(take=((row.address, row.position),)))
            else:
                return False
        return True

    def _request(self, request: Request) -> Applied:
        if request.edit.put:
            row = request.edit.put[0]
            if request.receipt and (known := self._receipts.get(row.address, {}).get(request.receipt[0])):
                return Applied("repeat", known[0])
            replaced = None if row.name is None else MemoryMailboxes.find(self, row.address, row.name)
            if request.if_absent and replaced:
                return Applied("repeat", replaced.position)
            if request.max_messages is not None:
                messages = self._mailboxes[row.address].messages if row.address in self._mailboxes else 0
                if messages - (replaced is not None and replaced.kind == "message") >= request.max_messages:
                    return Applied("full")
        applied = self._apply(request.edit)
        if request.receipt and applied.outcome == "done":
            id, until = request.receipt
            self._receipts.setdefault(row.address, {})[id] = applied.position, until
            self._expiries.add((until, row.address, id))
        return applied

    def _apply(self, edit: Edit) -> Applied:
        if not all(address in self._mailboxes and at in self._mailboxes[address].rows for address, at in edit.take):
            return Applied("gone")
        for address, at in set(edit.take):
            self._mailboxes[address].drop(at)
            self._index(address)
        removed = 0
        for address, name in edit.remove:
            if (mailbox := self._mailboxes.get(address)) and name in mailbox.named:
                mailbox.drop(mailbox.named[name])
                self._index(address)
                removed += 1
        for row in edit.put:
            mailbox = self._open(row.address, row.topology)
            if row.name is not None and row.name in mailbox.named:
                mailbox.drop(mailbox.named[row.name])
            self._position += 1
            mailbox.add(replace(row, position=self._position))
            self._index(row.address)
        if edit.block:
            address, topology, blocked = edit.block
            self._open(address, topology).blocked = blocked
            self._index(address)
        return Applied("done", self._position if edit.put else 0, removed)

    def _open(self, address: str, topology: str) -> _Mailbox:
        if (mailbox := self._mailboxes.get(address)) is None:
            mailbox = self._mailboxes[address] = _Mailbox(topology)
            self._addresses.add(address)
        elif mailbox.topology != topology:
            self._set_due(address, None)
            mailbox.topology = topology
        return mailbox

    def _index(self, address: str) -> None:
        """Bring the indexes up to date after a change to this mailbox."""
        mailbox = self._mailboxes[address]
        if mailbox.topology or mailbox.rows:
            self._set_due(address, mailbox.least_due())
        else:
            self._drop_mailbox(address)

    def _set_due(self, address: str, due: float | None) -> None:
        mailbox = self._mailboxes[address]
        if mailbox.due != due:
            if mailbox.due is not None:
                self._due[mailbox.topology].remove((mailbox.due, address))
            if due is not None:
                self._due[mailbox.topology].add((due, address))
            mailbox.due = due

    def _delete(self, address: str) -> None:
        if (mailbox := self._mailboxes.get(address)) and mailbox.messages:
            others = tuple((address, at) for at, row in mailbox.rows.items() if row.kind != "message")
            self._apply(Edit(take=others, block=(address, mailbox.topology, False)))
        elif mailbox:
            self._drop_mailbox(address)
        for id in list(self._receipts.get(address, ())):
            self._drop_receipt(address, id)

    def _drop_mailbox(self, address: str) -> None:
        self._set_due(address, None)
        self._addresses.remove(address)
        del self._mailboxes[address]

    def _drop_receipt(self, address: str, id: str) -> None:
        _, until = self._receipts[address].pop(id)
        self._expiries.remove((until, address, id))
        if not self._receipts[address]:
            del self._receipts[address]

    def _info(self, address: str) -> MailboxInfo:
        mailbox = self._mailboxes[address]
        return MailboxInfo(
            address=address,
            topology=mailbox.topology,
            messages=mailbox.messages,
            failed=mailbox.failed,
            blocked=mailbox.blocked,
            due=mailbox.due,
        )


def _first(rows: Iterable[Row], now: float, limit: int) -> list[Row]:
    """One group of `peek`."""
    group, size = [], 0
    for row in islice(rows, limit):
        if row.due > now or size >= PEEK_BYTES:
            break
        group.append(row)
        size += len(row.data)
    return group
