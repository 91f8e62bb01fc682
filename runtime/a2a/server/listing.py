"""Pages of tasks, latest change of status first."""

from contextlib import suppress

from a2a.types import ListTasksRequest, ListTasksResponse, TaskState
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from a2a.utils.task import ListTasksCursor, decode_list_tasks_cursor, encode_list_tasks_cursor, validate_page_size

from ....actors.log.run_index import Position
from ...server.caller import Caller
from ...server.run_list import RunQuery, list_runs
from .tasks import STATES, TaskId, TaskView

_MILLISECOND = 1_000_000


async def list_tasks(
    caller: Caller, topology: str, query: ListTasksRequest, history_length: int | None
) -> ListTasksResponse:
    size = query.page_size if query.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    cursor = decode_list_tasks_cursor(query.page_token) if query.page_token else None
    if query.page_token and cursor is None:
        raise InvalidParamsError("the page token is not one that this server gave")
    before = Position((cursor.timestamp_ns or 0) // _MILLISECOND, cursor.task_id) if cursor else None
    statuses = [each for each, state in STATES.items() if query.status in (TaskState.TASK_STATE_UNSPECIFIED, state)]
    if not statuses:
        return ListTasksResponse(page_size=size)
    since = -(-query.status_timestamp_after.ToNanoseconds() // _MILLISECOND)
    found, total = await list_runs(caller, RunQuery(topology, query.context_id, statuses, since, before, size + 1))
    page = ListTasksResponse(page_size=size, total_size=total)
    if len(found) > size:
        last = found[size - 1]
        page.next_page_token = encode_list_tasks_cursor(ListTasksCursor(last.milliseconds * _MILLISECOND, last.name))
    for _, id in found[:size]:
        with suppress(TaskNotFoundError):  # It was deleted meanwhile.
            page.tasks.append((await TaskView.read(caller, topology, TaskId.parse(id))).task(history_length))
    return page
