"""A topology as nodes and edges, a Mermaid flowchart or a DOT graph. Users' text cannot break out of a label."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ..specs import Agent, Entity, Graph, Loop, Map, Router, Sequence, traits_of
from ..templates import describe
from ..topology import Topology

_LABEL_CHARACTERS = 60
_MERMAID_SHAPES = {"entity": ("[(", ")]"), "flow": ("([", "])"), "schedule": (">", "]")}


class DrawnNode(Struct, frozen=True):
    """An agent, whose `id` is its name, or a schedule."""

    id: str
    name: str
    kind: str
    note: str
    role: Literal["model", "code", "flow", "entity", "schedule"]


class DrawnEdge(Struct, frozen=True):
    """With `dynamic`, an agent chooses at run time whether to follow it. Such an edge is drawn dashed."""

    source: str
    target: str
    label: str = ""
    dynamic: bool = False


def mermaid(topology: Topology) -> str:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r"[^\w .,()\[\]=!?+/-]", lambda m: f"#{ord(m[0])};", _short(line)) for line in lines)
        return f'"{"<br/>".join(escaped)}"'

    ids = _ids(topology)
    lines = ["flowchart TD"]
    for node in nodes(topology):
        left, right = _MERMAID_SHAPES.get(node.role, ("[", "]"))
        lines.append(f"  {ids[node.id]}{left}{quoted(*_caption(node))}{right}")
    for arrow in edges(topology):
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
    for node in nodes(topology):
        style = ", style=rounded" * (node.role == "flow") + ", penwidth=2" * (node.id == topology.root)
        style += ", shape=cylinder" * (node.role == "entity") + ", shape=note" * (node.role == "schedule")
        lines.append(f"  {ids[node.id]} [label={quoted(*_caption(node))}{style}];")
    for arrow in edges(topology):
        style = ", style=dashed" * arrow.dynamic
        lines.append(f"  {ids[arrow.source]} -> {ids[arrow.target]} [label={quoted(arrow.label)}{style}];")
    return "\n".join([*lines, "}"])


def _ids(topology: Topology) -> dict[str, str]:
    """A generated id for each agent and schedule, since a name may be a keyword of Mermaid or DOT."""
    return {name: f"n{number}" for number, name in enumerate([*topology.agents, *map(_node_of, topology.schedules)])}


def _node_of(schedule: str) -> str:
    """A name for a schedule's node that no agent can have."""
    return f"schedule {schedule}"


def _short(text: str) -> str:
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _LABEL_CHARACTERS else line[: _LABEL_CHARACTERS - 3] + "..."


def _caption(node: DrawnNode) -> list[str]:
    return [node.name, f"({node.kind})", *([node.note] if node.note else [])]


def nodes(topology: Topology) -> Iterator[DrawnNode]:
    yield from (_agent_node(name, agent) for name, agent in topology.agents.items())
    for name, schedule in topology.schedules.items():
        yield DrawnNode(_node_of(name), name, "schedule", f"{schedule.cron} {schedule.timezone}", "schedule")


def _agent_node(name: str, agent: Agent) -> DrawnNode:
    join = f", join {rule}" if (rule := getattr(agent, "join", "all")) != "all" else ""
    key = f", key {describe(agent.key)}" if isinstance(agent, Entity) and agent.key else ""
    traits, texts = traits_of(agent.kind), (name, name, f"{agent.kind}{join}{key}", agent.description or "")
    if traits.entity:
        return DrawnNode(*texts, "entity")
    return DrawnNode(*texts, "flow" if agent.children else "model" if traits.converses else "code")


def edges(topology: Topology) -> Iterator[DrawnEdge]:
    for name, agent in topology.agents.items():
        match agent:
            case Sequence():
                yield from (DrawnEdge(name, step, f"step {number}") for number, step in enumerate(agent.steps, 1))
            case Map():
                yield DrawnEdge(name, agent.agent, f"each of {'its source' if agent.source else describe(agent.over)}")
            case Loop():
                label = f"until {describe(agent.until)}" if agent.until else f"{agent.max_rounds} rounds"
                yield DrawnEdge(name, agent.body, label)
            case Router():
                yield from (DrawnEdge(name, route.to, f"when {describe(route.when)}") for route in agent.routes)
                yield from [DrawnEdge(name, agent.default, "otherwise")] if agent.default else []
            case Graph():
                targets = {edge.to for edge in agent.links}
                yield from (DrawnEdge(name, node, "starts") for node in agent.children if node not in targets)
                yield from (
                    DrawnEdge(e.source, e.to, f"when {describe(e.when)}" if e.when else "then") for e in agent.links
                )
            case Entity():
                yield DrawnEdge(name, agent.agent, "each message")
            case _:
                yield from (DrawnEdge(name, child) for child in agent.children)
        for key, label in (("calls", "calls"), ("asks", "asks"), ("tells", "tells"), ("hands_off_to", "hands off")):
            yield from (DrawnEdge(name, target, label, True) for target in getattr(agent, key, ()))
    for name, schedule in topology.schedules.items():
        yield DrawnEdge(_node_of(name), schedule.entity, f"tells {schedule.key}")
