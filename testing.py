"""For testing topologies: a model that needs no provider, evaluation, a search for races, replay, and log checks."""

from .runtime.evaluation.api import EvaluationFailed, evaluate
from .runtime.evaluation.results import Case, Comparison, Evaluation, Trial
from .runtime.models.scripted import ScriptedModel, call
from .runtime.replay.findings import Departure, Replayed
from .runtime.replay.replayer import replay
from .runtime.simulation.invariants.log import Violation, check_log
from .runtime.simulation.invariants.messages import check_messages
from .runtime.simulation.search import Divergence, Report, simulate
from .runtime.virtual_clock import VirtualClock

__all__ = [
    "Case",
    "Comparison",
    "Departure",
    "Divergence",
    "Evaluation",
    "EvaluationFailed",
    "Replayed",
    "Report",
    "ScriptedModel",
    "Trial",
    "Violation",
    "VirtualClock",
    "call",
    "check_log",
    "check_messages",
    "evaluate",
    "replay",
    "simulate",
]
