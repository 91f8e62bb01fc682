"""A typed Python function as a tool."""

from typing import Any

from ...actors.ports.model import ToolDefinition
from ...topology.functions.signatures import ToolSignature, is_async


class FunctionTool:
    def __init__(self, signature: ToolSignature) -> None:
        self._signature = signature
        self.definition = ToolDefinition(signature.name, signature.description, signature.parameters)
        self.idempotent = signature.idempotent
        self.timeout = signature.timeout
        self.max_output = signature.max_output
        self.polls = signature.polls

    def bind(self, arguments: str) -> "_FunctionCall":
        return _FunctionCall(self._signature, self._signature.bind(arguments))


class _FunctionCall:
    def __init__(self, signature: ToolSignature, kwargs: dict[str, Any]) -> None:
        self._signature = signature
        self._kwargs = kwargs
        self.is_async = is_async(signature.fn)

    def needs_approval(self) -> bool:
        return self._signature.needs_approval(self._kwargs)

    def run(self, ctx: Any) -> Any:
        fn = self._signature.fn
        return fn(ctx, **self._kwargs) if self._signature.takes_ctx else fn(**self._kwargs)
