"""Tells when a model is going nowhere. Each way of being stuck gets one nudge, and then a named failure. Pure."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...ports.model import Message, ToolCall, ToolResult

MAX_REJECTIONS = 2
"""How many invalid answers are sent back for another try."""
REPEATS_BEFORE_NUDGE = 3
HOLDS_PER_AGENT = 2
"""How often one agent may have a conversation in one run."""

EMPTY_NUDGE = "Your reply was empty. Give your answer, or call a tool."
LAST_NUDGE = "You have no turns left for this answer. Give it now, from what you have, without calling a tool."
REPEAT_NUDGE = (
    f"You have made the same call {REPEATS_BEFORE_NUDGE} times, with the same result. Do not make it again: "
    "try something else, or answer with what you have."
)


class Stuck(NamedTuple):
    reason: Literal["EmptyAnswer", "RepeatedCall", "EndlessHandoffs"]
    message: str


class Streaks:
    """What a model has done since it last heard from anyone."""

    def __init__(self) -> None:
        self.turns = self.rejections = 0
        self._empty = self._refused_handoff = False
        self._calls: list[tuple[str, str]] = []
        self._results: object = None
        self._repeats = 0

    def judge(self, calls: Sequence[ToolCall], *, empty: bool, handoff_refused: bool) -> Stuck | None:
        """Count a reply, and say if it does again what the model was nudged for."""
        self.turns += 1
        was_empty, self._empty = self._empty, empty
        if was_empty and self._empty:
            return Stuck("EmptyAnswer", "the model answered with nothing, and again when it was told so")
        if handoff_refused and self._refused_handoff:
            return Stuck("EndlessHandoffs", "the model kept handing the conversation on, even when told to answer")
        self._refused_handoff |= handoff_refused
        before, self._calls = self._calls, [(call.name, call.arguments) for call in calls]
        if before != self._calls:
            self._repeats = 0
        elif self._repeats >= REPEATS_BEFORE_NUDGE:
            return Stuck("RepeatedCall", f"the model kept calling {calls[0].name} for the same result, even when told")
        return None

    def is_repeating(self, results: Message) -> bool:
        """Count a turn's results, and say if a nudge is due."""
        before, self._results = (
            self._results,
            [part.content for part in results.content if isinstance(part, ToolResult)],
        )
        self._repeats = self._repeats + 1 if before == self._results else 1
        return self._repeats == REPEATS_BEFORE_NUDGE
