"""What a source and a sink are given, and what a source may yield."""

import hashlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from .....topology.values import Json, decode
from ....log.state import Workspace
from ....message import Deps
from ...activation import RunContext
from ...base_context import BaseContext


class Item(Struct, frozen=True):
    """A source may yield this in place of a bare value.

    Args:
        value: The item's input.
        cursor: Any JSON but null. A source that is resumed gets it as `ctx.cursor`, and goes on after this item.
        total: How many items the source expects to have in all, for the display of progress.
        error: Why the item could not be read. It then fails without running.
    """

    value: object
    cursor: object = None
    total: int | None = None
    error: str | None = None


class _StreamContext(BaseContext[Deps]):
    """It has no effects, since neither a source nor a sink is replayed."""

    __slots__ = ("_state",)

    def __init__(self, run: RunContext, path: str, state: Workspace) -> None:
        self._run, self._path, self._state = run, path, state

    @property
    def state(self) -> Mapping[str, Any]:
        """The state as the map began."""
        return MappingProxyType(self._state)


class SourceContext(_StreamContext[Deps]):
    __slots__ = ("_cursor", "_is_cursor_read")

    def __init__(self, run: RunContext, path: str, state: Workspace, cursor: Json) -> None:
        super().__init__(run, path, state)
        self._cursor, self._is_cursor_read = cursor, False

    @property
    def cursor(self) -> Any:
        """The last cursor that the log has from this source, or None at the start."""
        self._is_cursor_read = True
        return decode(self._cursor)


class SinkContext(_StreamContext[Deps]):
    __slots__ = ("_key", "cursor", "index", "more", "retried")

    def __init__(
        self, run: RunContext, path: str, state: Workspace, key: str, index: int, retried: bool, cursor: Any, more: bool
    ) -> None:
        super().__init__(run, path, state)
        self._key = key
        self.index = index
        """The item's place in its source, from 0."""
        self.retried = retried
        """Whether this result replaces an earlier failure of the same item."""
        self.cursor = cursor
        """What the sink returned for the result before this one, or None."""
        self.more = more
        """Whether another call follows at once. Nothing counts as delivered until a call without it has returned."""

    @property
    def idempotency_key(self) -> str:
        """The same each time that this result is delivered."""
        return hashlib.blake2b(f"{self.session}\0{self.run}\0{self._key}".encode(), digest_size=16).hexdigest()
