"""The part of a `RunConfig` that is sent to workers, and how a worker makes a `RunConfig` from it."""

import contextvars
import pickle
from types import MappingProxyType

from msgspec.structs import replace

from ...actors.agents.activation import RunConfig
from ...actors.message import Frozen
from ...topology.specs import LLM
from ...topology.topology import Topology
from ..resources import Resources
from ..secrets import mask_python_log
from .relayed_model import RelayedModel
from .sources import Source


class RunBundle(Frozen, frozen=True):
    """The bytes are pickles, which can be loaded only once `sources` can be imported."""

    sources: tuple[Source, ...]
    config: bytes
    """The arguments of a `Topology`, the hooks, and each llm agent's `BoundModel`s without their `model`."""
    recipe: bytes | None
    """The factory of `deps`, and its arguments."""
    secrets: bytes
    """A worker has to mask a step's result before its function sees that."""


def driver_only(ctx: object, input: object) -> None:
    """Takes the place of a function that no placed agent can reach."""
    raise AssertionError("this agent does not run on a worker")


def unpack(bundle: RunBundle, resources: Resources) -> RunConfig:
    """The host has yet to fill in `deps`, and each endpoint the models."""
    outline, hooks, models = pickle.loads(bundle.config)
    topology = Topology(**outline)
    names = {*topology.models, *(spec.model for spec in topology.agents.values() if isinstance(spec, LLM))}
    # Only the tools of these bindings are used. The placeholder keeps `bind` from making real models.
    bound = resources.bind(topology, dict.fromkeys(names, RelayedModel("", 0)))
    bindings = MappingProxyType({agent: replace(bound[agent], models=chain) for agent, chain in models.items()})
    secrets, remotes = pickle.loads(bundle.secrets), resources.remotes(topology)
    if secrets:
        mask_python_log(secrets)
    return RunConfig(topology, bindings, None, contextvars.Context(), hooks, remotes=remotes, secrets=secrets)
