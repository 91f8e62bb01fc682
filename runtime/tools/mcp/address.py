"""A server's spec with its environment variables filled in, and the means to keep their values out of messages."""

import os
import re
from typing import Self, TypeAlias

from ....actors.errors import Refused
from ....actors.message import Frozen
from ....topology.specs import McpServer

Pairs: TypeAlias = tuple[tuple[str, str], ...]

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_SHORTEST_SECRET = 6
"""Hiding shorter values, such as `1` or `debug`, would only garble a message."""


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
        secrets: dict[str, str] = {}

        def look_up(match: re.Match[str]) -> str:
            if not (value := os.environ.get(match[1], "")):
                raise Refused(f"the MCP server {name!r} needs the environment variable {match[1]}, which is not set")
            secrets[value.strip()] = match[0]
            return value

        url = _VARIABLE.sub(look_up, spec.url or "")
        env = {key: _VARIABLE.sub(look_up, value) for key, value in (spec.env or {}).items()}
        headers = {key: _VARIABLE.sub(look_up, value).strip() for key, value in (spec.headers or {}).items()}
        for key, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise Refused(f"the header {key!r} of the MCP server {name!r} holds a character that HTTP forbids")
        # A header's secret follows its scheme, and a server that quotes it leaves the scheme out.
        for value in (*env.values(), *(value.rpartition(" ")[2] for value in headers.values())):
            secrets.setdefault(value, "***")
        hidden = sorted(
            (pair for pair in secrets.items() if len(pair[0]) >= _SHORTEST_SECRET), key=lambda p: -len(p[0])
        )
        return cls(spec, url, tuple(env.items()), tuple(headers.items()), tuple(hidden))

    def redact(self, text: str) -> str:
        for secret, stand_in in self.secrets:
            text = text.replace(secret, stand_in)
        return text

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("spec", self.spec)]

    def __repr__(self) -> str:
        return f"Address({self.spec!r})"
