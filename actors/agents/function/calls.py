"""Decides when the writes of a function's calls merge into its state: by what the code awaits, never by timing."""

import asyncio
from typing import Any

from ...log.conversation import Exchanges
from ...log.folds.outcomes import merge
from ...log.state import Workspace, Write, require_agreement
from .asyncio_internals import children_of, gather_of
from .futures import EffectFuture


class _Call:
    taken = False
    gather: "asyncio.Future[Any] | None" = None
    """The `asyncio.gather` that awaits the call. If that raises, the function never gets the call's result."""

    def __init__(self, future: EffectFuture[Any]) -> None:
        self.future = future

    @property
    def settled(self) -> bool:
        return self.future.was_cancelled or (self.gather.done() if self.gather else self.taken)

    @property
    def counts(self) -> bool:
        if self.gather and (not self.gather.done() or self.gather.cancelled() or self.gather.exception()):
            return False
        return self.taken


class Calls:
    def __init__(self, exchanges: Exchanges) -> None:
        self.exchanges = exchanges
        self.merged: list[tuple[int, int]] = []
        self._unmerged: dict[int, _Call] = {}
        self._outstanding: list[_Call] = []
        self._settled = 0
        self._own: dict[str, tuple[int, Write]] = {}
        """The last write to each key that the function has seen since its first call, and at which ordinal."""
        self._gather: asyncio.Future[Any] | None = None
        self._gathered: set[object] = set()

    def add(self, future: EffectFuture[Any]) -> EffectFuture[Any]:
        self._unmerged[future.ordinal] = _Call(future)
        self._outstanding.append(self._unmerged[future.ordinal])
        return future

    def wrote(self, write: Write, ordinal: int) -> None:
        self._own[write.key] = (ordinal, write)

    def awaited(self, future: EffectFuture[Any], waiter: object, owner: object) -> None:
        """Note whether a task waits for this call on behalf of a gather that the function itself is waiting for."""
        if call := self._unmerged.get(future.ordinal):
            if (gather := gather_of(owner)) is not self._gather:
                self._gather, self._gathered = gather, set(children_of(gather))
            if waiter in self._gathered:
                self._reopen(call).gather = gather

    def took(self, future: EffectFuture[Any], *, by_owner: bool) -> None:
        if call := self._unmerged.get(future.ordinal):
            call.taken = True
            if by_owner:
                self._reopen(call).gather = None

    def merge(self, state: Workspace, effects: int, *, returning: bool) -> None:
        """Merge once the function has all results. If it is `returning`, calls that it never awaited are dropped."""
        calls = self._outstanding
        while self._settled < len(calls) and calls[self._settled].settled:
            self._settled += 1
        if not calls or (self._settled < len(calls) and not returning):
            return
        self._outstanding, self._settled = [], 0
        ordinals = sorted({call.future.ordinal for call in calls if call.counts})
        outcomes = ((ordinal, self._unmerged.pop(ordinal).future.outcome) for ordinal in ordinals)
        done = [(ordinal, outcome) for ordinal, outcome in outcomes if outcome and not outcome.error]
        for ordinal, outcome in done:
            for key, write in state.exclusive_writes(outcome.writes).items():
                if key in self._own and self._own[key][0] > ordinal:
                    require_agreement(self._own[key][1], write)
        merged = merge(state, [outcome for _, outcome in done])
        self._own |= {write.key: (effects, write) for write in merged.writes}
        self.exchanges = self.exchanges.then(merged.exchanges)
        self.merged += [(ordinal, effects) for ordinal, _ in done]

    def _reopen(self, call: _Call) -> _Call:
        """A call whose gather has raised is outstanding again if the function awaits it once more."""
        if call.gather and call.gather.done():
            self._outstanding.append(call)
        return call
