"""Constraints that a spec's field can declare with `Annotated`. load/reader.py enforces them."""

import enum
from dataclasses import dataclass

ALWAYS_AVAILABLE = ("input", "task", "state")
VARIABLES = (*ALWAYS_AVAILABLE, "output", "round")
"""Every name that a template or an expression can be given."""


class Role(enum.Enum):
    """What a value refers to, or how it is used."""

    CHILD = enum.auto()
    CALLEE = enum.auto()
    HANDOFF = enum.auto()
    LISTENER = enum.auto()
    HANDLER = enum.auto()
    ASKED = enum.auto()
    TOLD = enum.auto()
    """An entity that a model may tell. A function's `LISTENER` may also be an agent of its own run."""
    SCHEDULED = enum.auto()
    ROOT = enum.auto()
    MODEL = enum.auto()
    FALLBACK = enum.auto()
    TEMPLATE = enum.auto()
    EXPRESSION = enum.auto()
    FUNCTION = enum.auto()
    SOURCE = enum.auto()
    SINK = enum.auto()
    TOOL = enum.auto()
    MCP_TOOL = enum.auto()
    REDUCER = enum.auto()
    TYPE = enum.auto()
    EDGES = enum.auto()
    DURATION = enum.auto()
    ENTITY_KEY = enum.auto()
    CRON = enum.auto()
    TIMEZONE = enum.auto()


RUNS_AN_AGENT = (Role.CHILD, Role.CALLEE, Role.HANDOFF, Role.HANDLER, Role.ROOT)
"""The roles of a name whose agent is run there, rather than sent a message."""


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. An `open` range leaves out `low` itself."""

    low: float
    high: float | None = None
    open: bool = False

    def __contains__(self, number: float) -> bool:
        return (number > self.low if self.open else number >= self.low) and (self.high is None or number <= self.high)

    def __str__(self) -> str:
        if self.high is not None:
            return f"from {self.low} to {self.high}"
        return f"above {self.low}" if self.open else f"at least {self.low}"


@dataclass(frozen=True)
class Regex:
    """Text that must match `pattern`. The error message quotes `wanted` and never the text, which may be a secret."""

    pattern: str
    wanted: str


@dataclass(frozen=True)
class OneOrMore:
    """A list of strings, which may be written as a single string if it has one item."""
