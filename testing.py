"""For testing topologies without a provider."""

from .runtime.models.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
