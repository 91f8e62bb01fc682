"""The keys that each spec takes, and the error messages for unknown keys."""

import functools
import re
from collections.abc import Collection, Mapping

import msgspec

from ..specs import KINDS, LLM, Agent, Graph, McpServer, ModelSpec, Schedule, Spec, TopologySpec
from ..wording import closest, excerpt, listing

_SYNONYMS = {
    "type": "kind",
    "system": "instruction",
    "system_prompt": "instruction",
    "retries": "retry",
    "max_attempts": "attempts",
    "max_iterations": "max_rounds",
    "function": "run",
    "handler": "agent",
    "ttl": "keep",
    "tz": "timezone",
    "input": "message",
    "reducer": "reduce",
    "api_key": "api_key_env",
    "model": "name",
    "if": "when",
    "source": "from",
    "target": "to",
    "handoffs": "hands_off_to",
    "mcp_servers": "mcp",
    "mcpservers": "mcp",
}
_REST_OF_CRON = re.compile(r"[0-9]|(?i:mon|tue|wed|thu|fri|sat|sun)\b|\w+ +[*0-9]")
_PROVIDER_PARAMS = ("temperature", "top_p", "max_tokens", "seed", "stop", "reasoning_effort")


@functools.cache
def fields_of(cls: type[Spec]) -> Mapping[str, msgspec.structs.FieldInfo]:
    """The spec's fields, by their keys as a file spells them."""
    return {field.encode_name: field for field in msgspec.structs.fields(cls)}


@functools.cache
def required_of(cls: type[Spec]) -> tuple[str, ...]:
    return tuple(key for key, field in fields_of(cls).items() if field.required)


def keys_of(cls: type[Spec]) -> tuple[str, ...]:
    """Every key that a file may give for this spec. For an agent that includes `kind`."""
    return ("kind", *fields_of(cls)) if issubclass(cls, Agent) else tuple(fields_of(cls))


AGENT_KEYS = frozenset(key for cls in KINDS.values() for key in keys_of(cls))
TOP_KEYS = keys_of(TopologySpec)


def intended(key: str, known: Collection[str]) -> str | None:
    """The known key that an unknown key is probably a synonym or a misspelling of."""
    synonym = _SYNONYMS.get(key.lower())
    return synonym if synonym in known else closest(key, known)


def explain_unknown(key: str, cls: type[Spec]) -> tuple[str, str | None]:
    """A message about a key that `cls` does not take, and the key that was probably meant."""
    known = keys_of(cls)
    if issubclass(cls, Agent) and key in AGENT_KEYS:
        owners = listing(kind for kind, other in KINDS.items() if key in keys_of(other))
        # Each composite kind has its own key for its children (steps, branches, body...), and users mix them up.
        mixed_up = required_of(cls) and any(key in required_of(other) for other in KINDS.values())
        meant = required_of(cls)[0] if mixed_up else None
        hint = f"; did you mean {meant!r}?" if meant else ""
        return f"{key!r} is a key of {owners} agents, not of {cls.kind} agents{hint}", meant
    if cls in (LLM, ModelSpec) and key in _PROVIDER_PARAMS:
        return f"unknown key {key!r}; what the provider should get goes under 'params'", None
    if cls is McpServer and key == "args":
        return "unknown key 'args'; they follow the program in 'command', as in [uvx, mcp-server-time]", None
    if cls is McpServer and key in ("type", "transport"):
        return f"unknown key {key!r}; a 'command' means stdio, and a 'url' streamable HTTP", None
    if cls is Graph and key == "nodes":
        return "unknown key 'nodes'; a graph's nodes are the agents that its 'edges' name", None
    if cls is Schedule and key == "agent":
        return "unknown key 'agent'; a schedule tells an 'entity', whose handler gets the message", "entity"
    if cls is Schedule and _REST_OF_CRON.match(key):
        return f"unknown key {excerpt(key)}; inside {{ }}, a cron line that holds a comma must be in quotes", None
    if meant := intended(key, known):
        return f"unknown key {excerpt(key)}; did you mean {meant!r}?", meant
    if cls is TopologySpec and key in AGENT_KEYS:
        return f"{key!r} is a key of an agent; the keys here are {listing(known)}", None
    return f"unknown key {excerpt(key)}; the keys here are {listing(known)}", None
