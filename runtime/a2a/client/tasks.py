"""What an A2A task's status means to the agent that waits for it. Pure."""

from a2a.types import Task, TaskState, TaskStatus

from ....actors.ports.remote import RemoteStatus, State
from ....topology.values import as_text, encode
from .address import Address
from .parts import value_of

_SETBACKS: dict[int, tuple[State, str]] = {
    TaskState.TASK_STATE_FAILED: ("failed", "failed"),
    TaskState.TASK_STATE_REJECTED: ("failed", "was rejected"),
    TaskState.TASK_STATE_CANCELED: ("failed", "was cancelled"),
    TaskState.TASK_STATE_AUTH_REQUIRED: ("blocked", "needs more authorization"),
}


def is_working(status: TaskStatus, answered: tuple[str, str] | None) -> bool:
    if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
        # A server may go on showing a question that it has the answer to, or the same status without its message.
        return answered is not None and any(answered) and _stamp(status) in (answered, (answered[0], ""))
    return status.state != TaskState.TASK_STATE_COMPLETED and status.state not in _SETBACKS


def progress_of(task: Task, answered: tuple[str, str] | None, address: Address) -> RemoteStatus:
    status, ids = task.status, (task.id, task.context_id)
    if is_working(status, answered):
        return RemoteStatus("working", *ids, asked=answered)
    said = value_of([status.message.parts])
    if status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
        return RemoteStatus("asking", *ids, said, _stamp(status))
    if status.state == TaskState.TASK_STATE_COMPLETED:
        return RemoteStatus(
            "completed", *ids, value_of(each.parts for each in task.artifacts) if task.artifacts else said
        )
    state, what = _SETBACKS[status.state]
    reason = "" if said is None else f": {address.redact(as_text(encode(said)))}"
    return RemoteStatus(state, *ids, f"the task at {address.shown} {what}{reason}")


def _stamp(status: TaskStatus) -> tuple[str, str]:
    return status.timestamp.ToJsonString() if status.HasField("timestamp") else "", status.message.message_id
