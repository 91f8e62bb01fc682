"""Which actor runs which kind of agent."""

from collections.abc import Mapping
from typing import Any

from ..kernel.actor import Ref
from ..kernel.core import Kernel
from ..scene import Activation, Scene
from .composite import Composite, LoopAgentActor, MapActor, ParallelActor, RouterActor, SequenceActor
from .function import FunctionActor
from .llm import LlmActor

_COMPOSITES: Mapping[str, type[Composite[Any]]] = {
    "sequence": SequenceActor,
    "parallel": ParallelActor,
    "map": MapActor,
    "loop": LoopAgentActor,
    "router": RouterActor,
}


def start_agent(kernel: Kernel, parent: Ref, scene: Scene, me: Activation) -> Ref:
    match kind := scene.launch.topology.agents[me.agent].kind:
        case "function":
            return FunctionActor.start(kernel, parent, scene, me)
        case "llm":
            return LlmActor.start(kernel, parent, scene, me)
        case _:
            return _COMPOSITES[kind].start(kernel, parent, scene, me, start_agent)
