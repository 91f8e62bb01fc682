"""What a meter measures, and the frozen figures that it gives."""

from types import MappingProxyType
from typing import Literal, TypeAlias

from ...kernel.actor import Ref
from ...message import Frozen

OTHER = ""
"""The label of each topology, entity and model that is outside the `Scope`."""


class ModelUse(Frozen, frozen=True):
    topology: str
    label: str
    bucket: int
    """Its key in the limiter."""
    is_priced: bool


class Scope(Frozen, frozen=True):
    """All the names that may become labels. It is fixed at the start, so nothing that happens later adds a label."""

    entities: MappingProxyType[str, tuple[str, ...]]
    """By topology."""
    models: tuple[ModelUse, ...]

    def topology(self, name: str) -> str:
        return name if name in self.entities else OTHER

    def entity(self, topology: str, name: str) -> str:
        return name if name in self.entities.get(topology, ()) else OTHER


class AddMeter(Frozen, frozen=True):
    """To the store actor and the limiter: report to this meter from now on."""

    meter: Ref


Metric: TypeAlias = Literal[
    "runs_started_total",
    "runs_finished_total",
    "runs_suspended_total",
    "ack_latency_seconds",
    "commit_failures_total",
    "timer_lateness_seconds",
    "model_request_duration_seconds",
    "model_input_tokens_total",
    "model_cached_tokens_total",
    "model_cache_write_tokens_total",
    "model_output_tokens_total",
    "model_reasoning_tokens_total",
    "model_cost_total",
    "model_throttled_total",
    "model_permit_wait_seconds",
    "model_requests_in_flight",
    "model_requests_queued",
    "live_runs",
    "max_live_runs",
    "http_throttled_total",
    "store_up",
    "store_counted_timestamp_seconds",
    "store_runs",
    "store_mailbox_messages",
    "store_mailbox_max_messages",
    "store_mailbox_failed_messages",
]


class Distribution(Frozen, frozen=True):
    bounds: tuple[float, ...]
    counts: tuple[int, ...]
    """How many values are at most each bound and above the one before, and then how many are above them all."""
    sum: float


class Sample(Frozen, frozen=True):
    metric: Metric
    labels: tuple[str, ...]
    value: float | Distribution


Figures: TypeAlias = tuple[Sample, ...]
