"""A session's log as server-sent events. Each id is a seq, so a client that comes back misses nothing."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from ...actors.errors import StoreError, SystemClosed
from ...actors.log.events import Event, RunFinished, RunSuspended, Token
from ..run import FINAL, Run
from ..subscription import Subscription
from .caller import Caller
from .documents import StreamQuery, public_event

KEEP_ALIVE_SECONDS = 15.0
"""Proxies close a connection that is silent for a minute."""

_ENDS_AT = {"finished": FINAL, "stopped": (*FINAL, "waiting", "paused"), "never": ()}
_OPENING = b"retry: 1000\n\n"
_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


async def respond(caller: Caller, session: str, query: StreamQuery) -> Response:
    info, subscription = await caller.subscribe(session, query.after, tokens=query.tokens, reasoning=query.reasoning)
    ends_at = _ENDS_AT[query.until]
    if info.status in ends_at and query.after >= info.events:
        subscription.close()
        return Response(status_code=204)  # This tells a browser's EventSource not to come back.

    def is_last(event: Event) -> bool:
        if info.status in ends_at:
            return event.seq >= info.events
        return event.seq > info.events and isinstance(event, RunFinished | RunSuspended) and event.status in ends_at

    frames = _frames(subscription, is_last)
    return StreamingResponse(frames, headers=_HEADERS, media_type="text/event-stream")


async def respond_with_run(caller: Caller, run: Run, *, tokens: bool, reasoning: bool) -> Response:
    """The header says which session to come back to, which the client may not have named."""
    headers = _HEADERS | {"Tellask-Session": quote(caller.name_of(run))}
    try:
        frames = _frames(run.events(tokens=tokens, reasoning=reasoning), lambda _: False)
    except SystemClosed:  # The run is accepted, so a refusal would have its client start a second one.
        return Response(_OPENING, headers=headers, media_type="text/event-stream")
    return StreamingResponse(frames, headers=headers, media_type="text/event-stream")


async def _frames(subscription: Subscription, is_last: Callable[[Event], bool]) -> AsyncIterator[bytes]:
    # After a failure the stream just ends. The client then asks again, and gets the rest or a proper error.
    with subscription, suppress(SystemClosed, StoreError):
        yield _OPENING
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    page = await subscription.page()
            except TimeoutError:
                yield b":\n\n"
                continue
            last = next((place for place, event in enumerate(page) if is_last(event)), None)
            yield b"".join(map(_frame, page if last is None else page[: last + 1]))
            if last is not None or not page:
                return


def _frame(event: Event) -> bytes:
    data = b"data: %b\n\n" % public_event(event)
    return data if isinstance(event, Token) else b"id: %d\n%b" % (event.seq, data)
