"""Follows a run until it ends or needs its client, as server-sent events. The run does not depend on the reader."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.responses import Response, StreamingResponse

from ...actors.errors import StoreError, SystemClosed, UnknownSession
from ..run import FINAL
from ..server import stream
from ..server.adapters import pending_input
from ..subscription import Subscription
from ..system import System
from .translation import Translation


def respond(system: System, run: Translation, subscription: Subscription | None, *, at_least: int = 0) -> Response:
    """The stream goes on at least to the seq `at_least`. With no subscription, as in a drain, it only names the run."""
    frames = _frames(system, run, subscription, at_least)
    return StreamingResponse(frames, headers=stream.HEADERS, media_type="text/event-stream")


async def _frames(
    system: System, run: Translation, subscription: Subscription | None, at_least: int
) -> AsyncIterator[bytes]:
    if subscription is None:
        yield run.open() + run.close(is_cut_off=True)
        return
    asks_client = False
    with subscription, suppress(SystemClosed, StoreError, UnknownSession):
        yield run.open()
        while run.projection.status not in FINAL:
            if run.seq >= at_least and (asks_client or run.input.is_needed) and await _is_current(system, run):
                break
            may_ask = run.input.may_be_needed
            try:
                async with asyncio.timeout(pending_input.QUIET_SECONDS if may_ask else stream.KEEP_ALIVE_SECONDS):
                    page = await subscription.page()
            except TimeoutError:
                asks_client = may_ask
                yield b":\n\n"
                continue
            asks_client = False
            if not page:
                break
            for event in page:
                run.apply(event)
            if frames := run.take():
                yield frames
    has_stopped = run.seq >= at_least and (asks_client or run.input.is_needed)
    yield run.close(is_cut_off=not (has_stopped or run.projection.status in FINAL))


async def _is_current(system: System, run: Translation) -> bool:
    """The run may have gone on since, as it does when a request answers several interrupts one by one."""
    now, seen = await system.status(run.result.session, run.result.run), run.projection
    return now.status == seen.status and {wait.id for wait in now.waits} == seen.waits.keys()
