"""The sizes and bounds of what all stores read from mailboxes."""

from collections.abc import Collection, Sequence

from ...actors.ports.mailbox import Due

PEEK_SIGNALS = 1000
PEEK_BYTES = 1 << 20
EXPIRED_AT_ONCE = 1000


def least_address(prefix: str, after: str) -> str:
    """Where a page of `mailboxes` starts. Appending NUL gives the very next string."""
    return max(prefix, after + "\0")


def due_page(
    found: Sequence[tuple[float, str]],
    locked: Collection[str],
    after: tuple[float, str] | None,
    limit: int,
    upcoming: float | None,
) -> Due:
    """The answer to `due`, from the first `limit + 1` due mailboxes. The extra one shows that a page follows."""
    page = found[:limit]
    free = tuple(entry for entry in page if entry[1] not in locked)
    return Due(free, len(found) <= limit, page[-1] if page else after, upcoming)
