"""A map that is never changed: adding to it gives a new one, which shares nearly all of its memory with the old."""

from collections.abc import Hashable, Iterable, Iterator
from operator import itemgetter
from typing import Any, Generic, TypeAlias, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_BITS = 4
_WIDTH = 1 << _BITS
_HASH_BITS = 64

_Entry: TypeAlias = tuple[int, Any, Any]
"""The position at which a key was first added, the key, and its value."""
_Node: TypeAlias = "dict[Any, _Entry] | tuple[_Node, ...]"
"""A hash trie. A leaf is a small dict, and an inner node has a child for each value of some bits of the hash."""


class PersistentMap(Generic[K, V]):
    """Keeps the order of first insertion, as a dict does. It must not be pickled, since processes hash differently."""

    __slots__ = ("_length", "_root")

    def __init__(self, root: "_Node | None" = None, length: int = 0) -> None:
        self._root: _Node = {} if root is None else root
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __contains__(self, key: K) -> bool:
        return _find(self._root, key) is not None

    def get(self, key: K) -> V | None:
        entry = _find(self._root, key)
        return None if entry is None else entry[2]

    def items(self) -> Iterator[tuple[K, V]]:
        return map(itemgetter(1, 2), sorted(_entries(self._root), key=itemgetter(0)))

    def updated(self, items: Iterable[tuple[K, V]]) -> "PersistentMap[K, V]":
        root, length = self._root, self._length
        for key, value in items:
            old = _find(root, key)
            root = _put(root, (length if old is None else old[0], key, value), 0)
            length += old is None
        return PersistentMap(root, length)


def _find(node: _Node, key: Hashable) -> _Entry | None:
    bits = hash(key)
    while isinstance(node, tuple):
        node, bits = node[bits % _WIDTH], bits >> _BITS
    return node.get(key)


def _put(node: _Node, entry: _Entry, shift: int) -> _Node:
    if isinstance(node, tuple):
        index = (hash(entry[1]) >> shift) % _WIDTH
        return (*node[:index], _put(node[index], entry, shift + _BITS), *node[index + 1 :])
    leaf = {**node, entry[1]: entry}
    if len(leaf) <= _WIDTH or shift >= _HASH_BITS:
        return leaf
    children: tuple[dict[Any, _Entry], ...] = tuple({} for _ in range(_WIDTH))
    for key, each in leaf.items():
        children[(hash(key) >> shift) % _WIDTH][key] = each
    return children


def _entries(root: _Node) -> list[_Entry]:
    entries: list[_Entry] = []
    nodes = [root]
    for node in nodes:
        if isinstance(node, tuple):
            nodes += node
        else:
            entries += node.values()
    return entries
