"""A session's log as server-sent events. Each id is a seq, so a client that comes back misses nothing."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from ...actors.errors import StoreError, SystemClosed
from ...actors.log.events import Event, RunFinished, RunSuspended, Streamed
from ...actors.log.folds.projection import Projection
from ..run import FINAL, Run
from ..subscription import Subscription
from ..viewer.page import with_update
from .caller import Caller
from .documents import StreamQuery, TimelineQuery, public_event
from .problems import Problem

KEEP_ALIVE_SECONDS = 15.0
"""Proxies close a connection that is silent for a minute."""

_ENDS_AT = {"finished": FINAL, "stopped": (*FINAL, "waiting", "paused"), "never": ()}
_OPENING = b"retry: 1000\n\n"
_REPLACED = b'data: {"kind":"replaced"}\n\n'
HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


async def session_events(caller: Caller, session: str, query: StreamQuery) -> Response:
    info, subscription = await caller.subscribe(session, query.after, tokens=query.tokens, reasoning=query.reasoning)
    ends_at = _ENDS_AT[query.until]
    if info.status in ends_at and query.after >= info.events:
        subscription.close()
        return Response(status_code=204)  # This tells a browser's EventSource not to come back.

    def is_last(event: Event) -> bool:
        if info.status in ends_at:
            return event.seq >= info.events
        return event.seq > info.events and isinstance(event, RunFinished | RunSuspended) and event.status in ends_at

    first = await _first_page(subscription) if query.after < info.events else ()
    frames = _frames(subscription, is_last=is_last, page=first)
    return StreamingResponse(frames, headers=HEADERS, media_type="text/event-stream")


async def run_events(caller: Caller, run: Run, *, tokens: bool, reasoning: bool) -> Response:
    """A header names the session for reconnecting, since the client may have left the id to the server."""
    headers = HEADERS | {"Tellask-Session": quote(caller.name_of(run))}
    try:
        frames = _frames(run.events(tokens=tokens, reasoning=reasoning))
    except SystemClosed:  # The run is accepted, and an error would make its client start a second one.
        return Response(_OPENING, headers=headers, media_type="text/event-stream")
    return StreamingResponse(frames, headers=headers, media_type="text/event-stream")


async def updates(caller: Caller, session: str, query: TimelineQuery) -> Response:
    """An update depends on the events before it, so those up to `after` are projected too, but not sent.

    If the client's last event is not in this log, its session was deleted and made again. It is then told only that.
    """
    info, subscription = await caller.subscribe_ahead(session, tokens=query.tokens)
    if not (info or query.new):
        subscription.close()
        raise Problem(404, f"there is no session {session!r}")
    projection, last_seq = Projection(), info.events if info else 0
    headers = HEADERS | {"Tellask-Events": str(last_seq), "Tellask-User": quote(caller.user_name or "")}
    if last_seq < query.after:
        subscription.close()
        return Response(_REPLACED, headers=headers, media_type="text/event-stream")

    def is_replaced(event: Event) -> bool:
        return event.seq == query.after and not isinstance(event, Streamed) and query.time not in (None, event.time)

    def frame(event: Event) -> bytes:
        if isinstance(event, Streamed):
            return _frame(event)
        if is_replaced(event):
            return _REPLACED
        update = projection.apply(event)
        return b"data: %b\n\n" % with_update(event, public_event(event), update) if event.seq > query.after else b""

    async def once_served(frames: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
        """A session that begins after the request may be of a topology that is not served."""
        is_served = info is not None
        async with aclosing(frames):
            with suppress(Problem, HTTPException, SystemClosed, StoreError):
                async for each in frames:
                    is_served = is_served or (each.startswith(b"data:") and bool(await caller.info(session)))
                    yield each

    frames = _frames(subscription, frame, is_replaced, await _first_page(subscription) if info else ())
    return StreamingResponse(once_served(frames), headers=headers, media_type="text/event-stream")


async def _first_page(subscription: Subscription) -> Sequence[Event]:
    """Read before the response starts, so that a damaged log gives an error, and not a stream to retry for ever."""
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            return await subscription.page()
    except TimeoutError:
        return ()
    except BaseException:
        subscription.close()
        raise


def _frame(event: Event) -> bytes:
    data = b"data: %b\n\n" % public_event(event)
    return data if isinstance(event, Streamed) else b"id: %d\n%b" % (event.seq, data)


async def _frames(
    subscription: Subscription,
    frame: Callable[[Event], bytes] = _frame,
    is_last: Callable[[Event], bool] = lambda _: False,
    page: Sequence[Event] = (),
) -> AsyncGenerator[bytes, None]:
    # After a failure the stream just ends. The client then asks again, and gets the rest or a proper error.
    with subscription, suppress(SystemClosed, StoreError):
        yield _OPENING
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    page = page or await subscription.page()
            except TimeoutError:
                yield b":\n\n"
                continue
            last = next((index for index, event in enumerate(page) if is_last(event)), None)
            yield b"".join(map(frame, page if last is None else page[: last + 1]))
            if last is not None or not page:
                return
            page = ()
