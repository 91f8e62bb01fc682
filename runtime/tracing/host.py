"""Finds out whether the host collects spans, without importing OpenTelemetry."""

import os
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from ...actors.errors import Refused
from ...actors.kernel.actor import logger
from ...actors.ports.tracing import Trace
from ...actors.secrets.secrets import NO_SECRETS, Secrets

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CONTENT_ON_SPANS = ("true", "span_only", "span_and_event")


class HostTracer:
    """Looks each time that a run goes live, since the host may set its provider at any time."""

    def __init__(self, content: bool | None, secrets: Secrets = NO_SECRETS) -> None:
        if not isinstance(content, bool | None):
            raise Refused(f"trace_content must be True, False or None, not {content!r:.80}")
        self._content, self._secrets = content, secrets

    def is_enabled(self) -> bool:
        try:
            return _provider() is not None
        except Exception:  # `start` warns of it.
            return False

    def start(self, topology: str, session: str, run: str) -> Trace | None:
        try:
            if (provider := _provider()) is None:
                return None
            from .spans import RunTrace

            tracer = provider.get_tracer("tellask")
            return RunTrace(tracer, topology, session, run, self._secrets, content=self._wants_content())
        except Exception:
            logger.warning("the tracer provider failed, so the run %s has no spans", run, exc_info=True)
            return None

    def _wants_content(self) -> bool:
        if self._content is None:
            return os.environ.get(CONTENT_VARIABLE, "").strip().lower() in _CONTENT_ON_SPANS
        return self._content


@contextmanager
def continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Meanwhile, runs join the trace that a request names, unless the host has a span of its own open."""
    if _provider() is None:
        yield
        return
    from opentelemetry import context, propagate, trace

    has_span = trace.get_current_span().get_span_context().is_valid
    token = context.attach(context.get_current() if has_span else propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


def inject_trace_context(headers: MutableMapping[str, str]) -> None:
    if _provider() is not None:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)  # Not the host's baggage, which may be private.


def _provider() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not hasattr(api, "get_tracer_provider"):  # Also while another thread is importing it.
        return None
    provider = api.get_tracer_provider()
    return None if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider) else provider
