"""What agents are given when they start, and what they give back."""

import contextvars
from collections.abc import Iterable
from types import MappingProxyType

from ..topology.specs import Price
from ..topology.topology import Topology
from ..topology.values import NULL, Json
from .conversation import Exchange
from .events import ToolReturned
from .failure import Failure
from .kernel.actor import Ref
from .limiter import Quota
from .message import Foreign, Frozen
from .model import Model
from .state import Snapshot, Write
from .tool import Tool, ToolSource


class Binding(Frozen, frozen=True):
    """What one llm agent works with: its model, the terms on which it may use it, and its tools by name."""

    label: str
    model: Model
    quota: Quota
    price: Price
    params_json: Json
    tools: MappingProxyType[str, Tool]
    sources: tuple[ToolSource, ...] = ()


class Launch(Frozen, frozen=True):
    """All that a run needs and the log does not hold. It comes from the caller each time the run goes live."""

    topology: Topology
    bindings: MappingProxyType[str, Binding]
    deps: Foreign
    context: contextvars.Context


class Scene(Frozen, frozen=True):
    """What is the same for every agent of a live run. `number` counts the session's runs."""

    launch: Launch
    session: str
    run: str
    number: int
    task: Json
    log: Ref
    limiter: Ref


class Activation(Frozen, frozen=True):
    """One agent's identity, and its view of the world at its fork."""

    agent: str
    branch: str
    index: int
    input: Json
    state: Snapshot
    exchanges: tuple[Exchange, ...]
    round: int | None = None
    """The round of the nearest loop around it."""
    concurrent: bool = False
    """Whether a parallel or a map is around it."""
    depth: int = 0


class Outcome(Frozen, frozen=True):
    """How a branch ended. One that was stopped has no outcome."""

    output: Json = NULL
    writes: tuple[Write, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    error: Failure | None = None
    returned: ToolReturned | None = None
    """For a tool call, what the model is told."""


def returned_by_id(outcomes: Iterable[Outcome | None]) -> dict[str, ToolReturned]:
    return {outcome.returned.id: outcome.returned for outcome in outcomes if outcome and outcome.returned}


class Stop(Frozen, frozen=True):
    """Parent to child: end without recording an end. The session closes whatever is left open."""


class Idle(Frozen, frozen=True):
    """Child to parent: nothing in my branch can move until one of these waits is over."""

    child: Ref
    waits: tuple[str, ...]


class Rouse(Frozen, frozen=True):
    """An idle child to its parent: answer when I may go on."""

    child: Ref
