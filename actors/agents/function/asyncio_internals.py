"""What a task is blocked on. asyncio has no public way to ask, so this module alone reads its private attributes.

Whatever is not recognised here counts as I/O, which keeps a run live and makes its wake-ups be logged.
"""

import asyncio
import gc
import time
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from ...kernel.exits import UsersCoroutine

AnyFuture: TypeAlias = "asyncio.Future[Any]"

_RESOLUTION = time.get_clock_info("monotonic").resolution
"""A loop fires its timers this much early."""


class Parts(NamedTuple):
    """The futures that a task waits for, and the loop's time at which it will stop waiting for them."""

    futures: Iterable[Any]
    deadline: float | None = None
    is_race: bool = False
    """Whether it may go on before all of them are done."""
    return_when: str | None = None
    """As for `asyncio.wait`, if it then gets those that are done."""

    def gives_batches(self, *, on_failure: bool) -> bool:
        return self.return_when == asyncio.FIRST_COMPLETED or (
            on_failure and self.return_when == asyncio.FIRST_EXCEPTION
        )

    def has_timed_out(self, now: float) -> bool:
        """Whether the task, which has been woken, gets less than it would have got with no deadline."""
        if self.deadline is None or now + _RESOLUTION < self.deadline:
            return False
        enough = any if self.return_when == asyncio.FIRST_COMPLETED else all
        return self.return_when is None or not enough(future.done() for future in self.futures)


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
                return Parts(local["fs"], _when(local.get("timeout_handle")), True, local["return_when"])
            case "wait_for" if local.get("timeout_handle"):  # From Python 3.12, it cancels the task instead.
                return Parts([local["fut"]], _when(local["timeout_handle"]), True, asyncio.ALL_COMPLETED)
            case "__aexit__" | "_aexit" if isinstance(local.get("self"), asyncio.TaskGroup):
                return Parts(list(local["self"]._tasks), return_when=asyncio.FIRST_EXCEPTION)
            case "_wait_for_one" if "self" in local:  # `as_completed`, from Python 3.13.
                return Parts(local["self"]._todo, _when(local["self"]._timeout_handle), True)
            case "_wait_for_one":
                for seen in _closures_of_callbacks(suspects):
                    if seen.get("done") is local.get("done"):
                        return Parts(seen["todo"], _when(seen["timeout_handle"]), True)
    return None


def walk(task: object, suspects: Iterable[object]) -> Iterator[tuple[Any, Parts | None]]:
    """A task and all that it still waits for, through any nesting, each with its own parts."""
    stack, seen = [task], {task}
    while stack:
        part = stack.pop()
        is_asyncio = isinstance(part, asyncio.Future)
        if is_asyncio and part.done():  # type: ignore[attr-defined]
            continue
        parts = parts_of(part, suspects) if is_asyncio else None
        yield part, parts
        if parts:
            stack += (each for each in parts.futures if each not in seen)
            seen.update(parts.futures)


def deadlines_of(task: object, suspects: Iterable[object]) -> Iterator[float]:
    """The loop's times at which a timeout will end a wait of this blocked task, or of one that it waits for."""
    for part, parts in walk(task, suspects):
        if parts and parts.deadline is not None:
            yield parts.deadline
        yield from (clock.when() or 0 for clock in _timeouts_around(part))


def has_timeout(task: object, besides: asyncio.Timeout | None) -> bool:
    return any(clock is not besides for clock in _timeouts_around(task))


def is_awaited(task: object) -> bool:
    return bool(getattr(task, "_callbacks", None))


def _timeouts_around(task: object) -> Iterator[asyncio.Timeout]:
    for coroutine in _coroutines(task):
        for held in gc.get_referents(coroutine):  # What `async with` has entered is in no variable.
            clock = held.__self__ if isinstance(held, MethodType) else held
            if isinstance(clock, asyncio.Timeout) and getattr(clock, "_timeout_handler", None):
                yield clock


def _coroutines(task: object) -> Iterator[Any]:
    """A task's coroutine, the one that this awaits, and so on."""
    coroutine: Any = task.get_coro() if isinstance(task, asyncio.Task) else None
    coroutine = coroutine.inner if isinstance(coroutine, UsersCoroutine) else coroutine
    while getattr(coroutine, "cr_frame", None):
        yield coroutine
        coroutine = coroutine.cr_await


def _asyncio_frames(task: object) -> Iterator[FrameType]:
    frames = (coroutine.cr_frame for coroutine in _coroutines(task))
    return (frame for frame in frames if str(frame.f_globals.get("__name__")).startswith("asyncio."))


def _closures_of_callbacks(tasks: Iterable[object]) -> Iterator[dict[str, Any]]:
    for task in tasks:
        for callback, _ in getattr(task, "_callbacks", None) or ():
            if isinstance(callback, FunctionType) and callback.__qualname__.startswith("as_completed."):
                cells = zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
                yield {name: cell.cell_contents for name, cell in cells}


def _when(timer: asyncio.TimerHandle | None) -> float | None:
    return timer.when() if timer else None
