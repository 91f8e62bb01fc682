"""Asks the store which mailboxes are due: at the next due time, and at intervals if other processes share it."""

import asyncio
import math
from collections.abc import Callable, Sized

from ..kernel.actor import LoopActor, Ref, ask
from ..kernel.clock import Timer
from ..log.addresses import Address
from ..message import Frozen
from ..ports.mailbox import Due
from .hosts import Hosts
from .mailbox_calls import Expire, FindDue
from .poller import INTERVAL_SECONDS

PAGE, MAX_FOUND = 500, 2000
LATE_SECONDS, MAX_LATE = 60.0, 50
"""Of the mailboxes that have been due for this long, as after downtime, only so many are taken in each interval."""
EXPIRE_SECONDS, UNCLAIMED_SECONDS = 600.0, 24 * 3600.0


class Scan(Frozen, frozen=True):
    """To the actor that owns the scanner: it is time for a scan. `due` is set if a mailbox's time has come."""

    due: float | None = None


class Scanner:
    def __init__(self, actor: LoopActor, store: Ref, hosts: Hosts, offer: Callable[[str], bool], asks: Sized) -> None:
        """`offer` gets each address that is due, and says whether that was news. `asks` wait for other processes."""
        self.skipped: dict[str, float | None] = {}
        """The addresses that cannot be served here, each with its `due` once seen. They are left until that changes."""
        self._actor = actor
        self._store = store
        self._hosts = hosts
        self._offer = offer
        self._asks = asks
        self._soon: asyncio.TimerHandle | None = None
        self._next: tuple[float, Timer] | None = None
        self._late, self._late_since, self._expired_at = 0, -math.inf, -math.inf

    @property
    def is_due(self) -> bool:
        """Whether a mailbox's time has come, and the `Scan` for it has yet to arrive."""
        return self._next is not None and self._next[0] <= self._actor.kernel.now()

    def scan_in(self, seconds: float) -> None:
        if self._soon and self._soon.when() > self._actor.kernel.loop.time() + seconds:
            self._soon.cancel()
        elif self._soon or not (self._hosts.topologies or self._asks):
            return
        self._soon = self._actor.tell_later(seconds, Scan())

    def scan_at(self, when: float) -> None:
        """The timer stays set while other scans run, or a virtual clock could pass that time unnoticed."""
        if self._next and self._next[0] > when:
            self._next[1].cancel()
        elif self._next and self._next[0] > self._actor.kernel.now():
            return
        self._next = when, self._actor.tell_at(when, Scan(when))

    def fired(self, scan: Scan) -> None:
        if self._next and self._next[0] == scan.due:
            self._next = None

    def cancel_soon(self) -> None:
        if self._soon:
            self._soon.cancel()
        self._soon = None

    def stop(self) -> None:
        self.cancel_soon()
        if self._next:
            self._next[1].cancel()

    async def scan(self) -> bool:
        """Whether it has left some mailboxes for the next scan."""
        now, elapsed = self._actor.kernel.now(), self._actor.kernel.loop.time()
        if elapsed >= self._late_since + INTERVAL_SECONDS:
            self._late, self._late_since = 0, elapsed
        seen: set[str] = set()
        has_more = any([await self._scan(topology, now, seen) for topology in list(self._hosts.topologies)])
        if not has_more:
            self.skipped = {address: due for address, due in self.skipped.items() if address in seen}
        should_expire = self._hosts.topologies and elapsed >= self._expired_at + EXPIRE_SECONDS
        if should_expire and not await ask(self._store, Expire(now, now - UNCLAIMED_SECONDS)):
            self._expired_at = elapsed
        return has_more

    async def _scan(self, topology: str, now: float, seen: set[str]) -> bool:
        after: tuple[float, str] | None = None
        found, has_more, late_before = 0, False, now - LATE_SECONDS
        while found < MAX_FOUND:
            page: Due = await ask(self._store, FindDue(topology, now, after, PAGE))
            if page.next is not None:
                self.scan_at(page.next)
            for due, address in page.mailboxes:
                seen.add(address)
                if self._is_left(address, topology, due):
                    continue
                if (is_late := 0 < due < late_before) and self._late >= MAX_LATE:
                    after, has_more = (late_before, ""), True
                    break
                is_news = self._offer(address)
                found, self._late = found + is_news, self._late + (is_news and is_late)
            else:
                if page.is_last:
                    return has_more
                after = page.cursor
        return True

    def _is_left(self, address: str, topology: str, due: float) -> bool:
        """A session that is no entity's is looked at whoever hosts it, since its rows may only be late answers."""
        if self.skipped.get(address, -1) in (None, due):
            self.skipped[address] = due
            return True
        return Address.of(address) is not None and self._hosts.find(address, topology) is None
