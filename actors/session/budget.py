"""The reasons for which a run's `limits` pause it."""

from ...topology.specs import NoPrice
from ..agents.activation import RunConfig
from ..log.events import ModelReplied, Summarized
from ..log.failure import Failure
from ..log.folds.run import RunRecord


def limit_reached(name: str, limit: float | None) -> Failure:
    return Failure("LimitReached", f"the run has reached its limit of {name}: {limit}; raise the limit and resume it")


def overspent(run: RunRecord, config: RunConfig) -> Failure | None:
    limits, usage = config.topology.limits, run.usage
    if limits.max_tokens is not None and usage.total_tokens >= limits.max_tokens:
        return limit_reached("max_tokens", limits.max_tokens)
    if limits.max_cost is not None and usage.cost >= limits.max_cost:
        return limit_reached("max_cost", limits.max_cost)
    return None


def unpriced(run: RunRecord, config: RunConfig, event: ModelReplied | Summarized) -> Failure | None:
    """Only a reply shows whether a model object reports costs."""
    if event.usage.cost or not event.usage.total_tokens:
        return None
    agent = run.branches[event.branch].name
    if not any(
        model.label == event.model and isinstance(model.price, NoPrice) for model in config.bindings[agent].models
    ):
        return None
    return Failure(
        "Unpriced",
        f"`max_cost` cannot be enforced: the model of {agent!r} ({event.model}) has no `price` and reported "
        "no cost; declare its price under `models`, which may be 0, and resume the run",
    )
