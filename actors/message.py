"""The base of everything that passes between actors."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from ..topology.values import decode
from ..topology.wording import keyword_repr

Foreign: TypeAlias = Annotated[Any, "a user's own object, which cannot be made immutable"]

NAME = "a name that the runtime or the program's code has made"
Name: TypeAlias = Annotated[str, NAME]
"""Secrets are masked in every text of a message or an event, but for a `Name` and an `Identifier`."""


class Identifier(NamedTuple):
    """Annotates a name that may come from users' data. One that holds a secret is refused."""

    what: str
    may_hold_mask: bool = False
    """Whether the runtime itself puts masks in it, where that can do no harm."""


EntityKey: TypeAlias = Annotated[str, Identifier("an entity's key")]
MessageName: TypeAlias = Annotated[str, Identifier("a message's name")]
PatchName: TypeAlias = Annotated[str, Identifier("the name of ctx.patched")]
RequestId: TypeAlias = Annotated[str, Identifier("a request id")]
StateKeyName: TypeAlias = Annotated[str, Identifier("a state key")]
Tenant: TypeAlias = Annotated[str, Identifier("a tenant")]
ToolName: TypeAlias = Annotated[str, Identifier("a tool's name", may_hold_mask=True)]

if TYPE_CHECKING:  # `typing` takes a default only from Python 3.13. With it, a strict checker accepts a bare `Context`.
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", covariant=True, default=Any)
else:
    Deps = TypeVar("Deps", covariant=True)


class Frozen(Struct, frozen=True):
    """Deeply immutable: its fields hold scalars, tuples, encoded JSON, actor refs and other such structs."""


class Readable(Frozen, frozen=True):
    """A value that users see. Its repr shows each `NAME_json` field decoded, as the property `NAME`."""

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        for field in self.__struct_fields__:
            name = field.removesuffix("_json")
            yield name, getattr(self, name)

    def __repr__(self) -> str:
        return keyword_repr(self, self.__rich_repr__())


def decoded(field: str) -> Any:
    """A property that decodes a JSON field each time, so that each reader gets a copy of its own."""
    return property(lambda self: decode(getattr(self, field)))
