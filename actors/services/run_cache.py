"""The system's account of the waiting runs that its sessions keep in memory."""

from collections import OrderedDict

MAX_BYTES = 128 << 20


class RunCache:
    def __init__(self) -> None:
        self._sizes: OrderedDict[str, int] = OrderedDict()
        """By session, from the least recently used."""
        self._total = 0

    def add(self, session: str, size: int) -> list[str]:
        """Gives the sessions that must evict their runs. The newest stays whatever its size, since it was just live."""
        self.remove(session)
        self._sizes[session] = size
        self._total += size
        evicted = []
        while self._total > MAX_BYTES and (oldest := next(iter(self._sizes))) != session:
            self.remove(oldest)
            evicted.append(oldest)
        return evicted

    def remove(self, session: str) -> None:
        self._total -= self._sizes.pop(session, 0)
