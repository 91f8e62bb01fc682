"""Turns a meter's figures into Prometheus's text. No metric object is made, so there is no lock and no global."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ....actors.services.metrics.figures import Distribution, Figures, Metric, Sample


class _About(NamedTuple):
    labels: tuple[str, ...]
    help: str


_RUN, _MODEL = ("topology", "entity"), ("topology", "model")
METRICS: dict[Metric, _About] = {
    "runs_started_total": _About(_RUN, "Runs that have started. Each message to an entity is one."),
    "runs_finished_total": _About((*_RUN, "status"), "Runs that have completed, failed or been cancelled."),
    "runs_suspended_total": _About((*_RUN, "status"), "Times that a run was left waiting, paused or interrupted."),
    "live_runs": _About((), "Runs that count toward max_live_runs."),
    "max_live_runs": _About((), "The limit on live runs."),
    "http_throttled_total": _About((), "Requests that this server has answered with 429."),
    "ack_latency_seconds": _About((), "Time from the append of an event until it is committed."),
    "commit_failures_total": _About((), "Commits of a session that the store has failed or refused."),
    "timer_lateness_seconds": _About(("topology", "kind"), "Time from a deadline until its event is committed."),
    "model_request_duration_seconds": _About((*_MODEL, "outcome"), "Time from a request to a model until its end."),
    "model_input_tokens_total": _About(_MODEL, "Input tokens, with those read from and written to the cache."),
    "model_cached_tokens_total": _About(_MODEL, "Input tokens that were read from the provider's cache."),
    "model_cache_write_tokens_total": _About(_MODEL, "Input tokens that were written to the provider's cache."),
    "model_output_tokens_total": _About(_MODEL, "Output tokens, with those of reasoning."),
    "model_reasoning_tokens_total": _About(_MODEL, "Output tokens that were spent on reasoning."),
    "model_cost_total": _About(_MODEL, "Cost, in the currency of the model's price."),
    "model_throttled_total": _About(("model",), "Requests that the provider has throttled, as with 429."),
    "model_permit_wait_seconds": _About(("model",), "Time that a request waited for the limiter to let it go."),
    "model_requests_in_flight": _About(("model",), "Requests that the limiter has let go, and that have not ended."),
    "model_requests_queued": _About(("model",), "Requests that wait for the limiter, or for their retry."),
    "store_up": _About((), "1 if the store answers this process, and otherwise 0."),
    "store_counted_timestamp_seconds": _About((), "When the count of the store's runs and messages began."),
    "store_runs": _About(("topology", "status"), "Unfinished runs in the store. Do not sum over replicas."),
    "store_mailbox_messages": _About(_RUN, "Messages in mailboxes, due or not. Do not sum over replicas."),
    "store_mailbox_max_messages": _About(_RUN, "Messages in the fullest mailbox. Do not sum over replicas."),
    "store_mailbox_failed_messages": _About(_RUN, "Failed tells that are kept. Do not sum over replicas."),
}


class _Snapshot(Collector):
    def __init__(self, figures: Figures, more_labels: tuple[str, ...]) -> None:
        self._more_labels = more_labels
        self._samples: defaultdict[Metric, list[Sample]] = defaultdict(list)
        for sample in figures:
            self._samples[sample.metric].append(sample)

    def collect(self) -> Iterator[Family]:
        for metric, about in METRICS.items():
            if samples := sorted(self._samples[metric], key=lambda sample: sample.labels):
                yield _family(f"tellask_{metric}", about._replace(labels=about.labels + self._more_labels), samples)


def _family(name: str, about: _About, samples: list[Sample]) -> Family:
    histogram = HistogramMetricFamily(name, about.help, labels=about.labels)
    plain = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        name, about.help, labels=about.labels
    )
    for sample in samples:
        if isinstance(value := sample.value, Distribution):
            bounds = (*map(floatToGoString, value.bounds), "+Inf")
            histogram.add_metric(sample.labels, list(zip(bounds, accumulate(value.counts), strict=True)), value.sum)
        else:
            plain.add_metric(sample.labels, value)
    return histogram if histogram.samples else plain


def as_text(figures: Figures, *more_labels: str) -> str:
    registry = CollectorRegistry()
    registry.register(_Snapshot(figures, more_labels))
    return generate_latest(registry).decode()
