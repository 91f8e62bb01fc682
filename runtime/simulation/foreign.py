"""Objects of the user's that belong to another event loop, while each schedule has a loop of its own."""

import asyncio
import contextlib
from asyncio import mixins
from collections.abc import Iterable, Iterator
from typing import Any

from ...actors.errors import Refused
from ...actors.log.events import Event
from .scheduling import VirtualLoop

_SYMPTOMS = (
    "bound to a different event loop",
    "attached to a different loop",
    "belongs to a different loop",
    "Event loop is closed",
    "Timeout context manager should be used inside a task",
)


@contextlib.contextmanager
def portable_locks() -> Iterator[None]:
    """Meanwhile asyncio's locks, semaphores, events and queues serve any simulated loop, and outlive a closed one."""
    # They share this one check, and hold nothing else of a loop once nobody waits on them.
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


def refuse_foreign_objects(log: Iterable[Event], recorded: Iterable[Event]) -> None:
    """An error that only the simulation's own loop caused says nothing about a race."""
    for event in log:
        error = getattr(event, "error", None)
        if not error or not any(symptom in error.message for symptom in _SYMPTOMS):
            continue
        if all(getattr(each, "error", None) != error for each in recorded):
            raise Refused(
                f"{error.branch} cannot be simulated: outside a step it uses an object that belongs to another "
                f"event loop, and each schedule has its own ({error.cause}). Use that object inside ctx.step"
            )
