"""The base of everything that passes between actors."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

from msgspec import Struct

from ..topology.wording import keyword_repr

Foreign: TypeAlias = Annotated[Any, "the user's own object: handed back to their code, never read, copied or stored"]


class Frozen(Struct, frozen=True):
    """Immutable all the way down: fields hold scalars, tuples, encoded JSON, addresses and other such structs."""


class Readable(Frozen, frozen=True):
    """One that reaches users and holds encoded JSON. Its repr shows each `NAME_json` as the property `NAME`."""

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        for field in self.__struct_fields__:
            name = field.removesuffix("_json")
            yield name, getattr(self, name)

    def __repr__(self) -> str:
        return keyword_repr(self, self.__rich_repr__())
