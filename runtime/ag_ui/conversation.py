"""The messages of a request, and which turn of its thread they ask for.

A client sends the whole conversation each time, and its `runId` is new also when it only answers an interrupt or comes
back after a drop. So a run's request id holds two digests of the messages that started it, and one of its `runId`:

    ag-ui:TURN:WHOLE:RUN

TURN covers only the user's messages, and tells whether a later request is for the same turn. WHOLE covers all that was
said up to the last of them, and tells whether the client has edited any of it since.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from ...actors.log.conversation import NEVER_RAN
from ...actors.ports.model import Message, Text, ToolCall, ToolResult
from ..server.ids import id_of
from .documents import RunAgentInput, ThreadMessage
from .parts import content_of, text_of

SPEAKERS = ("user", "assistant", "tool")
INSTRUCTORS = ("system", "developer")


class Conversation:
    """`opening` has the messages up to and including the user's last, and `rest` those after it."""

    def __init__(self, messages: Sequence[ThreadMessage]) -> None:
        asked = [index for index, each in enumerate(messages) if each.role == "user" and not each.subagent_run_id]
        end = asked[-1] + 1 if asked else 0
        self.opening, self.rest = messages[:end], messages[end:]
        self.question = messages[asked[-1]] if asked else None
        self._turn = _digest(messages[index] for index in asked)
        self.earlier = list(main_thread(messages[: end - 1] if asked else messages))
        """What the user and the main agent had said before the question."""

    @property
    def has_reply(self) -> bool:
        return self.question is not None and any(each.role in SPEAKERS for each in self.rest)

    def request_id(self, run_id: str) -> str:
        return self._prefix() + id_of(run_id.encode())

    def _prefix(self) -> str:
        return f"ag-ui:{self._turn}:{_digest(main_thread(self.opening))}:"

    def is_turn_of(self, request_id: str | None) -> bool:
        return (request_id or "").startswith(f"ag-ui:{self._turn}:")

    def as_of(self, request_id: str | None) -> "Conversation":
        """Without the question, if that has come since the run that had this request id."""
        return self if self.question is None or self.is_turn_of(request_id) else Conversation(self.opening[:-1])

    def follows(self, request_id: str | None, replies: Iterable[ThreadMessage]) -> bool:
        """Whether the question comes right after the run that had this request id and gave these replies."""
        before = Conversation(self.earlier)
        if not (request_id or "").startswith(before._prefix()):
            return False
        return say_the_same(before.rest, main_thread(replies))

    def history(self, warn: Callable[[str], None]) -> list[Message]:
        """The earlier messages, with exactly one result for each call. A call in a history is never run."""
        history: list[Message] = []
        results = _results_by_call(self.earlier, warn)
        for index, message in enumerate(self.earlier):
            if message.role == "user":
                history.append(Message("user", content_of(message, warn)))
            elif message.role == "assistant":
                calls = [ToolCall(c.function.name, c.function.arguments, c.id) for c in message.tool_calls or ()]
                if (text := text_of(content_of(message, warn))).strip() or calls:
                    history.append(Message("assistant", (Text(text), *calls)))
                if calls:
                    answers = (_result(call, results.get((index, call.id)), warn) for call in calls)
                    history.append(Message("tool", tuple(answers)))
        return history


def _results_by_call(
    messages: Sequence[ThreadMessage], warn: Callable[[str], None]
) -> dict[tuple[int, str], ThreadMessage]:
    """By the index of the call's message and its id, since some providers use the same ids in each turn."""
    awaited, results = dict[str, int](), {}
    for index, message in enumerate(messages):
        awaited |= {call.id: index for call in message.tool_calls or ()}
        if message.role == "tool" and (id := message.tool_call_id or "") in awaited:
            results[awaited.pop(id), id] = message
        elif message.role == "tool":
            warn(f"the tool message {message.id!r:.80} was left out, since no call awaits it")
    return results


def _result(call: ToolCall, message: ThreadMessage | None, warn: Callable[[str], None]) -> ToolResult:
    if message is None:
        return ToolResult(call.id, call.name, NEVER_RAN, True)
    error = (Text(message.error),) if message.error else ()
    return ToolResult(call.id, call.name, (*error, *content_of(message, warn)) or (Text(""),), bool(error))


def main_thread(messages: Iterable[ThreadMessage]) -> Iterator[ThreadMessage]:
    """Leaves out instructions, reasoning and sub-agents' work. A client may not tag its result of such a call."""
    delegated: set[str] = set()
    for message in messages:
        if message.subagent_run_id:
            delegated.update(call.id for call in message.tool_calls or ())
        elif message.role in SPEAKERS and message.tool_call_id not in delegated:
            yield message


def instruction_of(body: RunAgentInput, warn: Callable[[str], None]) -> str:
    given = [text_of(content_of(each, warn)) for each in body.messages if each.role in INSTRUCTORS]
    given += (f"{each.description}:\n{each.value}" for each in body.context or ())
    return "\n\n".join(text for text in given if text.strip())


def say_the_same(some: Iterable[ThreadMessage], others: Iterable[ThreadMessage]) -> bool:
    """In any order, since a client moves each result up to its call."""
    return Counter(_statements(some)) == Counter(_statements(others))


def _digest(messages: Iterable[ThreadMessage]) -> str:
    return id_of(b"".join(_statements(messages)))


def _statements(messages: Iterable[ThreadMessage]) -> Iterator[bytes]:
    """What the messages say. Their ids and their grouping are left out, since some clients make their own."""
    for each in messages:
        if each.role in SPEAKERS and (each.content or each.role != "assistant"):
            yield msgspec.json.encode((each.role, each.tool_call_id, each.content, each.error), order="sorted")
        for call in each.tool_calls or ():
            yield msgspec.json.encode((call.id, call.function))
