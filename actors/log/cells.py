"""The value of one state key. A list or an object that grows is a chain of contributions, so a write copies nothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec

from ...topology.values import Json, array, record
from ...topology.views import GrownDict, GrownList, SharedJson, growable, grown, ordinary

split_array = msgspec.json.Decoder(list[Json]).decode
split_object = msgspec.json.Decoder(dict[str, Json]).decode


class Unreduced:
    """An earlier value, plus items to append or objects to merge."""

    __slots__ = ("_grown", "_view", "added", "added_bytes", "base", "earlier")

    def __init__(self, earlier: "Cell", added: tuple[Json, ...]) -> None:
        self.earlier = earlier
        self.added = added
        self.base: Json = base_of(earlier)
        self.added_bytes: int = sum(map(len, added)) + (earlier.added_bytes if isinstance(earlier, Unreduced) else 0)
        self._grown: GrownList | GrownDict | None = None
        self._view: Any = None

    @property
    def json(self) -> Json:
        added = added_since(self, None)
        assert added is not None
        if not added:
            return self.base
        if not is_list(self):
            return merged([self.base, *added])
        return (
            array(added) if len(self.base) == 2 else Json(b"%b,%b" % (bytes(self.base)[:-1], bytes(array(added))[1:]))
        )

    def view(self) -> Any:
        """As a real list or dict."""
        if self._view is None:
            self._view = ordinary(self.grown_view())
        return self._view

    def grown_view(self) -> GrownList | GrownDict:
        """Each version keeps this, so a read decodes only what has been written since the last."""
        unread: list[Unreduced] = []
        cell: Cell = self
        while isinstance(cell, Unreduced) and cell._grown is None:
            unread.append(cell)
            cell = cell.earlier
        view = grown_view_of(cell) if isinstance(cell, SharedJson) else cell._grown
        assert view is not None
        for each in reversed(unread):
            view = each._grown = grown(view, each.added)
        return view


Cell: TypeAlias = SharedJson | Unreduced


class Cells(Mapping[str, Json]):
    """A whole state. A value is put together only when it is read."""

    __slots__ = ("cells",)

    def __init__(self, cells: dict[str, Cell]) -> None:
        self.cells = cells

    def __getitem__(self, key: str) -> Json:
        return self.cells[key].json

    def __contains__(self, key: object) -> bool:
        return key in self.cells

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)


def cells_of(state: Mapping[str, Json]) -> dict[str, Cell]:
    """A dict of the caller's own."""
    return dict(state.cells) if type(state) is Cells else {key: SharedJson(value) for key, value in state.items()}


def base_of(cell: Cell) -> Json:
    return cell.base if isinstance(cell, Unreduced) else cell.json


def is_list(cell: Cell) -> bool:
    return memoryview(base_of(cell))[0] == ord("[")


def grown_view_of(cell: Cell) -> Any:
    return cell.grown_view() if isinstance(cell, Unreduced) else growable(cell.view())


def added_since(cell: Cell, old: Cell | None) -> list[Json] | None:
    """The contributions that lead from `old`, or else from the base, to `cell`. None if it did not grow from `old`."""
    groups = []
    while cell is not old and isinstance(cell, Unreduced):
        groups.append(cell.added)
        cell = cell.earlier
    return [value for group in reversed(groups) for value in group] if old is None or cell is old else None


def extended(cell: Cell, added: Iterable[Json]) -> Cell:
    """For a state that lives long. Its chain is put together once it outweighs the base, which bounds its memory."""
    chain = Unreduced(cell, tuple(added))
    return SharedJson(chain.json) if chain.added_bytes > len(chain.base) else chain


def merged(objects: Iterable[Json]) -> Json:
    members: dict[str, Json] = {}
    for each in objects:
        members.update(split_object(each))
    return record(members)
