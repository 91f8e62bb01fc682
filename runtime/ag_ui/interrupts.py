"""What a run waits for from its client: as interrupts going out, and as commands when the answers come back."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ...actors.log import events
from ...actors.log.folds.projection import Projection
from ...actors.log.folds.waits import wait_id
from ...actors.log.result import Wait
from ...actors.ports.model import Text
from ...topology.topology import Topology
from ...topology.values import NULL, Json, as_text, decode, encode, same
from ..server.caller import Caller
from ..server.documents import public_failure
from ..server.ids import id_of
from ..server.problems import Problem
from .documents import Approval, ResumeEntry, ThreadMessage
from .output import Output, present
from .parts import content_of, text_of
from .transcript import Call

Command = Callable[[], Awaitable[object]]

_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Question(NamedTuple):
    id: str
    """A wait for a message has an id that is unique only in its run, so its interrupt gets this one."""
    data: Json


class Interrupts:
    def __init__(self, output: Output, topology: Topology, projection: Projection, calls: Mapping[str, Call]) -> None:
        self._output = output
        self._topology = topology
        self._projection = projection
        self._calls = calls
        self._emitted: dict[str, Json] = {}
        self._questions: dict[str, _Question] = {}
        """By the id of an open wait for a message, what its branch had last emitted."""
        self._bound: dict[str, Json] = {}
        self._decided: dict[str, events.ApprovalDecided] = {}
        self._sent: set[str | None] = set()
        self._pause = _Question("", NULL)

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Emitted():
                self._emitted[event.branch] = event.data_json
            case events.AgentFinished() | events.ToolReturned():
                self._emitted.pop(event.branch, None)
            case events.MessageAwaited():
                question = _Question(f"{event.run}:{event.seq}", self._emitted.pop(event.branch, NULL))
                self._questions[wait_id(event)] = question
            case events.MessageReceived():
                self._questions.pop(wait_id(event), None)
            case events.MessageSent():
                self._sent.add(event.request_id)
            case events.ApprovalRequested() if event.bound_json != NULL:
                self._bound[event.id] = event.bound_json
            case events.ApprovalDecided():
                self._decided[event.id] = event
                self._bound.pop(event.id, None)
            case events.RunSuspended(status="paused"):
                why = f": {public_failure(event.error).message}" if event.error else ""
                self._pause = _Question(f"{event.run}:{event.seq}", encode(f"The run is paused{why}"))

    def waits(self, *kinds: str) -> list[Wait]:
        return [wait for wait in self._projection.waits.values() if wait.kind in kinds]

    def pending_calls(self) -> list[str]:
        """The calls to the front end's tools, in the order in which they were made."""
        waiting = {wait.id for wait in self.waits("tool")}
        return [call.id for id, call in self._calls.items() if id in waiting]

    def open(self, subagent_of: Callable[[str], str | None]) -> list[dict[str, Any]]:
        found = [
            present(**self._interrupt(wait), subagentRunId=subagent_of(wait.branch))
            for wait in self.waits("approval", "message")
        ]
        if self._projection.status == "paused":
            found.append({"id": self._pause.id, "reason": "tellask:paused", "message": as_text(self._pause.data)})
        return found

    def _interrupt(self, wait: Wait) -> dict[str, Any]:
        if wait.kind == "approval":
            args, call = self._bound.get(wait.id, wait.args_json), self._calls.get(wait.id)
            tools = self._topology.tools.get(wait.agent, ())
            return {
                "id": wait.id,
                "reason": "tool_call",
                "toolCallId": call and call.id,
                "message": f"{wait.agent} needs approval to call {wait.tool} with {as_text(args)}",
                "responseSchema": _approval_schema(next((t.parameters for t in tools if t.name == wait.tool), None)),
                "metadata": {"agent": wait.agent, "tool": wait.tool, "args": args},
            }
        id, data = self._questions[wait.id]
        question = decode(data)
        return {
            "id": id,
            "reason": "input_required",
            "message": question if isinstance(question, str) else f"{wait.agent} waits for a message",
            "expiresAt": wait.until and datetime.fromtimestamp(min(wait.until, _LAST_TIME), UTC).isoformat(),
            "metadata": present(agent=wait.agent, question=question),
        }

    def commands(
        self, caller: Caller, thread: str, run: str, resume: Sequence[ResumeEntry], results: Mapping[str, ThreadMessage]
    ) -> list[Command]:
        """What the request's answers ask for. All are read before any takes effect, and a repeated one asks nothing."""
        entries = {entry.interrupt_id: entry for entry in resume}
        if len(entries) < len(resume):
            raise Problem(400, "`resume` has two entries for one interrupt")
        pause = entries.pop(self._pause.id, None) if self._projection.status == "paused" else None
        approvals = [(wait, entries.pop(wait.id)) for wait in self.waits("approval") if wait.id in entries]
        messages = [(wait, entries.pop(self._questions[wait.id].id, None)) for wait in self.waits("message")]
        for entry in entries.values():
            self._check_repeat(entry)
        if any(entry and entry.status == "cancelled" for entry in (pause, *(entry for _, entry in messages))):
            return [partial(caller.cancel, thread, run)]

        commands: list[Command] = []
        # An edit may be refused, and then it is best that nothing else has been decided.
        answers = sorted(((w.id, _approval(entry)) for w, entry in approvals), key=lambda x: x[1].edited_args is None)
        for id, answer in answers:
            if answer.approved:
                commands.append(partial(caller.approve, thread, id, None, run, answer.edited_args))
            else:
                commands.append(partial(caller.deny, thread, id, answer.reason, None, run))
        for wait, entry in _in_order_of_delivery(messages):
            commands.append(partial(caller.send, thread, entry.payload, wait.agent, run, _request_id(entry)))
        for wait in self.waits("tool"):
            if (call := self._calls.get(wait.id)) and (result := results.get(call.id)):
                content = content_of(result, self._output.warn)
                if result.error is None:
                    commands.append(partial(caller.answer, thread, wait.id, content or [Text("")], run))
                else:
                    reason = "\n".join(dict.fromkeys(filter(None, (result.error, text_of(content)))))
                    commands.append(partial(caller.deny, thread, wait.id, reason, None, run))
        if pause:
            commands.append(partial(caller.resume, thread, retry_failed=False))
        return commands

    def _check_repeat(self, entry: ResumeEntry) -> None:
        id = entry.interrupt_id
        if decided := self._decided.get(id):
            answer = _approval(entry)
            if answer.approved != decided.approved or not same(encode(answer.edited_args), decided.args_json):
                verdict = "approved" if decided.approved else "denied"
                self._output.warn(f"the answer to {id} was not used, since that call was already {verdict} otherwise")
        elif _request_id(entry) not in self._sent and entry.status == "resolved":
            self._output.warn(f"the answer to {id!r:.80} was not used, since no such interrupt is open")


