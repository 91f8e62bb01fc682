"""Searches of directed graphs of names. None recurses, since a generated chain may be very long."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

Successors: TypeAlias = Mapping[str, Collection[str]]
"""Maps each node to the nodes that its edges lead to. Every node is a key, even one with no edges."""


def successors(pairs: Iterable[tuple[str, str]], nodes: Iterable[str] = ()) -> dict[str, list[str]]:
    """Build a graph from (source, target) pairs. Its nodes are in order of first mention."""
    graph: dict[str, list[str]] = {node: [] for node in nodes}
    for source, target in pairs:
        graph.setdefault(source, []).append(target)
        graph.setdefault(target, [])
    return graph


def topological_order(graph: Successors) -> tuple[str, ...]:
    """Sort an acyclic graph topologically. Ties keep the order of the graph's keys."""
    nodes = list(graph)
    rank = {node: index for index, node in enumerate(nodes)}
    in_degree = Counter(target for targets in graph.values() for target in targets)
    ready = [rank[node] for node in nodes if not in_degree[node]]
    order = []
    while ready:
        order.append(node := nodes[heapq.heappop(ready)])
        for target in graph[node]:
            in_degree[target] -= 1
            if not in_degree[target]:
                heapq.heappush(ready, rank[target])
    return tuple(order)


def cycles(graph: Successors) -> Iterator[list[str]]:
    """A path such as `[a, b, a]` for each edge that closes a cycle. That edge is the path's last."""
    done: set[str] = set()
    for start in graph:
        # The current path of the depth-first search: each node, with its successors that are still to visit.
        stack = {start: iter(dict.fromkeys(graph[start]))} if start not in done else {}
        while stack:
            node = next(stack[next(reversed(stack))], None)
            if node is None:
                done.add(stack.popitem()[0])
            elif node in stack:
                path = list(stack)
                yield [*path[path.index(node) :], node]
            elif node not in done:
                stack[node] = iter(dict.fromkeys(graph[node]))


def reachable(graph: Successors, starts: Iterable[str], found: set[str] | None = None) -> set[str]:
    """Add the nodes that one or more edges lead to from `starts` to `found`. Nodes in `found` are not searched."""
    found = set() if found is None else found
    waiting = list(starts)
    while waiting:
        new = {node for node in graph[waiting.pop()] if node not in found}
        found |= new
        waiting.extend(new)
    return found


def roots(graph: Successors) -> list[str]:
    """The nodes with no incoming edge, and the nodes of each cycle that no outside edge enters."""
    # A start that a sweep keeps can be reached only from a later start. Sweeping the starts in reverse drops those,
    # which leaves one node of each strongly connected component that has no incoming edge.
    starts = _sweep(graph, reversed(_sweep(graph, graph)))
    backwards = successors(((target, node) for node in graph for target in graph[node]), graph)
    found = reachable(backwards, starts, set(starts))
    return [node for node in graph if node in found]


def _sweep(graph: Successors, nodes: Iterable[str]) -> list[str]:
    """Keep each of `nodes` that cannot be reached from an earlier node in that sequence."""
    starts = []
    found: set[str] = set()
    for node in nodes:
        if node not in found:
            starts.append(node)
            reachable(graph, [node], found)
    return starts
