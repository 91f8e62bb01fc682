"""An llm agent's conversation and its position in the log. Effects match by position, so prompts may be edited."""

from collections.abc import Iterable

from msgspec.structs import replace

from ...log import events
from ...log.conversation import Conversation, Truncation
from ...log.events import Event, MessageReceived, ModelFailed, ModelReplied, Summarized
from ...log.folds.branch import BranchHistory
from ...ports.model import Message
from ...session.messages import Append, TakeMessages
from ..branch import BranchActor

BETWEEN_TURNS = (Summarized, events.Truncated, ModelFailed, events.Nudged)
"""The effects that shape the next request. Replay takes them from the log, even if the topology has changed."""


class Transcript(Conversation):
    def __init__(
        self,
        actor: BranchActor,
        history: BranchHistory,
        earlier: list[Message],
        truncations: Iterable[Truncation],
        remembered: int,
    ) -> None:
        super().__init__(earlier, truncations)
        self.remembered = remembered
        """How many of the messages come before the prompt."""
        self.overflows: tuple[ModelFailed, ...] = ()
        """The requests that were too long, since the conversation last changed."""
        self.just_summarised = False
        self.ordinal = 0
        self.received = 0
        """How many messages the agent has taken from its queue."""
        self._actor = actor
        self._recorded = history.effects
        self.upcoming = self._recorded_here()
        """The recorded effect at the next ordinal. A request that got no reply does not count."""

    async def record(self, event: Event) -> None:
        """Log the next effect, unless the log has it."""
        recorded = self.upcoming
        event = event if recorded is event else self._actor.secrets.mask(event)
        if recorded is not event and (recorded is None or replace(recorded, seq=0, time=0, masked=False) != event):
            if type(recorded) is not type(event):
                self._recorded = ()
            await self._actor.ask_session(Append(event))
        self._advance(event)

    def add_live(self, event: Event) -> None:
        """Add an effect that has just been logged. Whatever was recorded after this ordinal no longer applies."""
        self._recorded = ()
        self._advance(event)

    async def take_messages(self) -> bool:
        """Add the messages that are recorded here or queued for the agent. True if there were any."""
        before = self.ordinal
        while isinstance(recorded := self.upcoming, MessageReceived):
            self._advance(recorded)
        if recorded is None or not isinstance(recorded, (ModelReplied, events.HandedOff, *BETWEEN_TURNS)):
            for received in await self._actor.ask_session(TakeMessages(self._actor.path, self.ordinal)):
                self.add_live(received)
        return self.ordinal > before

    def _recorded_here(self) -> Event | None:
        event = self._recorded[self.ordinal] if self.ordinal < len(self._recorded) else None
        return None if type(event) is events.ModelCalled else event

    def _advance(self, event: Event) -> None:
        self.ordinal += 1
        self.upcoming = self._recorded_here() if self._recorded else None
        self.received += type(event) is MessageReceived
        self.overflows = (*self.overflows, event) if type(event) is ModelFailed else ()
        if type(event) is Summarized:
            self.remembered = max(0, self.remembered + event.kept + 1 - len(self.messages))
            self.just_summarised = True
        elif type(event) is ModelReplied:
            self.just_summarised = False
        self.apply(event)
