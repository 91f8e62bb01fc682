"""How to reach a server, with environment variables filled in, and how to keep their values out of error messages."""

from collections.abc import Iterator
from typing import Self, TypeAlias

from ....actors.message import Readable
from ....topology.specs import McpServer
from ...variables import Variables

Pairs: TypeAlias = tuple[tuple[str, str], ...]


class Address(Readable, frozen=True):
    """Equal addresses share a connection."""

    spec_hash: int
    """Keeps apart servers whose specs differ only in other options."""
    command: tuple[str, ...]
    cwd: str | None
    connect_timeout: float
    url: str
    env: Pairs
    headers: Pairs
    secrets: Pairs
    """Each value that must not be shown, longest first, with its placeholder."""

    @classmethod
    def of(cls, name: str, spec: McpServer) -> Self:
        variables = Variables(f"the MCP server {name!r}")
        url = variables.fill(spec.url or "")
        env = tuple((key, variables.fill(value)) for key, value in (spec.env or {}).items())
        headers = tuple(variables.headers(spec.headers).items())
        for _, value in env:
            variables.hide(value)
        command = tuple(spec.command or ())
        return cls(hash(spec), command, spec.cwd, spec.connect_timeout, url, env, headers, variables.secrets())

    def redact(self, text: str) -> str:
        for secret, placeholder in self.secrets:
            text = text.replace(secret, placeholder)
        return text

    def __rich_repr__(self) -> Iterator[tuple[str, object]]:  # type: ignore[override]
        yield "command", self.command  # The URL, the environment and the headers may hold secrets.
