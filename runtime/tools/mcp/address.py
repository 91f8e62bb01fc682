"""A server's spec with its environment variables filled in, and the means to keep their values out of messages."""

from typing import Self, TypeAlias

from ....actors.message import Frozen
from ....topology.specs import McpServer
from ...variables import Variables

Pairs: TypeAlias = tuple[tuple[str, str], ...]


class Address(Frozen, frozen=True):
    """Equal addresses share a connection."""

    spec: McpServer
    url: str
    env: Pairs
    headers: Pairs
    secrets: Pairs
    """Each value that must not be shown, longest first, with what stands in for it."""

    @classmethod
    def of(cls, name: str, spec: McpServer) -> Self:
        variables = Variables(f"the MCP server {name!r}")
        url = variables.fill(spec.url or "")
        env = {key: variables.fill(value) for key, value in (spec.env or {}).items()}
        headers = variables.headers(spec.headers)
        for value in env.values():
            variables.hide(value)
        return cls(spec, url, tuple(env.items()), tuple(headers.items()), variables.secrets())

    def redact(self, text: str) -> str:
        for secret, stand_in in self.secrets:
            text = text.replace(secret, stand_in)
        return text

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("spec", self.spec)]

    def __repr__(self) -> str:
        return f"Address({self.spec!r})"
