"""A run's messages, as its client holds them.

Tokens are a draft: a request can fail midway, and a slow reader loses some. The log has the reply. If that continues
the draft, the rest is sent. Otherwise the transcript is `stale` until a snapshot has restated it, since the protocol
has no other way to take text back. An id comes from the log, so every server gives a message the same one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from ...actors.agents.llm.answers import without_thinking
from ...actors.log import events
from ...actors.log.conversation import NEVER_RAN
from ...actors.masking import masked
from ...actors.ports.model import Content, Text, ToolCall
from ...topology.values import NULL, Json, as_text, decode, encode, same
from .conversation import Conversation
from .documents import CalledFunction, MessageCall, ThreadMessage
from .output import Output
from .parts import text_of, wire_content


class Speaker(NamedTuple):
    """`subagent` is None for the agent that answers the user."""

    name: str | None
    subagent: str | None


class Call(NamedTuple):
    id: str
    """The log's, unless a second attempt, or the thread that this one was copied from, has made the same call."""
    message: str
    subagent: str | None


@dataclass(slots=True)
class _Draft:
    id: str
    speaker: Speaker
    is_whole: bool
    """False if the request began before the stream did, so that its first tokens may be missing."""
    pieces: list[str] = field(default_factory=list)
    is_reasoning: bool = False


