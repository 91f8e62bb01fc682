"""Finds the functions that will decode a value by their input's annotation, and writes it so that they get it equal.

A value that no annotation will read stays in its usual form. So the model that an agent returns to the caller keeps
its serialization aliases, and leaves out its excluded fields.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..check import digraphs
from ..errors import NotJSON, ShapeError
from ..plain import SCALARS
from ..records import is_record
from ..specs import Agent, Entity, Graph, Loop, Map, Sequence
from ..values import Json, decode, encode
from .aliases import located
from .hints import class_of, is_union, options, reachable
from .shapes import Shape, shape_of

Port = str
"""`in NAME` or `out NAME`: an agent's input or its output."""


class Readers:
    def __init__(self, agents: Mapping[str, Agent], inputs: Mapping[str, Shape]) -> None:
        self._entities = {name for name, spec in agents.items() if isinstance(spec, Entity)}
        self._types: dict[Port, dict[str, dict[type, Any]]] = {}
        """For each port, the functions that it may lead to, and the type as which each reads a class of record."""
        typed = {name: types for name, shape in inputs.items() if (types := _record_types(shape.annotation))}
        if typed:
            flows = (flow for name, spec in agents.items() for flow in _flows(name, spec))
            sources = digraphs.successors(((to, source) for source, to in flows), (f"in {name}" for name in typed))
            for name, types in typed.items():
                for port in {f"in {name}", *digraphs.reachable(sources, [f"in {name}"])}:
                    self._types.setdefault(port, {})[name] = types

    def reached_by(self, agents: Iterable[str]) -> list[str]:
        """The typed functions to which these agents may give a value, as their output or in a message."""
        ports = [*(f"out {name}" for name in agents), *(f"in {name}" for name in self._entities)]
        return sorted({name for port in ports for name in self._types.get(port, ())})

    def encode_input(self, agent: str, value: object, what: str = "the input") -> Json:
        return self._encode(f"in {agent}", value, what) if self._types else encode(value, what)

    def encode_output(self, agent: str, value: object, what: str = "the output") -> Json:
        return self._encode(f"out {agent}", value, what) if self._types else encode(value, what)

    def encode_message(self, agent: str, value: object, what: str) -> Json:
        """An entity takes a message as its input. Any other agent takes it as plain data."""
        return self.encode_input(agent, value, what) if agent in self._entities else encode(value, what)

    def _encode(self, port: Port, value: object, what: str) -> Json:
        data, readers = encode(value, what), self._types.get(port)
        if not readers or type(value) in SCALARS:
            return data
        holder = [decode(data)]
        pending = list(located([value], holder))
        while pending:
            member, parent, key = pending.pop()
            forms = {
                bytes(_written(member, hint, f"{what}, which goes to {name!r},"))
                for name, types in (readers.items() if is_record(type(member)) else ())
                for hint in _hints_for(member, types)
            }
            if len(forms) > 1:
                raise NotJSON(f"{what} goes to functions whose annotations need it in different forms")
            if forms:
                parent[key] = decode(Json(forms.pop()))
            elif isinstance(parent[key], list | dict):
                pending += located(member, parent[key])
        return encode(holder[0], what)


def _written(record: object, hint: Any, what: str) -> Json:
    try:
        return shape.encode(record, what) if (shape := shape_of(hint)) else encode(record, what)
    except ShapeError as error:
        raise NotJSON(f"{what} would not come back from the log: {error}") from None


def _hints_for(record: object, types: dict[type, Any]) -> list[Any]:
    """That of the nearest class that is named, if any is."""
    return [types[cls] for cls in map(class_of, type(record).__mro__) if cls in types][:1]


def _record_types(annotation: Any) -> dict[type, Any]:
    """Each class of record that an annotation names, with the outermost union or annotation that offers it."""
    types: dict[type, Any] = {}
    for part in reachable(annotation, into_pydantic=True):
        for cls in filter(is_record, map(class_of, options(part))):
            if cls not in types or (is_union(part) and len(options(part)) > len(options(types[cls]))):
                types[cls] = part
    return types


def _flows(name: str, spec: Agent) -> Iterator[tuple[Port, Port]]:
    """Where an agent passes a value on, whole or in parts."""
    first = last = [spec.agent] if isinstance(spec, Entity) else [*spec.children, *getattr(spec, "hands_off_to", ())]
    links: list[tuple[str, str]] = []
    if isinstance(spec, Sequence):
        first, last, links = first[:1], last[-1:], list(itertools.pairwise(spec.steps))
    elif isinstance(spec, Loop):
        links = [(spec.body, spec.body)]
    elif isinstance(spec, Graph):
        links = [(edge.source, edge.to) for edge in spec.links]
        sources, targets = map(set, zip(*links, strict=True))
        first, last = list(sources - targets), list(targets - sources)
    elif isinstance(spec, Map) and spec.streams:
        first, last = [] if spec.source else first, []
    elif isinstance(spec, Map) and isinstance(spec.over, str) and "input" not in spec.over:
        first = []
    yield from ((f"in {name}", f"in {child}") for child in first)
    yield from ((f"out {source}", f"in {target}") for source, target in links)
    yield from ((f"out {child}", f"out {name}") for child in last)
