"""A run as an A2A task, read from the session's log."""

from typing import Any, NamedTuple, Self

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from google.protobuf.timestamp_pb2 import Timestamp

from ....actors.errors import UnknownSession
from ....actors.log import events
from ....actors.log.addresses import Address
from ....actors.log.folds.projection import Projection
from ....actors.log.result import Result, Wait
from ....actors.ports.store import Status
from ....topology.values import decode
from ...run import FINAL
from ...server.caller import Caller
from ...server.documents import MAX_PAGE, public_failure, public_json
from ...server.problems import Problem
from .parts import parts_of, text_part

STATES: dict[Status, TaskState] = {
    "running": TaskState.TASK_STATE_WORKING,
    "interrupted": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_INPUT_REQUIRED,
    "paused": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}
OUTPUT = "output"
"""The id of a task's one artifact."""


class TaskId(NamedTuple):
    session: str
    run: str

    def __str__(self) -> str:
        return f"{self.session}:{self.run}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text:
            raise InvalidParamsError("the task's id is missing")
        session, _, run = text.rpartition(":")
        if not (session and run):
            raise TaskNotFoundError
        return cls(session, run)

    def message(self, role: Role, id: str, parts: list[Part]) -> Message:
        return Message(message_id=id, context_id=self.session, task_id=str(self), role=role, parts=parts)


