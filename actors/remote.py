"""The Remote protocol: an agent that runs in another system."""

from typing import Any, Literal, Protocol, Self, TypeAlias

import msgspec

from ..topology.errors import TellaskError
from ..topology.values import Json

State: TypeAlias = Literal["working", "asking", "blocked", "completed", "failed"]
"""A `blocked` task has not ended, but needs something that the agent cannot give."""


class RemoteError(TellaskError):
    """A remote agent could not be used, or its task did not succeed."""


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a remote task stands. It is the result of a step, so its fields are part of the log's format."""

    state: State
    task: str = ""
    """Empty if the agent answered without making a task."""
    context: str = ""
    content: Any = None
    """The output, the question, or the reason why the task cannot go on."""
    asked: tuple[str, str] | None = None
    """The time and id of the last question, by which to know a status that has not caught up with the answer."""

    @classmethod
    def decode(cls, data: Json) -> Self:
        return msgspec.json.decode(data, type=cls)


class Remote(Protocol):
    """Used only on the system's loop. A request that fails raises `RemoteError`, with no secret in its message."""

    async def send(self, key: str, content: Json, question: Progress | None) -> Progress:
        """Begin a task, or answer its question. This does not wait for the work. A repeat has the same `key`."""

    async def follow(self, progress: Progress) -> Progress:
        """Wait until the task is no longer working. This changes nothing, so it may be dropped or repeated."""

    def cancel(self, task: str) -> None:
        """Ask in the background for a task to be cancelled. Nobody hears how that went."""
