"""An agent whose nodes start as their edges are decided. Each sees its ancestors' writes, and no others."""

from collections import deque
from collections.abc import Iterator

from ....topology import specs
from ....topology.values import NULL, Json, record
from ....topology.views import SharedJson
from ...kernel.actor import Ref
from ...log.events import Skipped
from ...log.failure import Failed
from ...log.folds.branch import Outcome
from ...log.state import Workspace
from ...session.messages import Append
from .ancestry import Ancestry, Fold
from .composite import Composite


class _Node:
    def __init__(self, name: str, index: int) -> None:
        self.name = name
        self.index = index
        self.sources: list[str] = []
        self.edges: list[specs.Edge] = []
        self.ancestors = 0
        """A bit for each one's index."""
        self.after: set[int] = set()
        """The indexes of its nearest ancestors that ran."""
        self.taken: dict[str, Json] = {}
        self.undecided = 0
        self.outcome: Outcome | None = None


class GraphActor(Composite[specs.Graph]):
    async def compose(self) -> Json:
        nodes = {name: _Node(name, index) for index, name in enumerate(self.spec.children)}
        for edge in self.spec.links:
            nodes[edge.source].edges.append(edge)
            nodes[edge.to].sources.append(edge.source)
            nodes[edge.to].undecided += 1
        self._ancestry = Ancestry(Fold(self.state.fork(), self.me.exchanges), self.run.config.topology.state)
        ready = deque(node for node in nodes.values() if not node.sources)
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
            decided = [node := started[position]]
            node.outcome = outcome
            self._ancestry.add(node.index, node.ancestors, outcome)
            for node in decided:
                for edge, taken in self._decide(node):
                    target = nodes[edge.to]
                    target.undecided -= 1
                    target.ancestors |= node.ancestors | 1 << node.index
                    target.after |= {node.index} if node.outcome else node.after
                    if taken and node.outcome:
                        target.taken[node.name] = node.outcome.output
                    if not target.undecided:
                        (ready if target.taken else decided).append(target)

        await self.supervise(starts(), len(nodes), on_end)
        skipped = tuple(node.name for node in nodes.values() if not node.outcome)
        if skipped != next((event.agents for event in self.history.effects if isinstance(event, Skipped)), ()):
            await self.ask_session(Append(Skipped(run=self.run.id, branch=self.path, ordinal=0, agents=skipped)))
        self.join([self._ancestry.combined()])
        ends = [node for node in nodes.values() if not node.edges]
        return _gathered(
            [node.name for node in ends], {node.name: node.outcome.output for node in ends if node.outcome}
        )

    def _start(self, node: _Node) -> Ref:
        before = self._ancestry.fold(node.ancestors)
        child = self.child(
            node.name,
            f"{self.path}/{node.name}",
            node.index,
            _gathered(node.sources, node.taken) if node.sources else self.me.input,
            state=before.state,
            exchanges=before.exchanges,
            after=tuple(sorted(node.after)),
        )
        self.ran.append(child.branch)
        return self.spawn(child)

    def _decide(self, node: _Node) -> Iterator[tuple[specs.Edge, bool]]:
        """Each edge out of a node that has ended or was skipped, and whether it is taken."""
        output = SharedJson(node.outcome.output) if node.outcome else None
        for edge in node.edges:
            if output is None or edge.when is None:
                yield edge, output is not None
            else:
                after = self._ancestry.fold(node.ancestors | 1 << node.index).state
                yield edge, self.holds("when", edge.when, output, Workspace(after, self.run.config.topology.state))


def _gathered(declared: list[str], outputs: dict[str, Json]) -> Json:
    """One declared source gives its output as it is, and several an object of those that gave one."""
    if len(declared) == 1:
        return outputs.get(declared[0], NULL)
    return record({name: outputs[name] for name in declared if name in outputs})
