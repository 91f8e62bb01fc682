"""Views: decoded JSON that cannot be changed, so that all its readers can share one decoding.

A view of an object or an array is a read-only dict or list. The exception is a state key with the reducer `append` or
`merge`. Each write to it gives a new version, and a real list would have to be copied for each.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NoReturn

from .persistent import PersistentMap
from .plain import ListLike
from .values import Json, array, decode

ITEM_SIZE = 8
"""What an item of a list or an object adds to its size, besides its own characters."""

_NOTHING: PersistentMap[Any, Any] = PersistentMap()
_NOT_DECODED = object()


class SharedJson:
    """Encoded JSON that keeps its view from the first read. Two threads may both decode it, with equal results."""

    __slots__ = ("_view", "json")

    def __init__(self, json: Json) -> None:
        self.json = json
        self._view = _NOT_DECODED

    def view(self) -> Any:
        if self._view is _NOT_DECODED:
            self._view = view_of(self.json)
        return self._view


def view_of(value: Json) -> Any:
    data = decode(value)
    return _frozen(data) if type(data) in (dict, list) else data


def _frozen(data: Any) -> Any:
    """Takes over a dict or a list that nothing else refers to."""
    for key, item in data.items() if type(data) is dict else enumerate(data):
        if type(item) in (dict, list):
            data[key] = _frozen(item)
    return ReadOnlyDict(data) if type(data) is dict else ReadOnlyList(data)


class View:
    """A collection that never changes, so its size is computed at most once."""

    _size: int | None = None

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this value is shared with other agents, and is read-only; change a copy.deepcopy() of it")


class ReadOnlyDict(View, dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = View._refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is an ordinary dict."""
        return dict, (dict(self),)


class ReadOnlyList(View, list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = View._refuse
    append = clear = extend = insert = pop = remove = reverse = sort = View._refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class GrownList(View, ListLike):
    """A list, and the items that have been appended to it by their index."""

    def __init__(self, base: Sequence[Any], added: PersistentMap[int, Any] = _NOTHING) -> None:
        self._base = base
        self._added = added

    def __len__(self) -> int:
        return len(self._base) + len(self._added)

    def __getitem__(self, index: Any) -> Any:
        try:
            found = range(len(self))[index]
        except IndexError:
            raise IndexError("list index out of range") from None
        if isinstance(found, range):
            return [self[each] for each in found]
        return self._base[found] if found < len(self._base) else self._added.get(found)

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._base, *map(itemgetter(1), self._added.items())])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | GrownList) and len(self) == len(other) and list(self) == list(other)

    def __add__(self, other: list[Any]) -> list[Any]:
        return list(self) + ordinary(other)  # type: ignore[no-any-return]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class GrownDict(View, Mapping[str, Any]):
    """An object, and the members that have been merged into it."""

    def __init__(self, base: Mapping[str, Any], added: PersistentMap[str, Any] = _NOTHING, new_keys: int = 0) -> None:
        self._base = base
        self._added = added
        self._new_keys = new_keys

    def __len__(self) -> int:
        return len(self._base) + self._new_keys

    def __getitem__(self, key: str) -> Any:
        return self._added.get(key) if key in self._added else self._base[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._whole())

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self._whole()),)

    def _whole(self) -> ReadOnlyDict:
        return ReadOnlyDict([*self._base.items(), *self._added.items()])


def growable(view: Any) -> Any:
    return GrownList(view) if isinstance(view, list) else GrownDict(view) if isinstance(view, dict) else view


def grown(old: GrownList | GrownDict, contributions: Iterable[Json]) -> GrownList | GrownDict:
    """The next version. It costs as much as the contributions, so the old one is copied only if it is no larger."""
    views = view_of(array(contributions))
    if isinstance(old, GrownList):
        if len(old) <= len(views):
            return GrownList([*old, *views])
        return GrownList(old._base, old._added.updated(enumerate(views, len(old))))
    members = {key: value for view in views for key, value in view.items()}
    if len(old) <= len(members):
        return GrownDict({**ordinary(old), **members})
    new_keys = sum(key not in old for key in members)
    return GrownDict(old._base, old._added.updated(members.items()), old._new_keys + new_keys)


def ordinary(value: Any) -> Any:
    """A real list or dict in place of a grown one. Any other value is given as it is."""
    if type(value) is GrownList:
        return ReadOnlyList(value)
    return value._whole() if type(value) is GrownDict else value


def size_of(value: object) -> int:
    """About how many characters a value has when it is printed. A part that it holds twice counts twice."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int):
        return value.bit_length() // 3
    if isinstance(value, View):
        if value._size is None:
            value._size = _size_of_items(ordinary(value))
        return value._size
    if isinstance(value, range):
        return ITEM_SIZE * len(value)
    return _size_of_items(value) if isinstance(value, dict | list | tuple | set) else 0


def _size_of_items(items: Any) -> int:
    values = sum(map(size_of, items.values())) if isinstance(items, dict) else 0
    return ITEM_SIZE * len(items) + sum(map(size_of, items)) + values
