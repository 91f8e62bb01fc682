"""What tools send to the hub, and what they get back. The hub passes requests on to a connection."""

from ....actors.message import Frozen
from ....topology.values import Json
from .address import Address


class Request(Frozen, frozen=True):
    """Fails with a `Fault`. The sender chooses a unique `id`."""

    id: str
    address: Address


class ListTools(Request, frozen=True):
    """Answered with a tuple of `ToolInfo`."""


class CallTool(Request, frozen=True):
    """Answered with a tuple of `Content`. Fails with a `ToolError` if the tool reports an error."""

    tool: str
    arguments_json: Json


class CancelCall(Frozen, frozen=True):
    """Cancel the `CallTool` with this id, unless it has been answered."""

    id: str


class Warn(Frozen, frozen=True):
    """The hub logs each distinct text once, however many agents send it."""

    text: str


class ToolInfo(Frozen, frozen=True):
    """A tool, under the server's own name for it."""

    name: str
    description: str
    schema_json: Json
    needs_task: bool
    """Whether the server runs it only as an MCP task, which the SDK cannot request."""


class ToolsChanged(Frozen, frozen=True):
    """From a client to its connection: the list of tools may be out of date."""


class Disconnected(Frozen, frozen=True):
    """From a client to its connection: the server has gone, or no longer knows this connection."""


class Fault(Exception):
    """Why a request got no result. The text holds no secret, and continues a sentence that names the server."""

    def __init__(self, text: str, *, in_doubt: bool = False, reconnect: bool = False, retryable: bool = False) -> None:
        super().__init__(text)
        self.in_doubt = in_doubt
        """Whether the server may have acted on the request."""
        self.reconnect = reconnect
        """Whether later requests need a new connection."""
        self.retryable = retryable
        """Whether the request can safely be sent again, on that new connection."""
