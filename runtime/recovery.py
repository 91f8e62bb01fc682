"""Resumes the interrupted runs of the served topologies: at the start, and whenever another process leaves some."""

import asyncio
from contextlib import suppress

from ..actors.errors import Refused, SessionBusy, StoreError, SystemClosed, UnknownSession
from ..actors.kernel.actor import logger
from ..actors.log import events
from ..actors.ports.store import SessionInfo
from ..actors.session.reading import PAGE
from ..actors.session.ready import CUT_OFF
from .server.service import Service

SWEEP_SECONDS = 2.0
MAX_SLOT_SECONDS = 30.0
"""A resumed run keeps its slot until it has made progress or stopped, or for this long."""
MAX_CUT_OFFS = 3
"""A run that is cut off this often in a row, with nothing finished in between, is paused."""


class Recovery:
    """Runs that one more crash would pause resume one at a time, so that only the one that causes it is paused."""

    def __init__(self, service: Service, max_resuming: int) -> None:
        self._service = service
        self._slots = asyncio.Semaphore(max_resuming)
        self._suspect_slot = asyncio.Semaphore(1)
        self._recovering: set[str] = set()
        self._refused: dict[str, int] = {}
        """The sessions that could not be resumed, each with its length then. They are left until that changes."""

    async def run(self) -> None:
        service = self._service
        async with asyncio.TaskGroup() as group:
            with suppress(SystemClosed):
                while True:
                    with suppress(StoreError):
                        for info in reversed(await service.system.sessions("interrupted")):
                            if self._should_recover(info):
                                self._recovering.add(info.session)
                                group.create_task(self._recover(info))
                    await asyncio.sleep(SWEEP_SECONDS)

    def _should_recover(self, info: SessionInfo) -> bool:
        return (
            info.topology in self._service.topologies
            and info.session not in self._recovering
            and self._refused.get(info.session) != info.events
            and self._service.owner_of(info.session) is not None
        )

    async def _recover(self, info: SessionInfo) -> None:
        try:
            async with self._slots:
                if await self._service.system.info(info.session) != info:
                    return
                if (cut_offs := await self._count_cut_offs(info)) != MAX_CUT_OFFS - 1:
                    await self._resume(info, give_up=cut_offs >= MAX_CUT_OFFS)
                    return
            async with self._suspect_slot, self._slots:
                await self._resume(info, give_up=False)
        except (SessionBusy, StoreError, SystemClosed, UnknownSession):
            pass  # Another process has it, or a later sweep will.
        except Refused as error:
            self._refused[info.session] = info.events
            logger.error("the session %r cannot be resumed: %s", info.session, error)
        except Exception:  # The host's `deps` raised, and may work at the next sweep.
            logger.exception("the session %r could not be resumed", info.session)
        finally:
            self._recovering.discard(info.session)

    async def _resume(self, info: SessionInfo, *, give_up: bool) -> None:
        service, session, system = self._service, info.session, self._service.system
        topology, owner = service.topologies[str(info.topology)], service.owner_of(session)
        assert owner is not None
        if give_up:
            reason = f"the process ended {MAX_CUT_OFFS} times in a row while this run was at the same place"
            logger.error("the session %r is paused: %s", session, reason)
            await system.attach(topology, session).pause(reason)
            return
        deps = await service.deps(*owner)
        while service.is_full:
            await asyncio.sleep(SWEEP_SECONDS / 10)
        run = system.resume(topology, session, deps=deps, if_interrupted=True)
        stopped = service.track(session, run.result())
        await run.accepted()
        progress = asyncio.create_task(self._wait_for_progress(info))
        try:
            await asyncio.wait([stopped, progress], timeout=MAX_SLOT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            progress.cancel()

    async def _wait_for_progress(self, info: SessionInfo) -> None:
        with suppress(StoreError, SystemClosed), self._service.system.subscribe(info.session, info.events) as log:
            async for event in log:
                if events.is_progress(event):
                    return

    async def _count_cut_offs(self, info: SessionInfo) -> int:
        """How often in a row the run was cut off since it last made progress, read from the end of the log."""
        count = 1  # The latest cut-off is logged only when the run resumes.
        for end in range(info.events, 0, -PAGE):
            page = await self._service.system.events(info.session, max(0, end - PAGE), min(end, PAGE))
            for event in reversed(page):
                if isinstance(event, events.RunSuspended):
                    if event.error != CUT_OFF:
                        return count - (event.seq == info.events)
                    count += event.seq != info.events
                elif events.is_progress(event) or isinstance(event, events.RunStarted):
                    return count
        return count