class Transcript:
    def __init__(self, output: Output) -> None:
        self.calls: dict[str, Call] = {}
        """By the id that the log has."""
        self.stale: set[str | None] = set()
        """The sub-agents, and None for the main one, of whose messages the client has a wrong copy."""
        self.given: dict[str, ThreadMessage] = {}
        """The request's results for this run, by the id of their call."""
        self._output = output
        self._taken: set[str] = set()
        self._messages: dict[str, ThreadMessage] = {}
        self._drafts: dict[str, _Draft] = {}
        self._unanswered: dict[str, Call] = {}
        self._answered_by_client: set[str] = set()
        self._last_said: str | None = None

    def start(self, conversation: Conversation) -> None:
        """It is the client's, and its question is this run's."""
        self.given = {
            each.tool_call_id: each for each in conversation.rest if each.role == "tool" and each.tool_call_id
        }
        self._taken = {call.id for each in conversation.opening for call in each.tool_calls or ()}

    def messages(self) -> list[ThreadMessage]:
        drafts = (
            _message(each.id, each.speaker, "".join(each.pieces)) for each in self._drafts.values() if each.pieces
        )
        return [*self._messages.values(), *drafts]

    def begin(self, event: events.Event, speaker: Speaker) -> None:
        self._drafts[event.branch] = _Draft(_id(event), speaker, not self._output.is_muted)

    def stream(self, token: events.Streamed) -> None:
        if not ((draft := self._drafts.get(token.branch)) and draft.is_whole):
            return
        if isinstance(token, events.ReasoningToken):
            self._reason(draft, token.text)
        else:
            self._write(draft, token.text)

    def drop(self, branch: str) -> None:
        """Take back the draft of a request that has ended with no reply."""
        if draft := self._drafts.pop(branch, None):
            self._close(draft)
            if draft.pieces:
                self.stale.add(draft.speaker.subagent)

    def drop_all(self) -> None:
        for branch in list(self._drafts):
            self.drop(branch)

    def reply(self, event: events.ModelReplied, speaker: Speaker) -> None:
        draft = self._drafts.pop(event.branch, None) or _Draft(_id(event), speaker, True)
        text = self._complete(draft, text_of(event.content))
        calls = [self._call(part, draft, event.seq) for part in event.content if isinstance(part, ToolCall)]
        if text or calls:
            self._messages[draft.id] = replace(_message(draft.id, speaker, text), tool_calls=calls or None)
        if speaker.subagent is None:
            self._last_said = None if calls else text

    def ask(self, event: events.ApprovalRequested) -> None:
        """The client has to see the arguments that count, which a repair or a hook may have changed."""
        if not (call := self.calls.get(event.id)):
            return
        message, function = self._messages[call.message], CalledFunction(name=event.tool, arguments="")
        for index, each in enumerate(calls := message.tool_calls or []):
            if each.id == call.id and not _is_json_of(each.function.arguments, event.args_json):
                calls[index] = replace(each, function=replace(function, arguments=bytes(event.args_json).decode()))
                self.stale.add(call.subagent)
        if event.client and (result := self.given.get(call.id)):
            self._messages[_result_id(call)] = result
            self._answered_by_client.add(call.id)

    def result(self, event: events.ToolReturned) -> None:
        if call := self.calls.get(event.id):
            hidden = (Text(masked(part.text)) if isinstance(part, Text) else part for part in event.content)
            self._answer(call, event.content if event.status == "ok" else tuple(hidden))

    def finish(self, event: events.RunFinished, output: Json) -> None:
        """Answer each call that is left, which a client would take for its own, and say the output if nobody has."""
        for call in list(self._unanswered.values()):
            self._answer(call, NEVER_RAN)
        if event.status != "completed" or output == NULL:
            return
        text, said = as_text(output), self._last_said
        is_text = bytes(output).startswith(b'"')
        if said and (not is_text or text.strip() == without_thinking(said, cut_off=False).strip()):
            return
        draft = _Draft(_id(event), Speaker(None, None), True)
        if self._complete(draft, text):
            self._messages[draft.id] = _message(draft.id, draft.speaker, text)

    def _complete(self, draft: _Draft, text: str) -> str:
        if not text.startswith(streamed := "".join(draft.pieces)):
            self.stale.add(draft.speaker.subagent)
        elif rest := text[len(streamed) :]:
            self._write(draft, rest)
        self._close(draft)
        return text

    def _write(self, draft: _Draft, text: str) -> None:
        self._stop_reasoning(draft)
        if not draft.pieces:
            name, subagent = draft.speaker
            self._output.add("TEXT_MESSAGE_START", messageId=draft.id, role="assistant", name=name, **_by(subagent))
        draft.pieces.append(text)
        self._output.add("TEXT_MESSAGE_CONTENT", messageId=draft.id, delta=text, **_by(draft.speaker.subagent))

    def _reason(self, draft: _Draft, text: str) -> None:
        fields = {"messageId": f"{draft.id}:reasoning", **_by(draft.speaker.subagent)}
        if not draft.is_reasoning:
            draft.is_reasoning = True
            self._output.add("REASONING_START", **fields)
            self._output.add("REASONING_MESSAGE_START", role="reasoning", **fields)
        self._output.add("REASONING_MESSAGE_CONTENT", delta=text, **fields)

    def _stop_reasoning(self, draft: _Draft) -> None:
        if draft.is_reasoning:
            draft.is_reasoning = False
            for kind in ("REASONING_MESSAGE_END", "REASONING_END"):
                self._output.add(kind, messageId=f"{draft.id}:reasoning", **_by(draft.speaker.subagent))

    def _close(self, draft: _Draft) -> None:
        self._stop_reasoning(draft)
        if draft.pieces:
            self._output.add("TEXT_MESSAGE_END", messageId=draft.id, **_by(draft.speaker.subagent))

    def _call(self, part: ToolCall, draft: _Draft, seq: int) -> MessageCall:
        is_taken = part.id in self.calls or part.id in self._taken
        call = Call(f"{part.id}-{seq}" if is_taken else part.id, draft.id, draft.speaker.subagent)
        self.calls[part.id] = self._unanswered[call.id] = call
        fields = {"toolCallId": call.id, **_by(call.subagent)}
        self._output.add("TOOL_CALL_START", toolCallName=part.name, parentMessageId=draft.id, **fields)
        self._output.add("TOOL_CALL_ARGS", delta=part.arguments, **fields)
        self._output.add("TOOL_CALL_END", **fields)
        function = CalledFunction(name=part.name, arguments=part.arguments)
        return MessageCall(id=call.id, type="function", function=function)

    def _answer(self, call: Call, parts: tuple[Content, ...]) -> None:
        self._unanswered.pop(call.id, None)
        if call.id not in self._answered_by_client:
            id, content = _result_id(call), wire_content(parts)
            self._messages[id] = ThreadMessage(
                id=id, role="tool", content=content, tool_call_id=call.id, subagent_run_id=call.subagent
            )
            self._output.add(
                "TOOL_CALL_RESULT", messageId=id, toolCallId=call.id, content=content, role="tool", **_by(call.subagent)
            )


def _id(event: events.Event) -> str:
    return f"{event.run}:{event.seq}"


def _result_id(call: Call) -> str:
    return f"{call.message}:{call.id}"


def _by(subagent: str | None) -> dict[str, str | None]:
    return {"subagentRunId": subagent}


def _message(id: str, speaker: Speaker, text: str) -> ThreadMessage:
    name = speaker.name if text else None
    return ThreadMessage(id=id, role="assistant", content=text or None, name=name, subagent_run_id=speaker.subagent)


def _is_json_of(text: str, value: Json) -> bool:
    try:
        return same(encode(decode(Json(text.encode()))), value)
    except (ValueError, TypeError, RecursionError, DecodeError):
        return False
