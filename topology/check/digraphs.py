"""Searches of directed graphs of names. None recurses, since a generated chain may be very long."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

Successors: TypeAlias = Mapping[str, Collection[str]]
"""Has a key for every node."""


def successors(pairs: Iterable[tuple[str, str]], nodes: Iterable[str] = ()) -> dict[str, list[str]]:
    """The graph of these edges, with its nodes in order of first mention."""
    graph: dict[str, list[str]] = {node: [] for node in nodes}
    for source, target in pairs:
        graph.setdefault(source, []).append(target)
        graph.setdefault(target, [])
    return graph


def ordered(graph: Successors) -> tuple[str, ...]:
    """Each node after all that lead to it, and otherwise in the graph's own order. There must be no cycle."""
    nodes = list(graph)
    rank = {node: index for index, node in enumerate(nodes)}
    awaited = Counter(target for targets in graph.values() for target in targets)
    ready = [rank[node] for node in nodes if not awaited[node]]
    order = []
    while ready:
        order.append(node := nodes[heapq.heappop(ready)])
        for target in graph[node]:
            awaited[target] -= 1
            if not awaited[target]:
                heapq.heappush(ready, rank[target])
    return tuple(order)


def cycles(graph: Successors) -> Iterator[list[str]]:
    """A path such as `[a, b, a]` for each edge that closes a cycle. That edge is the path's last."""
    done: set[str] = set()
    for start in graph:
        # The nodes on the way down, each with the successors that it has left.
        trail = {start: iter(dict.fromkeys(graph[start]))} if start not in done else {}
        while trail:
            node = next(trail[next(reversed(trail))], None)
            if node is None:
                done.add(trail.popitem()[0])
            elif node in trail:
                path = list(trail)
                yield [*path[path.index(node) :], node]
            elif node not in done:
                trail[node] = iter(dict.fromkeys(graph[node]))


def below(graph: Successors, starts: Iterable[str], found: set[str] | None = None) -> set[str]:
    """What one or more edges lead to from `starts`. It adds to `found`, and does not search what is there again."""
    found = set() if found is None else found
    waiting = list(starts)
    while waiting:
        new = {node for node in graph[waiting.pop()] if node not in found}
        found |= new
        waiting.extend(new)
    return found


def entrances(graph: Successors) -> list[str]:
    """The nodes that nothing leads to, other than what they lead to themselves."""
    # A sweep's start can be reached only from later starts, so a second sweep, backwards, keeps one for each group.
    starts = _sweep(graph, reversed(_sweep(graph, graph)))
    backwards = successors(((target, node) for node in graph for target in graph[node]), graph)
    found = below(backwards, starts, set(starts))
    return [node for node in graph if node in found]


def _sweep(graph: Successors, nodes: Iterable[str]) -> list[str]:
    """Those of `nodes` that no earlier one leads to."""
    starts = []
    found: set[str] = set()
    for node in nodes:
        if node not in found:
            starts.append(node)
            below(graph, [node], found)
    return starts
