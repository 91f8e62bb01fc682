"""A2A's operations for one topology. It keeps nothing between requests: each answer comes from the log."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from typing import NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import validate_history_length

from ....actors.errors import SystemClosed
from ....topology.topology import Topology
from ...run import Run
from ...server.caller import Caller
from .context import serving
from .listing import list_tasks
from .parts import value_of
from .replies import deliver
from .tasks import TaskId, TaskView
from .updates import TaskUpdate, follow


class Handler(RequestHandler):
    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task | types.Message:
        with serving(context) as caller:
            message, history_length = _checked(params), _history_length(params.configuration)
            if message.task_id:
                view = await self._read_target(caller, message)
                await deliver(caller, view, message)
                id = view.id
            else:
                id, _ = await self._start(caller, message)
            try:
                view = await self._read(caller, id)
            except SystemClosed:
                return _accepted(id)
            if params.configuration.return_immediately:
                return view.task(history_length)
            if view.is_working:
                with suppress(SystemClosed):  # The client still needs the task's id, to poll another server.
                    await caller.status(*id, wait=True)
                    view = await self._read(caller, id)
            reply = None if message.task_id else view.reply()
            return view.task(history_length) if reply is None else reply

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[types.Task | TaskUpdate]:
        with serving(context) as caller, ExitStack() as stack:
            message, history_length = _checked(params), _history_length(params.configuration)
            accepted: TaskId | None = None
            try:
                if message.task_id:
                    before = await self._read_target(caller, message)
                    after = before.result.seq
                    _, subscription = await caller.subscribe(before.id.session, after, tokens=True)
                    stack.enter_context(subscription)
                    await deliver(caller, before, message)
                    accepted = before.id
                else:
                    accepted, run = await self._start(caller, message)
                    after, subscription = 0, stack.enter_context(run.events(tokens=True))
                view = await self._read(caller, accepted)
            except SystemClosed:
                if accepted is not None:
                    yield _accepted(accepted)
                raise
            yield _as_working(view.task(history_length))
            until = None if view.is_working else view.result.seq
            async for update in follow(caller, self._topology, view, subscription, after=after, until=until):
                yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[types.Task | TaskUpdate]:
        with serving(context) as caller:
            view = await self._read(caller, TaskId.parse(params.id))
            if view.is_final:
                raise errors.UnsupportedOperationError(f"the task is {view.result.status}, so it has no more updates")
            after = view.result.seq
            _, subscription = await caller.subscribe(view.id.session, after, tokens=True)
            with subscription:
                yield view.task()
                async for update in follow(caller, self._topology, view, subscription, after=after, until=None):
                    yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with serving(context) as caller:
            history_length = _history_length(params)
            return (await self._read(caller, TaskId.parse(params.id))).task(history_length)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with serving(context) as caller:
            return await list_tasks(caller, self._topology.name, params, _history_length(params))

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with serving(context) as caller:
            view = await self._read(caller, TaskId.parse(params.id))
            if not view.is_final:
                await caller.cancel(*view.id)
                view = await self._read(caller, view.id)
            if view.result.status != "cancelled":
                raise errors.TaskNotCancelableError(f"the task has {view.result.status} already")
            return view.task()

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("this agent has no extended card")

    async def _read(self, caller: Caller, id: TaskId) -> TaskView:
        return await TaskView.read(caller, self._topology.name, id)

    async def _read_target(self, caller: Caller, message: types.Message) -> TaskView:
        view = await self._read(caller, TaskId.parse(message.task_id))
        if message.context_id not in ("", view.id.session):
            raise errors.InvalidParamsError("the message's contextId is not that of its task")
        return view

    async def _start(self, caller: Caller, message: types.Message) -> tuple[TaskId, Run]:
        input = value_of(message, caller.service.files)
        run = await caller.start(self._topology.name, input, message.context_id or None, message.message_id)
        if (opened := await run.accepted()) is None:
            raise errors.UnsupportedOperationError("the task was cancelled before it began")
        return TaskId(caller.name_of(run), opened.run), run


def _checked(params: types.SendMessageRequest) -> types.Message:
    if params.configuration.HasField("task_push_notification_config"):
        raise errors.PushNotificationNotSupportedError
    validate_proto_required_fields(params)
    if params.message.role != types.Role.ROLE_USER:
        raise errors.InvalidParamsError("a client's message has the role ROLE_USER")
    return params.message


def _history_length(
    params: types.SendMessageConfiguration | types.GetTaskRequest | types.ListTasksRequest,
) -> int | None:
    validate_history_length(params)
    return params.history_length if params.HasField("history_length") else None


def _accepted(id: TaskId) -> types.Task:
    """A closing server's answer to a message that has taken effect. An error would make the client send it again."""
    return _as_working(types.Task(id=str(id), context_id=id.session))


def _as_working(task: types.Task) -> types.Task:
    """A stream has the same shape however quick the run is: its outcome comes in updates."""
    task.status.state = types.TaskState.TASK_STATE_WORKING
    task.status.ClearField("message")
    task.status.ClearField("timestamp")
    task.ClearField("artifacts")
    return task
