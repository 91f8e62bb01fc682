"""What an A2A task's status means to the agent that waits for it. Pure."""

from a2a.types import Task, TaskState, TaskStatus

from ....actors.ports.remote import RemoteStatus, State
from ....topology.values import as_text, encode
from .address import Address
from .parts import value_of

_UNSUCCESSFUL: dict[int, tuple[State, str]] = {
    TaskState.TASK_STATE_FAILED: ("failed", "failed"),
    TaskState.TASK_STATE_REJECTED: ("failed", "was rejected"),
    TaskState.TASK_STATE_CANCELED: ("failed", "was cancelled"),
    TaskState.TASK_STATE_AUTH_REQUIRED: ("blocked", "needs more authorization"),
}


def is_working(status: TaskStatus, answered: tuple[str, str] | None) -> bool:
    if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
        # A server may go on showing a question that it has the answer to, or the same status without its message.
        return answered is not None and any(answered) and _question_id(status) in (answered, (answered[0], ""))
    return status.state != TaskState.TASK_STATE_COMPLETED and status.state not in _UNSUCCESSFUL


def status_of(task: Task, answered: tuple[str, str] | None, address: Address) -> RemoteStatus:
    status, ids = task.status, (task.id, task.context_id)
    if is_working(status, answered):
        return RemoteStatus("working", *ids, asked=answered)
    content = value_of([status.message.parts])
    if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
        return RemoteStatus("asking", *ids, content, _question_id(status))
    if status.state == TaskState.TASK_STATE_COMPLETED:
        output = value_of(each.parts for each in task.artifacts) if task.artifacts else content
        return RemoteStatus("completed", *ids, output)
    state, what = _UNSUCCESSFUL[status.state]
    reason = "" if content is None else f": {address.redact(as_text(encode(content)))}"
    return RemoteStatus(state, *ids, f"the task at {address.shown} {what}{reason}")


def _question_id(status: TaskStatus) -> tuple[str, str]:
    return status.timestamp.ToJsonString() if status.HasField("timestamp") else "", status.message.message_id
