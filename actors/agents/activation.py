"""What an agent is handed when it starts.

An `Activation` is a value. A `RunConfig` is not: it holds the user's `deps`, functions, models and context variables.
"""

import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct, field

from ...topology.specs import Price
from ...topology.topology import Topology
from ...topology.values import Json
from ...topology.views import SharedJson
from ..kernel.actor import Ref
from ..kernel.dispatcher import Kernel
from ..log.conversation import Exchanges, Truncation
from ..log.events import StepFinished, StepStarted
from ..log.mail import EntityMessage
from ..log.state import Snapshot
from ..message import Foreign, Frozen
from ..ports.model import Message, Model
from ..ports.remote import Remote
from ..ports.tool import Tool, ToolSource
from ..ports.tracing import Trace, Tracer
from ..secrets.secrets import NO_SECRETS, Secrets
from ..services.limiter import Quota
from .chat_options import ChatOptions


class BoundModel(Struct, frozen=True):
    """A model, with the limits, price and params that one agent uses. `label` is its name in the log."""

    label: str
    model: Model
    quota: Quota
    price: Price
    params_json: Json
    cache: bool = False
    identity: bytes | None = None
    """A digest of which model this is, with its params. Without one, its answers cannot be reused."""


class Binding(Struct, frozen=True):
    """One llm agent's model followed by its fallbacks, and its tools by name."""

    models: tuple[BoundModel, ...]
    tools: MappingProxyType[str, Tool]
    sources: tuple[ToolSource, ...] = ()


class ReuseSource(NamedTuple):
    """The session whose answers a run reuses, and the seq at which that run begins in its own log."""

    session: str
    store: Ref
    first_seq: int


class RunConfig(Struct, frozen=True):
    """What a run needs beyond its log. The caller gives it again each time that the run goes live."""

    topology: Topology
    bindings: MappingProxyType[str, Binding]
    deps: Foreign
    context: contextvars.Context
    hooks: tuple[Foreign, ...] = ()
    step_override: Callable[[StepStarted, Any], Awaitable[StepFinished]] | None = None
    """For simulations: runs in place of every step, and is given the call that it replaces."""
    source_override: Callable[..., AsyncIterator[object]] | None = None
    sink_override: Callable[..., Awaitable[object]] | None = None
    """For simulations: these run in place of every map's `source` and `sink`."""
    remotes: MappingProxyType[str, Remote] = field(default_factory=lambda: MappingProxyType({}))
    """The client of each remote agent, by the agent's name."""
    clients: Ref | None = None
    """The actor that takes `CancelTask` for `remotes`."""
    tracer: Tracer | None = None
    spawn: "Spawn | None" = None
    """Starts each agent in place of `start_here`, so that a proxy can replace it."""
    cache_seconds: float = 0
    """How long the run's actors are kept once it waits."""
    hosted: bool = False
    """Whether this system has been told to `host` the topology."""
    tenant_of: Callable[[str], str | None] | None = None
    """Gives the tenant of a session whose run logs none."""
    cache_from: int = 100
    """A run with fewer events than this is not kept. It is quick to replay, and its code lets go of what it holds."""
    start_reusing: "Callable[[ReuseSource, Kernel, Ref, RunContext, Activation], Ref] | None" = None
    """Starts the root of a run that reuses, with the `answers` of that source."""
    secrets: Secrets = NO_SECRETS


class RunContext(Struct, frozen=True):
    """What is the same for every agent of a live run. `number` counts the session's runs."""

    config: RunConfig
    session_id: str
    id: str
    number: int
    task: SharedJson
    session: Ref
    limiter: Ref
    spawn: "Spawn"
    trace: Trace | None = None
    message: EntityMessage | None = None
    chat: ChatOptions | None = None
    answers: Ref | None = None
    """In a run that reuses, the actor that takes the messages of `ports.reuse`."""
    takes_unlogged: bool = False
    """Whether `session` takes an `Unlogged` outcome from its own child."""


class Handoff(Frozen, frozen=True):
    """A conversation that moves to another agent. `holders` are the agents that have had it in this run, in order."""

    messages: tuple[Message, ...]
    holders: tuple[str, ...]
    remembers: bool
    summarize_after_tokens: int | None
    truncations: tuple[Truncation, ...] = ()
    remembered: int = 0


class Activation(Frozen, frozen=True, gc=False):
    """One execution of an agent in a run: its place in the tree, and the state and conversations that it sees."""

    agent: str
    branch: str
    index: int
    input: Json
    state: Snapshot
    exchanges: Exchanges
    round: int | None = None
    """The round of the nearest loop around it."""
    concurrent: bool = False
    """Whether a parallel, a map or a call is around it."""
    depth: int = 0
    call: str | None = None
    after: tuple[int, ...] = ()
    handoff: Handoff | None = None
    lineage: str = ""


Spawn: TypeAlias = Callable[[Kernel, Ref, RunContext, Activation], Ref]
"""Starts the actor for an activation, under a parent."""


class Deadline(Frozen, frozen=True):
    """When an idle branch's `timeout` ends."""

    branch: str
    time: float


MARKERS = HAS_OWN_TIMER, HOLDS_THREAD, IN_TOOL = "\0timer", "\0thread", "\0tool"
IdleWaits: TypeAlias = tuple[str | Deadline, ...]
"""The ids of waits, and what else the session must know of idle branches. A running tool cannot be replayed."""


class Idle(Frozen, frozen=True):
    """From a child to its parent: it can do nothing until one of these waits ends, so it gives up its slot."""

    child: Ref
    waits: IdleWaits


class AcquireSlot(Frozen, frozen=True):
    """From an idle child to its parent. Answered when `max_concurrency` lets the child work again."""

    child: Ref
