"""What a task is blocked on. asyncio has no public way to ask, so this module alone reads its private attributes.

Whatever is not recognised here counts as I/O, which keeps a run live and makes its wake-ups be logged.
"""

import asyncio
import inspect
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

AnyFuture: TypeAlias = "asyncio.Future[Any]"


class Parts(NamedTuple):
    """The futures that a task waits for, and the loop's time at which it will stop waiting for them."""

    futures: Iterable[Any]
    deadline: float | None = None
    is_race: bool = False
    """Whether it may go on before all of them are done."""


def blocked_on(task: object) -> Any:
    """The future that a task awaits, or None if the task is running, ready to run, or done."""
    return getattr(task, "_fut_waiter", None)


def gather_of(task: object) -> "AnyFuture | None":
    return inner if hasattr(inner := blocked_on(task), "_children") else None


def children_of(gather: object) -> list[AnyFuture]:
    return list(getattr(gather, "_children", ()))


def only_awaits(task: object) -> bool:
    """Whether asyncio made this task in order to await one of our futures, so that it runs no code of the user's."""
    return isinstance(task, asyncio.Task) and getattr(task.get_coro(), "__name__", "") == "_wrap_awaitable"


def parts_of(future: object, suspects: Iterable[object]) -> Parts | None:
    """What a task or a gather waits for. `suspects` are tasks that an `as_completed` may be watching."""
    if hasattr(future, "_children"):
        return Parts(children_of(future))
    if isinstance(inner := blocked_on(future), asyncio.Task) or hasattr(inner, "_children"):
        return Parts([inner])
    for frame in _asyncio_frames(future) if inner is not None else ():
        local = frame.f_locals
        match frame.f_code.co_name:
            case "_wait" if "fs" in local:
                return Parts(local["fs"], _when(local.get("timeout_handle")), True)
            case "wait_for" if local.get("timeout_handle"):  # From Python 3.12, it cancels the task instead.
                return Parts([local["fut"]], _when(local["timeout_handle"]), True)
            case "__aexit__" | "_aexit" if isinstance(local.get("self"), asyncio.TaskGroup):
                return Parts(list(local["self"]._tasks))
            case "_wait_for_one" if "self" in local:  # `as_completed`, from Python 3.13.
                return Parts(local["self"]._todo, _when(local["self"]._timeout_handle), True)
            case "_wait_for_one":
                for seen in _closures_of_callbacks(suspects):
                    if seen.get("done") is local.get("done"):
                        return Parts(seen["todo"], _when(seen["timeout_handle"]), True)
    return None


def _asyncio_frames(task: Any) -> Iterator[FrameType]:
    coroutine = task.get_coro() if isinstance(task, asyncio.Task) else None
    while frame := getattr(coroutine, "cr_frame", None):
        if str(frame.f_globals.get("__name__")).startswith("asyncio."):
            yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def _closures_of_callbacks(tasks: Iterable[object]) -> Iterator[dict[str, Any]]:
    for task in tasks:
        for callback, _ in getattr(task, "_callbacks", None) or ():
            if inspect.isfunction(callback) and callback.__qualname__.startswith("as_completed."):
                yield dict(inspect.getclosurevars(callback).nonlocals)


def _when(timer: asyncio.TimerHandle | None) -> float | None:
    return timer.when() if timer else None
