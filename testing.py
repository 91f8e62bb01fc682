"""For testing topologies: a model that needs no provider, a search for races, and a check of any log."""

from .runtime.models.scripted import ScriptedModel, call
from .runtime.virtual_clock import VirtualClock
from .runtime.simulation.checker import Violation, check_log
from .runtime.simulation.search import Divergence, Report, simulate

__all__ = ["Divergence", "Report", "ScriptedModel", "Violation", "VirtualClock", "call", "check_log", "simulate"]
