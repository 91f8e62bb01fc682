"""Adds agents above a topology's root."""

from collections.abc import Mapping
from itertools import count

from msgspec.structs import replace

from ...topology.specs import Agent
from ...topology.topology import Topology

_MAX_DEPTH = 200


def nested(topology: Topology, root: str, agents: Mapping[str, Agent], levels: int) -> Topology:
    """The old root is now so many `levels` down, which do not count toward its `max_depth`."""
    limits = replace(topology.limits, max_depth=min(topology.limits.max_depth + levels, _MAX_DEPTH))
    return topology.replace(root=root, agents={**topology.agents, **agents}, limits=limits)


def unused_name(topology: Topology, stem: str) -> str:
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in topology.agents)
