"""An agent whose nodes start as their edges are decided. Each sees its ancestors' writes, and no others."""

from collections import deque
from collections.abc import Iterator

from ....topology import specs
from ....topology.values import NULL, Json, record
from ...kernel.actor import Ref
from ...log.branch import Outcome
from ...log.events import Skipped
from ...log.failure import Failed
from ...log.state import Workspace, Write, require_agreement
from ...session.messages import Append
from .composite import Composite


class _Node:
    def __init__(self, name: str, index: int) -> None:
        self.name = name
        self.index = index
        self.sources: list[str] = []
        self.edges: list[specs.Edge] = []
        self.ancestors: set[int] = set()
        self.taken: dict[str, Json] = {}
        self.undecided = 0
        self.view: Workspace | None = None
        self.outcome: Outcome | None = None


class GraphActor(Composite[specs.Graph]):
    async def compose(self) -> Json:
        nodes = {name: _Node(name, index) for index, name in enumerate(self.spec.children)}
        self._nodes = list(nodes.values())
        for edge in self.spec.links:
            nodes[edge.source].edges.append(edge)
            nodes[edge.to].sources.append(edge.source)
            nodes[edge.to].undecided += 1
        for node in self._nodes:
            for source in node.sources:
                node.ancestors |= {nodes[source].index, *nodes[source].ancestors}
        ready = deque(node for node in self._nodes if not node.sources)
        started: list[_Node] = []

        def starts() -> Iterator[Ref | None]:
            while True:
                if ready:
                    started.append(ready.popleft())
                    yield self._start(started[-1])
                else:
                    yield None

        def on_end(position: int, outcome: Outcome) -> None:
            if outcome.error:
                raise Failed(outcome.error)
            started[position].outcome = outcome
            decided = [started[position]]
            for node in decided:
                for edge, taken in self._decide(node):
                    target = nodes[edge.to]
                    target.undecided -= 1
                    if taken and node.outcome:
                        target.taken[node.name] = node.outcome.output
                    if not target.undecided:
                        (ready if target.taken else decided).append(target)

        await self.supervise(starts(), len(nodes), on_end)
        skipped = tuple(node.name for node in self._nodes if not node.outcome)
        if skipped != next((event.agents for event in self.history.effects if isinstance(event, Skipped)), ()):
            await self.ask_session(Append(Skipped(run=self.run.id, branch=self.path, ordinal=0, agents=skipped)))
        self.join([self._combined(set(range(len(nodes))))])
        ends = [node for node in self._nodes if not node.edges]
        return _gathered(
            [node.name for node in ends], {node.name: node.outcome.output for node in ends if node.outcome}
        )

    def _start(self, node: _Node) -> Ref:
        before = self._combined(node.ancestors)
        node.view = Workspace(self.state.fork(), self.run.config.topology.state)
        node.view.apply(before.writes)
        child = self.child(
            node.name,
            f"{self.path}/{node.name}",
            node.index,
            _gathered(node.sources, node.taken) if node.sources else self.me.input,
            state=node.view.fork(),
            exchanges=self.me.exchanges + before.exchanges,
            after=tuple(sorted(node.ancestors)),
        )
        self.ran.append(child.branch)
        return self.spawn(child)

    def _decide(self, node: _Node) -> Iterator[tuple[specs.Edge, bool]]:
        """Each edge out of a node that has ended or was skipped, and whether it is taken."""
        outcome, view = node.outcome, node.view
        if outcome and view is not None:
            view.apply(outcome.writes)
        for edge in node.edges:
            yield edge, bool(outcome and (edge.when is None or self.evaluate("when", edge.when, outcome.output, view)))

    def _combined(self, indexes: set[int]) -> Outcome:
        """Combine these nodes' outcomes. Two writes can conflict unless one's node is an ancestor of the other's."""
        ran = [(node, node.outcome) for node in self._nodes if node.index in indexes and node.outcome]
        exclusive_writes: dict[str, list[tuple[int, Write]]] = {}
        for node, outcome in ran:
            for key, write in self.state.exclusive_writes(outcome.writes).items():
                exclusive_writes[key] = [
                    *(each for each in exclusive_writes.get(key, ()) if each[0] not in node.ancestors),
                    (node.index, write),
                ]
        for (_, first), *others in exclusive_writes.values():
            for _, write in others:
                require_agreement(first, write)
        return Outcome.combine([outcome for _, outcome in ran])


def _gathered(declared: list[str], outputs: dict[str, Json]) -> Json:
    """One declared source gives its output as it is, and several an object of those that gave one."""
    if len(declared) == 1:
        return outputs.get(declared[0], NULL)
    return record({name: outputs[name] for name in declared if name in outputs})
