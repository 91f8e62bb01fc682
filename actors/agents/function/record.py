"""What the log holds of one function, and the rules for code that departs from it.

Code may not depart from its own attempt's record. It may take over from an earlier attempt's, since it may be a fix.
The rest of that record is then discarded, but if anything in it had finished, only after an error has said so.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from ...errors import ReplayError
from ...log.effect_names import effect_name
from ...log.events import AgentCalled, Event, MessageAwaited, MessageReceived, StepFinished, StepStarted
from ...log.folds.branch import BranchHistory, has_taken_effect

_SHOWN = 10


class Record:
    """It belongs to the function's own task or thread. `discard` logs that these ordinals no longer count."""

    def __init__(self, history: BranchHistory, path: str, discard: Callable[[tuple[int, ...]], None] | None) -> None:
        notes = history.notes
        self.history = history
        self.effects = history.effects
        self.cancelled = dict(notes.cancelled)
        self.discards = dict(notes.discards)
        self.call_ends = {end.ordinal: end for end in notes.call_ends}
        self.departed: int | None = None
        """The ordinal that the last `ReplayError` was about."""
        self.is_ambiguous = False
        """Whether the last `ReplayError` was about what release 0.1.0 did not log."""
        self._path = path
        self._discard = discard
        self._voided = {ordinal: name for ordinal, name in notes.voided if self._at(ordinal) is None}
        self._arguments: set[tuple[str, object]] | None = None

    def match(self, ordinal: int, event: Event, *, is_unsure: bool) -> Event | None:
        """The event that the log holds for this effect, or None if the effect is live.

        A function `is_unsure` if it may have seen its results in another order than it did live.
        """
        recorded, name = self._at(ordinal), effect_name(event)
        if recorded is not None and effect_name(recorded) != name:
            self.depart(ordinal, f"the code now does {name}")
        elif recorded is not None and self._has_other_order(recorded, event, is_unsure=is_unsure):
            self.depart(
                ordinal,
                "the code now gives it other arguments, and may have seen its tasks end in another order. Give the "
                "futures themselves to ctx.wait or asyncio.wait, and do a task's other work inside its step",
            )
        elif recorded is not None:
            return recorded
        elif self._voided.get(ordinal, name) != name:
            self._take_over(each for each in self._voided if each >= ordinal)
        return None

    def depart(self, ordinal: int, why: str, *, has_returned: bool = False) -> None:
        """Raise `ReplayError`, or discard the record from this ordinal on if that is allowed."""
        rest = {n: event for n, event in enumerate(self.effects[ordinal:], ordinal) if event is not None}
        if not rest:
            return
        finished = {n: event for n, event in rest.items() if has_taken_effect(event)}
        announced = self.history.notes.announced
        may_repeat = any(not (announced and announced.covers(n, event.seq)) for n, event in finished.items())
        if max(rest) >= self.history.inherited or (may_repeat and self._discard and not has_returned):
            self.departed = ordinal
            may_take = any(isinstance(event, MessageAwaited | MessageReceived | AgentCalled) for event in rest.values())
            raise ReplayError(
                f"{self._path} departs from the log at ordinal {ordinal}: the log has {effect_name(rest[min(rest)])}, "
                f"but {why}. Put the old code back, or guard the change with ctx.patched, and resume; keep what can "
                "vary inside ctx.step. Resuming with this code discards the log from here. "
                + _repeats(map(effect_name, finished.values()))
                + (" Messages that were taken from here on are given again." if may_take else "")
            )
        self.effects = self.effects[:ordinal]
        self._take_over({*rest, *(each for each in (*self._voided, *self.cancelled) if each >= ordinal)})

    def diverge(self, ordinal: int, why: str) -> None:
        """As `depart`, for code that has seen something else. A cancel may be all that the log has left of it."""
        if not self.has_passed(ordinal) and self.history.notes.announced is None:
            self.departed = ordinal
            raise ReplayError(
                f"{self._path} departs from the log at ordinal {ordinal}: {why}. Resuming goes on from here. "
                f"{_repeats(())}"
            )
        self.depart(ordinal, why)

    def refuse_to_guess(self, ordinal: int, unknown: str) -> None:
        self.is_ambiguous = True
        raise ReplayError(
            f"{self._path} cannot be replayed for certain at ordinal {ordinal}: release 0.1.0 wrote the log, and did "
            f"not record {unknown}. Resuming again takes the results in the order of the log, and keeps the record"
        )

    def close(self) -> None:
        self._discard = None  # It refers to the execution, and a cycle would wait for the garbage collector.

    def has_passed(self, ordinal: int) -> bool:
        return len(self.effects) > ordinal

    def _take_over(self, ordinals: Iterable[int]) -> None:
        if self._discard is None:  # A tool that runs again is idempotent, so it is free to take another path.
            return
        ordinals = tuple(sorted(ordinals))
        for ordinal in ordinals:
            self.discards[ordinal] = self.discards.get(ordinal, 0) + 1
            for table in (self._voided, self.cancelled, self.call_ends):
                table.pop(ordinal, None)
        self._discard(ordinals)

    def _at(self, ordinal: int) -> Event | None:
        return self.effects[ordinal] if ordinal < len(self.effects) else None

    def _has_other_order(self, recorded: Event, event: Event, *, is_unsure: bool) -> bool:
        """Arguments may vary, as with a timestamp. But those of another recorded effect mean that the order has."""
        new, old = _arguments(event), _arguments(recorded)
        if new is None or old is None or new == old or getattr(event, "ordinal", 0) in self.history.failed_calls:
            return False
        if is_unsure:
            return True
        if self._arguments is None:
            self._arguments = set(filter(None, map(_arguments, self.effects)))
        return new in self._arguments


def _arguments(event: Event | None) -> tuple[str, object] | None:
    if isinstance(event, AgentCalled):
        return event.agent, bytes(event.input_json)
    return (event.name, event.digest) if isinstance(event, StepStarted | StepFinished) and event.digest else None


def _repeats(names: Iterable[str]) -> str:
    counted = [name if count == 1 else f"{name} {count:,} times" for name, count in Counter(names).items()]
    if not counted:
        return "Nothing that has finished would run again."
    more = f" and {len(counted) - _SHOWN:,} more" if len(counted) > _SHOWN else ""
    return (
        "These will run again if the code still does them, with new idempotency keys, here and in each branch of "
        f"this agent that had come as far: {', '.join(counted[:_SHOWN])}{more}."
    )
