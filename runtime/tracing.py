"""Finds out whether the host collects spans, without importing OpenTelemetry."""

import os
import sys

from ..actors.errors import Refused
from ..actors.kernel.actor import logger
from ..actors.tracing import Trace

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CONTENT_ON_SPANS = ("true", "span_only", "span_and_event")


class HostTracer:
    """Looks each time that a run goes live, since the host may set its provider at any time."""

    def __init__(self, content: bool | None) -> None:
        if not isinstance(content, bool | None):
            raise Refused(f"trace_content must be True, False or None, not {content!r:.80}")
        self._content = content

    def start(self, topology: str, session: str, run: str) -> Trace | None:
        api = sys.modules.get("opentelemetry.trace")
        if not hasattr(api, "get_tracer_provider"):  # Also while another thread is importing it.
            return None
        assert api is not None
        try:
            provider = api.get_tracer_provider()
            if isinstance(provider, api.ProxyTracerProvider | api.NoOpTracerProvider):
                return None
            from .spans import RunTrace

            return RunTrace(provider.get_tracer("tellask"), topology, session, run, content=self._wants_content())
        except Exception:
            logger.warning("the tracer provider failed, so the run %s has no spans", run, exc_info=True)
            return None

    def _wants_content(self) -> bool:
        if self._content is None:
            return os.environ.get(CONTENT_VARIABLE, "").strip().lower() in _CONTENT_ON_SPANS
        return self._content
