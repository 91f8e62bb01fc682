"""Which entities and runs a system delivers to, and with what code, `deps` and models."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from ..agents.activation import RunConfig
from ..kernel.future import Future
from ..log.addresses import Address
from ..ports.store import SessionInfo


class Host(Struct, frozen=True):
    """A topology whose entities this system runs. If `config.hosted`, it also takes up that topology's other runs."""

    config: RunConfig
    configure: Callable[[str | None, str], Awaitable[RunConfig]] | None = None
    """Makes the config for a tenant's session, each time that a run starts or goes on there."""
    max_resuming: int = 100
    serves: Callable[[str], object] | None = None
    """Says which of the sessions that are no entity's it takes up."""
    admit: Callable[[str, Future[object]], Awaitable[None]] | None = None
    """Is awaited before such a session's run goes on, with a future that is answered when that has stopped or sleeps.

    The session serves no command meanwhile. If this raises `SessionBusy`, the run is left for a later scan.
    """


class Hosts:
    def __init__(self) -> None:
        self.topologies: dict[str, None] = {}
        """The names of those whose mailboxes are watched."""
        self._explicit: dict[str, Host] = {}
        self._implicit: dict[tuple[str, str], Host] = {}
        """By topology and entity, since a program's topologies may all have the default name."""
        self._sleepers: dict[str, RunConfig] = {}

    @property
    def has_explicit(self) -> bool:
        return bool(self._explicit)

    def add(self, host: Host) -> None:
        topology = host.config.topology
        self.topologies[topology.name] = None
        if host.config.hosted:
            self._explicit[topology.name] = host
        else:
            self._implicit |= {(topology.name, name): host for name in topology.entities}

    def add_sleeper(self, session: str, config: RunConfig) -> None:
        """Remember what a caller has given a run, unless the host can give it again."""
        host = self._explicit.get(config.topology.name)
        self.topologies[config.topology.name] = None
        if not (host and (host.configure or host.config is config)) and Address.of(session) is None:
            self._sleepers[session] = config

    def remove_sleeper(self, session: str) -> None:
        self._sleepers.pop(session, None)

    def find(self, session: str, topology: str) -> Host | None:
        if address := Address.of(session):
            host = self._explicit.get(address.topology) or self._implicit.get((address.topology, address.entity))
            # Another replica may have newer code, which has that entity.
            return host if host and address.entity in host.config.topology.entities else None
        host = self._explicit.get(topology)
        if config := self._sleepers.get(session):
            return Host(config)
        return host if host and (host.serves is None or host.serves(session)) else None

    def resuming(self, info: SessionInfo) -> Host | None:
        """The host that takes up an interrupted run, if there is one."""
        host = self.find(info.session, info.topology or "")
        return host if host and host.max_resuming and (host.config.hosted or Address.of(info.session)) else None
