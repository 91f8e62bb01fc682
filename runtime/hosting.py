"""The topologies whose entities a system runs, with which models, and `deps` that are made for each session."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..actors.agents.activation import RunConfig
from ..actors.errors import Refused
from ..actors.kernel.exits import catching_exits
from ..actors.kernel.future import Future
from ..actors.log.addresses import tenant_prefix
from ..actors.message import Frozen
from ..actors.services.delivery import AddHost
from ..actors.services.hosts import Host
from ..actors.services.store import NO_MAILBOXES
from ..topology.functions.signatures import is_async
from ..topology.topology import Topology
from ..topology.values import decode, encode
from .arguments import count
from .cluster.placer import Placer
from .resources import ModelChoice


class Hosting:
    def __init__(
        self, ask: Callable[[Frozen], Future[Any]], bind: Callable[..., RunConfig], placer: Placer, has_mailboxes: bool
    ) -> None:
        self.hosted: set[str] = set()
        """The names of the topologies that have a host here."""
        self.tenant_of: Callable[[str], str | None] | None = None
        """A server's way to tell the tenant of a session that has logged none."""
        self._ask, self._bind, self._placer, self._has_mailboxes = ask, bind, placer, has_mailboxes
        self._delivers: dict[tuple[str, str], Topology] = {}
        """By topology and entity, the code that was last given for it."""

    def require_mailboxes(self, topology: Topology) -> None:
        if topology.entities and not self._has_mailboxes:
            raise Refused(NO_MAILBOXES)

    def deliver(self, topology: Topology, deps: object = None) -> None:
        """Run the topology's entities with the system's own models, unless it does already or has a host here.

        Unlike `host`, this takes up no other runs, and changes nothing about when a run sleeps.
        """
        keys = [(topology.name, name) for name in topology.entities]
        if topology.name in self.hosted or all(self._delivers.get(key) is topology for key in keys):
            return
        self.require_mailboxes(topology)
        try:
            config = contextvars.Context().run(self._bind, topology, deps, None, _agents_of_entities(topology))
        except Refused as error:
            raise Refused(f"{error}. Entities get only the models of the System, or of system.host") from None
        self._ask(AddHost(Host(self._placer.arrange(_with_masked_schedules(config)))))
        self._delivers |= dict.fromkeys(keys, topology)

    def host(
        self,
        topology: Topology,
        deps: object,
        models: Mapping[str, ModelChoice] | None,
        make_deps: Callable[[str | None, str], Awaitable[object]] | None,
        **options: Any,
    ) -> Future[None]:
        count(options["max_resuming"], "max_resuming")
        config = replace(_with_masked_schedules(self._bind(topology, deps, models)), hosted=True)

        async def configure(tenant: str | None, session: str) -> RunConfig:
            assert make_deps is not None
            tenant = tenant or (config.tenant_of(session) if config.tenant_of else None)
            made = await make_deps(tenant, session.removeprefix(tenant_prefix(tenant)))
            return self._placer.arrange(replace(config, deps=made))

        return self.add(Host(self._placer.arrange(config), configure if make_deps else None, **options))

    def add(self, host: Host) -> Future[None]:
        added = self._ask(AddHost(host))
        self.hosted.add(host.config.topology.name)
        return added


def _with_masked_schedules(config: RunConfig) -> RunConfig:
    """Their messages go from the topology straight into mailboxes."""
    topology, secrets, changed = config.topology, config.secrets, {}
    for name, schedule in topology.schedules.items() if secrets else ():
        secrets.check_identifier(schedule.key, f"the key of the schedule {secrets.mask(name)!r}")
        if secrets.are_in(message := encode(schedule.message)):
            changed[name] = replace(schedule, message=decode(secrets.mask(message)))
    return (
        replace(config, topology=topology.replace(schedules={**topology.schedules, **changed})) if changed else config
    )


def _agents_of_entities(topology: Topology) -> list[str]:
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
    with catching_exits():
        answer = function(*arguments) if is_async(function) else await asyncio.to_thread(function, *arguments)
        return await answer if inspect.isawaitable(answer) else answer
