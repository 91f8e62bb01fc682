"""A run's state: snapshots that fork in O(1), writes that merge at a join, and the changes that a run logs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

import msgspec

from ...topology.specs import Reducer, StateKey
from ...topology.values import EMPTY_OBJECT, NULL, Json, array, decode, encode, record, same
from ..errors import StateConflict, StateError
from ..message import Frozen, Readable, decoded

MAX_LAYERS = 16
"""A snapshot this deep is flattened, which bounds the cost of a look-up."""

_EMPTY_LIST = Json(b"[]")
_STARTS_AS: Mapping[object, Json] = {"append": _EMPTY_LIST, "sum": Json(b"0"), "merge": EMPTY_OBJECT}
split_array = msgspec.json.Decoder(list[Json]).decode
_split_object = msgspec.json.Decoder(dict[str, Json]).decode


class Write(Frozen, frozen=True):
    """One `ctx.set`. Under a reducer, `value` is a contribution."""

    key: str
    value: Json
    branch: str


class Unreduced(Frozen, frozen=True):
    """A list or object plus contributions that are added only when it is read, so that a write copies nothing."""

    earlier: "Unreduced | Json"
    added: tuple[Json, ...]


class Snapshot(Frozen, frozen=True):
    """The state at a fork: some keys of its own, over an earlier snapshot."""

    cells: MappingProxyType[str, Unreduced | Json]
    under: "Snapshot | None" = None
    layers: int = 1

    @classmethod
    def of(cls, values: Mapping[str, Unreduced | Json]) -> "Snapshot":
        return cls(MappingProxyType(dict(values)))


_NO_CELLS: dict[str, Unreduced | Json] = {}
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
        return decode(_reduced(cell))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._cell(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._flatten())

    def __len__(self) -> int:
        return len(self._flatten())

    def __repr__(self) -> str:
        return repr(dict(self))

    def encoded(self) -> dict[str, Json]:
        return {key: _reduced(cell) for key, cell in self._flatten().items()}

    def fork(self) -> Snapshot:
        """Freeze what is here now. Later writes go to a new layer."""
        if self._cells:
            if self._base.layers < MAX_LAYERS:
                self._base = Snapshot(MappingProxyType(self._cells), self._base, self._base.layers + 1)
            else:
                self._base = Snapshot.of(self._flatten())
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

    def _cell(self, key: str) -> Unreduced | Json | None:
        cell = self._cells.get(key)
        layer: Snapshot | None = self._base
        while cell is None and layer is not None:
            cell, layer = layer.cells.get(key), layer.under
        return cell

    def _flatten(self) -> dict[str, Unreduced | Json]:
        layers: list[Mapping[str, Unreduced | Json]] = [self._cells]
        layer: Snapshot | None = self._base
        while layer is not None:
            layers.append(layer.cells)
            layer = layer.under
        return {key: cell for cells in reversed(layers) for key, cell in cells.items()}


def require_agreement(first: Write, second: Write) -> None:
    """Check two writes to one key, neither of which saw the other."""
    if first is not second and not same(first.value, second.value):
        raise StateConflict(
            f"{first.branch} and {second.branch} wrote different values to the state key {first.key!r}; "
            "give the key a reducer under `state`, or use two keys"
        )


def first_state(kept: Mapping[str, Json], keys: Mapping[str, StateKey], given: Mapping[str, Json]) -> dict[str, Json]:
    """A run's first state: what the session kept, then defaults for what is missing, then what the caller gave."""
    state = dict(kept)
    for key, spec in keys.items():
        if spec.scope == "run":
            state.pop(key, None)
        if key not in state:
            if spec.default is not msgspec.UNSET:
                state[key] = encode(spec.default)
            elif isinstance(spec.reduce, str) and spec.reduce in _STARTS_AS:
                state[key] = _STARTS_AS[spec.reduce]
    state.update(given)
    for key, spec in keys.items():
        if key in state:
            _require(spec.reduce, state[key], f"the state key {key!r} starts as")
    return state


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


def _reduce(reducer: Reducer | None, cell: Unreduced | Json | None, writes: Sequence[Write]) -> Unreduced | Json:
    key = writes[0].key
    if reducer is None or reducer == "last":
        return writes[-1].value
    if callable(reducer):
        value = decode(NULL if cell is None else _reduced(cell))
        for write in writes:
            value = reducer(value, decode(write.value))
        return encode(value, f"what the reducer of {key!r} returned")
    if reducer != "append":
        for write in writes:
            _require(reducer, write.value, f"the state key {key!r} was given")
    if cell is None:
        cell = _STARTS_AS[reducer]
    if reducer == "sum":
        # Not sum(): its rounding would depend on how the writes are grouped.
        total = decode(_reduced(cell))
        for write in writes:
            total += decode(write.value)
        return encode(total, f"the sum of {key!r}")
    return Unreduced(cell, tuple(write.value for write in writes))


def _reduced(cell: Unreduced | Json) -> Json:
    groups: list[tuple[Json, ...]] = []
    while isinstance(cell, Unreduced):
        groups.append(cell.added)
        cell = cell.earlier
    if not groups:
        return cell
    added = [value for group in reversed(groups) for value in group]
    return _extend(cell, array(added)) if bytes(cell).startswith(b"[") else _update(cell, added)


def _extend(items: Json, more: Json) -> Json:
    return more if items == _EMPTY_LIST else Json(b"%b,%b" % (bytes(items)[:-1], bytes(more)[1:]))


def _update(members: Json, updates: Iterable[Json]) -> Json:
    merged = _split_object(members)
    for update in updates:
        merged.update(_split_object(update))
    return record(merged)


class Change(Readable, frozen=True):
    """How one key differs between two states. A list or object that grew is logged by its growth alone."""

    key: str
    op: Literal["set", "extend", "update", "drop"]
    value_json: Json = msgspec.field(name="value", default=NULL)
    value = decoded("value_json")


def changes_between(old: Mapping[str, Json], new: Mapping[str, Json]) -> tuple[Change, ...]:
    dropped = (Change(key, "drop") for key in old if key not in new)
    return (*dropped, *(_change(key, old.get(key), value) for key, value in new.items() if old.get(key) != value))


def changed(state: Mapping[str, Json], changes: Iterable[Change]) -> dict[str, Json]:
    result = dict(state)
    for change in changes:
        match change.op:
            case "set":
                result[change.key] = change.value_json
            case "extend":
                result[change.key] = _extend(result[change.key], change.value_json)
            case "update":
                result[change.key] = _update(result[change.key], [change.value_json])
            case "drop":
                del result[change.key]
    return result


def _change(key: str, old: Json | None, new: Json) -> Change:
    before, after = b"" if old is None else bytes(old), bytes(new)
    if before.startswith(b"[") and after.startswith(before[:-1] + b","):
        return Change(key, "extend", Json(b"[" + after[len(before) :]))
    if before.startswith(b'{"') and after.startswith(b"{"):
        had, has = _split_object(before), _split_object(after)
        if list(has)[: len(had)] == list(had):
            return Change(key, "update", record({name: value for name, value in has.items() if had.get(name) != value}))
    return Change(key, "set", new)
