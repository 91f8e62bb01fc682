"""The routes for runs and sessions."""

from functools import partial
from typing import get_type_hints

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ....actors.errors import SystemClosed
from ....topology.values import Json
from ...run import Run
from .. import documents, stream
from ..caller import Caller
from ..documents import Committed, EventPage, RunStatus, SessionPage
from ..operation import Operation, convert, route
from .inbox import InboxPage, InboxQuery, read_inbox
from .topologies import ServedTopology, TopologiesQuery, TopologyPage

OPERATIONS: list[Operation] = []
TIMELINE = Operation("GET", "/sessions/{session}/timeline/stream", 200, stream.updates, get_type_hints(stream.updates))
"""Served under the same rules, but private to the timeline page, and so left out of the description."""
_route = partial(route, OPERATIONS)


async def _status(caller: Caller, run: Run, *, wait: bool) -> RunStatus:
    """The request has taken effect, so it gets an answer even if the server has begun to shut down."""
    try:
        id = opened.run if (opened := await run.accepted()) else None
        result = await (caller.stop_of(run) if wait else caller.service.system.status(run.session, id))
    except SystemClosed:
        result = await run.result()
    return RunStatus.of(caller.name_of(run), result)


@_route("POST", "/runs")
async def start(
    caller: Caller, request: Request, query: documents.StartQuery, body: documents.StartRun
) -> RunStatus | Response:
    """Start a run. The answer comes once it is in the log. A repeated Idempotency-Key gives the run it first made."""
    run = await caller.start(body.topology, body.input, body.session, request.headers.get("idempotency-key"))
    if query.stream or query.tokens or query.reasoning:
        return await stream.run_events(caller, run, tokens=query.tokens, reasoning=query.reasoning)
    return await _status(caller, run, wait=query.wait)


@_route("GET", "/topologies")
async def topologies(caller: Caller, query: TopologiesQuery) -> TopologyPage:
    """List the served topologies, each with its drawing and its input's schema."""
    found, end = await caller.topologies(), query.offset + query.limit
    shown = [ServedTopology.of(each).masked(caller.service.system._secrets) for each in found[query.offset : end]]
    return TopologyPage(shown, end if found[end:] else None)


@_route("GET", "/inbox")
async def inbox(caller: Caller, query: InboxQuery) -> InboxPage:
    """List the approvals, messages and results of clients' tools that runs wait for, in all sessions."""
    return await read_inbox(caller, query)


@_route("GET", "/sessions")
async def sessions(caller: Caller, query: documents.SessionsQuery) -> SessionPage:
    """List sessions."""
    found = await caller.sessions(query.status, query.prefix, query.offset, query.limit + 1)
    return SessionPage(found[: query.limit], query.offset + query.limit if len(found) > query.limit else None)


@_route("GET", "/sessions/{session}")
async def status(caller: Caller, session: str, query: documents.WaitQuery) -> RunStatus:
    """Read how the session's last run stands."""
    return RunStatus.of(session, await caller.status(session, wait=query.wait))


@_route("GET", "/sessions/{session}/events")
async def events(caller: Caller, session: str, query: documents.EventsQuery) -> EventPage:
    """Read a page of events."""
    found = await caller.events(session, query.after, query.limit)
    has_more = found and await caller.events(session, found[-1].seq, 1)
    return EventPage([Json(documents.public_event(event)) for event in found], found[-1].seq if has_more else None)


@_route("GET", "/sessions/{session}/stream")
async def follow(caller: Caller, request: Request, session: str, query: documents.StreamQuery) -> Response:
    """Follow the session as server-sent events, whose id is their seq. It answers 204 if nothing is left to come."""
    if last := request.headers.get("last-event-id"):
        query = replace(query, after=convert(last, documents.Seq, "Last-Event-ID"))
    return await stream.session_events(caller, session, query)


@_route("POST", "/sessions/{session}/send")
async def send(caller: Caller, request: Request, session: str, body: documents.SendMessage) -> Committed:
    """Put a message in an agent's queue, which wakes a waiting run. A run takes each Idempotency-Key once."""
    ack = await caller.send(session, body.data, body.to, body.run, request.headers.get("idempotency-key"))
    return Committed(ack.seq)


@_route("POST", "/sessions/{session}/approve")
async def approve(caller: Caller, session: str, body: documents.Approve) -> Committed:
    """Let a tool call run. Saying it twice does nothing."""
    return Committed((await caller.approve(session, body.id, body.by, body.run, body.args)).seq)


@_route("POST", "/sessions/{session}/answer")
async def answer(caller: Caller, session: str, body: documents.AnswerCall) -> Committed:
    """Give the result of a call to a tool that a chat client has declared."""
    return Committed((await caller.answer(session, body.id, body.result, body.run, body.by)).seq)


@_route("POST", "/sessions/{session}/deny")
async def deny(caller: Caller, session: str, body: documents.Deny) -> Committed:
    """Refuse a tool call. The model is told the reason."""
    return Committed((await caller.deny(session, body.id, body.reason, body.by, body.run)).seq)


@_route("POST", "/sessions/{session}/pause")
async def pause(caller: Caller, session: str, query: documents.WaitQuery, body: documents.ForRun) -> RunStatus:
    """Begin nothing new, and stop once the calls in flight have finished."""
    return await _status(caller, await caller.pause(session, body.run), wait=query.wait)


@_route("POST", "/sessions/{session}/resume")
async def resume(caller: Caller, session: str, query: documents.WaitQuery, body: documents.ResumeRun) -> RunStatus:
    """Go on with a run that is paused, interrupted or failed."""
    run = await caller.resume(session, body.run, retry_failed=body.retry_failed)
    return await _status(caller, run, wait=query.wait)


@_route("POST", "/sessions/{session}/cancel")
async def cancel(caller: Caller, session: str, body: documents.ForRun) -> RunStatus:
    """Stop a run for good. The answer has its final status, which is another if it had finished first."""
    return RunStatus.of(session, await caller.cancel(session, body.run))


@_route("DELETE", "/sessions/{session}", 204)
async def delete(caller: Caller, session: str) -> None:
    """Delete a session that has no live run."""
    await caller.delete(session)
