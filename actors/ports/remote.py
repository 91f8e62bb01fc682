"""The Remote protocol: an agent that runs in another system."""

from typing import Any, Literal, Protocol, Self, TypeAlias

import msgspec

from ...topology.errors import TellaskError
from ...topology.values import Json
from ..message import Frozen

State: TypeAlias = Literal["working", "asking", "blocked", "completed", "failed"]
"""A `blocked` task has not ended, but needs something that the agent cannot give."""


class RemoteError(TellaskError):
    """A remote agent could not be used, or its task did not succeed."""


class RemoteStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """The status of a remote task. It is the result of a step, so its fields are part of the log's format."""

    state: State
    task: str = ""
    """Empty if the agent answered without making a task."""
    context: str = ""
    content: Any = None
    """The output, the question, or the reason why the task cannot go on."""
    asked: tuple[str, str] | None = None
    """The time and id of the last question. A status that still shows that question is stale."""

    @classmethod
    def decode(cls, data: Json) -> Self:
        return msgspec.json.decode(data, type=cls)


class Remote(Protocol):
    """Used only on the system's loop. A request that fails raises `RemoteError`, with no secret in its message."""

    id: int
    """Names this client in `CancelTask`."""

    async def send(self, key: str, content: Json, question: RemoteStatus | None) -> RemoteStatus:
        """Begin a task, or answer its question. This does not wait for the work. A repeat has the same `key`."""

    async def follow(self, status: RemoteStatus) -> RemoteStatus:
        """Wait until the task is no longer working. This changes nothing, so it may be dropped or repeated."""


class CancelTask(Frozen, frozen=True):
    """To the actor that owns the clients: ask a remote agent to cancel a task. There is no answer."""

    remote: int
    task: str
