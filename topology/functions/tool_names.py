"""The names by which a model knows its tools."""

import hashlib
import re
from typing import NamedTuple, Self

HANDOFF_PREFIX = "transfer_to_"
ASK_PREFIX = "ask_"
TELL_PREFIX = "tell_"
MCP_PREFIX = "mcp:"
MAX_NAME_LENGTH = 64

NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}")
"""What providers accept as the name of a tool."""
NAME_RULE = f"1 to {MAX_NAME_LENGTH} letters, digits, _ and -"
NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class McpReference(NamedTuple):
    """`mcp:server/tool`, or `mcp:server` for all of that server's tools."""

    server: str
    tool: str | None

    @classmethod
    def parse(cls, entry: object) -> Self | None:
        """Parse an entry of an agent's `tools`. Returns None for an entry that does not start with `mcp:`."""
        if not isinstance(entry, str) or not entry.startswith(MCP_PREFIX):
            return None
        server, slash, tool = entry.removeprefix(MCP_PREFIX).partition("/")
        return cls(server, tool if slash else None)

    def __str__(self) -> str:
        return MCP_PREFIX + self.server + ("" if self.tool is None else f"/{self.tool}")


def safe_name(name: str) -> str:
    """Turn a name into one that providers accept. A name that is acceptable already is unchanged."""
    plain = NOT_IN_A_NAME.sub("_", name)
    return plain if name.isascii() and NAME.fullmatch(plain) else marked_name(name)


def marked_name(name: str) -> str:
    """A safe name that ends in a hash of `name`, so that names stay distinct after cutting or replacing characters."""
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=4).hexdigest()
    return f"{NOT_IN_A_NAME.sub('_', name)[: MAX_NAME_LENGTH - len(digest) - 1]}_{digest}"
