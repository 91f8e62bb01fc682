"""The work, defined once for every system. Only the standard library is used, since each peer's environment runs it."""

from dataclasses import dataclass, replace
from typing import Literal

PADDING = "x" * 200
INSTRUCTION = "Look up each page in turn, and then answer."
PROMPT = "Begin."
ANSWER = "I have read all of the pages, and each one of them says the same thing."
MODEL = "mock"
PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"

NAMES = {
    "tellask": "tellask",
    "first": "Release 0.1.0",
    "limit": "No runtime",
    "autogen": "AutoGen core",
    "langgraph": "LangGraph",
    "adk": "Google ADK",
    "openai_agents": "OpenAI Agents",
    "served": "tellask serve",
    "restate": "Restate",
    "dbos": "DBOS",
    "one_worker": "One worker",
    "two_workers": "Two workers",
}
FIRST_COMMIT = "e06b3b572afa7593575175cc9e4b362643122e12"
WORKERS = {"one_worker": 1, "two_workers": 2}
OURS = ("tellask", "first", "served", *WORKERS)
PEERS = ("autogen", "langgraph", "adk", "openai_agents", "restate", "dbos")
OFFLINE = ("restate", "dbos")
"""These run only in a network namespace that has nothing but loopback."""
IMPORTS = {
    "tellask": "from tellask import System, Topology",
    "first": "from tellask import System, Topology",
    "autogen": "from autogen_core import RoutedAgent, SingleThreadedAgentRuntime",
    "langgraph": "from langgraph.graph import StateGraph",
    "adk": "from google.adk import Agent, Runner",
    "openai_agents": "from agents import Agent, Runner",
}
"""Names and not bare packages, because a lazy package or a namespace would load nothing."""

_RUNTIMES = ("tellask", "first", "limit", "autogen", "langgraph", "adk")
_ALL = (*_RUNTIMES, "openai_agents")
_WITH_ENTITIES = ("tellask", "served", "limit", "restate", "dbos")


@dataclass(frozen=True)
class Work:
    name: str
    label: str
    shape: Literal["fan_out", "sessions", "turns", "asks", "runs", "import"]
    """The function of each system's module that does it."""
    agents: int = 1
    steps: int = 1
    systems: tuple[str, ...] = _RUNTIMES
    unit: Literal["events/s", "turns/s", "asks/s", "runs/s", "agents/s", "s"] = "events/s"
    repeats: int = 3
    durable: bool = True
    pause_seconds: float = 0
    together: bool = False
    """No agent records anything until all have started, so their memory is measured too."""
    gc_threshold: int | None = None
    """The collector's first threshold, in place of Python's."""
    http: bool = False
    busy_seconds: float = 0
    """A coroutine computes on the same loop for this long. The agent then ends with the event that it has begun."""
    at_once: bool = False
    """An entity's asks are all sent before any is answered."""

    @property
    def title(self) -> str:
        return self.label.format(agents=f"{self.agents:,}", steps=f"{self.steps:,}")

    @property
    def counts(self) -> bool:
        """Whether each step is a request that adds one to a counter."""
        return self.shape in ("asks", "runs")

    def scaled(self, scale: float) -> "Work":
        if self.agents == 1:
            return replace(self, steps=max(1, round(self.steps * scale)))
        return replace(self, agents=max(2, round(self.agents * scale)))

    def warm_up(self) -> "Work":
        return replace(self, agents=min(self.agents, 5), steps=min(self.steps, 4), pause_seconds=0, busy_seconds=0)


_FAN_OUT = "{agents} agents x {steps} events"
_TURNS = "{agents} llm agents x {steps} turns"
_LIVE = "{agents} agents live at once"
_LONE = "One agent, {steps} appends"
_ONE = "One entity, {steps} asks"
_ENTITIES = "{agents} entities x {steps} asks"
_TOGETHER = {"unit": "agents/s", "durable": False, "together": True}
_CROWD = {"agents": 100_000, "systems": ("tellask", "first", "limit"), **_TOGETHER}
WORKS = {
    work.name: work
    for work in (
        Work("memory", f"{_FAN_OUT}, in memory", "fan_out", 1000, 10, repeats=5, durable=False),
        Work("sqlite", f"{_FAN_OUT}, SQLite", "fan_out", 1000, 10, repeats=5),
        Work("turns", f"{_TURNS}, in-process model", "turns", 100, 4, _ALL, "turns/s", repeats=5),
        Work("http", f"{_TURNS}, streamed over HTTP", "turns", 100, 4, _ALL, "turns/s", http=True),
        Work("sessions", "{agents} sessions x {steps} events, SQLite", "sessions", 1000, 10, repeats=5),
        Work("steps", "{agents} agents x {steps} steps of 100 ms", "fan_out", 1000, 3, unit="s", pause_seconds=0.1),
        Work("lone", f"{_LONE} in turn", "sessions", 1, 1000),
        Work("busy", f"{_LONE} beside a busy coroutine", "sessions", 1, 1000, busy_seconds=2),
        Work("live", _LIVE, "fan_out", 10_000, **_TOGETHER),
        Work("crowd", _LIVE, "fan_out", **_CROWD),
        Work("crowd_gc", f"{_LIVE}, gc_threshold=100_000", "fan_out", gc_threshold=100_000, **_CROWD),
        Work("import", "Import", "import", systems=tuple(IMPORTS), unit="s"),
        Work("entities", _ENTITIES, "asks", 200, 10, _WITH_ENTITIES, "asks/s"),
        Work("at_once", f"{_ONE} at once", "asks", 1, 200, _WITH_ENTITIES, "asks/s", at_once=True),
        Work("in_turn", f"{_ONE} in turn", "asks", 1, 200, _WITH_ENTITIES, "asks/s"),
        Work("serve_runs", "{agents} sessions x {steps} runs, served", "runs", 200, 10, tuple(WORKERS), "runs/s"),
        Work("serve_entities", f"{_ENTITIES}, served", "asks", 200, 10, tuple(WORKERS), "asks/s"),
    )
}


async def look_up(page: int) -> str:
    """Gives the text of a page."""
    return PADDING
