"""The AG-UI routes. A request either goes on with the last run of its thread, or starts the next."""

from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ...actors.errors import SystemClosed
from ...actors.log.addresses import Address
from ...actors.log.result import Result
from ...topology.chat_agents import chat_agents
from ...topology.topology import Topology
from ...topology.values import encode
from ..arguments import identifier
from ..reading import events_between
from ..run import FINAL
from ..server.adapters.content import input_of
from ..server.caller import Caller
from ..server.operation import Operation, route, while_connected
from ..server.problems import Problem, bad_request
from .conversation import Conversation, instruction_of
from .documents import RunAgentInput
from .output import Output
from .parts import content_of, masked
from .state import UNFINISHED, given_state
from .stream import respond
from .translation import Translation

OPERATIONS: list[Operation] = []
_route = partial(route, OPERATIONS, "POST")


@_route("/ag-ui")
async def ag_ui(caller: Caller, request: Request, body: RunAgentInput) -> Response:
    """Run the one topology that is served, for an AG-UI 1.0 client. The answer is a stream of its events."""
    if len(served := caller.service.startable) > 1:
        raise Problem(400, f"say which topology to run, as /ag-ui/NAME; there are {', '.join(served)}")
    return await _Exchange(caller, request, caller.topology(next(iter(served), None)), body).respond()


@_route("/ag-ui/{topology:path}")
async def ag_ui_by_name(caller: Caller, request: Request, body: RunAgentInput) -> Response:
    """Run the topology of this name, for an AG-UI 1.0 client. The answer is a stream of its events."""
    return await _Exchange(caller, request, caller.topology(request.path_params["topology"]), body).respond()


