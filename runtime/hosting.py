"""What it takes to host a topology: the agents that its entities run, and `deps` that are made for each session."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ..topology.functions.signatures import is_async
from ..topology.topology import Topology


def agents_of_entities(topology: Topology) -> list[str]:
    """The handlers, and all that they run in their own sessions."""
    found = list(dict.fromkeys(entity.agent for entity in topology.entities.values()))
    for name in found:
        spec = topology.agents[name]
        inner = (*spec.children, *getattr(spec, "calls", ()), *getattr(spec, "hands_off_to", ()))
        found += [each for each in dict.fromkeys(inner) if each not in found]
    return found


def is_function(deps: object) -> bool:
    """An object that merely has `__call__`, as many clients do, is no function."""
    return inspect.isroutine(deps) or isinstance(deps, partial)


async def call_host(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the host's function. A plain one may block, so it gets a thread."""
    answer = function(*arguments) if is_async(function) else await asyncio.to_thread(function, *arguments)
    return await answer if inspect.isawaitable(answer) else answer
