"""Folds a run's events into one reply: the text to stream, and how it ends. Pure.

What is streamed cannot be taken back. So only the text of an agent whose output will be the run's is streamed, and
any other output comes whole at the end.
"""

from functools import partial

from ....actors.agents.llm.answers import without_thinking
from ....actors.log import events
from ....actors.ports.model import Text, Usage
from ....topology.topology import Topology
from ....topology.values import NULL, as_text
from ..adapters.output_branches import gives_the_output
from ..adapters.pending_input import PendingInput
from ..documents import public_failure, public_json
from ..problems import Problem
from .documents import ChatFunctionCall, ChatToolCall, Finish
from .waiting import Reference, asked, notice

STARTS_OVER = "[The reply starts over.]"
NO_RETRY = {"X-Should-Retry": "false"}
"""OpenAI's SDKs repeat a request after some statuses, which here would start another run."""


class Reply:
    def __init__(self, topology: Topology, session: str, input: PendingInput, note: str = "") -> None:
        """The reply begins with the `note`. The `input` has had the run's events before those of this reply."""
        self.session = session
        self.usage = Usage()
        self.content = ""
        """The reply of a request that does not stream."""
        self.calls: list[ChatToolCall] = []
        self.finish: Finish | None = None
        self.stops_after = 0
        """The seq of the last answer that was given. An earlier stop does not end the reply."""
        self._answers = partial(gives_the_output, topology)
        self._input, self._projection = input, input.projection
        self._note = note
        self._seq = 0
        self._tokens: list[str] = []
        self._last_text = ""
        self._cut_off = self._has_text = self._starts_over = False
        self._questions: dict[str, str] = {}

    def open(self) -> str:
        """The text to stream first."""
        return self._paragraph(self._note)

    @property
    def may_ask(self) -> bool:
        """Whether to `ask`, if the run now stays silent."""
        return self._seq >= max(self.stops_after, 1) and self._input.may_be_needed

    def ask(self) -> str:
        """End the reply with what the run waits for."""
        reference, waits = Reference(self.session, self._seq), asked(list(self._projection.waits.values()))
        if waits[0].kind == "tool":
            functions = [ChatFunctionCall(wait.tool or "", as_text(wait.args_json)) for wait in waits]
            self.calls = list(map(ChatToolCall, map(reference.call_id, waits), functions))
            self._end("tool_calls", self._last_text)
            return ""
        question = self._questions.get(waits[0].branch, "") if waits[0].kind == "message" else ""
        text = "\n\n".join(filter(None, (question, notice(reference, waits))))
        self._end("stop", self._last_text, text)
        return self._paragraph(text)

    def add(self, event: events.Event) -> str:
        """The text to stream. Raises `Problem` if the run has stopped with no reply."""
        if event.run is not None and not isinstance(event, events.Streamed):
            self._seq, update = event.seq, self._projection.apply(event)
            self._input.apply(update)
            self.usage += update.usage or Usage()
        match event:
            case events.Token() if self._answers(event.branch):
                self._tokens.append(event.text)
                return event.text if len(self._tokens) > 1 else self._paragraph(event.text)
            case events.ModelReplied() if self._answers(event.branch):
                return self._complete(event)
            case events.ModelFailed() | events.RunResumed() if self._tokens and (
                not event.branch or self._answers(event.branch)
            ):
                self._tokens, self._starts_over = [], True
            case events.Emitted() if isinstance(event.data, str):
                self._questions[event.branch] = event.data
            case events.RunFinished() | events.RunSuspended() if event.seq > self.stops_after:
                return self._stop(event)
            case events.RunSlept() if event.seq > self.stops_after and self._input.is_needed:
                return self.ask()
        return ""

    def _complete(self, event: events.ModelReplied) -> str:
        """Tokens may be dropped, and none come from another process, so the logged reply corrects them."""
        text, shown = "".join(part.text for part in event.content if isinstance(part, Text)), "".join(self._tokens)
        self._tokens, self._cut_off = [], event.finish == "length"
        self._last_text = without_thinking(text, cut_off=self._cut_off)
        if not text.startswith(shown):
            shown, self._starts_over = "", True
        return text[len(shown) :] if shown else self._paragraph(text)

    def _stop(self, event: events.RunFinished | events.RunSuspended) -> str:
        where = f"the run in session {self.session}"
        match event.status:
            case "completed" if isinstance(event, events.RunFinished):
                output = "" if event.output_json == NULL else as_text(public_json(event.output_json))
                self._end("length" if self._cut_off else "stop", output)
                return "" if output == self._last_text else self._paragraph(output)
            case "waiting" if asked(list(self._projection.waits.values())):
                return self.ask()
            case "waiting" | "interrupted":
                return ""
            case "failed" if event.error:
                failure = public_failure(event.error)
                raise Problem(422, failure.message, NO_RETRY, type=failure.type, branch=failure.branch)
        cause = f": {public_failure(event.error).message}" if event.error else ""
        raise Problem(409, f"{where} is {event.status}{cause}", NO_RETRY, type=event.status.title())

    def _end(self, finish: Finish, *paragraphs: str) -> None:
        self.finish, self.content = finish, "\n\n".join(filter(None, (self._note, *paragraphs)))

    def _paragraph(self, text: str) -> str:
        if not text:
            return ""
        before = "\n\n" * self._has_text + f"{STARTS_OVER}\n\n" * self._starts_over
        self._has_text, self._starts_over = True, False
        return before + text
