"""The address of an entity, and the id of its session."""

import re
from functools import lru_cache
from urllib.parse import quote, unquote

from ..message import EntityKey, Frozen, Name, Tenant

MARKER = "@entity:"
_SESSION = re.compile(rf"(?:([\w.%~-]+):)?{MARKER}([^:]*):([^:]*):(.*)", re.ASCII | re.DOTALL)


def tenant_prefix(tenant: str | None) -> str:
    """What a tenant's sessions start with in the store. Quoting ensures that no prefix is the start of another."""
    return "" if tenant is None else f"{quote(tenant, safe='')}:"


def tenant_prefix_in(session: str) -> str:
    """What would be the tenant's prefix of a session's id: all up to the first colon, or nothing."""
    return session[: session.find(":") + 1]


class Address(Frozen, frozen=True):
    """Only the key, which comes last, is not quoted. So no key can make the session id of another address."""

    tenant: Tenant | None
    topology: Name
    entity: Name
    key: EntityKey

    @property
    def session(self) -> str:
        return f"{entity_prefix(self.tenant, self.topology, self.entity)}{self.key}"

    def __str__(self) -> str:
        return f"{self.entity}/{self.key}"

    @staticmethod
    def of(session: str) -> "Address | None":
        """The address whose session this is, if it is an entity's."""
        return _parse(session) if MARKER in session else None


@lru_cache(4096)
def _parse(session: str) -> Address | None:
    found = _SESSION.fullmatch(session)
    return found and Address(found[1] and unquote(found[1]), unquote(found[2]), unquote(found[3]), found[4])


@lru_cache(1024)
def entity_prefix(tenant: str | None, topology: str | None = None, entity: str | None = None) -> str:
    """What the sessions of a tenant's entities start with: all of them, a topology's, or those of one name."""
    names = "".join(f"{quote(name, safe='')}:" for name in (topology, entity) if name is not None)
    return f"{tenant_prefix(tenant)}{MARKER}{names}"
