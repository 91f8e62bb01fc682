"""Coroutines that read a session from the store, a page at a time. None of them needs the session's lease."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ..errors import Refused, StoreCorrupt, StoreError, SystemClosed, UnknownSession
from ..kernel.actor import Ref, ask
from ..kernel.future import Future
from ..log.addresses import Address
from ..log.conversation import messages_of
from ..log.events import ApprovalDecided, Event, MessageSent, RunStarted, decode_event
from ..log.folds.history import CHECKPOINT, History, RunPosition, position_mark, run_mark, snapshot_mark
from ..log.result import Ack, Result
from ..ports.model import Message
from ..ports.store import SessionInfo
from ..services.store import GetInfo, Page, Read, ReadMark
from .messages import Decide, Opened, Send

PAGE = 1000
FIRST_PAGE = 32
"""A reader that may stop early begins with this many events, and then doubles its pages."""
POLL_SECONDS = 0.2
"""How often a reader looks for what another process may have written."""
OUTAGE_SECONDS = 30.0
"""How long a reader that waits for the end of a run goes on trying while the store fails."""
_OVER = "the run is over, so it takes no more input"


async def pages(
    store: Ref, session: str, after: int, limit: int | None = None, size: int = PAGE
) -> AsyncIterator[tuple[bytes, ...]]:
    while limit is None or limit > 0:
        wanted = size if limit is None else min(size, limit)
        page: Page = await ask(store, Read(session, after, wanted))
        yield page.lines
        if page.is_last:
            return
        if (last := decode_event(page.lines[-1]).seq) <= after:
            raise StoreCorrupt(f"the log of session {session!r} is damaged: event {last} comes after event {after}")
        after, size = last, min(2 * size, PAGE)
        limit = None if limit is None else limit - len(page.lines)


async def read_page(store: Ref, session: str, after: int, limit: int) -> list[Event]:
    """Up to `limit` events, or fewer if they are large. Only the end of the log gives none."""
    page: Page = await ask(store, Read(session, after, limit))
    return list(map(decode_event, page.lines))


def check_end(session: str, history: History, last_seq: int) -> None:
    """Raise if a history that was read to the end of the log does not end where the store says that the log does."""
    if history.seq != last_seq:
        ends = f"it ends at event {history.seq}, and should end at {last_seq}"
        raise StoreCorrupt(f"the log of session {session!r} is damaged: {ends}")


async def read_events(store: Ref, session: str, after: int, limit: int | None) -> list[Event]:
    return [decode_event(line) async for page in pages(store, session, after, limit) for line in page]


async def read_prefix(store: Ref, session: str, last_seq: int | None) -> list[Event]:
    events = await read_events(store, session, 0, last_seq)
    if not events:
        raise UnknownSession(f"there is no session {session!r}")
    if events[0].seq != 1:
        raise Refused(f"the session {session!r} has been trimmed, so it cannot be forked")
    if last_seq is not None and len(events) < last_seq:
        raise Refused(f"the session {session!r} has {len(events)} events, so no event {last_seq}")
    return events


async def ends_with(store: Ref, session: str, seq: int, line: bytes) -> bool:
    last: Page = await ask(store, Read(session, seq - 1, 2))
    return last.lines == (line,)


async def read_history(store: Ref, session: str, *, whole_run: bool = False) -> History:
    """The history from its checkpoint on. With `whole_run`, it has the last run's record even if that has finished."""
    history = History(await ask(store, ReadMark(session, CHECKPOINT)))
    if not await _catch_up(store, session, history) or (whole_run and history.record is None):
        history.rewind()
        await _catch_up(store, session, history)
    return history


async def read_conversation(store: Ref, session: str, agent: str | None) -> list[Message]:
    history = await read_history(store, session)
    if not history.seq:
        raise UnknownSession(f"there is no session {session!r}")
    exchanges = history.next_exchanges()
    if agent is None and len(agents := sorted({each.agent for each in exchanges})) > 1:
        raise Refused(f"say which agent's conversation is meant: {', '.join(agents)}")
    return messages_of(each for each in exchanges if agent in (None, each.agent))


async def read_status(store: Ref, session: str, run: str | None = None) -> Result:
    """A run as the store has it; by default the last."""
    seen: tuple[int, SessionInfo | None] | None = None
    while True:
        history = await read_history(store, session)
        if not history.seq:
            raise UnknownSession(f"there is no session {session!r}")
        if run is not None and run != history.last_run:
            return (await read_run(store, session, run)).result(session)
        result = history.result(session)
        if result.status != "running":
            return result
        # Only the lease tells a live run from one whose process has ended.
        info = await ask(store, GetInfo(session))
        if info is not None and info.status == "running":
            return result
        if info is not None and info.events == history.seq:
            return replace(result, status="interrupted")
        # The log grew after it was read, or was deleted. If neither has changed in a second reading, it is damaged.
        if seen == (seen := (history.seq, info)):
            check_end(session, history, info.events if info else 0)


