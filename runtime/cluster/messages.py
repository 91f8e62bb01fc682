"""What passes between the driver, which has the session, and a worker. It travels pickled, in batches, in order.

A seat is one stay of a placed activation on one worker. It has an envoy on the driver and an outpost on the worker.
"""

from ...actors.agents.activation import Activation
from ...actors.log.branch import Outcome
from ...actors.log.failure import Failure
from ...actors.message import Foreign, Frozen
from ...actors.ports.model import Reasoning, Request, Usage


class Letter(Frozen, frozen=True):
    """A message for the other end of a seat. `call` numbers one that wants an answer, and all that concerns it."""

    seat: str
    message: Frozen
    call: int | None = None


# To a worker. An outpost also gets `Stop`.


class Keep(Frozen, frozen=True):
    """Put a value that many activations share in a slot, in place of what is there."""

    slot: int
    value: Foreign


class Open(Frozen, frozen=True):
    """Start an activation. `parcel`, `task`, `state` and `exchanges` are slots, and `me` lacks the last two."""

    seat: str
    session: str
    run: str
    number: int
    me: Activation
    parcel: int
    task: int
    state: int
    exchanges: int


class Answer(Frozen, frozen=True):
    value: Foreign
    error: Foreign = None


class Streamed(Frozen, frozen=True):
    progress: str | Reasoning | Usage


class ModelFault(Frozen, frozen=True):
    """A model's exception as data, since it may not pickle."""

    failure: Failure
    attributes: tuple[tuple[str, bool | float | None], ...] = ()
    """If it is a `ModelError`, those that say what to do about it."""


# To the driver. A proxy also gets `ReplyStarted`, `RequestFailed`, `ReleasePermit` and a session's messages.


class Idled(Frozen, frozen=True):
    waits: tuple[str, ...]


class Roused(Frozen, frozen=True):
    pass


class Finished(Frozen, frozen=True):
    outcome: Outcome | None


class Stranded(Frozen, frozen=True):
    """The activation cannot start, and another worker would do no better."""

    reason: Failure


class Respond(Frozen, frozen=True):
    """Ask an agent's model. Answered with a `Reply` or a `ModelFault`, after any `Streamed`."""

    agent: str
    position: int
    request: Request


class Abandon(Frozen, frozen=True):
    """Cancel the `Respond` that had this number."""

    call: int
