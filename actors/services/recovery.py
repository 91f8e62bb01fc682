"""Resumes the interrupted runs of the hosted topologies: at the start, and whenever another process leaves some."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ...topology.errors import TellaskError
from ..errors import Refused, StoreCorrupt
from ..kernel.actor import Ref, ask, logger
from ..kernel.future import Future
from ..log import events
from ..log.progress import is_progress
from ..ports.store import SessionInfo
from ..session.messages import Pause
from ..session.phases.runs import CUT_OFF
from ..session.reading import FIRST_PAGE, PAGE, POLL_SECONDS, read_events, read_page
from .hosts import Host, Hosts
from .store import GetInfo, ListSessions

MAX_SLOT_SECONDS = 30.0
"""A resumed run keeps its slot until it has made progress or stopped, or for this long."""
MAX_CUT_OFFS = 3
"""A run that is cut off this often in a row, with nothing finished in between, is paused."""


class Recovery:
    """Runs that one more crash would pause resume one at a time, so that only the one that causes it is paused."""

    def __init__(self, system: Ref, store: Ref, hosts: Hosts, resume: Callable[[SessionInfo], Future[object]]) -> None:
        """`resume` gives a future that is answered when the run has stopped."""
        self._system = system
        self._store = store
        self._hosts = hosts
        self._resume = resume
        self._slots: dict[int, asyncio.Semaphore] = {}
        """By their number, so that the topologies of one app share theirs."""
        self._suspect_slot = asyncio.Semaphore(1)
        self._recovering: set[str] = set()
        self.refused: dict[str, int] = {}
        """The sessions that could not be resumed, each with its length then. They are left until that changes."""

    async def sweep(self) -> None:
        found: tuple[SessionInfo, ...] = await ask(self._store, ListSessions("", "interrupted"))
        async with asyncio.TaskGroup() as group:
            for info in reversed(found):
                is_new = info.session not in self._recovering and self.refused.get(info.session) != info.events
                if is_new and (host := self._hosts.resuming(info)):
                    self._recovering.add(info.session)
                    group.create_task(self._recover(info, host))

    async def _recover(self, info: SessionInfo, host: Host) -> None:
        slots = self._slots.setdefault(host.max_resuming, asyncio.Semaphore(host.max_resuming))
        try:
            async with slots:
                if await ask(self._store, GetInfo(info.session)) != info:
                    return
                if (cut_offs := await self._count_cut_offs(info)) != MAX_CUT_OFFS - 1:
                    await (self._give_up(info) if cut_offs >= MAX_CUT_OFFS else self._run_until_progress(info))
                    return
            async with self._suspect_slot, slots:
                await self._run_until_progress(info)
        except Refused:
            self.refused[info.session] = info.events
        except StoreCorrupt as error:
            logger.error("the session %r cannot be resumed: %s", info.session, error)
            self.refused[info.session] = info.events
        except TellaskError:
            pass  # Another process has it, or a later sweep will.
        finally:
            self._recovering.discard(info.session)

    async def _give_up(self, info: SessionInfo) -> None:
        reason = f"the process ended {MAX_CUT_OFFS} times in a row while this run was at the same place"
        logger.error("the session %r is paused: %s", info.session, reason)
        await ask(self._system, Pause(info.session, None, reason))

    async def _run_until_progress(self, info: SessionInfo) -> None:
        stopped, seq = self._resume(info), info.events
        for _ in range(int(MAX_SLOT_SECONDS / POLL_SECONDS)):
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS) as clock:
                    await stopped
            if not clock.expired():
                return
            page = await read_page(self._store, info.session, seq, PAGE)
            if any(is_progress(event) or isinstance(event, events.RunSlept) for event in page):
                return
            seq += len(page)

    async def _count_cut_offs(self, info: SessionInfo) -> int:
        """How often in a row the run was cut off since it last made progress, read from the end of the log."""
        count = 1  # The latest cut-off is logged only when the run resumes.
        for end in range(info.events, 0, -FIRST_PAGE):
            page = await read_events(self._store, info.session, max(0, end - FIRST_PAGE), min(end, FIRST_PAGE))
            for event in reversed(page):
                if isinstance(event, events.RunSuspended):
                    if event.error != CUT_OFF:
                        return count - (event.seq == info.events)
                    count += event.seq != info.events
                elif is_progress(event) or isinstance(event, events.RunStarted):
                    return count
        return count
