"""Validates arguments of the public API, on the caller's thread, before anything reaches an actor."""

import hashlib

from ..actors.errors import Refused
from ..actors.log.addresses import Address, tenant_prefix
from ..topology.topology import Topology
from ..topology.values import encode

MAX_ID_LENGTH = 512


def identifier(value: object, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_ID_LENGTH or not value.isprintable():
        raise Refused(f"{what} must be 1 to {MAX_ID_LENGTH} printable characters, not {value!r:.80}")
    return value


def text(value: object, what: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise Refused(f"{what} must be text, not {value!r:.80}")
    encode(value, what)
    return value


def count(value: object, what: str, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise Refused(f"{what} must be a whole number, {least} or more, not {value!r:.80}")
    return value


def seconds(value: object, what: str) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise Refused(f"{what} must be a number of seconds, not {value!r:.80}")
    return value


def run_id(request_id: str) -> str:
    return hashlib.blake2b(identifier(request_id, "a request id").encode(), digest_size=12).hexdigest()


def session_id(value: object) -> str:
    """An entity's may be longer than others, since it holds a tenant, two names and a key."""
    return (
        value
        if isinstance(value, str) and value.isprintable() and Address.of(value)
        else identifier(value, "a session id")
    )


def own_session_id(value: object) -> str:
    """The id of a session that a caller may begin."""
    if Address.of(session := session_id(value)):
        raise Refused(f"the session {session!r} is an entity's, which takes only messages; tell or ask it")
    return session


def tenant_name(value: object) -> str | None:
    tenant = None if value is None else identifier(value, "a tenant")
    if len(tenant_prefix(tenant)) > MAX_ID_LENGTH:
        raise Refused(f"a tenant must be under {MAX_ID_LENGTH} characters when percent-encoded, not {tenant!r:.80}")
    return tenant


def checked_topology(value: object) -> Topology:
    if not isinstance(value, Topology):
        raise Refused(f"a Topology is needed, such as tellask.load gives, not {value!r:.80}")
    return value
