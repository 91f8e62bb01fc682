"""The base of everything that passes between actors."""

from msgspec import Struct


class Frozen(Struct, frozen=True):
    """Immutable all the way down: fields hold scalars, tuples, encoded JSON, addresses and other such structs."""
