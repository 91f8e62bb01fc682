"""What a caller learns about a run."""

from collections.abc import Iterator
from typing import Any, Literal

from ...topology.values import EMPTY_OBJECT, NULL, Json, decode
from ..message import Frozen, Readable, decoded
from ..ports.model import Usage
from ..ports.store import Status
from .events import MessageSent
from .failure import Failure


class Ack(Frozen, frozen=True, gc=False):
    """The event with this seq is committed."""

    seq: int


class Wait(Readable, frozen=True):
    """A branch waits for a message, an approval, a time, an entity's answer or a client's tool, up to `until`."""

    id: str
    kind: Literal["message", "approval", "time", "answer", "tool"]
    branch: str
    agent: str
    tool: str | None = None
    args_json: Json = NULL
    args = decoded("args_json")
    until: float | None = None
    entity: str | None = None
    key: str | None = None

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        rare = self.__struct_fields__[-3:]
        yield from (pair for pair in Readable.__rich_repr__(self) if pair[1] is not None or pair[0] not in rare)


class Result(Readable, frozen=True, kw_only=True):
    """A run as it stands at the event `seq`. Each property gives a copy of its own."""

    session: str
    run: str | None
    status: Status
    seq: int = 0
    first_seq: int = 0
    """That of the run's `run_started`."""
    error: Failure | None = None
    """Why the run failed, or why it stopped if nobody asked it to: a spent limit, or a failing store."""
    usage: Usage = Usage()
    reused: int = 0
    """How many model requests were answered from another session's log. They add nothing to `usage`."""
    output_json: Json = NULL
    output = decoded("output_json")
    state_json: Json = EMPTY_OBJECT
    waits: tuple[Wait, ...] = ()
    unread_messages: tuple[MessageSent, ...] = ()

    def __rich_repr__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        yield "session", self.session
        yield "status", self.status
        yield ("error", str(self.error)) if self.error else ("output", self.output)

    @property
    def state(self) -> dict[str, Any]:
        """The root's state if the run completed, and otherwise the state that the run began with."""
        return dict(decode(self.state_json))

    @property
    def waiting(self) -> list[Wait]:
        return list(self.waits)

    @property
    def unread(self) -> list[MessageSent]:
        """The messages that no agent has taken, oldest first."""
        return list(self.unread_messages)
