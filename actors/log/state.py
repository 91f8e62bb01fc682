"""A run's state: snapshots that fork in O(1), writes that merge at a join, and the changes that a run logs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import msgspec

from ...topology.persistent import PersistentMap
from ...topology.specs import Reducer, StateKey
from ...topology.values import EMPTY_OBJECT, NULL, Json, array, decode, encode, record, same
from ...topology.views import SharedJson
from ..errors import StateConflict, StateError
from ..message import Frozen, Name, Readable, StateKeyName, decoded
from .cells import (
    Cell,
    Cells,
    Unreduced,
    added_since,
    base_of,
    cells_of,
    extended,
    grown_view_of,
    is_list,
    merged,
    split_array,
    split_object,
)

_STARTS_AS: Mapping[object, Json] = {"append": Json(b"[]"), "sum": Json(b"0"), "merge": EMPTY_OBJECT}


class Write(Frozen, frozen=True):
    """One `ctx.set`. Under a reducer, `value` is a contribution."""

    key: StateKeyName
    value: Json
    branch: Name


class Snapshot(Frozen, frozen=True):
    """The state at a fork: the run's first, and the keys that have been written since."""

    first: MappingProxyType[str, Cell]
    written: PersistentMap[str, Cell] = PersistentMap()

    @classmethod
    def of(cls, values: Mapping[str, Json]) -> "Snapshot":
        cells = cells_of(values)
        for key, cell in cells.items():
            if isinstance(cell, Unreduced):  # A new link, so that a whole view of it goes when the run does.
                cells[key] = Unreduced(cell, ())
        return cls(MappingProxyType(cells))


_NO_CELLS: dict[str, Cell] = {}
"""Shared by the branches that have written nothing, and never written to."""


class Workspace(Mapping[str, Any]):
    """What one branch sees: the snapshot from its fork, and the writes since. Each read decodes a fresh copy."""

    __slots__ = ("_base", "_cells", "_keys")

    def __init__(self, base: Snapshot, keys: Mapping[str, StateKey]) -> None:
        self._base = base
        self._keys = keys
        self._cells = _NO_CELLS

    def __getitem__(self, key: str) -> Any:
        cell = self._cell(key)
        if cell is None:
            raise KeyError(key)
        return decode(cell.json)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._cell(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._flatten())

    def __len__(self) -> int:
        return len(self._flatten())

    def __repr__(self) -> str:
        return repr(dict(self))

    def encoded(self) -> Cells:
        return Cells(self._flatten())

    def view(self, key: str) -> Any:
        """A key's value with no copy. Raises `KeyError`."""
        cell = self._cell(key)
        if cell is None:
            raise KeyError(key)
        return grown_view_of(cell) if self._reducer(key) in ("append", "merge") else cell.view()

    def fork(self) -> Snapshot:
        """Freeze what is here now. Later writes do not show in it."""
        if self._cells:
            self._base = Snapshot(self._base.first, self._base.written.updated(self._cells.items()))
            self._cells = _NO_CELLS
        return self._base

    def apply(self, writes: Iterable[Write]) -> None:
        """Apply writes in order, with no check for conflicts."""
        by_key: dict[str, list[Write]] = {}
        for write in writes:
            by_key.setdefault(write.key, []).append(write)
        if by_key and self._cells is _NO_CELLS:
            self._cells = {}
        for key, group in by_key.items():
            self._cells[key] = _reduce(self._reducer(key), self._cell(key), group)

    def merge(self, branches: Sequence[Sequence[Write]]) -> None:
        """Apply the writes of branches that did not see each other, in the order given, or raise `StateConflict`."""
        if len(branches) > 1:
            first: dict[str, Write] = {}
            for writes in filter(None, branches):
                for key, write in self.exclusive_writes(writes).items():
                    require_agreement(first.setdefault(key, write), write)
        self.apply([write for writes in branches for write in writes])

    def exclusive_writes(self, writes: Iterable[Write]) -> dict[str, Write]:
        """A branch's last write to each key that has no reducer. Only these can conflict with another branch's."""
        return {write.key: write for write in writes if not self._reducer(write.key)}

    def _reducer(self, key: str) -> Reducer | None:
        spec = self._keys.get(key)
        return spec.reduce if spec else None

    def _cell(self, key: str) -> Cell | None:
        return self._cells.get(key) or self._base.written.get(key) or self._base.first.get(key)

    def _flatten(self) -> dict[str, Cell]:
        return {**self._base.first, **dict(self._base.written.items()), **self._cells}


