"""The Tool protocol: what an llm agent needs from anything that a model may call."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from .model import ToolDefinition


class BoundCall(Protocol):
    """A call whose arguments have been checked."""

    @property
    def is_async(self) -> bool:
        """Whether `run` belongs on the loop. If not, it gets a thread."""
        ...

    def needs_approval(self) -> bool: ...

    def run(self, ctx: Any) -> Any:
        """Give any JSON value, or a list of `Content` parts. It may raise `ToolError` or `OutcomeUnknown`."""
        ...


@runtime_checkable
class ShowsValues(BoundCall, Protocol):
    """A call that can be held to the values for which it was approved."""

    def parameters(self) -> Mapping[str, Any]:
        """The value that `run` gives each parameter, defaults included."""
        ...


class Tool(Protocol):
    @property
    def definition(self) -> ToolDefinition: ...

    @property
    def idempotent(self) -> bool:
        """Whether a call whose outcome is unknown may run again."""
        ...

    @property
    def timeout(self) -> float | None: ...

    @property
    def max_output(self) -> int | None:
        """How many characters of a result the model is shown, if that is not up to the agent."""
        ...

    @property
    def polls(self) -> bool:
        """Whether making one call again and again is its proper use."""
        ...

    def bind(self, arguments: str) -> BoundCall:
        """Check a model's arguments, or raise `ShapeError` with a message that the model can act on."""
        ...


class ToolSource(Protocol):
    """Tools that are known only once someone is asked, such as an MCP server's."""

    async def tools(self) -> Sequence[Tool]:
        """Called on the system's loop, for each activation of an agent. A `TellaskError` fails that agent."""
        ...
