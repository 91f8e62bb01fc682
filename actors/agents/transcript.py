"""An llm agent's conversation and its place in the log. Effects match by position, so prompts may be edited."""

from msgspec.structs import replace

from ..conversation import message_of, summarised
from ..events import Event, HandedOff, MessageReceived, ModelCalled, ModelReplied, Summarized
from ..model import Message
from ..session.messages import Append, Collect, Past
from .branch import BranchActor


class Transcript:
    def __init__(self, actor: BranchActor, past: Past, earlier: list[Message]) -> None:
        self.messages = earlier
        self.ordinal = 0
        self.letters = 0
        self._actor = actor
        self._recorded = past.effects

    @property
    def upcoming(self) -> Event | None:
        """What the log holds next. A request that got no reply counts as nothing."""
        event = self._recorded[self.ordinal] if self.ordinal < len(self._recorded) else None
        return None if isinstance(event, ModelCalled) else event

    async def record(self, event: Event) -> None:
        """Log the next effect, unless the log has it."""
        recorded = self.upcoming
        if recorded is not event and (recorded is None or replace(recorded, seq=0, time=0) != event):
            if type(recorded) is not type(event):
                self._recorded = ()
            await self._actor.log(Append(event))
        self._advance(event)

    async def read_mail(self) -> bool:
        before = self.ordinal
        while isinstance(recorded := self.upcoming, MessageReceived):
            self._advance(recorded)
        if not isinstance(recorded, ModelReplied | Summarized | HandedOff):
            for received in await self._actor.log(Collect(self._actor.path, self.ordinal)):
                self._recorded = ()
                self._advance(received)
        return self.ordinal > before

    def _advance(self, event: Event) -> None:
        self.ordinal += 1
        self.letters += isinstance(event, MessageReceived)
        if isinstance(event, Summarized):
            self.messages = summarised(self.messages, event.text, event.kept)
        elif message := message_of(event):
            self.messages.append(message)
