"""Pages of tasks, latest change of status first. The store has no index of runs, so this reads the logs."""

import sys
from collections.abc import AsyncIterator
from contextlib import suppress

from a2a.types import ListTasksRequest, ListTasksResponse, TaskState
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from a2a.utils.task import ListTasksCursor, decode_list_tasks_cursor, encode_list_tasks_cursor, validate_page_size

from ....actors.log import events
from ....actors.log.addresses import Address
from ....actors.log.projection import Projection
from ....actors.ports.store import SessionInfo
from ...server.caller import Caller
from ...server.documents import MAX_PAGE
from ...server.problems import Problem
from .tasks import STATES, TaskId, TaskView, nanoseconds

_ONLY_OF_LAST_RUNS = (TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED)


async def list_tasks(
    caller: Caller, topology: str, query: ListTasksRequest, history_length: int | None
) -> ListTasksResponse:
    size = query.page_size if query.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    cursor = decode_list_tasks_cursor(query.page_token) if query.page_token else None
    if query.page_token and cursor is None:
        raise InvalidParamsError("the page token is not one that this server gave")
    found = sorted([key async for key in _matching(caller, topology, query)], reverse=True)
    rest = found if cursor is None else [key for key in found if key < (cursor.timestamp_ns or 0, cursor.task_id)]
    page = ListTasksResponse(page_size=size, total_size=len(found))
    if len(rest) > size:
        page.next_page_token = encode_list_tasks_cursor(ListTasksCursor(*rest[size - 1]))
    for _, id in rest[:size]:
        with suppress(TaskNotFoundError):  # It was deleted meanwhile.
            page.tasks.append((await TaskView.read(caller, topology, TaskId.parse(id))).task(history_length))
    return page


async def _matching(caller: Caller, topology: str, query: ListTasksRequest) -> AsyncIterator[tuple[int, str]]:
    since = query.status_timestamp_after.ToNanoseconds()
    for info in await caller.sessions(None, query.context_id, 0, sys.maxsize):
        if query.context_id not in ("", info.session) or Address.of(info.session):
            continue
        if query.status in _ONLY_OF_LAST_RUNS and STATES.get(info.status) != query.status:
            continue
        if nanoseconds(info.updated + 1) < since:  # A session's `updated` can be a little before its last event's time.
            continue
        for run, (state, changed) in (await _last_changes(caller, topology, info)).items():
            if query.status in (TaskState.TASK_STATE_UNSPECIFIED, state) and changed >= since:
                yield changed, str(TaskId(info.session, run))


async def _last_changes(caller: Caller, topology: str, info: SessionInfo) -> dict[str, tuple[TaskState, int]]:
    """For each of the session's runs of this topology, its state, and when that last changed in nanoseconds."""
    changes: dict[str, tuple[TaskState, int]] = {}
    projection = Projection()
    try:
        for after in range(0, info.events, MAX_PAGE):
            for event in await caller.events(info.session, after, MAX_PAGE):
                begins = isinstance(event, events.RunStarted) and event.topology == topology
                if (status := projection.apply(event).run_status) and (begins or event.run in changes):
                    changes[str(event.run)] = STATES[status], nanoseconds(event.time)
    except Problem as problem:
        if problem.status != 404:
            raise
        return {}
    return changes