async def read_stop(store: Ref, session: str, run: str | None, closed: Future[None]) -> Result:
    """The run's result, once no process is running it. That of a sleeping run is still `running`."""
    result = await read_status(store, session, run)
    while result.status == "running":
        try:
            while (info := await ask(store, GetInfo(session))) and info.status == "running":
                if info.asleep and info.events == result.seq:
                    return result
                if info.asleep:
                    break
                if closed.done:
                    raise SystemClosed
                await asyncio.sleep(POLL_SECONDS)
            result = await read_status(store, session, run)
        except StoreError as error:
            if isinstance(error, StoreCorrupt) or not await _store_recovers(store, session, closed):
                raise
    return result


async def find_run(store: Ref, session: str, run: str | None) -> Opened:
    found = await read_status(store, session, run)
    if found.run is None:
        raise Refused(f"the session {session!r} has had no run")
    return Opened(found.run, found.first_seq - 1)


async def find_start(store: Ref, session: str, run: str) -> Opened | None:
    """Find a run that was started with a request id."""
    first_seq = await ask(store, ReadMark(session, run_mark(run)))
    return None if first_seq is None else Opened(run, int(first_seq) - 1)


async def find_ack(store: Ref, run: str | None, command: Send | Decide) -> Ack:
    """A run that is over takes no input, but a command that it has had before gets its first `Ack` again."""
    if isinstance(command, Decide) or command.request_id is not None:
        position, has_begun = await _find_position(store, command.session, run), False
        async for page in pages(store, command.session, position.first_seq - 1, size=FIRST_PAGE):
            for event in map(decode_event, page):
                if event.run == run and _is_effect_of(event, command):
                    return Ack(event.seq)
                if isinstance(event, RunStarted):  # Not `run_finished`, since a run can be resumed after that.
                    if has_begun:
                        raise Refused(_OVER)
                    has_begun = event.run == run
    raise Refused(_OVER)


async def _find_position(store: Ref, session: str, run: str | None) -> RunPosition:
    """What no mark tells is taken to be the start of the log."""
    mark = await ask(store, ReadMark(session, position_mark(str(run))))
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(mark or b"", type=RunPosition)
    start = await find_start(store, session, str(run))
    return RunPosition(start.after + 1 if start else 1, 0)


def _is_effect_of(event: Event, command: Send | Decide) -> bool:
    if isinstance(command, Send):
        return isinstance(event, MessageSent) and event.request_id == command.request_id
    return isinstance(event, ApprovalDecided) and command.repeats(event)


async def _store_recovers(store: Ref, session: str, closed: Future[None]) -> bool:
    now = asyncio.get_running_loop().time
    deadline = now() + OUTAGE_SECONDS
    while now() < deadline and not closed.done:
        await asyncio.sleep(POLL_SECONDS)
        with suppress(StoreError):
            await read_status(store, session)
            return True
    return False


async def _catch_up(store: Ref, session: str, history: History) -> bool:
    """False if the run that the checkpoint sums up was resumed later, so that its record is needed."""
    async for page in pages(store, session, history.seq):
        for line in page:
            event = decode_event(line)
            if history.record is None and history.summary and event.run == history.summary.run:
                return False
            history.apply(event, len(line))
    return True


async def read_run(store: Ref, session: str, run: str) -> History:
    """The history at the end of a run, without its conversations."""
    history = await history_from(store, session, (await _find_position(store, session, run)).snapshot)
    async for page in pages(store, session, history.seq, size=FIRST_PAGE):
        for line in page:
            event = decode_event(line)
            if isinstance(event, RunStarted) and history.last_run == run:
                return history
            history.apply(event, len(line))
    if history.last_run != run:
        raise UnknownSession(f"the session {session!r} holds no run {run!r}")
    return history


async def history_from(store: Ref, session: str, seq: int) -> History:
    """The history just before the snapshot at this seq, or else before the first event that the log still has."""
    if Address.of(session) and (info := await ask(store, GetInfo(session))) and info.trimmed:
        seq = max(seq, info.trimmed + 1)
    return History.from_snapshot(seq, await ask(store, ReadMark(session, snapshot_mark(seq)))) if seq else History()
