"""Resumes the interrupted runs of the served topologies: at the start, and whenever another process leaves some."""

import asyncio
from contextlib import suppress

from ...actors.errors import Refused, SessionBusy, StoreError, SystemClosed, UnknownSession
from ...actors.kernel.actor import logger
from ...actors.log import events
from ...actors.ports.store import SessionInfo
from ...actors.session.reading import PAGE
from ...actors.session.runs import CUT_OFF
from .service import Service

SWEEP_SECONDS = 2.0
PROBATION_SECONDS = 30.0
"""A resumed run keeps its slot until it has got somewhere or stopped, or for this long."""
MAX_CUT_OFFS = 3
"""A run that is cut off this often in a row, with nothing finished in between, is paused."""


class Recovery:
    """A run that kills the process cuts off all the others too. So those under suspicion go one at a time."""

    def __init__(self, service: Service, at_once: int) -> None:
        self._service = service
        self._slots = asyncio.Semaphore(at_once)
        self._alone = asyncio.Semaphore(1)
        self._taken: set[str] = set()
        self._unfit: dict[str, int] = {}
        """The sessions that could not be resumed, each with its length then. They are left until that changes."""

    async def run(self) -> None:
        service = self._service
        async with asyncio.TaskGroup() as group:
            with suppress(SystemClosed):
                while True:
                    with suppress(StoreError):
                        for info in reversed(await service.system.sessions("interrupted")):
                            if self._wants(info):
                                self._taken.add(info.session)
                                group.create_task(self._recover(info))
                    await asyncio.sleep(SWEEP_SECONDS)

    def _wants(self, info: SessionInfo) -> bool:
        return (
            info.topology in self._service.topologies
            and info.session not in self._taken
            and self._unfit.get(info.session) != info.events
            and self._service.owner_of(info.session) is not None
        )

    async def _recover(self, info: SessionInfo) -> None:
        try:
            async with self._slots:
                if await self._service.system.info(info.session) != info:
                    return
                if (cut_offs := await self._cut_offs(info)) != MAX_CUT_OFFS - 1:
                    await self._resume(info, give_up=cut_offs >= MAX_CUT_OFFS)
                    return
            async with self._alone, self._slots:
                await self._resume(info, give_up=False)
        except (SessionBusy, StoreError, SystemClosed, UnknownSession):
            pass  # Another process has it, or a later sweep will.
        except Refused as error:
            self._unfit[info.session] = info.events
            logger.error("the session %r cannot be resumed: %s", info.session, error)
        except Exception:  # The host's `deps`, which may work next time.
            logger.exception("the session %r could not be resumed", info.session)
        finally:
            self._taken.discard(info.session)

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
        stopped = service.follow(session, run.result())
        await run.accepted()
        progress = asyncio.create_task(self._progress(info))
        try:
            await asyncio.wait([stopped, progress], timeout=PROBATION_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            progress.cancel()

    async def _progress(self, info: SessionInfo) -> None:
        with suppress(StoreError, SystemClosed), self._service.system.subscribe(info.session, info.events) as log:
            async for event in log:
                if events.is_progress(event):
                    return

    async def _cut_offs(self, info: SessionInfo) -> int:
        """How often in a row the run was cut off since it last got anywhere, read from the end of the log."""
        count = 1  # The latest is logged only when the run goes on.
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
