"""A sorted list whose insertions and removals stay cheap at any length."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=str | tuple[Any, ...])

_BLOCK_ITEMS = 1024
_last = itemgetter(-1)


class SortedList(Generic[T]):
    """Distinct items in blocks, none of which is empty. A change moves the items of one block only."""

    __slots__ = ("_blocks",)

    def __init__(self) -> None:
        self._blocks: list[list[T]] = []

    def add(self, item: T) -> None:
        if not self._blocks:
            self._blocks.append([item])
            return
        at = min(bisect_left(self._blocks, item, key=_last), len(self._blocks) - 1)
        block = self._blocks[at]
        insort(block, item)
        if len(block) > _BLOCK_ITEMS:
            self._blocks[at : at + 1] = block[: _BLOCK_ITEMS // 2], block[_BLOCK_ITEMS // 2 :]

    def remove(self, item: T) -> None:
        """Remove an item that is in the list."""
        at = bisect_left(self._blocks, item, key=_last)
        block = self._blocks[at]
        del block[bisect_left(block, item)]
        if not block:
            del self._blocks[at]

    def first(self) -> T | None:
        return self._blocks[0][0] if self._blocks else None

    def starting_at(self, least: T) -> Iterator[T]:
        """The items that are not below `least`, in order. The list must not change meanwhile."""
        for at in range(bisect_left(self._blocks, least, key=_last), len(self._blocks)):
            block = self._blocks[at]
            yield from map(block.__getitem__, range(bisect_left(block, least), len(block)))

    def below(self, bound: T) -> Iterator[T]:
        """The items that are below `bound`, highest first. The list must not change meanwhile."""
        for at in reversed(range(min(bisect_left(self._blocks, bound, key=_last) + 1, len(self._blocks)))):
            block = self._blocks[at]
            yield from map(block.__getitem__, reversed(range(bisect_left(block, bound))))

    def rank(self, bound: T) -> int:
        """How many items are below `bound`."""
        at = bisect_left(self._blocks, bound, key=_last)
        return sum(map(len, self._blocks[:at])) + sum(bisect_left(block, bound) for block in self._blocks[at : at + 1])
