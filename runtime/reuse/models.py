"""What makes two models the same for reuse."""

import hashlib

from ...actors.agents.activation import RunConfig
from ...actors.errors import Refused
from ...actors.ports.model import Model
from ...topology.values import Json
from ..arguments import session_id
from ..models.endpoints import Endpoint

_CREDENTIALS = ("authorization", "x-api-key")


def identity_of(model: Model | Endpoint, agent: str, params: Json) -> bytes | None:
    """A digest, since an address or a header may hold a secret. None for an object that does not say what it is."""
    facts: tuple[object, ...]
    if isinstance(model, Endpoint):
        headers = [header for header in model.headers if header[0] not in _CREDENTIALS]
        facts = model.provider, model.name, model.url, model.default_protocol, headers
    elif isinstance(key := getattr(model, "reuse_key", None), str):
        facts = type(model).__qualname__, key, agent  # Unlike a provider, an object is told which agent asks.
    else:
        return None
    return hashlib.sha256(ascii(facts).encode() + bytes(params)).digest()


def checked_source(reuse: object, config: RunConfig) -> str | None:
    """The session to reuse. Refuses a model whose answers could not be told from another's."""
    if reuse is None:
        return None
    if not isinstance(reuse, str):
        raise Refused(f"`reuse` must be the id of a session, such as result.session, not {reuse!r:.80}")
    for agent, binding in config.bindings.items():
        for model in binding.models:
            if model.identity is None:
                raise Refused(
                    f"nothing can be reused for the agent {agent!r}: its model, a {type(model.model).__name__}, has "
                    "no `reuse_key`. Give it that attribute, with a text that names the model and its settings"
                )
    return session_id(reuse)
