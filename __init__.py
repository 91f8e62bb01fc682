"""tellask runs systems of LLM agents as actors. Its public API is the names here, in `events` and in `testing`."""

import typing as _typing

from . import events
from .actors.agents.flow.streaming.contexts import Item, SinkContext, SourceContext
from .actors.agents.function.context import Context
from .actors.agents.function.futures import EffectFuture
from .actors.agents.hooks import Site
from .actors.errors import (
    Blocked,
    CallError,
    Cancelled,
    ContextError,
    Deadlock,
    MailboxFull,
    ModelError,
    OutcomeUnknown,
    Refused,
    SessionBusy,
    StateConflict,
    StateError,
    StepError,
    StoreCorrupt,
    StoreError,
    SystemClosed,
    ToolError,
    UnknownSession,
)
from .actors.kernel.future import Future
from .actors.log.events import Event
from .actors.log.failure import Failure
from .actors.log.mail import EntityMessage
from .actors.log.result import Ack, Result, Wait
from .actors.ports.listing import IndexedStore, SessionQuery
from .actors.ports.mailbox import Applied as MailboxOutcome
from .actors.ports.mailbox import Due as DueMailboxes
from .actors.ports.mailbox import Edit as MailboxEdit
from .actors.ports.mailbox import MailboxInfo
from .actors.ports.mailbox import Request as MailboxRequest
from .actors.ports.mailbox import Row as MailboxRow
from .actors.ports.model import (
    Document,
    Image,
    Message,
    Model,
    Opaque,
    Reasoning,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Usage,
)
from .actors.ports.store import Batch, Lease, MailboxStore, SessionInfo, SharedStore, SizedStore, Store
from .actors.session.messages import Opened
from .runtime.cluster.options import Cluster, PerWorker
from .runtime.default import default_system
from .runtime.entity import EntityInfo, EntityRef
from .runtime.run import Run
from .runtime.server.app import App
from .runtime.stores import open_store
from .runtime.subscription import Subscription
from .runtime.system import System
from .topology.errors import NotJSON, TellaskError, TopologyError
from .topology.functions.signatures import tool
from .topology.load.files import load
from .topology.specs import (
    A2A,
    LLM,
    Edge,
    Entity,
    Function,
    Graph,
    Limits,
    Loop,
    Map,
    McpServer,
    McpTool,
    Memory,
    ModelSpec,
    Parallel,
    Price,
    Retry,
    Route,
    Router,
    Schedule,
    Sequence,
    StateKey,
)
from .topology.topology import Topology

__all__ = [
    "A2A",
    "LLM",
    "Ack",
    "App",
    "Batch",
    "Blocked",
    "CallError",
    "Cancelled",
    "Cluster",
    "Context",
    "ContextError",
    "Deadlock",
    "Document",
    "DueMailboxes",
    "Edge",
    "EffectFuture",
    "Entity",
    "EntityInfo",
    "EntityMessage",
    "EntityRef",
    "Event",
    "Failure",
    "Function",
    "Future",
    "Graph",
    "Image",
    "IndexedStore",
    "Item",
    "Lease",
    "Limits",
    "Loop",
    "MailboxEdit",
    "MailboxFull",
    "MailboxInfo",
    "MailboxOutcome",
    "MailboxRequest",
    "MailboxRow",
    "MailboxStore",
    "Map",
    "McpServer",
    "McpTool",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "ModelSpec",
    "NotJSON",
    "Opaque",
    "Opened",
    "OutcomeUnknown",
    "Parallel",
    "PerWorker",
    "Price",
    "Reasoning",
    "Refused",
    "Reply",
    "Request",
    "Result",
    "Retry",
    "Route",
    "Router",
    "Run",
    "Schedule",
    "Sequence",
    "SessionBusy",
    "SessionInfo",
    "SessionQuery",
    "SharedStore",
    "SinkContext",
    "Site",
    "SizedStore",
    "SourceContext",
    "StateConflict",
    "StateError",
    "StateKey",
    "StepError",
    "Store",
    "StoreCorrupt",
    "StoreError",
    "Subscription",
    "System",
    "SystemClosed",
    "TellaskError",
    "Text",
    "ToolCall",
    "ToolDefinition",
    "ToolError",
    "ToolResult",
    "Topology",
    "TopologyError",
    "UnknownSession",
    "Usage",
    "Wait",
    "default_system",
    "events",
    "load",
    "open_store",
    "tool",
]

if _typing.TYPE_CHECKING:  # A checker that saw `__getattr__` would accept any misspelt name.
    __version__: str
else:

    def __getattr__(name: str) -> str:
        """`__version__` is looked up on demand, because reading a package's metadata is slow."""
        if name == "__version__":
            from importlib import metadata

            try:
                return metadata.version("tellask")
            except metadata.PackageNotFoundError:  # A copy that was never installed has no version.
                pass
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
