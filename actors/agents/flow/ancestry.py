"""What each node of a graph sees: the writes and the conversations of its ancestors, folded in declared order.

A set of nodes is an integer with a bit for each node's index. The fold of a set goes on from the fold of its longest
prefix that is known. So a node in a chain costs the same, however many come before it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ....topology.specs import StateKey
from ...log.conversation import Exchanges
from ...log.folds.branch import Outcome
from ...log.state import Snapshot, Workspace, Write, require_agreement


class Fold(NamedTuple):
    state: Snapshot
    exchanges: Exchanges


class Ancestry:
    def __init__(self, start: Fold, keys: Mapping[str, StateKey]) -> None:
        self._keys = keys
        self._rules = Workspace(start.state, keys)
        self._folds = {_key_of(0): start}
        self._contributors = 0
        """The nodes that have written or conversed."""
        self._outcomes: dict[int, Outcome] = {}
        self._ancestors: dict[int, int] = {}
        self._exclusive_writes: dict[int, dict[str, Write]] = {}
        self._writers: dict[str, int] = {}

    def add(self, index: int, ancestors: int, outcome: Outcome) -> None:
        """A node has completed."""
        if outcome.writes or outcome.exchanges:
            self._contributors |= 1 << index
            self._outcomes[index], self._ancestors[index] = outcome, ancestors
            self._exclusive_writes[index] = self._rules.exclusive_writes(outcome.writes)
            for key in self._exclusive_writes[index]:
                self._writers[key] = self._writers.get(key, 0) | 1 << index

    def fold(self, nodes: int) -> Fold:
        """The state and the conversations after these nodes, which have all ended. Raises `StateConflict`."""
        nodes = prefix = nodes & self._contributors
        rest = []
        while (known := self._folds.get(_key_of(prefix))) is None:
            rest.append(last := prefix.bit_length() - 1)
            prefix ^= 1 << last
        if rest:
            self._require_agreement(nodes, rest)
            added = Outcome.combine([self._outcomes[index] for index in reversed(rest)])
            state = Workspace(known.state, self._keys)
            state.apply(added.writes)
            known = self._folds[_key_of(nodes)] = Fold(state.fork(), known.exchanges.then(added.exchanges))
        return known

    def combined(self) -> Outcome:
        """What all the nodes give the graph's parent. Raises `StateConflict`."""
        indexes = sorted(self._outcomes)
        self._require_agreement(self._contributors, indexes)
        return Outcome.combine([self._outcomes[index] for index in indexes])

    def _require_agreement(self, nodes: int, unchecked: list[int]) -> None:
        """Two writes can conflict unless a descendant has replaced one of them."""
        for key in sorted({key for index in unchecked for key in self._exclusive_writes[index]}):
            writers, standing = self._writers[key] & nodes, []
            while writers:
                last = writers.bit_length() - 1
                standing.append(self._exclusive_writes[last][key])
                writers &= ~(self._ancestors[last] | 1 << last)
            first, *others = reversed(standing)
            for other in others:
                require_agreement(first, other)


def _key_of(nodes: int) -> tuple[int, int]:
    """Python has only 61 hashes for the integers whose bits are all set, which are those of a chain."""
    return nodes.bit_length(), nodes
