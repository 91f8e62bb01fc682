"""Begins the work of one request: a new run, or an answer to one that waits."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from ....actors.log.events import MessageSent, RunSuspended
from ....actors.log.projection import Projection
from ....actors.log.result import Ack, Result, Wait
from ....topology.topology import Topology
from ...reading import events_between
from ...subscription import Subscription
from ..caller import Caller
from ..conversations import input_of
from ..problems import Problem
from .documents import ChatMessage, ChatRequest
from .reply import NO_RETRY, Reply
from .requests import parts_of, start_of, text_of, turns_of
from .waiting import Reference, asked, decision_in, ends_with_notice, notice

UNCLEAR = "That was no decision, so nothing has changed."


class Turn(NamedTuple):
    reply: Reply
    events: Subscription | None
    """None if the reply is whole already."""
    ignored: Sequence[str] = ()


class _Stop(NamedTuple):
    """Where a run stopped to wait, and how it stands `now`."""

    reference: Reference
    projection: Projection
    now: Result

    @property
    def waits(self) -> list[Wait]:
        return asked(list(self.projection.waits.values()))


async def begin(caller: Caller, topology: Topology, request: ChatRequest, key: str | None) -> Turn:
    *earlier, last = turns = turns_of(request)
    if last.role == "tool":
        return await _give_results(caller, topology, turns)
    said = text_of(earlier[-1]) if earlier and earlier[-1].role == "assistant" else ""
    if reference := Reference.in_reply(said):
        stop = await _find_stop(caller, reference)
        if not ends_with_notice(said, reference, stop.waits):
            raise Problem(400, "the last reply refers to a run that waits, but does not show what that waits for")
        return await (_send if stop.waits[0].kind == "message" else _decide)(caller, topology, stop, last)
    input, options, ignored = start_of(request, topology)
    run = await caller.start(topology.name, input, None, key, **options)
    return Turn(Reply(topology, caller.name_of(run), Projection()), run.events(tokens=bool(request.stream)), ignored)


async def _find_stop(caller: Caller, reference: Reference) -> _Stop:
    match await caller.events(reference.session, reference.seq - 1, 1):
        case [RunSuspended(status="waiting") as event]:
            now, projection = await caller.status(reference.session, event.run), Projection()
        case _:
            raise Problem(400, f"no run stopped to wait at event {reference.seq} of session {reference.session}")
    if now.status in ("paused", "cancelled"):
        message = f"the run in session {reference.session} is {now.status}"
        raise Problem(409, message, NO_RETRY, type=now.status.title())
    async for each in events_between(caller.service.system, now.session, now.first_seq - 1, reference.seq):
        projection.apply(each)
    return _Stop(reference, projection, now)


async def _decide(caller: Caller, topology: Topology, stop: _Stop, message: ChatMessage) -> Turn:
    session, run = stop.reference.session, stop.now.run
    if (decision := decision_in(text_of(message), stop.waits)) is None:
        reply = Reply(topology, session, stop.projection)
        reply.content, reply.finish = f"{UNCLEAR}\n\n{notice(stop.reference, stop.waits)}", "stop"
        return Turn(reply, None)
    if decision.approved:
        answer = partial(caller.approve, session, decision.id, None, run, decision.args)
    else:
        answer = partial(caller.deny, session, decision.id, decision.reason, None, run)
    return await _go_on(caller, topology, stop, [answer])


async def _send(caller: Caller, topology: Topology, stop: _Stop, message: ChatMessage) -> Turn:
    """A client may repeat its answer. Another one, to a question that has had its answer, would reach the next."""
    (session, seq), wait, data = stop.reference, stop.waits[0], input_of(parts_of(message))
    key = f"chat:{seq}:{hashlib.blake2b(repr(data).encode(), digest_size=12).hexdigest()}"
    if wait not in stop.now.waits:
        later = events_between(caller.service.system, stop.now.session, seq, stop.now.seq)
        if key not in [event.request_id async for event in later if isinstance(event, MessageSent)]:
            raise Problem(409, f"{wait.agent} no longer waits for that reply", NO_RETRY)
    return await _go_on(caller, topology, stop, [partial(caller.send, session, data, wait.agent, stop.now.run, key)])


async def _give_results(caller: Caller, topology: Topology, turns: Sequence[ChatMessage]) -> Turn:
    results, references = {}, set()
    for message in reversed(turns):
        if message.role != "tool":
            break
        if (found := Reference.in_call_id(message.tool_call_id or "")) is None:
            raise Problem(400, f"this server made no call with the id {message.tool_call_id!r:.80}")
        references.add(found[0])
        results[found[1]] = list(parts_of(message)) or ""
    stop = await _find_stop(caller, min(references))
    if len(references) > 1 or results.keys() != {wait.id for wait in stop.waits if wait.kind == "tool"}:
        raise Problem(400, "the last messages must be one result for each of the calls of the reply before them")
    answers = [partial(caller.answer, stop.reference.session, *each, stop.now.run) for each in results.items()]
    return await _go_on(caller, topology, stop, answers[::-1])


async def _go_on(
    caller: Caller, topology: Topology, stop: _Stop, answers: Sequence[Callable[[], Awaitable[Ack]]]
) -> Turn:
    """It subscribes first, so that no token is missed."""
    session, seq = stop.reference
    _, events = await caller.subscribe(session, seq, tokens=True)
    reply = Reply(topology, session, stop.projection)
    try:
        reply.stops_after = max([(await answer()).seq for answer in answers])
    except BaseException:
        events.close()
        raise
    return Turn(reply, events)
