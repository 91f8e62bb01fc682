"""A live run's OpenTelemetry spans. This is imported only once the host has a tracer provider."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Token
from functools import partial

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode

from ...actors.kernel.actor import logger
from ...actors.log.events import ToolCalled, ToolReturned
from ...actors.log.failure import Failure
from ...actors.log.result import Result
from ...actors.ports.model import Reply, Request, Text, ToolDefinition, Usage
from ...actors.ports.tracing import NO_SPAN, Span, SpanResult
from ...actors.secrets.secrets import Secrets
from ...topology.specs import Agent
from . import attributes
from .attributes import Attributes


class RunTrace:
    """Starts a run's spans. Each is owned and ended by one actor, and gets its parent from that task's context."""

    def __init__(
        self, tracer: trace.Tracer, topology: str, session: str, run: str, secrets: Secrets, *, content: bool
    ) -> None:
        self.content = content
        self.mask = secrets.mask
        self._tracer = tracer
        self._common = {"gen_ai.conversation.id": session, "tellask.run": run}
        self._warned = False
        known = partial(attributes.of_run, topology, session)
        self._run = self._start("invoke_workflow", topology, SpanKind.INTERNAL, known)
        self._run.__enter__()

    def agent(self, name: str, spec: Agent, branch: str, attempt: int) -> Span:
        kind = SpanKind.CLIENT if spec.kind == "a2a" else SpanKind.INTERNAL
        return self._start("invoke_agent", name, kind, partial(attributes.of_agent, name, spec, branch, attempt))

    def request(self, model: str, request: Request, attempt: int) -> Span:
        provider, slash, name = model.partition("/")
        if not slash:
            provider, name = "custom", model
        known = partial(attributes.of_request, provider, name, request, attempt)
        return self._start("chat", name, SpanKind.CLIENT, known, lambda: attributes.prompt(self.mask(request)))

    def tool(self, agent: str, definition: ToolDefinition, call: ToolCalled) -> Span:
        definition, call = self.mask((definition, call))
        known = partial(attributes.of_tool, agent, definition, call)
        return self._start("execute_tool", call.tool, SpanKind.INTERNAL, known, partial(attributes.arguments, call))

    def end(self, answer: Result | BaseException) -> None:
        if isinstance(self._run, _Span):
            self._run.record_stop(answer)
        self._run.end()
        self._run = NO_SPAN  # The span refers to this trace, and a cycle would wait for the garbage collector.

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._warned:
                self._warned = True
                logger.warning("tracing failed, so the run %s lacks spans", self._common["tellask.run"], exc_info=True)

    def _start(
        self,
        operation: str,
        name: str,
        kind: SpanKind,
        known: Callable[[], Attributes],
        content: Callable[[], Attributes] | None = None,
    ) -> Span:
        span = NO_SPAN
        with self.guard():
            first = {"gen_ai.operation.name": operation, **self._common, **known()}
            inner = self._tracer.start_span(f"{operation} {name}".rstrip(), kind=kind, attributes=first)
            span = _Span(self, inner)
            if content and self.content and inner.is_recording():
                inner.set_attributes(content())
        return span


class _Span(Span):
    def __init__(self, run_trace: RunTrace, inner: trace.Span) -> None:
        self._trace = run_trace
        self._inner = inner
        self._status = "stopped"
        self._ended = False
        self._token: Token[context.Context] | None = None
        self._exited_ns: int | None = None

    def __enter__(self) -> None:
        with self._trace.guard():
            self._token = context.attach(trace.set_span_in_context(self._inner))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._exited_ns = time.time_ns()
        token, self._token = self._token, None
        # The collector closes an abandoned coroutine in some other task's context.
        if token is not None and kind is not GeneratorExit:
            context.detach(token)

    def record(self, result: SpanResult) -> None:
        inner, content = self._inner, self._trace.content
        with self._trace.guard():
            if not inner.is_recording():
                return
            match result := self._trace.mask(result) if content else result:
                case None:
                    self._status = "completed"
                case Usage():
                    inner.set_attributes(attributes.of_usage(result))
                case Failure():
                    self._status = "failed"
                    self._fail(result.type, result.message)
                case Reply():
                    self._status = "completed"
                    inner.set_attributes(attributes.of_reply(result))
                    if content:
                        inner.set_attributes(attributes.answer(result))
                case ToolReturned():
                    self._status = "completed" if result.status == "ok" else "failed"
                    if result.status != "ok":
                        told = "".join(part.text for part in result.content if isinstance(part, Text))
                        self._fail(result.error.type if result.error else f"tool_{result.status}", told)
                    if content:
                        inner.set_attributes(attributes.result(result))

    def record_stop(self, answer: Result | BaseException) -> None:
        with self._trace.guard():
            if isinstance(answer, Result):
                self._status, error = "asleep" if answer.status == "running" else answer.status, answer.error
            else:
                self._status, error = "interrupted", Failure.of(answer)
            # An interruption has an error only if the store failed. A pause has one that merely says why.
            if error and self._status in ("failed", "interrupted"):
                self._fail(error.type, error.message)
            elif error:
                self._inner.set_attribute("tellask.reason", error.type)

    def end(self) -> None:
        if not self._ended:
            self._ended, self._token = True, None
            with self._trace.guard():
                self._inner.set_attribute("tellask.status", self._status)
                self._inner.end(self._exited_ns)

    def _fail(self, kind: str, message: str) -> None:
        self._inner.set_attribute("error.type", kind)
        # A message may quote a prompt, a reply or a tool's arguments.
        self._inner.set_status(StatusCode.ERROR, self._trace.mask(message) if self._trace.content else None)