def _request_id(entry: ResumeEntry) -> str:
    return f"ag-ui:{id_of(entry.interrupt_id.encode())}"


def _in_order_of_delivery(messages: Sequence[tuple[Wait, ResumeEntry | None]]) -> Iterator[tuple[Wait, ResumeEntry]]:
    """An agent's message goes to the activation that has waited longest, so none of those may be passed over."""
    passed_over: set[str] = set()
    for wait, entry in messages:
        if entry is None:
            passed_over.add(wait.agent)
        elif wait.agent in passed_over:
            raise Problem(409, f"{entry.interrupt_id} cannot be answered before the earlier interrupts of {wait.agent}")
        else:
            yield wait, entry


def _approval(entry: ResumeEntry) -> Approval:
    if entry.status == "cancelled":
        return Approval(approved=False, reason="the user dismissed the request")
    wrong = f"the answer to {entry.interrupt_id} must be {{approved, editedArgs, reason}}"
    try:
        answer = msgspec.convert(entry.payload, Approval)
    except msgspec.ValidationError as error:
        raise Problem(400, f"{wrong}: {error}") from None
    return answer if answer.approved else Approval(approved=False, reason=answer.reason)


def _approval_schema(parameters: Json | None) -> dict[str, Any]:
    """References in the tool's schema start from the top, so its definitions go there."""
    arguments: dict[str, Any] = decode(parameters) if parameters else {"type": "object"}
    properties = {"approved": {"type": "boolean"}, "editedArgs": arguments, "reason": {"type": "string"}}
    shared = {"$defs": arguments.pop("$defs")} if "$defs" in arguments else {}
    return {"type": "object", "properties": properties, "required": ["approved"], **shared}
