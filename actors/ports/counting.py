"""The optional protocol of a store that counts its unfinished runs and its messages without listing them."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from ..log.addresses import Address
from ..message import Frozen
from .mailbox import MailboxInfo
from .store import SessionInfo, Store

Resting: TypeAlias = Literal["waiting", "paused", "asleep"]
"""The states of an unfinished run that needs no process. A store may hold any number of these."""


class RunCounts(Frozen, frozen=True):
    counts: tuple[tuple[str | None, int], ...]
    """By topology."""
    next: float | None
    """The `before` of the next page, if there may be one."""


class Depth(Frozen, frozen=True):
    """The mailboxes of the entities of one name, over all keys and tenants."""

    topology: str
    entity: str
    messages: int
    failed: int
    deepest: int
    """The most `messages` in any one of them."""


class MailboxCounts(Frozen, frozen=True):
    depths: tuple[Depth, ...]
    """An entity may come more than once."""
    next: str | None
    """The `after` of the next page, if there may be one."""


@runtime_checkable
class CountingStore(Store, Protocol):
    """A count is made in pages, so that commits can go between them."""

    def unsettled(self) -> Sequence[SessionInfo]:
        """The sessions that are `running` and not asleep, or `interrupted`."""
        ...

    def count_runs(self, state: Resting, before: float, limit: int) -> RunCounts:
        """Count about `limit` sessions in this state: the latest of those that were updated before that time."""
        ...

    def count_mailboxes(self, after: str, limit: int) -> MailboxCounts:
        """Count what the first `limit` mailboxes after this address hold."""
        ...


def counts_of(page: Sequence[MailboxInfo], limit: int) -> MailboxCounts:
    """What `count_mailboxes` gives, from a page of `MailboxStore.mailboxes`."""
    depths = (
        Depth(address.topology, address.entity, info.messages, info.failed, info.messages)
        for info in page
        if (info.messages or info.failed) and (address := Address.of(info.address))
    )
    return MailboxCounts(merged(depths), page[-1].address if len(page) == limit else None)


def merged(depths: Iterable[Depth]) -> tuple[Depth, ...]:
    """One for each entity."""
    totals: dict[tuple[str, str], tuple[int, int, int]] = {}
    for each in depths:
        messages, failed, deepest = totals.get(key := (each.topology, each.entity), (0, 0, 0))
        totals[key] = messages + each.messages, failed + each.failed, max(deepest, each.deepest)
    return tuple(Depth(*key, *numbers) for key, numbers in totals.items())
