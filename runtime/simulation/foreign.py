"""Handles users' objects that are bound to another event loop, since each schedule runs on a new loop."""

import asyncio
import contextlib
from asyncio import mixins
from collections.abc import Iterable, Iterator
from typing import Any

from ...actors.errors import Refused
from ...actors.log.events import Event
from ...actors.log.failure import Failure
from .scheduling import VirtualLoop

_WRONG_LOOP_ERRORS = (
    "bound to a different event loop",
    "attached to a different loop",
    "belongs to a different loop",
    "Event loop is closed",
    "Timeout context manager should be used inside a task",
)


@contextlib.contextmanager
def portable_locks() -> Iterator[None]:
    """Patch asyncio's locks, semaphores, events and queues to work on any simulated loop, and after a loop closes."""
    # All of them check their loop in this one method, and hold nothing else of a loop while nobody waits on them.
    base: Any = getattr(mixins, "_LoopBoundMixin", None)
    before = getattr(base, "_get_loop", None)
    if before is None:
        yield
        return

    def get_loop(self: Any) -> Any:
        if isinstance(loop := asyncio.get_running_loop(), VirtualLoop):
            return loop
        if self._loop is not None and self._loop.is_closed():
            self._loop = None
        return before(self)

    base._get_loop = get_loop
    try:
        yield
    finally:
        base._get_loop = before


def refuse_running_loop(function: str) -> None:
    with contextlib.suppress(RuntimeError):  # Raised if no loop is running in this thread.
        asyncio.get_running_loop()
        raise Refused(
            f"{function} blocks and runs loops of its own: in a coroutine, await asyncio.to_thread({function}, ...)"
        )


def is_of_another_loop(error: Failure) -> bool:
    return any(symptom in error.message for symptom in _WRONG_LOOP_ERRORS)


def refuse_foreign_objects(log: Iterable[Event], recorded: Iterable[Event]) -> None:
    """Raise `Refused` if a schedule failed only because an object belongs to another loop. That is not a race."""
    for event in log:
        error = getattr(event, "error", None)
        if not error or not is_of_another_loop(error):
            continue
        if all(getattr(each, "error", None) != error for each in recorded):
            raise Refused(
                f"{error.branch} cannot be simulated: outside a step it uses an object that belongs to another "
                f"event loop, and each schedule has its own ({error.cause}). Use that object inside ctx.step"
            )
