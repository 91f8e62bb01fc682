"""Which actor runs which kind of agent."""

from collections.abc import Mapping
from typing import Any

from ..kernel.actor import Ref
from ..kernel.dispatcher import Kernel
from .activation import Activation, RunContext
from .agent import AgentActor
from .entity import EntityActor
from .flow.composite import LoopAgentActor, RouterActor, SequenceActor
from .flow.fan_out import MapActor, ParallelActor
from .flow.graph import GraphActor
from .function.actor import FunctionActor
from .llm.actor import LlmActor
from .remote import RemoteActor

ACTORS: Mapping[str, type[AgentActor[Any]]] = {
    "function": FunctionActor,
    "llm": LlmActor,
    "entity": EntityActor,
    "a2a": RemoteActor,
    "sequence": SequenceActor,
    "parallel": ParallelActor,
    "map": MapActor,
    "loop": LoopAgentActor,
    "router": RouterActor,
    "graph": GraphActor,
}


def start_agent(kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
    return (run.config.spawn or start_here)(kernel, parent, run, me)


def start_here(kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
    return ACTORS[run.config.topology.agents[me.agent].kind].start(kernel, parent, run, me)
