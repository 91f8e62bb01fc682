"""Which actor runs which kind of agent."""

from collections.abc import Mapping
from typing import Any

from ..kernel.actor import Ref
from ..kernel.core import Kernel
from ..scene import Activation, Scene
from .agent import AgentActor
from .composite import LoopAgentActor, RouterActor, SequenceActor
from .fan_out import MapActor, ParallelActor
from .function import FunctionActor
from .graph import GraphActor
from .llm import LlmActor
from .remote import RemoteActor

_ACTORS: Mapping[str, type[AgentActor[Any]]] = {
    "function": FunctionActor,
    "llm": LlmActor,
    "a2a": RemoteActor,
    "sequence": SequenceActor,
    "parallel": ParallelActor,
    "map": MapActor,
    "loop": LoopAgentActor,
    "router": RouterActor,
    "graph": GraphActor,
}


def start_agent(kernel: Kernel, parent: Ref, scene: Scene, me: Activation) -> Ref:
    return (scene.launch.spawn or start_here)(kernel, parent, scene, me)


def start_here(kernel: Kernel, parent: Ref, scene: Scene, me: Activation) -> Ref:
    return _ACTORS[scene.launch.topology.agents[me.agent].kind].start(kernel, parent, scene, me)