class StateView(Mapping[str, Any]):
    """A branch's state, as views in place of copies."""

    __slots__ = ("_state",)

    def __init__(self, state: Workspace) -> None:
        self._state = state

    def __getitem__(self, key: str) -> Any:
        return self._state.view(key)

    def __contains__(self, key: object) -> bool:
        return key in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is an ordinary dict, as of any other view."""
        return dict, (dict(self),)


def require_agreement(first: Write, second: Write) -> None:
    """Check two writes to one key, neither of which saw the other."""
    if first is not second and not same(first.value, second.value):
        raise StateConflict(
            f"{first.branch} and {second.branch} wrote different values to the state key {first.key!r}; "
            "give the key a reducer under `state`, or use two keys"
        )


def add_up(
    keys: Mapping[str, StateKey], totals: Mapping[str, Write], branches: Iterable[Sequence[Write]]
) -> tuple[tuple[Write, ...], tuple[Write, ...]]:
    """Shorten the writes of branches that did not see each other, and that follow those in `totals`.

    Gives the writes that must be kept one by one, and a new total for each other key that was written.
    """
    kept, new = list[Write](), dict[str, Write]()
    for writes in filter(None, branches):
        exclusive = {}
        for write in writes:
            reducer = spec.reduce if (spec := keys.get(write.key)) else None
            if reducer is None:
                exclusive[write.key] = write
            elif reducer in ("sum", "last"):
                old = new.get(write.key) or totals.get(write.key)
                value = _reduce(reducer, SharedJson(old.value) if old else None, [write]).json
                new[write.key] = Write(write.key, value, write.branch)
            else:
                kept.append(write)
        for key, write in exclusive.items():
            require_agreement(totals.get(key) or new.setdefault(key, write), write)
    return tuple(kept), tuple(new.values())


def first_state(kept: Mapping[str, Json], keys: Mapping[str, StateKey], given: Mapping[str, Json]) -> Cells:
    """A run's first state: what the session kept, then defaults for what is missing, then what the caller gave."""
    state = cells_of(kept)
    for key, spec in keys.items():
        if spec.scope == "run":
            state.pop(key, None)
        if key not in state:
            if spec.default is not msgspec.UNSET:
                state[key] = SharedJson(encode(spec.default))
            elif isinstance(spec.reduce, str) and spec.reduce in _STARTS_AS:
                state[key] = SharedJson(_STARTS_AS[spec.reduce])
    state.update(cells_of(given))
    for key, spec in keys.items():
        if key in state:
            _require(spec.reduce, base_of(state[key]), f"the state key {key!r} starts as")
    return Cells(state)


def _require(reducer: Reducer | None, value: Json, subject: str) -> None:
    """Check that a value has the type that its reducer keeps."""
    first = memoryview(value)[0]
    for name, starts, wanted in (
        ("append", b"[", "a list"),
        ("merge", b"{", "an object"),
        ("sum", b"-0123456789", "a number"),
    ):
        if reducer == name and first not in starts:
            shown = bytes(value)[:60].decode(errors="ignore")
            raise StateError(f"{subject} {shown}, but its reducer `{name}` needs {wanted}")


def _reduce(reducer: Reducer | None, cell: Cell | None, writes: Sequence[Write]) -> Cell:
    key = writes[0].key
    if reducer is None or reducer == "last":
        return SharedJson(writes[-1].value)
    if callable(reducer):
        value = decode(NULL if cell is None else cell.json)
        for write in writes:
            value = reducer(value, decode(write.value))
        return SharedJson(encode(value, f"what the reducer of {key!r} returned"))
    if reducer != "append":
        for write in writes:
            _require(reducer, write.value, f"the state key {key!r} was given")
    if cell is None:
        cell = SharedJson(_STARTS_AS[reducer])
    if reducer == "sum":
        # Not sum(): its rounding would depend on how the writes are grouped.
        total = decode(cell.json)
        for write in writes:
            total += decode(write.value)
        return SharedJson(encode(total, f"the sum of {key!r}"))
    return Unreduced(cell, tuple(write.value for write in writes))


class Change(Readable, frozen=True):
    """How one key differs between two states. A list or object that grew is logged by its growth alone."""

    key: StateKeyName
    op: Literal["set", "extend", "update", "drop"]
    value_json: Json = msgspec.field(name="value", default=NULL)
    value = decoded("value_json")


def changes_between(old: Mapping[str, Json], new: Mapping[str, Json]) -> tuple[Change, ...]:
    before, after = cells_of(old), cells_of(new)
    changes = [Change(key, "drop") for key in before if key not in after]
    for key, cell in after.items():
        earlier = before.get(key)
        added = earlier and added_since(cell, earlier)
        if added:
            changes.append(
                Change(key, "extend", array(added)) if is_list(cell) else Change(key, "update", merged(added))
            )
        elif added is None and (value := cell.json) != (had := earlier.json if earlier else None):
            changes.append(_change(key, had, value))
    return tuple(changes)


def changed(state: Mapping[str, Json], changes: Iterable[Change]) -> Cells:
    cells = cells_of(state)
    for change in changes:
        match change.op:
            case "set":
                cells[change.key] = SharedJson(change.value_json)
            case "extend":
                cells[change.key] = extended(cells[change.key], split_array(change.value_json))
            case "update":
                cells[change.key] = extended(cells[change.key], [change.value_json])
            case "drop":
                del cells[change.key]
    return Cells(cells)


def _change(key: str, old: Json | None, new: Json) -> Change:
    before, after = b"" if old is None else bytes(old), bytes(new)
    if before.startswith(b"[") and after.startswith(before[:-1] + b","):
        return Change(key, "extend", Json(b"[" + after[len(before) :]))
    if before.startswith(b'{"') and after.startswith(b"{"):
        had, has = split_object(before), split_object(after)
        if list(has)[: len(had)] == list(had):
            return Change(key, "update", record({name: value for name, value in has.items() if had.get(name) != value}))
    return Change(key, "set", new)