class TaskView:
    """A run as it stands at `result.seq`. `history` holds the events that are the task's messages."""

    def __init__(self, id: TaskId, result: Result) -> None:
        self.id = id
        self.result = result
        self._projection = Projection()
        self._last_change: events.Event | None = None
        self.history: list[events.Event] = []
        self._emitted: dict[str, events.Emitted] = {}
        self._questions: dict[str, Any] = {}
        """For each branch, what it last emitted before its latest `receive`."""

    @classmethod
    async def read(cls, caller: Caller, topology: str, id: TaskId) -> Self:
        """Raises unless the caller may read the run, and it is one of this topology's. An entity's run is no task."""
        if Address.of(id.session):
            raise TaskNotFoundError
        try:
            view = cls(id, await caller.status(id.session, id.run))
        except (UnknownSession, Problem) as error:
            if Problem.of(error).status in (400, 404):
                raise TaskNotFoundError from None
            raise
        after, end = view.result.first_seq - 1, view.result.seq
        while after < end and (page := await caller.events(id.session, after, min(MAX_PAGE, end - after))):
            after = page[-1].seq
            for event in page:
                if isinstance(event, events.RunStarted) and event.run == id.run and event.topology != topology:
                    raise TaskNotFoundError
                if event.run == id.run:
                    view._apply(event)
        return view

    @property
    def is_final(self) -> bool:
        return self.result.status in FINAL

    @property
    def is_working(self) -> bool:
        return STATES[self.result.status] == TaskState.TASK_STATE_WORKING

    def task(self, history_length: int | None = None) -> Task:
        history = self.history[0 if history_length is None else max(0, len(self.history) - history_length) :]
        artifact = self.artifact()
        return Task(
            id=str(self.id),
            context_id=self.id.session,
            status=self.status(),
            artifacts=[] if artifact is None else [artifact],
            history=[message_of(self.id, event) for event in history],
        )

    def status(self) -> TaskStatus:
        if (changed := self._last_change) is None:  # The session was deleted while it was read.
            raise TaskNotFoundError
        status = TaskStatus(state=STATES[self.result.status], timestamp=timestamp(changed.time))
        if parts := self._status_parts():
            status.message.CopyFrom(self.id.message(Role.ROLE_AGENT, f"{self.id}:{changed.seq}:status", parts))
        return status

    def artifact(self) -> Artifact | None:
        output = decode(public_json(self.result.output_json)) if self.result.status == "completed" else None
        if output is None or _is_message(output):
            return None
        return Artifact(artifact_id=OUTPUT, name=OUTPUT, parts=parts_of(output))

    def reply(self) -> Message | None:
        """The run's output, if it has the form `{type: message, content: ...}`."""
        return self.status().message if self.result.status == "completed" and _is_message(self.result.output) else None

    def _apply(self, event: events.Event) -> None:
        if self._projection.apply(event).run_status:
            self._last_change = event
        match event:
            case events.RunStarted() | events.MessageSent(sender=None) | events.ApprovalDecided():
                self.history.append(event)
            case events.Emitted():
                self._emitted[event.branch] = event
            case events.MessageAwaited():
                self._questions[event.branch] = None
                if question := self._emitted.pop(event.branch, None):
                    self._questions[event.branch] = question.data
                    self.history.append(question)
            case events.AgentFinished():
                self._emitted.pop(event.branch, None)

    def _status_parts(self) -> list[Part]:
        result = self.result
        error = public_failure(result.error) if result.error else None
        match result.status:
            case "waiting" | "running" if result.waits and (result.status == "waiting" or self._projection.asleep):
                lines = "\n".join(dict.fromkeys(map(self._wait_text, result.waits)))
                return [text_part(lines), *parts_of({"waiting": [self._wait_data(wait) for wait in result.waits]})]
            case "paused":
                why = f": {error.message}" if error else ""
                text = f'The run is paused{why}. To go on, send the data {{"resume": true}}.'
                return [text_part(text), *parts_of({"paused": True})]
            case "interrupted":
                return [text_part("The run was interrupted, and goes on once a server resumes it.")]
            case "failed" if error:
                return [text_part(f"{error.type}: {error.message}")]
            case "completed" if _is_message(output := result.output):
                return parts_of(output["content"])
        return []

    def _wait_text(self, wait: Wait) -> str:
        if wait.kind == "approval":
            call = f"{wait.tool} with {bytes(wait.args_json).decode()}"
            return f"{wait.agent} needs approval to call {call}. The call's id is {wait.id}."
        if wait.kind == "tool":
            return f"{wait.agent} waits for the result of its client's tool {wait.tool}."
        if wait.kind == "answer":
            return f"{wait.agent} waits for an answer from {wait.entity}/{wait.key}."
        if wait.kind == "time":
            return f"{wait.agent} waits until {timestamp(wait.until or 0).ToJsonString()}."
        question = self._questions.get(wait.branch)
        return question if isinstance(question, str) else f"{wait.agent} waits for a message."

    def _wait_data(self, wait: Wait) -> dict[str, Any]:
        details: dict[str, dict[str, Any]] = {
            "approval": {"tool": wait.tool, "args": wait.args},
            "tool": {"tool": wait.tool, "args": wait.args},
            "message": {"question": self._questions.get(wait.branch)},
            "answer": {"entity": wait.entity, "key": wait.key},
        }
        detail = details.get(wait.kind, {}) | ({} if wait.until is None else {"until": wait.until})
        return {"id": wait.id, "kind": wait.kind, "agent": wait.agent, "branch": wait.branch, **detail}


def message_of(id: TaskId, event: events.Event) -> Message:
    role, name = Role.ROLE_USER, f"{id}:{event.seq}"
    match event:
        case events.RunStarted():
            name, value = event.request_id or name, event.input
        case events.ApprovalDecided(approved=True):
            value = {"approve": event.id}
        case events.ApprovalDecided():
            value = {"deny": event.id, "reason": event.reason}
        case events.MessageSent():
            name, value = event.request_id or name, event.data
        case events.Emitted():
            role, value = Role.ROLE_AGENT, event.data
    return id.message(role, name, parts_of(value))


def nanoseconds(time: float) -> int:
    """Whole milliseconds, so that a client with a coarser clock can give a timestamp back as a filter."""
    return int(time * 1000) * 1_000_000


def timestamp(time: float) -> Timestamp:
    seconds, nanos = divmod(nanoseconds(time), 10**9)
    return Timestamp(seconds=seconds, nanos=nanos)


def _is_message(output: Any) -> bool:
    return isinstance(output, dict) and output.keys() == {"type", "content"} and output["type"] == "message"
