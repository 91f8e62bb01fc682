"""What a topology holds, in one line."""

from ..topology import Topology


def summary_of(topology: Topology) -> str:
    """Such as `5 agents (2 entities), 1 schedule, no root`."""
    summary = _count(len(topology.agents), "agent", "agents")
    if topology.entities:
        summary += f" ({_count(len(topology.entities), 'entity', 'entities')})"
    if topology.schedules:
        summary += f", {_count(len(topology.schedules), 'schedule', 'schedules')}"
    return summary if topology.root else f"{summary}, no root"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
