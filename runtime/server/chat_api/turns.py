"""Begins the work of one request: a new run, or an answer to one that waits."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from ....actors.log.events import ApprovalDecided, Event, MessageReceived, MessageSent, RunResumed
from ....actors.log.folds.projection import Projection
from ....actors.log.result import Ack, Result, Wait
from ....topology.topology import Topology
from ...reading import events_between, start_of
from ...subscription import Subscription
from ..adapters.content import input_of
from ..adapters.pending_input import PendingInput
from ..caller import Caller
from ..ids import id_of
from ..problems import Problem
from .documents import ChatMessage, ChatRequest
from .reply import NO_RETRY, Reply
from .requests import changed_since, new_run, parts_of, text_of, turns_of
from .waiting import Reference, asked, decision_in, ends_with_notice, notice

UNCLEAR = "That was no decision, so nothing has changed."
OVERTAKEN = "The run had gone on meanwhile, so your message was not used."


class Turn(NamedTuple):
    reply: Reply
    events: Subscription | None
    """None if the reply is whole already."""
    ignored: Sequence[str] = ()


class _Stop(NamedTuple):
    """Where a run stopped to wait, and how it stands `now`."""

    topology: Topology
    reference: Reference
    input: PendingInput
    waits: list[Wait]
    now: Result
    ignored: list[str]

    @property
    def is_open(self) -> bool:
        still = {wait.id for wait in self.now.waits}
        return all(wait.id in still for wait in self.waits)

    def reply(self, note: str = "") -> Reply:
        return Reply(self.topology, self.reference.session, self.input, note)


async def begin(caller: Caller, topology: Topology, request: ChatRequest, key: str | None) -> Turn:
    *earlier, last = turns = turns_of(request)
    if last.role == "tool":
        reference, results = _results_in(turns)
        return await _give_results(caller, await _find_stop(caller, topology, request, reference), results)
    said = text_of(earlier[-1]) if earlier and earlier[-1].role == "assistant" else ""
    if shown := Reference.in_reply(said):
        stop = await _find_stop(caller, topology, request, shown)
        if not ends_with_notice(said, shown, stop.waits):
            raise Problem(400, "the last reply refers to a run that waits, but does not show what that waits for")
        return await (_send if stop.waits[0].kind == "message" else _decide)(caller, stop, last)
    input, options, ignored = new_run(request, topology)
    session = id_of(os.urandom(16) if key is None else f"{topology.name}\0{key}".encode())
    run = await caller.start(topology.name, input, session, key, **options)
    return Turn(Reply(topology, session, PendingInput(Projection())), run.events(tokens=bool(request.stream)), ignored)


async def _find_stop(caller: Caller, topology: Topology, request: ChatRequest, reference: Reference) -> _Stop:
    system, (session, seq) = caller.service.system, reference
    nowhere = Problem(400, f"no run stopped to wait at event {seq} of session {session}")
    found = await caller.events(session, seq - 1, 1)
    if not found or found[0].run is None:
        raise nowhere
    now, input = await caller.status(session, found[0].run), PendingInput(Projection())
    if (started := await start_of(system, now)).topology != topology.name:
        raise Problem(400, f"the last reply is from the model {started.topology!r}, so only that can take its answer")
    if now.status in ("paused", "cancelled"):
        raise Problem(409, f"the run in session {session} is {now.status}", NO_RETRY, type=now.status.title())
    async for each in events_between(system, now.session, now.first_seq - 1, seq):
        input.apply(input.projection.apply(each))
    if not (waits := asked(list(input.projection.waits.values()))):
        raise nowhere
    return _Stop(topology, reference, input, waits, now, changed_since(started, request, system._secrets))


async def _decide(caller: Caller, stop: _Stop, message: ChatMessage) -> Turn:
    session, run = stop.reference.session, stop.now.run
    if (decision := decision_in(text_of(message), stop.waits)) is None:
        if not stop.is_open:
            return await _catch_up(caller, stop, await _events_since(caller, stop))
        reply = stop.reply()
        reply.content, reply.finish = f"{UNCLEAR}\n\n{notice(stop.reference, stop.waits)}", "stop"
        return Turn(reply, None)
    if decision.approved:
        answer = partial(caller.approve, session, decision.id, None, run, decision.args)
    else:
        answer = partial(caller.deny, session, decision.id, decision.reason, None, run)
    return await _go_on(caller, stop, [answer])


async def _send(caller: Caller, stop: _Stop, message: ChatMessage) -> Turn:
    """A client may repeat its answer. Another one, to a question that has had its answer, would reach the next."""
    (session, seq), wait, data = stop.reference, stop.waits[0], input_of(parts_of(message))
    key = (prefix := f"chat:{seq}:") + id_of(repr(data).encode())
    if not stop.is_open:
        later = await _events_since(caller, stop)
        keys = [each.request_id or "" for each in later if isinstance(each, MessageSent)]
        if not any(each.startswith(prefix) for each in keys):
            return await _catch_up(caller, stop, later)
        if key not in keys:
            raise Problem(409, f"{wait.agent} no longer waits for that reply", NO_RETRY)
    return await _go_on(caller, stop, [partial(caller.send, session, data, wait.agent, stop.now.run, key)])


def _results_in(turns: Sequence[ChatMessage]) -> tuple[Reference, dict[str, object]]:
    """The last messages, by the id of the wait that each answers."""
    results, references = dict[str, object](), set()
    for message in reversed(turns):
        if message.role != "tool":
            break
        if (found := Reference.in_call_id(message.tool_call_id or "")) is None:
            raise Problem(400, f"this server made no call with the id {message.tool_call_id!r:.80}")
        references.add(found[0])
        results[found[1]] = list(parts_of(message)) or ""
    if len(references) > 1:
        raise Problem(400, "the last messages are results for the calls of more than one reply")
    return references.pop(), results


async def _give_results(caller: Caller, stop: _Stop, results: dict[str, object]) -> Turn:
    if results.keys() != {wait.id for wait in stop.waits if wait.kind == "tool"}:
        raise Problem(400, "the last messages must be one result for each of the calls of the reply before them")
    answers = [partial(caller.answer, stop.reference.session, *each, stop.now.run) for each in results.items()]
    return await _go_on(caller, stop, answers[::-1])


async def _events_since(caller: Caller, stop: _Stop) -> list[Event]:
    """Those that answered the run, or set it going again."""
    later = events_between(caller.service.system, stop.now.session, stop.reference.seq, stop.now.seq)
    kinds = ApprovalDecided | MessageSent | MessageReceived | RunResumed
    return [event async for event in later if isinstance(event, kinds)]


async def _catch_up(caller: Caller, stop: _Stop, later: Sequence[Event]) -> Turn:
    """Someone else has answered, or the time has run out. The reply is the rest of the run."""
    reply = stop.reply(OVERTAKEN)
    reply.stops_after = max((each.seq for each in later if not isinstance(each, MessageSent)), default=0)
    _, events = await caller.subscribe(*stop.reference, tokens=True)
    return Turn(reply, events, stop.ignored)


async def _go_on(caller: Caller, stop: _Stop, answers: Sequence[Callable[[], Awaitable[Ack]]]) -> Turn:
    """It subscribes first, so that no token is missed."""
    _, events = await caller.subscribe(*stop.reference, tokens=True)
    reply = stop.reply()
    try:
        reply.stops_after = max([(await answer()).seq for answer in answers])
    except BaseException:
        events.close()
        raise
    return Turn(reply, events, stop.ignored)
