"""What tools ask of a connection, and what they get back."""

from ....actors.kernel.actor import Ref
from ....actors.message import Frozen
from ....actors.ports.model import Content
from ....topology.values import Json
from .address import Address


class Request(Frozen, frozen=True):
    """Fails with a `Fault`. A sender that no longer wants the answer says so by settling the future itself."""

    address: Address


class ListTools(Request, frozen=True):
    """Answered with a tuple of `Listed`."""


class CallTool(Request, frozen=True):
    """Answered with `Returned`."""

    tool: str
    arguments_json: Json


class Listed(Frozen, frozen=True):
    """A tool, under the server's own name for it."""

    name: str
    description: str
    schema_json: Json
    needs_task: bool
    """Whether the server runs it only as a task, which the SDK cannot ask for."""


class Returned(Frozen, frozen=True):
    content: tuple[Content, ...]
    is_error: bool


class Warn(Frozen, frozen=True):
    """To the hub, which logs each text once, however many agents start."""

    text: str


class Retired(Frozen, frozen=True):
    """A connection to the hub: send me nothing more. What is on its way will come back."""

    child: Ref


class Dismiss(Frozen, frozen=True):
    """The hub to a retired connection: nothing more is on its way, so end once your requests have."""


class Close(Frozen, frozen=True):
    """End without waiting for requests. The hub answers when all its connections have ended."""


class Fault(Exception):
    """Why a request got no result, in words that follow the server's name. They hold no secret."""

    def __init__(
        self, predicate: str, *, in_doubt: bool = False, breaks: bool = False, repeatable: bool = False
    ) -> None:
        super().__init__(predicate)
        self.in_doubt = in_doubt
        """Whether the server may have acted on the request."""
        self.breaks = breaks
        """Whether later requests need a new connection."""
        self.repeatable = repeatable
        """Whether the request can safely be sent again, on that new connection."""
