"""A run's events as a task's updates."""

from collections.abc import AsyncIterator, Iterator

from a2a.types import Artifact, TaskArtifactUpdateEvent, TaskState, TaskStatus, TaskStatusUpdateEvent

from ....actors.log import events
from ....actors.log.projection import Projection
from ....topology import specs
from ....topology.topology import Topology
from ...server.caller import Caller
from ...subscription import Subscription
from .parts import text_part
from .tasks import OUTPUT, TaskId, View, message_of, timestamp

TaskUpdate = TaskStatusUpdateEvent | TaskArtifactUpdateEvent


async def follow(
    caller: Caller, topology: Topology, view: View, subscription: Subscription, *, after: int, until: int | None
) -> AsyncIterator[TaskUpdate]:
    """The updates after the seq `after`, up to the task's next stop. `until` is that stop's seq, if it is known."""
    id, translator, projection = view.id, _UpdateTranslator(topology, view.id), Projection()
    while until is None or after < until:
        page, stopped = await subscription.page(), False
        for event in page:
            after, status = event.seq, projection.apply(event).run_status
            stopped |= status not in (None, "running")
            for update in translator.updates(event) if event.run == id.run else ():
                yield update
        if stopped or not page:
            view = await View.read(caller, topology.name, id)
            until = None if view.is_working else view.result.seq
        if not page:
            break
    if (artifact := view.artifact()) is not None:
        yield _artifact_update(id, artifact, last_chunk=True)
    elif translator.has_draft:
        yield _artifact_update(id, _draft(""), last_chunk=True)
    yield _status_update(id, view.status())


class _UpdateTranslator:
    """Turns tokens into drafts of the task's artifact, and emits into status messages."""

    def __init__(self, topology: Topology, id: TaskId) -> None:
        self.has_draft = False
        self._topology = topology
        self._id = id
        self._output_branch: str | None = None
        """The branch whose reply may become the output. It is unset if this stream missed that reply's beginning."""
        self._append = False

    def updates(self, event: events.Event) -> Iterator[TaskUpdate]:
        match event:
            case events.ModelCalled() if gives_the_output(self._topology, event.branch):
                self._output_branch, self._append = event.branch, False
            case events.ModelFailed() if event.branch == self._output_branch:
                self._append = False
            case events.Token() if event.branch == self._output_branch:
                yield _artifact_update(self._id, _draft(event.text), append=self._append)
                self.has_draft = self._append = True
            case events.Emitted() | events.RunResumed():
                status = TaskStatus(state=TaskState.TASK_STATE_WORKING, timestamp=timestamp(event.time))
                if isinstance(event, events.Emitted):
                    status.message.CopyFrom(message_of(self._id, event))
                yield _status_update(self._id, status)


def gives_the_output(topology: Topology, branch: str) -> bool:
    """Whether the text that this branch answers with becomes the run's output as it is."""
    names = branch.split("/")
    for name, child in zip(names, [*names[1:], None], strict=True):
        match topology.agents.get(name):  # Items, rounds, repeats and calls have a suffix, so they are not found.
            case specs.Sequence(result=None, steps=steps) if child == steps[-1] and steps.count(child) == 1:
                pass
            case specs.Router(result=None) if child is not None:
                pass
            case specs.LLM(result=None, output=output) if child is not None or output is None:
                pass
            case _:
                return False
    return True


def _draft(text: str) -> Artifact:
    return Artifact(artifact_id=OUTPUT, name=OUTPUT, parts=[text_part(text)])


def _artifact_update(id: TaskId, artifact: Artifact, *, append: bool = False, last_chunk: bool = False) -> TaskUpdate:
    return TaskArtifactUpdateEvent(
        task_id=str(id), context_id=id.session, artifact=artifact, append=append, last_chunk=last_chunk
    )


def _status_update(id: TaskId, status: TaskStatus) -> TaskUpdate:
    return TaskStatusUpdateEvent(task_id=str(id), context_id=id.session, status=status)
