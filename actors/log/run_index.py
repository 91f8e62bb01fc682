"""The sorted marks by which runs are listed, latest change of status first, without reading their logs.

A run has one such mark among all runs, and one among its tenant's. The value is a scope, which stands for a topology,
a tenant and a status, then the time, and then the run's name. So a list is one range of values for each status.
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ..ports.listing import SORTED, Range
from ..ports.store import Status
from .addresses import Address, tenant_prefix_in
from .events import Event, RunFinished, RunResumed, RunStarted, RunSuspended

_SCOPE_LENGTH, _TIME_LENGTH = 24, 12
LAST_TIME = 16**_TIME_LENGTH - 1


class Position(NamedTuple):
    """A run's place in a list: when its status last changed, and `SESSION:RUN`."""

    milliseconds: int
    name: str

    @property
    def session(self) -> str:
        return self.name.rpartition(":")[0]

    def encoded(self) -> bytes:
        return b"%012x%b" % (min(max(self.milliseconds, 0), LAST_TIME), self.name.encode(errors="replace"))

    @classmethod
    def of(cls, value: bytes) -> "Position":
        time, name = value[_SCOPE_LENGTH:][:_TIME_LENGTH], value[_SCOPE_LENGTH + _TIME_LENGTH :]
        return cls(int(time, 16), name.decode())


class RunEntry(NamedTuple):
    position: Position
    topology: str
    status: Status

    def marks(self) -> list[tuple[str, bytes]]:
        """An entity's runs are not listed."""
        session, _, run = self.position.name.rpartition(":")
        if Address.of(session):
            return []
        place = self.position.encoded()
        marks = [(f"{SORTED}0:{run}", _scope(self.topology, "", self.status) + place)]
        if tenant := tenant_prefix_in(session):
            marks.append((f"{SORTED}1:{run}", _scope(self.topology, tenant, self.status) + place))
        return marks


def entry_of(session: str, topology: str, event: Event) -> RunEntry | None:
    """A run's entry after this event, or None if that does not set its status."""
    if not isinstance(event, (RunStarted, RunResumed, RunSuspended, RunFinished)):
        return None
    status: Status = event.status if isinstance(event, (RunSuspended, RunFinished)) else "running"
    return RunEntry(Position(int(event.time * 1000), f"{session}:{event.run}"), topology, status)


def ranges_of(topology: str, tenant: str, statuses: Iterable[Status], low: Position, high: Position) -> list[Range]:
    """Where the marks of a tenant's runs are, given its prefix, or those of all runs, given none."""
    scopes = (_scope(topology, tenant, status) for status in statuses)
    return [(scope + low.encoded(), scope + high.encoded()) for scope in scopes]


@lru_cache(1024)
def _scope(topology: str, tenant: str, status: Status) -> bytes:
    return (
        hashlib.blake2b(f"{status} {tenant}:{topology}".encode(), digest_size=_SCOPE_LENGTH // 2).hexdigest().encode()
    )
