"""A system's clients for remote agents: one for each address, shared by all its runs."""

import asyncio
from types import MappingProxyType
from typing import TYPE_CHECKING

from ....actors.ports.remote import CancelTask, Remote
from ....topology.specs import A2A
from ....topology.topology import Topology
from ...extras import extra
from .address import Address

if TYPE_CHECKING:
    from .client import A2AClient


class Directory:
    def __init__(self) -> None:
        self._clients: dict[Address, A2AClient] = {}

    def of(self, topology: Topology) -> MappingProxyType[str, Remote]:
        agents = topology.agents.items()
        return MappingProxyType({name: self._client(name, spec) for name, spec in agents if isinstance(spec, A2A)})

    async def cancel(self, request: CancelTask) -> None:
        client = next(client for client in list(self._clients.values()) if client.id == request.remote)
        await client.cancel(request.task)

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in list(self._clients.values())))

    def _client(self, name: str, spec: A2A) -> Remote:
        with extra("a2a", f"the agent {name!r}"):
            from .client import A2AClient
        address = Address.of(name, spec)
        # Threads may race here. `setdefault` lets one client win, and the others have opened nothing yet.
        return self._clients.get(address) or self._clients.setdefault(address, A2AClient(address))
