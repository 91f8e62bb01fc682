"""The check that the items of a map with `isolate` cannot reach each other."""

from collections.abc import Sequence

from ..load.nodes import Report
from ..load.reader import Use
from ..rules import Role
from ..specs import Map, TopologySpec, traits_of
from . import digraphs


def check_isolation(spec: TopologySpec, uses: Sequence[Use], report: Report) -> None:
    """A message within a run goes to an agent by its name, so any item's activation of that agent may take it."""
    starts = [agent.agent for agent in spec.agents.values() if isinstance(agent, Map) and agent.isolate]
    if not starts:
        return
    runs = ((use.agent, use.value) for use in uses if use.role in (Role.CHILD, Role.CALLEE, Role.HANDOFF))
    inside = {*starts, *digraphs.reachable(digraphs.successors(runs, spec.agents), starts)}
    for use in uses:
        is_inside = use.role is Role.LISTENER and {use.agent, use.value} <= inside
        if is_inside and not traits_of(spec.agents[use.value].kind).entity:
            cause = f"another item's {use.value!r} could take the message, so the items cannot be isolated"
            report.add(use.node, use.path, f"{cause}; pass the value as an output, or through the state")
