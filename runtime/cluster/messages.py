"""What passes between the driver, which has the session, and a worker. It is sent in order, in pickled batches.

An assignment is one attempt to run a placed activation on one worker. Its two ends are a `RemoteAgentProxy` on the
driver and a `WorkerEndpoint` on the worker. After a worker dies, the same activation gets a new assignment.
"""

from typing import TypeAlias

from ...actors.agents.activation import Activation
from ...actors.agents.chat_options import ChatOptions
from ...actors.log.conversation import Exchange
from ...actors.log.failure import Failure
from ...actors.log.folds.branch import Outcome
from ...actors.log.mail import EntityMessage
from ...actors.log.raised import Raised
from ...actors.message import Frozen
from ...actors.ports.model import Request
from ...topology.values import Json

CacheEntry: TypeAlias = tuple[int, bytes | Json | tuple[tuple[str, Json], ...] | tuple[Exchange, ...] | None]
"""An index in the worker's cache, and the value to put there, or None if the worker has the value already."""


class Packet(Frozen, frozen=True):
    """A message for the other end of an assignment. One that is asked has a `request` id, as does its answer."""

    assignment: str
    message: Frozen
    request: int | str | None = None


# To a worker. An endpoint also gets `Stop`.


class StartActivation(Frozen, frozen=True):
    assignment: str
    session: str
    run: str
    number: int
    me: Activation
    message: EntityMessage | None
    cached: tuple[CacheEntry, ...] = ()
    """What many activations share: the bundle, the task, and the `state` and `exchanges` that are taken out of `me`."""
    reuses: bool = False
    chat: ChatOptions | None = None


class Response(Frozen, frozen=True):
    """An ask gets one. A model call gets one for each streamed item, and a last with its `Reply` or `ModelFailure`."""

    value: Frozen | tuple[Frozen, ...] | str | float | None
    error: tuple[Raised, Failure] | None = None


class ModelFailure(Frozen, frozen=True):
    """A model's exception as data. `retry_hints` are the attributes of a `ModelError`, if it is one."""

    failure: Failure
    retry_hints: tuple[tuple[str, bool | float | None], ...] = ()


# To the driver. A proxy also gets the messages for the session, the limiter and the answers to reuse, and `Idle` and
# `AcquireSlot`. A ref cannot leave the worker, so the endpoint replaces a `holder` with a name and a `child` with None.


class Finished(Frozen, frozen=True):
    outcome: Outcome | None


class StartFailed(Frozen, frozen=True):
    """The activation cannot start, and another worker would do no better."""

    reason: Failure


class CallModel(Frozen, frozen=True):
    """Send a request to the agent's model at `position` in its chain of fallbacks. `call` is its request id."""

    call: str
    agent: str
    position: int
    request: Request


class EndModelCall(Frozen, frozen=True):
    """The agent reads no more of this call's output. The call is cancelled if it is still running."""

    call: str
