"""When the writes of a function's calls become its own. It depends on what the code does, never on who ends first."""

import asyncio
from typing import Any

from ...log.conversation import Exchange
from ...log.state import Workspace, Write, require_agreement
from .pending import EffectFuture, gather_of, parts_of


class _Call:
    taken = False
    gather: "asyncio.Future[Any] | None" = None
    """The function has this result when the gather gives it, and never if the gather raises."""

    def __init__(self, pending: EffectFuture[Any]) -> None:
        self.pending = pending

    @property
    def settled(self) -> bool:
        return self.gather.done() if self.gather else self.taken

    @property
    def counts(self) -> bool:
        if self.gather and (not self.gather.done() or self.gather.cancelled() or self.gather.exception()):
            return False
        return self.taken


class Calls:
    def __init__(self, exchanges: tuple[Exchange, ...]) -> None:
        self.exchanges = exchanges
        self.merged: list[tuple[int, int]] = []
        self._unmerged: dict[int, _Call] = {}
        self._outstanding: list[_Call] = []
        self._settled = 0
        self._own: dict[str, tuple[int, Write]] = {}
        """The last write to each key that the function has seen since its first call, and at which ordinal."""
        self._gather: asyncio.Future[Any] | None = None
        self._gathered: set[object] = set()

    def add(self, pending: EffectFuture[Any]) -> EffectFuture[Any]:
        self._unmerged[pending.ordinal] = _Call(pending)
        self._outstanding.append(self._unmerged[pending.ordinal])
        return pending

    def wrote(self, write: Write, ordinal: int) -> None:
        self._own[write.key] = (ordinal, write)

    def awaited(self, pending: EffectFuture[Any], waiter: object, owner: object) -> None:
        """Note whether a task waits for this call on behalf of a gather that the function itself is waiting for."""
        if call := self._unmerged.get(pending.ordinal):
            if (gather := gather_of(owner)) is not self._gather:
                self._gather, self._gathered = gather, set(parts_of(gather))
            if waiter in self._gathered:
                self._reopen(call).gather = gather

    def took(self, pending: EffectFuture[Any], *, by_owner: bool) -> None:
        if call := self._unmerged.get(pending.ordinal):
            call.taken = True
            if by_owner:
                self._reopen(call).gather = None

    def merge(self, state: Workspace, effects: int, *, returning: bool) -> None:
        """Merge if the function has every result. One that returns gives up the calls whose result it never took."""
        calls = self._outstanding
        while self._settled < len(calls) and calls[self._settled].settled:
            self._settled += 1
        if not calls or (self._settled < len(calls) and not returning):
            return
        self._outstanding, self._settled = [], 0
        ordinals = sorted({call.pending.ordinal for call in calls if call.counts})
        outcomes = ((ordinal, self._unmerged.pop(ordinal).pending.outcome) for ordinal in ordinals)
        done = [(ordinal, outcome) for ordinal, outcome in outcomes if outcome and not outcome.error]
        for ordinal, outcome in done:
            for key, write in state.claims(outcome.writes).items():
                if key in self._own and self._own[key][0] > ordinal:
                    require_agreement(self._own[key][1], write)
        for write in state.join([outcome.writes for _, outcome in done]):
            self._own[write.key] = (effects, write)
        self.exchanges += tuple(exchange for _, outcome in done for exchange in outcome.exchanges)
        self.merged += [(ordinal, effects) for ordinal, _ in done]

    def _reopen(self, call: _Call) -> _Call:
        """A call that a gather gave up counts again if the function comes back for it."""
        if call.gather and call.gather.done():
            self._outstanding.append(call)
        return call
