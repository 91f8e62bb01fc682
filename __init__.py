"""tellask runs systems of LLM agents as actors. The names here, and those of `tellask.testing`, are its public API."""

from .actors.agents.context import Context
from .actors.errors import (
    Cancelled,
    ContextError,
    ModelError,
    Refused,
    SessionBusy,
    StateConflict,
    StateError,
    StepError,
    StoreError,
    SystemClosed,
    UnknownSession,
)
from .actors.events import Event
from .actors.failure import Failure
from .actors.kernel.core import Scheduler
from .actors.kernel.future import Future
from .actors.model import Image, Message, Model, Opaque, Reply, Request, Text, ToolCall, ToolResult, Usage
from .actors.result import Ack, Result, Wait
from .actors.store import Batch, Lease, SessionInfo, Store
from .runtime.default import default_system
from .runtime.run import Run
from .runtime.stores import open_store
from .runtime.subscription import Subscription
from .runtime.system import System
from .topology.errors import NotJSON, TellaskError, TopologyError
from .topology.loading import load
from .topology.signatures import tool
from .topology.specs import (
    LLM,
    Function,
    Limits,
    Loop,
    Map,
    Memory,
    ModelSpec,
    Parallel,
    Price,
    Retry,
    Route,
    Router,
    Sequence,
    StateKey,
)
from .topology.topology import Topology

__all__ = [
    "LLM",
    "Ack",
    "Batch",
    "Cancelled",
    "Context",
    "ContextError",
    "Event",
    "Failure",
    "Function",
    "Future",
    "Image",
    "Lease",
    "Limits",
    "Loop",
    "Map",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "ModelSpec",
    "NotJSON",
    "Opaque",
    "Parallel",
    "Price",
    "Refused",
    "Reply",
    "Request",
    "Result",
    "Retry",
    "Route",
    "Router",
    "Run",
    "Scheduler",
    "Sequence",
    "SessionBusy",
    "SessionInfo",
    "StateConflict",
    "StateError",
    "StateKey",
    "StepError",
    "Store",
    "StoreError",
    "Subscription",
    "System",
    "SystemClosed",
    "TellaskError",
    "Text",
    "ToolCall",
    "ToolResult",
    "Topology",
    "TopologyError",
    "UnknownSession",
    "Usage",
    "Wait",
    "default_system",
    "load",
    "open_store",
    "tool",
]
