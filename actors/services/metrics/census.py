"""One count of what a store holds now: its unfinished runs, and the messages in its mailboxes.

The store actor commits between the pages. So a count holds up no append for long, and is not one snapshot.
"""

import math
from collections import Counter
from itertools import product
from typing import Any, get_args

from msgspec.structs import replace

from ...kernel.actor import Ref, ask
from ...ports.counting import Depth, MailboxCounts, Resting, merged
from .counting_calls import CountingCall, CountMailboxes, CountResting, CountUnsettled, RunsByState
from .figures import Figures, Sample, Scope

PAGE = 2000


class Census:
    def __init__(self, store: Ref, scope: Scope) -> None:
        self.seconds = 0.0
        """For how long it has kept the store busy."""
        self._store = store
        self._scope = scope

    async def take(self) -> Figures:
        return (*await self._runs(), *await self._mailboxes())

    async def _runs(self) -> list[Sample]:
        states = "running", "interrupted", *get_args(Resting)
        counts = Counter(dict.fromkeys(product(self._scope.entities, states), 0))

        async def add(call: CountingCall) -> float | None:
            page: RunsByState = await self._ask(call)
            for topology, state, count in page.counts:
                if topology is not None and topology in self._scope.entities:
                    counts[topology, state] += count
            return page.next

        await add(CountUnsettled())
        for state in get_args(Resting):
            before: float | None = math.inf
            while before is not None:
                before = await add(CountResting(state, before, PAGE))
        return [Sample("store_runs", labels, count) for labels, count in counts.items()]

    async def _mailboxes(self) -> list[Sample]:
        scope = self._scope
        depths = tuple(Depth(topology, name, 0, 0, 0) for topology, names in scope.entities.items() for name in names)
        after: str | None = "" if depths else None
        while after is not None:
            page: MailboxCounts = await self._ask(CountMailboxes(after, PAGE))
            ours = (each for each in page.depths if each.topology in scope.entities)
            named = (replace(each, entity=scope.entity(each.topology, each.entity)) for each in ours)
            depths, after = merged((*depths, *named)), page.next
        return [
            sample
            for each in depths
            for sample in (
                Sample("store_mailbox_messages", (each.topology, each.entity), each.messages),
                Sample("store_mailbox_max_messages", (each.topology, each.entity), each.deepest),
                Sample("store_mailbox_failed_messages", (each.topology, each.entity), each.failed),
            )
        ]

    async def _ask(self, call: CountingCall) -> Any:
        page, seconds = await ask(self._store, call)
        self.seconds += seconds
        return page
