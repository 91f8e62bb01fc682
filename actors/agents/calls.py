"""When the writes of a function's calls become its own. It depends on what the code does, never on who ends first."""

from typing import Any

from ..conversation import Exchange
from ..state import Workspace, Write, require_agreement
from .pending import Pending


class Calls:
    def __init__(self, exchanges: tuple[Exchange, ...]) -> None:
        self.exchanges = exchanges
        self.merged: list[tuple[int, int]] = []
        self._outstanding: list[Pending[Any]] = []
        self._seen = 0
        self._own: dict[str, tuple[int, Write]] = {}
        """The function's last write to each key while calls were outstanding, with its ordinal."""

    def add(self, pending: Pending[Any]) -> Pending[Any]:
        self._outstanding.append(pending)
        return pending

    def wrote(self, write: Write, ordinal: int) -> None:
        if self._outstanding:
            self._own[write.key] = (ordinal, write)

    def merge(self, state: Workspace, effects: int, *, returning: bool) -> None:
        """Merge if the function has every result. One that returns gives up the calls whose result it never took."""
        calls = self._outstanding
        while self._seen < len(calls) and calls[self._seen].seen_at is not None:
            self._seen += 1
        if not calls or (self._seen < len(calls) and not returning):
            return
        own, self._own, self._outstanding, self._seen = self._own, {}, [], 0
        done = [(c.ordinal, c.outcome) for c in calls if c.seen_at is not None and c.outcome and not c.outcome.error]
        for ordinal, outcome in done:
            for key, write in state.claims(outcome.writes).items():
                if key in own and own[key][0] > ordinal:
                    require_agreement(own[key][1], write)
        state.join([outcome.writes for _, outcome in done])
        self.exchanges += tuple(exchange for _, outcome in done for exchange in outcome.exchanges)
        self.merged += [(ordinal, effects) for ordinal, _ in done]
