"""Finds keys that are indented one level too much or too little.

Each such key is reported and then moved to where it belongs, so that it is not also reported as missing there.
"""

import re
from dataclasses import replace
from typing import Any

from ..specs import KINDS, Agent, Edge, Memory, Retry, Route, Spec
from .keys import AGENT_KEYS, TOP_KEYS, keys_of
from .nodes import Node, Report

_NESTED: dict[str, type[Spec]] = {"retry": Retry, "memory": Memory, "routes": Route, "edges": Edge, "params": Spec}
_KEY_INSIDE_TEXT = re.compile(r"""^[ ]+(tools|output):\s*(?:[\[-]\s*)?["']?[A-Za-z_][\w.]*:[A-Za-z_]""", re.MULTILINE)

Members = dict[Any, Node]


def misplaced(key: str, agent: str | None) -> str:
    """The error message for a key of an agent that is indented differently from the agent's other keys."""
    owner = "an agent" if agent is None else f"the agent {agent!r}"
    return f"{key!r} is at the wrong level: it probably belongs to {owner}, level with its 'kind'"


def move_misplaced_keys(document: Node, report: Report) -> Node:
    """Report each misplaced key, and return a copy of the document in which those keys are moved."""
    top = document.members()
    if top is None or "agents" not in top:
        return document
    agents = {} if top["agents"].value is None else top["agents"].members()
    if agents is None:
        return document
    agents = _Layout(top, agents, report).move_misplaced_keys()
    return replace(document, value=top | {"agents": replace(top["agents"], value=agents)})


class _Layout:
    def __init__(self, top: Members, agents: Members, report: Report) -> None:
        self._top = top
        self._nodes = agents
        self._report = report
        self._members = {name: members for name, node in agents.items() if (members := node.members()) is not None}

    def move_misplaced_keys(self) -> Members:
        """Move every misplaced key, and return the new members of `agents`."""
        for key, node in list(self._top.items()):
            if key in TOP_KEYS or str(key).startswith("x-"):
                continue
            if _is_agent(node):
                self._move_to_agents(key, self._top.pop(key))
            elif key in AGENT_KEYS and _follows(node, self._top["agents"]) and not _is_section(f"{key}s", node):
                self._move_to_agent(key, self._top.pop(key), self._owner(key, node))
        for name, node in list(self._nodes.items()):
            if _is_agent(node) or name not in (*AGENT_KEYS, *TOP_KEYS) or _has_agent_keys(name, node):
                continue
            del self._nodes[name]
            self._members.pop(name, None)
            if name in TOP_KEYS:
                self._move_to_top(name, node)
            else:
                self._move_to_agent(name, node, self._owner(name, node))
        for name in list(self._members):
            self._look_inside(name)
        return {
            name: replace(node, value=self._members[name]) if name in self._members else node
            for name, node in self._nodes.items()
        }

    def _look_inside(self, name: str) -> None:
        members = self._members[name]
        own = _keys(members)
        for key, node in list(members.items()):
            if key not in own:
                if _is_agent(node) and key not in self._nodes and key not in AGENT_KEYS:
                    self._move_to_agents(key, members.pop(key))
                elif key not in self._top and _is_section(key, node):
                    self._move_to_top(key, members.pop(key))
            elif key in _NESTED:
                if (cls := _NESTED[key]) in (Route, Edge) and (items := node.items()):
                    members[key] = replace(node, value=[self._move_out(name, item, cls) for item in items])
                else:
                    members[key] = self._move_out(name, node, cls)
            elif key in ("instruction", "prompt", "description"):
                found = _KEY_INSIDE_TEXT.search(text := "\n".join(line for _, line in node.source[1:]))
                if found and found[1] in own and found[1] not in members:
                    line = node.source[1 + text.count("\n", 0, found.start())][0]
                    self._report.add(node, (), f"{misplaced(found[1], name)}; here it is part of the {key}", line)

    def _move_out(self, name: str, node: Node, cls: type[Spec]) -> Node:
        """Move keys of the agent `name` out of `node`, a nested value into which they were indented by mistake."""
        inner = node.members() or {}
        own = _keys(self._members[name])
        strays = [key for key in inner if key in own and key not in keys_of(cls) and key not in self._members[name]]
        # This is `params`. A provider's parameter may be named like an agent's key, but then its value is an object or
        # a list of objects.
        if cls is Spec:
            strays = [key for key in strays if key in _NESTED or not _holds_objects(inner[key])]
        for key in strays:
            self._move_to_agent(key, inner.pop(key), name)
        return replace(node, value=inner) if strays else node

    def _owner(self, key: str, stray: Node) -> str | None:
        """The agent that a misplaced key most likely belongs to: the nearest above that takes the key and lacks it."""
        fitting = [name for name, members in self._members.items() if key in _keys(members) and key not in members]
        above = [name for name in fitting if _follows(stray, self._nodes[name])]
        return above[-1] if above else next(iter(fitting), None)

    def _move_to_agent(self, key: str, node: Node, owner: str | None) -> None:
        self._report.add(node, (), misplaced(key, owner))
        if owner is not None:
            self._members[owner][key] = node

    def _move_to_agents(self, name: str, node: Node) -> None:
        self._report.add(node, (), f"{name!r} is at the wrong level: an agent belongs directly under 'agents'")
        if name not in self._nodes:
            self._nodes[name] = node
            if (members := node.members()) is not None:
                self._members[name] = members

    def _move_to_top(self, key: str, node: Node) -> None:
        self._report.add(node, (), f"{key!r} is at the wrong level: it belongs at the top, beside 'agents'")
        self._top.setdefault(key, node)


def _follows(node: Node, other: Node) -> bool:
    return (node.line or 0) >= (other.line or 0)


def _is_agent(node: Node) -> bool:
    return isinstance(node.value, Agent) or "kind" in (node.members() or ())


def _has_agent_keys(name: str, node: Node) -> bool:
    """Whether an entry of `agents` that is named like a key is really an agent whose `kind` is missing."""
    return name not in ("models", "mcp", "state", "schedules", "params") and not AGENT_KEYS.isdisjoint(
        node.members() or ()
    )


def _keys(agent: Members) -> frozenset[str]:
    kind = agent["kind"].value if "kind" in agent else None
    cls = KINDS.get(kind.lower()) if isinstance(kind, str) else None
    return AGENT_KEYS if cls is None else frozenset(keys_of(cls))


def _holds_objects(node: Node) -> bool:
    return any(item.members() is not None for item in node.items() or [node])


def _is_section(key: str, node: Node) -> bool:
    """Whether this is a top-level section. `models: fast` is not: it is a misspelling of an agent's `model`."""
    return key == "root" or (key in ("models", "mcp", "state", "limits", "schedules") and node.members() is not None)
