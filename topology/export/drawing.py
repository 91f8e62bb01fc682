"""A topology as a Mermaid flowchart or a DOT graph. Users' text is escaped, so it cannot break out of a label."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..specs import Agent, Entity, Graph, Loop, Map, Router, Sequence
from ..templates import describe
from ..topology import Topology

_LABEL_CHARACTERS = 60


class _Arrow(NamedTuple):
    source: str
    target: str
    label: str = ""
    dynamic: bool = False
    """Whether an agent chooses at run time to follow this arrow. Such arrows are drawn dashed."""


def mermaid(topology: Topology) -> str:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r"[^\w .,()\[\]=!?+/-]", lambda m: f"#{ord(m[0])};", _short(line)) for line in lines)
        return f'"{"<br/>".join(escaped)}"'

    ids = _ids(topology)
    lines = ["flowchart TD"]
    for name, agent in topology.agents.items():
        left, right = ("[(", ")]") if name in topology.entities else ("([", "])") if agent.children else ("[", "]")
        lines.append(f"  {ids[name]}{left}{quoted(*_caption(name, agent))}{right}")
    for node, caption in _schedules(topology):
        lines.append(f"  {ids[node]}>{quoted(*caption)}]")
    for arrow in _arrows(topology):
        label = f"|{quoted(arrow.label)}|" if arrow.label else ""
        lines.append(f"  {ids[arrow.source]} {'-.->' if arrow.dynamic else '-->'}{label} {ids[arrow.target]}")
    if topology.root:
        lines.append(f"  style {ids[topology.root]} stroke-width:3px")
    return "\n".join(lines)


def dot(topology: Topology) -> str:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", _short(line)).replace("&", "&amp;") for line in lines)
        return '"' + r"\n".join(escaped) + '"'

    ids = _ids(topology)
    lines = [f"digraph {quoted(topology.name)} {{", "  node [shape=box];"]
    for name, agent in topology.agents.items():
        style = ", style=rounded" * bool(agent.children) + ", penwidth=2" * (name == topology.root)
        style += ", shape=cylinder" * (name in topology.entities)
        lines.append(f"  {ids[name]} [label={quoted(*_caption(name, agent))}{style}];")
    for node, caption in _schedules(topology):
        lines.append(f"  {ids[node]} [label={quoted(*caption)}, shape=note];")
    for arrow in _arrows(topology):
        style = ", style=dashed" * arrow.dynamic
        lines.append(f"  {ids[arrow.source]} -> {ids[arrow.target]} [label={quoted(arrow.label)}{style}];")
    return "\n".join([*lines, "}"])


def _ids(topology: Topology) -> dict[str, str]:
    """A generated id for each agent and schedule, since a name may be a keyword of Mermaid or DOT."""
    return {name: f"n{number}" for number, name in enumerate([*topology.agents, *map(_node_of, topology.schedules)])}


def _node_of(schedule: str) -> str:
    """A name for a schedule's node that no agent can have."""
    return f"schedule {schedule}"


def _schedules(topology: Topology) -> Iterator[tuple[str, list[str]]]:
    for name, schedule in topology.schedules.items():
        yield _node_of(name), [name, "(schedule)", f"{schedule.cron} {schedule.timezone}"]


def _short(text: str) -> str:
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _LABEL_CHARACTERS else line[: _LABEL_CHARACTERS - 3] + "..."


def _caption(name: str, agent: Agent) -> list[str]:
    join = f", join {rule}" if (rule := getattr(agent, "join", "all")) != "all" else ""
    key = f", key {describe(agent.key)}" if isinstance(agent, Entity) and agent.key else ""
    return [name, f"({agent.kind}{join}{key})", *([agent.description] if agent.description else [])]


def _arrows(topology: Topology) -> Iterator[_Arrow]:
    for name, agent in topology.agents.items():
        match agent:
            case Sequence():
                yield from (_Arrow(name, step, f"step {number}") for number, step in enumerate(agent.steps, 1))
            case Map():
                yield _Arrow(name, agent.agent, f"each of {'its source' if agent.source else describe(agent.over)}")
            case Loop():
                label = f"until {describe(agent.until)}" if agent.until else f"{agent.max_rounds} rounds"
                yield _Arrow(name, agent.body, label)
            case Router():
                yield from (_Arrow(name, route.to, f"when {describe(route.when)}") for route in agent.routes)
                yield from [_Arrow(name, agent.default, "otherwise")] if agent.default else []
            case Graph():
                targets = {edge.to for edge in agent.links}
                yield from (_Arrow(name, node, "starts") for node in agent.children if node not in targets)
                yield from (
                    _Arrow(e.source, e.to, f"when {describe(e.when)}" if e.when else "then") for e in agent.links
                )
            case Entity():
                yield _Arrow(name, agent.agent, "each message")
            case _:
                yield from (_Arrow(name, child) for child in agent.children)
        for key, label in (("calls", "calls"), ("asks", "asks"), ("tells", "tells"), ("hands_off_to", "hands off")):
            yield from (_Arrow(name, target, label, True) for target in getattr(agent, key, ()))
    for name, schedule in topology.schedules.items():
        yield _Arrow(_node_of(name), schedule.entity, f"tells {schedule.key}")
