"""The counters and histograms of one process: a fold of what it commits, and of what its limiter reports.

Replay logs nothing again, so it cannot count twice. A model's answer counts only if it ends a logged `model_called`,
which an answer that was reused or that a hook gave does not.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import get_args

import msgspec

from ...log.addresses import Address
from ...log.events import (
    Event,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    RunFinished,
    RunStarted,
    RunSuspended,
    Summarized,
    decode_event,
)
from ...ports.model import Usage
from ..store import Commit, TimerKind
from .figures import OTHER, Distribution, Metric, Sample, Scope

_BOUNDS: dict[Metric, tuple[float, ...]] = {
    "ack_latency_seconds": (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
    "model_request_duration_seconds": (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 600),
    "model_permit_wait_seconds": (0.001, 0.01, 0.1, 0.5, 1, 2.5, 5, 15, 60, 300),
    "timer_lateness_seconds": (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600),
}
_MEASURED = frozenset(
    kind.__struct_config__.tag
    for kind in (RunStarted, RunFinished, RunSuspended, ModelCalled, ModelReplied, ModelFailed, Summarized)
)


class _Head(msgspec.Struct, gc=False):
    """All that most events are read for."""

    kind: str
    time: float = 0


_decode_head = msgspec.json.Decoder(_Head).decode


class _Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        if seconds > 0:  # A timer may fire a little early, and a sum must not go down.
            self.sum += seconds


class _Run:
    """What is kept about a session while this process has its lease."""

    __slots__ = ("calls", "topology")

    def __init__(self, topology: str) -> None:
        self.topology = topology
        self.calls: dict[str, ModelCalled] = {}
        """By branch, the requests that have not ended."""


class Totals:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._models = {(use.topology, use.label) for use in scope.models}
        self._buckets = {use.bucket: use.label for use in reversed(scope.models)}
        self._counters: dict[tuple[Metric, tuple[str, ...]], float] = {}
        self._histograms: dict[tuple[Metric, tuple[str, ...]], _Histogram] = {}
        self._runs: dict[str, _Run] = {}
        self._acks = self._histogram("ack_latency_seconds")
        self._start_at_zero()

    def committed(self, commit: Commit, now: float) -> None:
        session, lines = commit.session, commit.batch.events if commit.batch else ()
        if commit.topology is not None:
            self._run_of(session).topology = self._scope.topology(commit.topology)
        for line in lines[: commit.copied]:
            if _decode_head(line).kind == "run_started" and isinstance(event := decode_event(line), RunStarted):
                self._run_of(session).topology = self._scope.topology(event.topology)
        observe = self._acks.observe
        for line in lines[commit.copied :]:
            head = _decode_head(line)
            observe(now - head.time)
            if head.kind in _MEASURED:
                self._apply(session, decode_event(line))
        for kind, due in commit.timers:
            self._histogram("timer_lateness_seconds", self._run_of(session).topology, kind).observe(now - due)
        if commit.release:
            self._runs.pop(session, None)

    def failed(self, commit: Commit) -> None:
        self._add("commit_failures_total", 1)
        self._runs.pop(commit.session, None)

    def permitted(self, bucket: int, seconds: float) -> None:
        self._histogram("model_permit_wait_seconds", self.model_of(bucket)).observe(seconds)

    def throttled(self, bucket: int) -> None:
        self._add("model_throttled_total", 1, self.model_of(bucket))

    def model_of(self, bucket: int) -> str:
        return self._buckets.get(bucket, OTHER)

    def samples(self) -> Iterator[Sample]:
        for key, value in self._counters.items():
            yield Sample(*key, value)
        for key, each in self._histograms.items():
            yield Sample(*key, Distribution(each.bounds, tuple(each.counts), each.sum))

    def _start_at_zero(self) -> None:
        """Prometheus sees no increase in the first value of a series, so each exists before it is needed."""
        self._add("commit_failures_total", 0)
        for topology, entities in self._scope.entities.items():
            for entity in (OTHER, *entities):
                self._add("runs_started_total", 0, topology, entity)
                for status in "completed", "failed", "cancelled":
                    self._add("runs_finished_total", 0, topology, entity, status)
                for status in "waiting", "paused", "interrupted":
                    self._add("runs_suspended_total", 0, topology, entity, status)
            for kind in get_args(TimerKind) if entities else ("sleep", "timeout"):
                self._histogram("timer_lateness_seconds", topology, kind)
        for use in self._scope.models:
            for outcome in "replied", "failed", "cancelled":
                self._histogram("model_request_duration_seconds", use.topology, use.label, outcome)
            self._spend(Usage(), use.topology, use.label)
            if use.is_priced:
                self._add("model_cost_total", 0, use.topology, use.label)
            self._add("model_throttled_total", 0, self.model_of(use.bucket))
            self._histogram("model_permit_wait_seconds", self.model_of(use.bucket))

    def _apply(self, session: str, event: Event) -> None:
        run = self._run_of(session)
        match event:
            case ModelCalled():
                run.calls[event.branch] = event
            case ModelReplied() | Summarized() | ModelFailed():
                # A call may have been left open, as when its worker was lost.
                if (call := run.calls.pop(event.branch, None)) and not event.reused and getattr(event, "model", True):
                    self._answered(run.topology, call, event)
            case RunStarted():
                run.topology = self._scope.topology(event.topology)
                self._add("runs_started_total", 1, run.topology, self._entity_of(session))
            case RunFinished() | RunSuspended():
                run.calls.clear()
                metric: Metric = "runs_finished_total" if isinstance(event, RunFinished) else "runs_suspended_total"
                self._add(metric, 1, run.topology, self._entity_of(session), event.status)

    def _answered(self, topology: str, call: ModelCalled, end: ModelReplied | Summarized | ModelFailed) -> None:
        model, outcome = call.model if (topology, call.model) in self._models else OTHER, "replied"
        if isinstance(end, ModelFailed):
            outcome = "cancelled" if end.error.type == "Cancelled" else "failed"
        self._histogram("model_request_duration_seconds", topology, model, outcome).observe(end.time - call.time)
        self._spend(end.usage, topology, model)

    def _spend(self, usage: Usage, *labels: str) -> None:
        self._add("model_input_tokens_total", usage.input_tokens, *labels)
        self._add("model_cached_tokens_total", usage.cached_tokens, *labels)
        self._add("model_cache_write_tokens_total", usage.cache_write_tokens, *labels)
        self._add("model_output_tokens_total", usage.output_tokens, *labels)
        self._add("model_reasoning_tokens_total", usage.reasoning_tokens, *labels)
        if usage.cost:  # A model with no price must get no series, unless it reports its cost itself.
            self._add("model_cost_total", usage.cost, *labels)

    def _run_of(self, session: str) -> _Run:
        return self._runs.get(session) or self._runs.setdefault(session, _Run(OTHER))

    def _entity_of(self, session: str) -> str:
        return self._scope.entity(address.topology, address.entity) if (address := Address.of(session)) else OTHER

    def _add(self, metric: Metric, amount: float, *labels: str) -> None:
        self._counters[metric, labels] = self._counters.get((metric, labels), 0) + amount

    def _histogram(self, metric: Metric, *labels: str) -> _Histogram:
        if (found := self._histograms.get((metric, labels))) is None:
            found = self._histograms[metric, labels] = _Histogram(_BOUNDS[metric])
        return found