class _Exchange:
    def __init__(self, caller: Caller, request: Request, topology: Topology, body: RunAgentInput) -> None:
        self._caller = caller
        self._system = caller.service.system
        self._request = request
        self._topology = topology
        if secrets := self._system._secrets:
            body = replace(body, messages=[masked(each, secrets) for each in body.messages])
        self._body = body
        self._thread = body.thread_id
        self._conversation = Conversation(body.messages)
        self._output = Output(secrets)

    async def respond(self) -> Response:
        body = self._body
        with bad_request():
            identifier(body.run_id, "a run's id")
        if body.protocol_version and body.protocol_version.partition(".")[0] not in ("0", "1"):
            raise Problem(400, f"this server speaks AG-UI 1.0, and not {body.protocol_version!r:.40}")
        if body.forwarded_props:
            self._output.warn("`forwardedProps` was not used; give agents `context` or `state`")
        last = await self._last_run()
        if last and self._goes_on_with(last):
            return await self._go_on(last)
        if self._conversation.has_reply:
            raise Problem(409, "the thread's last run is not for this conversation, so end it with a user's message")
        if last and last.result.status not in FINAL:
            last = await self._finish(last)
        elif any(entry.status == "resolved" for entry in body.resume or ()):
            self._output.warn("`resume` was not used, since the thread has no open interrupt")
        return await self._start(last)

    async def _last_run(self) -> Translation | None:
        """The host is not asked who may read a new thread, since it may learn its owner only at the start."""
        with bad_request():
            session = identifier(self._caller.prefix + self._thread, "a thread's id")
        if Address.of(session) or not (info := await self._system.info(session)) or not self._caller.is_served(info):
            return None
        if (result := await self._caller.status(self._thread)).run is None:
            return None
        last = self._translation(result)
        async for event in events_between(self._system, session, result.first_seq - 1, result.seq):
            last.apply(event)
        return last

    def _goes_on_with(self, last: Translation) -> bool:
        """False for a new message, and for one whose answer is to be regenerated."""
        body, conversation, started = self._body, self._conversation, last.started
        if started is None or started.topology != self._topology.name:
            return False
        if not conversation.is_turn_of(started.request_id):
            return conversation.question is None
        has_dropped = isinstance(body.state, dict) and body.state.get(UNFINISHED) == started.run
        is_repeat = started.request_id == conversation.request_id(body.run_id)
        return bool(
            last.result.status not in FINAL or body.resume or conversation.has_reply or has_dropped or is_repeat
        )

    async def _go_on(self, last: Translation) -> Response:
        last.state.check_unchanged(self._body.state)
        seq = last.result.seq
        _, subscription = await self._caller.subscribe(self._thread, seq, tokens=True, reasoning=True)
        try:
            has_answered = await self._answer(last)
        except BaseException:
            subscription.close()
            raise
        return respond(self._system, last, subscription, at_least=seq + 1 if has_answered else 0)

    async def _answer(self, last: Translation) -> bool:
        """Give the run the request's answers, and say whether it had any that are new."""
        run, resume = str(last.result.run), self._body.resume or ()
        commands = last.interrupts.commands(self._caller, self._thread, run, resume, last.transcript.given)
        for command in commands:
            await command()
        return bool(commands)

    async def _finish(self, last: Translation) -> Translation | None:
        """Let the last run end, since a new message has come. One that only waits for the front end's tools is over."""
        caller, run = self._caller, last.result.run
        if await self._answer(last) or not (last.input.is_needed or last.input.may_be_needed):
            result = await while_connected(self._request, caller.status(self._thread, run, wait=True))
        else:
            result = last.result
        kinds = {wait.kind for wait in result.waits}
        if result.status != "paused" and kinds - {"time", "answer"} == {"tool"}:
            result = await caller.cancel(self._thread, run)
        if result.status == "interrupted":
            raise Problem(503, "the thread's last run was interrupted, and has yet to be resumed; try again")
        if result.status not in FINAL:
            raise Problem(
                409,
                "the thread has open interrupts; answer or cancel each in `resume`. "
                "To get them again, send the conversation without the new message",
            )
        return await self._last_run()

    async def _start(self, last: Translation | None) -> Response:
        conversation, question = self._conversation, self._conversation.question
        input = input_of(content_of(question, self._output.warn)) if question else None
        key = conversation.request_id(self._body.run_id)
        run = await self._caller.start(self._topology.name, input, self._thread, key, **self._options(last))
        if (opened := await run.accepted()) is None:
            raise Problem(409, "the run was cancelled before it began")
        try:
            subscription = run.events(tokens=True, reasoning=True)
            result = await self._system.status(run.session, opened.run)
            return respond(self._system, self._translation(result), subscription)
        except SystemClosed:  # The run is accepted, and an error would make its client start a second one.
            state = self._system._secrets.mask(encode(self._body.state if isinstance(self._body.state, dict) else {}))
            accepted = Result(session=run.session, run=opened.run, status="interrupted", state_json=state)
            return respond(self._system, self._translation(accepted), None)

    def _options(self, last: Translation | None) -> dict[str, Any]:
        """The request's state, instruction, tools and history, as far as the topology takes them."""
        body, conversation, warn = self._body, self._conversation, self._output.warn
        agents, name = chat_agents(self._topology), self._topology.name
        options: dict[str, Any] = {}
        options["state"] = given_state(self._topology, body.state, last.result.state if last else {}, warn)
        instruction = instruction_of(body, warn)
        tools = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in body.tools or ()]
        if agents.all:
            options |= {"instruction": instruction or None, "tools": tools}
        elif instruction or tools:
            warn(f"the system messages, context and tools were not used, since no llm agent of {name!r} takes them")
        if last and last.started:
            is_edited = not conversation.follows(last.started.request_id, last.transcript.messages())
        else:
            is_edited = bool(conversation.earlier)
        # Agents forget some or all of a run that has not completed, and the client has not.
        if agents.with_memory and (is_edited or (last and last.result.status != "completed")):
            options["history"] = conversation.history(warn)
        elif is_edited:
            warn(f"the earlier messages differ from the thread's, but no agent of {name!r} has a memory to replace")
        return options

    def _translation(self, result: Result) -> Translation:
        return Translation(self._topology, self._body, self._conversation, result, self._output)
