"""The base of everything that passes between actors."""

from typing import Annotated, Any, TypeAlias

from msgspec import Struct

Foreign: TypeAlias = Annotated[Any, "the user's own object: handed back to their code, never read, copied or stored"]


class Frozen(Struct, frozen=True):
    """Immutable all the way down: fields hold scalars, tuples, encoded JSON, addresses and other such structs."""
