"""A typed Python function as a tool."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...actors.ports.model import ToolDefinition
from ...topology.functions.signatures import ToolSignature, is_async


class Call(NamedTuple):
    """The `BoundCall` of a function or of an MCP tool."""

    is_async: bool
    needs_approval: Callable[[], bool]
    run: Callable[..., Any]
    parameters: Callable[[], Mapping[str, Any]]


class FunctionTool:
    def __init__(self, signature: ToolSignature) -> None:
        self._signature = signature
        self._is_async = is_async(signature.fn)
        self.definition = ToolDefinition(signature.name, signature.description, signature.parameters)
        self.idempotent = signature.idempotent
        self.timeout = signature.timeout
        self.max_output = signature.max_output
        self.polls = signature.polls

    def bind(self, arguments: str) -> Call:
        signature, kwargs = self._signature, self._signature.bind(arguments)
        fn = partial(signature.fn, **kwargs)
        run = fn if signature.takes_ctx else lambda ctx: fn()
        return Call(
            self._is_async,
            partial(signature.needs_approval, kwargs),
            run,
            partial(signature.with_defaults, kwargs),
        )
