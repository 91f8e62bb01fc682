"""An llm agent's conversation and its place in the log. Effects match by position, so prompts may be edited."""

from collections.abc import Iterable

from msgspec.structs import replace

from ...log.conversation import Truncation, message_of, summarised, truncations_in
from ...log.events import (
    Event,
    HandedOff,
    MessageReceived,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    Nudged,
    Summarized,
    Truncated,
)
from ...ports.model import Message
from ...session.messages import Append, BranchHistory, TakeMessages
from ..branch import BranchActor

BETWEEN_TURNS = (Summarized, Truncated, ModelFailed, Nudged)
"""The effects that shape the next request. Replay takes them from the log, whatever the topology says by now."""


class Transcript:
    def __init__(
        self,
        actor: BranchActor,
        history: BranchHistory,
        earlier: list[Message],
        cut: Iterable[Truncation],
        remembered: int,
    ) -> None:
        self.messages = earlier
        self.remembered = remembered
        """How many of the messages come before the prompt."""
        self.truncations = {each.result.id: each for each in cut}
        """By call id. A result stays here, and can be read, after a summary has replaced its message."""
        self.refusals: tuple[ModelFailed, ...] = ()
        """The requests that were too long, since the conversation last changed."""
        self.just_summarised = False
        self.ordinal = 0
        self.letters = 0
        self._actor = actor
        self._recorded = history.effects

    @property
    def upcoming(self) -> Event | None:
        """What the log holds next. A request that got no reply counts as nothing."""
        event = self._recorded[self.ordinal] if self.ordinal < len(self._recorded) else None
        return None if type(event) is ModelCalled else event

    async def record(self, event: Event) -> None:
        """Log the next effect, unless the log has it."""
        recorded = self.upcoming
        if recorded is not event and (recorded is None or replace(recorded, seq=0, time=0) != event):
            if type(recorded) is not type(event):
                self._recorded = ()
            await self._actor.ask_session(Append(event))
        self._advance(event)

    def overflowed(self, event: ModelFailed) -> None:
        """Take in a refusal that has just been logged."""
        self._recorded = ()
        self._advance(event)

    async def read_mail(self) -> bool:
        before = self.ordinal
        while isinstance(recorded := self.upcoming, MessageReceived):
            self._advance(recorded)
        if recorded is None or not isinstance(recorded, (ModelReplied, HandedOff, *BETWEEN_TURNS)):
            for received in await self._actor.ask_session(TakeMessages(self._actor.path, self.ordinal)):
                self._recorded = ()
                self._advance(received)
        return self.ordinal > before

    def _advance(self, event: Event) -> None:
        self.ordinal += 1
        self.letters += type(event) is MessageReceived
        self.refusals = (*self.refusals, event) if type(event) is ModelFailed else ()
        if message := message_of(event):
            self.messages.append(message)
            self.just_summarised &= message.role != "assistant"
        elif isinstance(event, Summarized):
            self.remembered = max(0, self.remembered + event.kept + 1 - len(self.messages))
            self.messages, self.just_summarised = summarised(self.messages, event.text, event.kept), True
        elif isinstance(event, Truncated):
            self.truncations |= {each.result.id: each for each in truncations_in(self.messages, event.limits)}
