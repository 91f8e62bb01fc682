"""A run's events as a task's updates."""

from collections.abc import AsyncIterator
from functools import partial

from a2a.types import Artifact, TaskArtifactUpdateEvent, TaskStatus, TaskStatusUpdateEvent

from ....actors.log import events
from ....actors.log.folds.projection import Projection
from ....topology.topology import Topology
from ...server.adapters.output_branches import gives_the_output
from ...server.caller import Caller
from ...subscription import Subscription
from .parts import text_part
from .tasks import OUTPUT, STATES, TaskView, message_of, timestamp

TaskUpdate = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


async def follow(
    caller: Caller, topology: Topology, view: TaskView, subscription: Subscription, *, after: int, until: int | None
) -> AsyncIterator[TaskUpdate]:
    """The updates after the seq `after`, up to the task's next stop. `until` is that stop's seq, if it is known."""
    id, projection = view.id, Projection()
    artifact_update = partial(TaskArtifactUpdateEvent, task_id=str(id), context_id=id.session)
    status_update = partial(TaskStatusUpdateEvent, task_id=str(id), context_id=id.session)
    # The branch whose tokens are a draft of the output. It stays unset for a reply whose beginning was missed.
    drafting, has_draft, append = None, False, False
    while until is None or after < until:
        page, stopped = await subscription.page(), False
        for event in page:
            after, status = event.seq, projection.apply(event).run_status
            stopped |= status not in (None, "running")
            match event if event.run == id.run else None:
                case events.ModelCalled(branch=branch) if gives_the_output(topology, branch):
                    drafting, append = branch, False
                case events.ModelFailed(branch=branch) if branch == drafting:
                    append = False
                case events.Token(branch=branch, text=text) if branch == drafting:
                    yield artifact_update(artifact=_draft(text), append=append)
                    has_draft = append = True
                case events.Emitted() | events.RunResumed():
                    message = message_of(id, event) if isinstance(event, events.Emitted) else None
                    working = TaskStatus(state=STATES["running"], timestamp=timestamp(event.time), message=message)
                    yield status_update(status=working)
        if stopped or not page:
            view = await TaskView.read(caller, topology.name, id)
            until = None if view.is_working else view.result.seq
        if not page:
            break
    if (artifact := view.artifact()) is not None:
        yield artifact_update(artifact=artifact, last_chunk=True)
    elif has_draft:
        yield artifact_update(artifact=_draft(""), last_chunk=True)
    yield status_update(status=view.status())


def _draft(text: str) -> Artifact:
    return Artifact(artifact_id=OUTPUT, name=OUTPUT, parts=[text_part(text)])
