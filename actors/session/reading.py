"""Coroutines that read a session from the store, a page at a time. None of them needs the session's lock."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ..errors import SystemClosed, UnknownSession
from ..kernel.actor import Ref, ask
from ..kernel.future import Future
from ..log.events import Event, RunStarted, decode_event
from ..log.history import CHECKPOINT, History
from ..log.result import Result
from ..services.store import GetInfo, Read, ReadMark

PAGE = 1000
POLL_SECONDS = 0.2
"""How often a reader looks for what another process may have written."""


async def pages(store: Ref, session: str, after: int, limit: int | None = None) -> AsyncIterator[tuple[bytes, ...]]:
    while limit is None or limit > 0:
        wanted = PAGE if limit is None else min(PAGE, limit)
        page: tuple[bytes, ...] = await ask(store, Read(session, after, wanted))
        yield page
        if len(page) < wanted:
            return
        after += wanted
        limit = None if limit is None else limit - wanted


async def read_events(store: Ref, session: str, after: int, limit: int | None) -> list[Event]:
    return [decode_event(line) async for page in pages(store, session, after, limit) for line in page]


async def read_history(store: Ref, session: str, *, whole_run: bool = False) -> History:
    """The history from its checkpoint on. With `whole_run`, it has the last run's record even if that has finished."""
    history = History(await ask(store, ReadMark(session, CHECKPOINT)))
    if not await _catch_up(store, session, history) or (whole_run and history.record is None):
        history.rewind()
        await _catch_up(store, session, history)
    return history


async def read_status(store: Ref, session: str, run: str | None = None) -> Result:
    """A run as the store has it; by default the last."""
    while True:
        history = await read_history(store, session)
        if not history.seq:
            raise UnknownSession(f"there is no session {session!r}")
        if run is not None and run != history.last_run:
            return await _read_earlier(store, session, run)
        result = history.result(session)
        if result.status != "running":
            return result
        # Only the lock tells a live run from one whose process has ended.
        info = await ask(store, GetInfo(session))
        if info is not None and info.status == "running":
            return result
        if info is not None and info.events == history.seq:
            return replace(result, status="interrupted")


async def read_stop(store: Ref, session: str, run: str | None, closed: Future[None]) -> Result:
    """The run's result, once no process is running it."""
    while (result := await read_status(store, session, run)).status == "running":
        while (info := await ask(store, GetInfo(session))) and info.status == "running":
            if closed.done:
                raise SystemClosed
            await asyncio.sleep(POLL_SECONDS)
    return result


async def _catch_up(store: Ref, session: str, history: History) -> bool:
    """False if the run that the checkpoint sums up was resumed later, so that its record is needed."""
    async for page in pages(store, session, history.seq):
        for line in page:
            event = decode_event(line)
            if history.record is None and history.summary and event.run == history.summary.run:
                return False
            history.apply(event, len(line))
    return True


async def _read_earlier(store: Ref, session: str, run: str) -> Result:
    history = History()
    async for page in pages(store, session, 0):
        for line in page:
            event = decode_event(line)
            if isinstance(event, RunStarted) and history.last_run == run:
                return history.result(session)
            history.apply(event, len(line))
    raise UnknownSession(f"the session {session!r} holds no run {run!r}")
