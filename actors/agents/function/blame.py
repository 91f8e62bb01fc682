"""Explains a function's failure: which of its effects a new attempt must do again."""

import sys
from typing import Any

import pykka

from ...log.failure import Failed, Failure
from ...log.folds.branch import Outcome
from .effects import Effects
from .futures import EffectFuture

_TIMEOUTS = (TimeoutError, pykka.Timeout)


class EffectFailures:
    """The futures that have not given the function a value."""

    def __init__(self) -> None:
        self.failed: list[EffectFuture[Any]] = []
        self.given_up: list[tuple[int, int]] = []
        """The ordinal of each cancel and timeout, and how many effects had been started by then."""

    def explain(self, error: Exception, path: str, started: int, effects: Effects | None) -> Failed:
        """Blame the failures that escaped, and all that was started to handle them. There were `started` effects."""
        causes = _causes(error)
        escaped = [future for future in self.failed if id(future.error) in causes]
        own = next((future.failure for future in escaped if future.error is error), None)
        first = min((future.seen_at or 0 for future in escaped), default=sys.maxsize)
        timed_out_at = effects.order.timed_out_at if effects else None
        if not escaped and timed_out_at is not None and any(isinstance(each, _TIMEOUTS) for each in causes.values()):
            first = timed_out_at
        # A failure is kept only if the function had seen it, and gone on, before the first one that escaped.
        uncaught = {future.ordinal for future in self.failed if future.seen_at is None or future.seen_at >= first}
        uncaught.update(range(first, started))
        # So is a cancel or a timeout. Otherwise a retry would only repeat it.
        uncaught.update(ordinal for ordinal, at in self.given_up if at >= min(first, started))
        undelivered = effects.order.results.failed() if effects else {}
        uncaught.update(ordinal for ordinal, result in undelivered.items() if not isinstance(result, Outcome))
        unseen = {*effects.working, *effects.idle, *undelivered} - uncaught if effects else ()
        failed = Failed(own or Failure.of(error, path), tuple(sorted(uncaught)), tuple(sorted(unseen)))
        failed.effects = started
        return failed


def _causes(error: BaseException) -> dict[int, BaseException]:
    """An exception and all that led to it, by id."""
    seen: dict[int, BaseException] = {}
    stack: list[BaseException | None] = [error]
    while stack:
        if (each := stack.pop()) is not None and id(each) not in seen:
            seen[id(each)] = each
            stack += [each.__cause__, each.__context__]
            stack += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return seen
