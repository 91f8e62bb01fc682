"""What agents are given when they start, and what they give back."""

import contextvars
from collections.abc import Awaitable, Callable, Iterable
from types import MappingProxyType
from typing import Any, TypeAlias

from msgspec import field

from ...topology.specs import Price
from ...topology.topology import Topology
from ...topology.values import NULL, Json
from ..kernel.actor import Ref
from ..kernel.dispatcher import Kernel
from ..log.conversation import Exchange, Truncation
from ..log.events import StepFinished, StepStarted, ToolReturned
from ..log.failure import Failure
from ..log.state import Snapshot, Write
from ..message import Foreign, Frozen
from ..ports.model import Message, Model
from ..ports.remote import Remote
from ..ports.tool import Tool, ToolSource
from ..ports.tracing import Trace, Tracer
from ..services.limiter import Quota


class BoundModel(Frozen, frozen=True):
    """A model, and the terms on which one agent uses it. `label` is its name in the log."""

    label: str
    model: Model
    quota: Quota
    price: Price
    params_json: Json
    cache: bool = False


class Binding(Frozen, frozen=True):
    """What one llm agent works with: its model and then that one's fallbacks, and its tools by name."""

    models: tuple[BoundModel, ...]
    tools: MappingProxyType[str, Tool]
    sources: tuple[ToolSource, ...] = ()


class RunConfig(Frozen, frozen=True):
    """All that a run needs and the log does not hold. It comes from the caller each time the run goes live."""

    topology: Topology
    bindings: MappingProxyType[str, Binding]
    deps: Foreign
    context: contextvars.Context
    hooks: tuple[Foreign, ...] = ()
    step_override: Callable[[StepStarted, Any], Awaitable[StepFinished]] | None = None
    """Takes the place of every step's function. It is given the call that it replaces."""
    remotes: MappingProxyType[str, Remote] = field(default_factory=lambda: MappingProxyType({}))
    """For each `a2a` agent, the way to the agent that it stands for."""
    clients: Ref | None = None
    """The actor that takes `CancelTask` for those."""
    tracer: Tracer | None = None
    spawn: "Spawn | None" = None
    """Starts each agent in place of `start_here`, so that another actor can stand in for it."""


class RunContext(Frozen, frozen=True):
    """What is the same for every agent of a live run. `number` counts the session's runs."""

    config: RunConfig
    session_id: str
    id: str
    number: int
    task: Json
    session: Ref
    limiter: Ref
    spawn: "Spawn"
    trace: Trace | None = None


class Handoff(Frozen, frozen=True):
    """A conversation that moves to another agent. `holders` are the agents that have had it in this run, in order."""

    messages: tuple[Message, ...]
    holders: tuple[str, ...]
    remembers: bool
    summarize_after_tokens: int | None
    truncations: tuple[Truncation, ...] = ()
    remembered: int = 0


class Activation(Frozen, frozen=True, gc=False):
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
    """Whether a parallel, a map or a call is around it."""
    depth: int = 0
    call: str | None = None
    after: tuple[int, ...] = ()
    handoff: Handoff | None = None


Spawn: TypeAlias = Callable[[Kernel, Ref, RunContext, Activation], Ref]
"""Starts the actor for an activation, under a parent."""


class Outcome(Frozen, frozen=True, gc=False):
    """How a branch ended. One that was stopped has no outcome."""

    output: Json = NULL
    writes: tuple[Write, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    error: Failure | None = None
    returned: ToolReturned | None = None
    """For a tool call, what the model is told."""
    no_mail: bool = False
    """For a tool call that has just ended, that no message was then waiting for any agent."""


def returned_by_id(outcomes: Iterable[Outcome | None]) -> dict[str, ToolReturned]:
    return {outcome.returned.id: outcome.returned for outcome in outcomes if outcome and outcome.returned}


class Idle(Frozen, frozen=True):
    """Child to parent: nothing in my branch can move until one of these waits is over."""

    child: Ref
    waits: tuple[str, ...]


class AcquireSlot(Frozen, frozen=True):
    """An idle child to its parent: answer when I may go on."""

    child: Ref
