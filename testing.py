"""For testing topologies: a model that needs no provider, a search for races, a replay, and a check of any log."""

from .runtime.models.scripted import ScriptedModel, call
from .runtime.replay.findings import Departure, Replayed
from .runtime.replay.replayer import replay
from .runtime.simulation.checker import Violation, check_log
from .runtime.simulation.message_checker import check_messages
from .runtime.simulation.search import Divergence, Report, simulate
from .runtime.virtual_clock import VirtualClock

__all__ = [
    "Departure",
    "Divergence",
    "Replayed",
    "Report",
    "ScriptedModel",
    "Violation",
    "VirtualClock",
    "call",
    "check_log",
    "check_messages",
    "replay",
    "simulate",
]
