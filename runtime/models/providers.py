"""Turns a model's name into a spec, and an endpoint into a client. Importing this does not import aiohttp."""

from typing import TYPE_CHECKING

from ...actors.errors import Refused
from ...topology.specs import ModelSpec
from .endpoints import Endpoint, endpoint
from .quirks import PROVIDERS

if TYPE_CHECKING:
    from .client import HttpModel

__all__ = ["Endpoint", "connect", "endpoint", "parse_model"]


def parse_model(text: str, base_url: str | None = None) -> ModelSpec:
    """Read `PROVIDER/NAME`. The name may hold slashes of its own."""
    prefix, _, name = text.strip().partition("/")
    for provider in PROVIDERS:
        if prefix == provider and name:
            return ModelSpec(provider=provider, name=name, base_url=base_url)
    raise Refused(
        f"{text!r} does not name a model: write openai/NAME, anthropic/NAME or ollama/NAME "
        "(for another provider that speaks OpenAI's protocol, openai/NAME and its base URL)"
    )


def connect(endpoint: Endpoint) -> "HttpModel":
    """The model at an endpoint. It opens nothing until its first request, so any thread may call this."""
    from .client import HttpModel

    return HttpModel(endpoint)
