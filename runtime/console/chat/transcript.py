"""Turns the events of one chat turn into fragments to print. Pure.

One reply is streamed at a time. Whatever else happens meanwhile, other agents' tokens included, is queued behind it.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import msgspec

from ....actors.log import events
from ....actors.log.folds.projection import Projection
from ....actors.ports.model import Text
from ....topology.values import as_text
from ..event_text import event_detail
from ..report import MAX_WAITS_SHOWN
from ..text import one_line, wait_line


class Fragment(NamedTuple):
    """A reply is a `speaker`, its `text` in any number of pieces, and an `end`. A `note` is a line of its own."""

    kind: Literal["speaker", "text", "end", "note"]
    text: str = ""


@dataclass
class _Reply:
    speaker: str
    parts: list[str] = field(default_factory=list)
    shown: int = 0
    finished: bool = False


class Transcript:
    def __init__(self) -> None:
        self._projection = Projection()
        self._queue: deque[_Reply | str] = deque()
        self._open_replies: dict[str, _Reply] = {}
        self._reply_keys: set[bytes] = set()

    def add(self, event: events.Event) -> list[Fragment]:
        who, outcome = event.branch.rpartition("/")[2], self._projection.apply(event).outcome
        match event:
            case events.Token():
                self._reply(event.branch).parts.append(event.text)
            case events.ModelReplied():
                self._complete(event.branch, "".join(part.text for part in event.content if isinstance(part, Text)))
                if event.finish == "length":
                    self._note(f"{who}: the reply was cut off by the token limit")
            case events.ModelFailed():
                again = ", so its reply starts over" if self._abandon(event.branch) else ""
                if event.retrying:
                    self._note(f"{who}: retrying{again}: {event.error.message}")
            case events.AnswerRejected():
                self._note(f"{who}: that answer was rejected: {event.reason}")
            case events.AgentStarted() if event.attempt > 1:
                self._note(f"{who}: attempt {event.attempt}")
            case events.AgentStarted() if event.call:
                self._note(f"asks {event.agent}")
            case events.AgentFinished():
                self._abandon(event.branch)
            case events.ToolCalled():
                self._note(f"calls {event.tool}({event_detail(event)})")
            case events.ToolReturned() if outcome in ("failed", "denied"):
                self._note(f"{event.tool}: {event_detail(event)}")
            case events.RunSlept():
                for wait in islice(self._projection.waits.values(), MAX_WAITS_SHOWN):
                    self._note(wait_line(wait))
            case events.HandedOff():
                self._note(f"{who} hands off to {event.to}")
            case events.Emitted() if isinstance(event.data, str):
                # This is how a function agent speaks before it waits for a message.
                self._queue.append(_Reply(who, [as_text(event.data_json)], finished=True))
            case events.Emitted():
                self._note(f"{who}: {event_detail(event)}")
        return list(self._drain())

    def finish(self) -> list[Fragment]:
        """The run has stopped, so nothing more will come of the replies that are open."""
        for branch in list(self._open_replies):
            self._abandon(branch)
        return list(self._drain())

    def has_shown(self, output: object) -> bool:
        """Whether the replies already showed this output: it is one of them, or a list or object of them."""
        if _key(output) in self._reply_keys:
            return True
        parts = list(output.values()) if isinstance(output, dict) else output
        return isinstance(parts, list) and bool(parts) and all(_key(part) in self._reply_keys for part in parts)

    def _reply(self, branch: str) -> _Reply:
        if (reply := self._open_replies.get(branch)) is None:
            reply = self._open_replies[branch] = _Reply(branch.rpartition("/")[2])
            self._queue.append(reply)
        return reply

    def _complete(self, branch: str, text: str) -> None:
        """Tokens can be dropped, and some models stream none, so the logged reply corrects what was streamed."""
        reply = self._reply(branch)
        if not text.startswith(shown := "".join(reply.parts[: reply.shown])):
            self._abandon(branch)
            self._note("some of that was lost on the way; here is all of it")
            reply, shown = self._reply(branch), ""
        reply.parts[reply.shown :] = [text[len(shown) :]] if text else []
        reply.finished = True
        del self._open_replies[branch]
        self._reply_keys.update(_keys_of(text))

    def _abandon(self, branch: str) -> bool:
        """Drop the unshown part of a branch's open reply. Returns whether any of it was shown."""
        if (reply := self._open_replies.pop(branch, None)) is None:
            return False
        reply.finished = True
        del reply.parts[reply.shown :]
        return bool(reply.shown)

    def _note(self, text: str) -> None:
        self._queue.append(one_line(text))

    def _drain(self) -> Iterator[Fragment]:
        while self._queue:
            head = self._queue[0]
            if isinstance(head, str):
                yield Fragment("note", head)
            else:
                if fresh := head.parts[head.shown :]:
                    yield from [] if head.shown else [Fragment("speaker", head.speaker)]
                    yield Fragment("text", "".join(fresh))
                    head.shown = len(head.parts)
                if not head.finished:
                    return
                yield from [Fragment("end")] if head.shown else []
            self._queue.popleft()


def _keys_of(reply: str) -> set[bytes]:
    """The outputs that a reply can become: its text, or the JSON in it."""
    keys = {_key(reply)}
    with suppress(msgspec.DecodeError, RecursionError):
        keys.add(_key(msgspec.json.decode(reply.strip().removeprefix("```json").strip("`"))))
    return keys


def _key(value: object) -> bytes:
    return msgspec.json.encode(value.strip() if isinstance(value, str) else value, order="sorted")
