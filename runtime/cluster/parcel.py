"""All that a worker needs of a run's launch, and how it becomes a launch again."""

import contextvars
import pickle
from types import MappingProxyType

from msgspec.structs import replace

from ...actors.limiter import Quota
from ...actors.message import Frozen
from ...actors.scene import Launch
from ...topology.specs import LLM, Price
from ...topology.topology import Topology
from ...topology.values import Json
from ..models.binding import ModelBinder
from .relayed_model import RelayedModel
from .sources import Source


class Terms(Frozen, frozen=True):
    """What an llm agent knows of its model, which stays on the driver."""

    agent: str
    label: str
    price: Price
    params_json: Json
    tpm: float | None


class Parcel(Frozen, frozen=True):
    """The fields that are bytes are pickles, which can be loaded only once `sources` can be imported."""

    sources: tuple[Source, ...]
    outline_and_hooks: bytes
    recipe: bytes | None
    terms: tuple[Terms, ...]


def elsewhere(ctx: object, input: object) -> None:
    """Takes the place of a function that no placed agent can reach."""
    raise AssertionError("this agent does not run on a worker")


def unpack(parcel: Parcel, binder: ModelBinder) -> Launch:
    """A launch with no `deps` yet, and with models that no outpost has been given to."""
    outline, hooks = pickle.loads(parcel.outline_and_hooks)
    topology = Topology(**outline)
    names = {spec.model for spec in topology.agents.values() if isinstance(spec, LLM)}
    tooled = binder.bind(topology, dict.fromkeys(names, RelayedModel("")))
    bindings = {
        terms.agent: replace(
            tooled[terms.agent],
            label=terms.label,
            quota=Quota(RelayedModel(terms.agent), 1, 0, tpm=terms.tpm),
            price=terms.price,
            params_json=terms.params_json,
        )
        for terms in parcel.terms
    }
    return Launch(
        topology, MappingProxyType(bindings), None, contextvars.Context(), hooks, remotes=binder.remotes(topology)
    )
