"""All that a worker needs of a run's launch, and how it becomes a launch again."""

import contextvars
import pickle
from types import MappingProxyType

from msgspec.structs import replace

from ...actors.agents.activation import Binding, BoundModel, RunConfig
from ...actors.message import Frozen
from ...topology.specs import LLM
from ...topology.topology import Topology
from ..resources import Resources
from .relayed_model import RelayedModel
from .sources import Source


class RunBundle(Frozen, frozen=True):
    """The fields that are bytes are pickles, which can be loaded only once `sources` can be imported."""

    sources: tuple[Source, ...]
    outline_and_hooks: bytes
    recipe: bytes | None
    models: tuple[tuple[str, tuple[BoundModel, ...]], ...]
    """Those of each llm agent, as `relayed` leaves them."""


def relayed(agent: str, binding: Binding) -> tuple[BoundModel, ...]:
    """What an agent needs to know of its models, which stay on the driver."""
    return tuple(replace(each, model=RelayedModel(agent, position)) for position, each in enumerate(binding.models))


def elsewhere(ctx: object, input: object) -> None:
    """Takes the place of a function that no placed agent can reach."""
    raise AssertionError("this agent does not run on a worker")


def unpack(parcel: RunBundle, binder: Resources) -> RunConfig:
    """A launch with no `deps` yet, and with models that no outpost has been given to."""
    outline, hooks = pickle.loads(parcel.outline_and_hooks)
    topology = Topology(**outline)
    names = {*topology.models, *(spec.model for spec in topology.agents.values() if isinstance(spec, LLM))}
    tooled = binder.bind(topology, dict.fromkeys(names, RelayedModel("", 0)))
    bindings = {agent: replace(tooled[agent], models=models) for agent, models in parcel.models}
    return RunConfig(
        topology, MappingProxyType(bindings), None, contextvars.Context(), hooks, remotes=binder.remotes(topology)
    )
