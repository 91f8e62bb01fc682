"""Sends the text and the reasoning that a model streams to the session, with secrets masked."""

from ...kernel.actor import logger, tell
from ...log.events import ReasoningToken, Streamed, Token
from ...secrets.stream import HELD_FOR_PATTERNS, MaskedStream
from ..branch import BranchActor


class Tokens:
    __slots__ = ("_actor", "_agent", "_streams")

    def __init__(self, actor: BranchActor, agent: str) -> None:
        self._actor, self._agent = actor, agent
        self._streams: dict[type[Streamed], MaskedStream] | None = {} if actor.secrets else None

    def add(self, kind: type[Streamed], text: str) -> None:
        if (streams := self._streams) is not None:
            if kind not in streams:
                if kind is Token and ReasoningToken in streams:  # So that the reasoning comes before the answer.
                    self._send(ReasoningToken, streams[ReasoningToken].pause())
                streams[kind] = self._actor.secrets.stream()
            text = streams[kind].add(text)
        self._send(kind, text)

    def end(self) -> None:
        """The reply is whole, so what was held back can go."""
        for kind, stream in self._streams.items() if self._streams else ():
            self._send(kind, stream.end())
            if stream.has_leaked:
                logger.warning(
                    "%s has streamed text that a secret's pattern matched only later. It is masked in the log. Make "
                    "the pattern match within its first %d characters",
                    self._actor.path,
                    HELD_FOR_PATTERNS,
                )

    def _send(self, kind: type[Streamed], text: str) -> None:
        actor = self._actor
        if text and not actor.stopping:
            tell(actor.run.session, kind(run=actor.run.id, branch=actor.path, agent=self._agent, text=text))
