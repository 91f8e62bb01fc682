"""What the caller of one run adds to the agents that talk with the user."""

from typing import Self

from ...topology.chat_agents import chat_agents
from ...topology.topology import Topology
from ..log.events import RunStarted
from ..message import Frozen
from ..ports.model import ToolDefinition


class ChatOptions(Frozen, frozen=True):
    agents: tuple[str, ...]
    instruction: str
    tools: tuple[ToolDefinition, ...]

    @classmethod
    def of(cls, started: RunStarted, topology: Topology) -> Self | None:
        if not (started.instruction or started.tools):
            return None
        return cls(chat_agents(topology).all, started.instruction, started.tools)
