"""What a run tells a tracer. No method raises: a broken tracer must not fail a run."""

from typing import Protocol, TypeAlias

from ...topology.specs import Agent
from ..log.events import ToolCalled, ToolReturned
from ..log.failure import Failure
from ..log.result import Result
from .model import Reply, Request, ToolDefinition, Usage

SpanResult: TypeAlias = Failure | Reply | ToolReturned | Usage | None
"""How a span's work ended. None is a success with nothing to record. A `Usage` only adds the tokens spent."""


class Span:
    """One piece of work. This base records nothing.

    Inside `with`, it is the parent of the spans of this task, and of the tasks and threads that start from it. Its
    clock stops there, but it stays open until `end`, so that it can record the result after hooks have run.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        pass

    def record(self, result: SpanResult) -> None:
        pass

    def end(self) -> None:
        """Work with no recorded end was stopped. A second call does nothing."""


NO_SPAN = Span()


class Trace(Protocol):
    """The spans of a run, from when it goes live until it stops."""

    def agent(self, name: str, spec: Agent, branch: str, attempt: int) -> Span: ...

    def request(self, model: str, request: Request, attempt: int) -> Span: ...

    def tool(self, agent: str, definition: ToolDefinition, call: ToolCalled) -> Span: ...

    def end(self, answer: Result | BaseException) -> None: ...


class Tracer(Protocol):
    def is_enabled(self) -> bool:
        """Whether `start` would make spans."""
        ...

    def start(self, topology: str, session: str, run: str) -> Trace | None:
        """Begin a run's span, and leave it current in the calling context. None if nobody is listening."""
        ...
