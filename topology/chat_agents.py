"""Finds the llm agents that talk with the user, and so get a run's `history`, `instruction` and `tools`."""

from typing import NamedTuple

from .specs import LLM, Function, Map, Parallel
from .topology import Topology


class ChatAgents(NamedTuple):
    all: tuple[str, ...]
    with_memory: tuple[str, ...]
    """Those that begin from a conversation of their own. The target of a handoff gets that of its sender."""


def chat_agents(topology: Topology) -> ChatAgents:
    """Inside a parallel, a map or a function's call, only an agent that sets `memory` counts, as only it remembers.

    An agent that a model calls as a tool talks with that model, and an entity has a session of its own.
    """
    found: dict[str, LLM] = {}
    pending = [(topology.root, False)] if topology.root else []
    seen = set(pending)
    for name, concurrent in pending:
        spec = topology.agents[name]
        if isinstance(spec, LLM) and (not concurrent or spec.memory not in (None, False)):
            found[name] = spec
        inside = concurrent or isinstance(spec, Parallel | Map | Function)
        for child in spec.calls if isinstance(spec, Function) else spec.children:
            if (child, inside) not in seen:
                seen.add((child, inside))
                pending.append((child, inside))
    names = list(found)
    for name in names:
        names += [each for each in getattr(topology.agents[name], "hands_off_to", ()) if each not in names]
    return ChatAgents(tuple(names), tuple(name for name, spec in found.items() if spec.memory is not False))
