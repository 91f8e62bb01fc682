"""The rows of durable mailboxes, and the changes that a store makes to them. A store never reads a row's `data`."""

from typing import Literal, TypeAlias

from ..message import Frozen

RowKind: TypeAlias = Literal["message", "signal", "failed"]
"""A `message` starts an entity's next run, and a `signal` is for the run that is under way. `failed` is never due."""


class Row(Frozen, frozen=True, kw_only=True, gc=False):
    """`address` is a session's id, and that session need not exist yet.

    A mailbox has the `topology` of its latest row or `block`, and all its rows are read with that one.
    """

    address: str
    topology: str
    kind: RowKind
    data: bytes
    due: float = 0
    """In seconds since the epoch, or 0 for at once. It is finite and not negative."""
    name: str | None = None
    """At most one row of an address has this name. A new one replaces the old, whatever their kinds."""
    position: int = 0
    """Given by the store, and never twice. Of two rows of one address, the one committed later has the higher."""


class Edit(Frozen, frozen=True, kw_only=True, gc=False):
    """Changes that are made whole or not at all, in the order of these fields."""

    take: tuple[tuple[str, int], ...] = ()
    """The address and position of rows to delete. If one of them is gone, the edit is refused."""
    remove: tuple[tuple[str, str], ...] = ()
    """The address and name of rows to delete if they exist."""
    put: tuple[Row, ...] = ()
    block: tuple[str, str, bool] | None = None
    """An address, its topology, and whether its messages are held back because it has an unfinished run."""


class Request(Frozen, frozen=True, kw_only=True, gc=False):
    """An edit from outside any session's commit. The conditions are about its only `put`, and are tested in order."""

    edit: Edit
    receipt: tuple[str, float] | None = None
    """An id, and the time from which `expire` may delete it. An edit with an id that its address has is a `repeat`."""
    if_absent: bool = False
    """The edit is a `repeat` if a row of that name exists."""
    max_messages: int | None = None
    """The edit is refused as `full` if the address has this many messages, due or not, besides one that it replaces."""


class Applied(Frozen, frozen=True, gc=False):
    """What became of a `Request`. Only `done` has changed anything."""

    outcome: Literal["done", "repeat", "full", "gone"]
    position: int = 0
    """That of the last row that was put, or for a repeat, of the first one."""
    removed: int = 0
    """How many rows `remove` found."""


class MailboxInfo(Frozen, frozen=True, kw_only=True, gc=False):
    """An address has a mailbox from its first row or `block`, until its session is deleted with no message left."""

    address: str
    topology: str
    messages: int
    failed: int
    blocked: bool
    due: float | None
    """The least `due` of its signals and, unless it is blocked, of its messages."""


class Due(Frozen, frozen=True):
    mailboxes: tuple[tuple[float, str], ...]
    """The `due` and the address of each, in that order."""
    is_last: bool
    """Whether no further mailbox is due. A page may be short, or empty, without being the last."""
    cursor: tuple[float, str] | None
    """The `after` for the next page: the last mailbox that this one gave or left out, or else its own `after`."""
    next: float | None
    """The earliest `due` of the topology that lies in the future, whoever has locked its session."""
