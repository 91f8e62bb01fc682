"""Decides whether an async function waits for nothing but its effects, through any nesting of asyncio's tasks."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any

from .asyncio_internals import blocked_on, has_timeout, parts_of
from .futures import EffectFuture


class Idleness:
    """It remembers what it has checked, so waking one of a thousand gathered calls costs one check."""

    def __init__(self) -> None:
        self.has_timer = False
        """Whether one of the tasks that the function waits for is inside a timeout of the code's own."""
        self._unchecked: set[Any] = set()
        self._waiting: set[Any] = set()
        """The tasks that were found to await an effect themselves."""
        self._nested: dict[Any, object] = {}
        """The tasks that were found to wait for other tasks, with the future that each was blocked on."""

    def note(self, woken: set[Hashable]) -> None:
        self._unchecked |= woken & self._waiting
        self._waiting -= woken

    def is_idle(self, owner: "asyncio.Task[Any]", blocked: set[Hashable], check_again: Callable[[Any], None]) -> bool:
        """Waiting for anything else counts as work. At worst, that keeps a run live that could have been suspended."""
        if self._nested.get(owner, owner) is not blocked_on(owner):
            self._unchecked, self._waiting, self._nested, self.has_timer = {owner}, set(), {}, False
        for task in [task for task, inner in self._nested.items() if blocked_on(task) is not inner]:
            self._unchecked.add(task)
            del self._nested[task]
        while self._unchecked:
            part = self._unchecked.pop()
            if isinstance(part, EffectFuture) or part.done():
                continue
            self.has_timer = self.has_timer or (part is not owner and has_timeout(part, None))
            if part in blocked:
                self._waiting.add(part)
            elif (parts := parts_of(part, blocked)) and parts.deadline is None:
                self._nested[part] = blocked_on(part)
                self._unchecked.update(parts.futures)
            else:
                self._unchecked.add(part)
                if part is not owner:
                    part.remove_done_callback(check_again)
                    part.add_done_callback(check_again)
                return False
        return True
