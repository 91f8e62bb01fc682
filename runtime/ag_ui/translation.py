"""One run's events as AG-UI's. It does no I/O, and keeps nothing that the log cannot give again."""

from typing import Any

from ...actors.log import events
from ...actors.log.folds.projection import Projection, Update
from ...actors.log.result import Result
from ...actors.ports.model import Usage
from ...topology.topology import Topology
from ...topology.values import NULL
from ..run import FINAL
from ..server.adapters.pending_input import PendingInput
from ..server.documents import public_failure, public_json
from .conversation import INSTRUCTORS, Conversation, say_the_same
from .documents import RunAgentInput
from .interrupts import Interrupts
from .output import Output, present
from .state import SharedState
from .subagents import Subagents
from .transcript import Speaker, Transcript

_GOES_ON = "the stream has ended before the run, which is not lost; send the request again for the rest"


class Translation:
    """Takes a run's events from its first. Those before `open` send nothing, but may be restated by a snapshot."""

    def __init__(
        self, topology: Topology, body: RunAgentInput, conversation: Conversation, result: Result, output: Output
    ) -> None:
        self.result = result
        """The run as it stood when the request came."""
        self.started: events.RunStarted | None = None
        self.seq = 0
        self.projection = Projection()
        self.input = PendingInput(self.projection)
        self.transcript = Transcript(output)
        self.interrupts = Interrupts(output, topology, self.projection, self.transcript.calls)
        self.state = SharedState(output, topology, result)
        self._subagents = Subagents(output, topology, self.transcript.calls)
        self._body = body
        self._conversation = conversation
        self._output = output
        self._finished: events.RunFinished | None = None
        self._usage: dict[str, Usage] = {}

    def open(self) -> bytes:
        self._output.open(self._body.thread_id, self._body.run_id)
        self.state.send(is_unfinished=True)
        self._subagents.announce_all()
        self.transcript.stale.clear()
        if self.started and not say_the_same(self._conversation.rest, self.transcript.messages()):
            self._restate()
        return self.take()

    def take(self) -> bytes:
        """A snapshot has every message, so one for each sub-agent of a fan-out would cost too much. Those wait."""
        if None in self.transcript.stale:
            self._restate()
        return self._output.take()

    def apply(self, event: events.Event) -> None:
        if event.run != self.result.run:
            return
        if isinstance(event, events.Streamed):
            self.transcript.stream(event)
            return
        self.seq, update = event.seq, self.projection.apply(event)
        speaker = self._subagents.speaker(event.branch)
        self.interrupts.apply(event)
        match event:
            case events.RunStarted():
                self.started = event
                self.transcript.start(self._conversation.as_of(event.request_id))
            case events.ModelReplied():
                self.transcript.reply(event, speaker)
            case events.ApprovalRequested():
                self.transcript.ask(event)
            case events.ToolReturned():
                self.transcript.result(event)
            case events.StateSet():
                self.state.write(event.key, event.value_json, speaker.subagent)
            case events.AgentFinished(status="completed", saved_as=str(key)):
                self.state.write(key, event.output_json, speaker.subagent)
            case events.Emitted():
                self._output.add("CUSTOM", name="tellask.emit", value=event.data_json, subagentRunId=speaker.subagent)
            case events.RunSlept():
                until = min((wait.until for wait in self.projection.waits.values() if wait.until), default=None)
                self._output.add("CUSTOM", name="tellask.asleep", value=present(until=until))
            case events.RunFinished():
                self._finished = event
                self.state.finish(event)
                self.transcript.finish(event, public_json(event.output_json))
        self._follow_work(event, update, speaker)
        for change in update.transitions:
            self._subagents.apply(event, change)

    def _follow_work(self, event: events.Event, update: Update, speaker: Speaker) -> None:
        self.input.apply(update)
        model: str = getattr(event, "model", "")
        for activity in update.ended:
            if activity.kind == "model":
                model = model or activity.label
                self.transcript.drop(activity.branch)
        if isinstance(event, events.ModelCalled):
            self.transcript.begin(event, speaker)
        if update.usage and update.usage.total_tokens and not self._output.is_muted:
            self._usage[model] = self._usage.get(model, Usage()) + update.usage

    def close(self, *, is_cut_off: bool) -> bytes:
        """With `is_cut_off`, the run neither has finished nor needs the client."""
        self.transcript.drop_all()
        if self.transcript.stale:
            self._restate()
        self.state.send(is_unfinished=is_cut_off)
        usage = [_usage(model, spent) for model, spent in self._usage.items()] or None
        finished = self._finished if self.projection.status in FINAL else None
        if is_cut_off:
            self._output.add("RUN_ERROR", message=_GOES_ON, code="Interrupted", usage=usage)
        elif finished and finished.status == "failed" and finished.error:
            failure = public_failure(finished.error)
            self._output.add("RUN_ERROR", message=failure.message, code=failure.type, usage=usage)
        else:
            ending = self._ending(finished)
            self._output.add(
                "RUN_FINISHED", threadId=self._body.thread_id, runId=self._body.run_id, usage=usage, **ending
            )
        return self._output.take()

    def _ending(self, finished: events.RunFinished | None) -> dict[str, Any]:
        interrupts = self.interrupts.open(lambda branch: self._subagents.speaker(branch).subagent)
        by_subagent: dict[str | None, list[str]] = {}
        for each in interrupts:
            by_subagent.setdefault(each.get("subagentRunId"), []).append(each["id"])
        self._subagents.suspend_all(by_subagent)
        if interrupts:
            return {"outcome": {"type": "interrupt", "interrupts": interrupts}}
        if finished is None:
            return {"outcome": {"type": "success", "pendingToolCallIds": self.interrupts.pending_calls()}}
        if finished.status == "cancelled":
            return {"outcome": {"type": "cancelled"}}
        result = None if finished.output_json == NULL else public_json(finished.output_json)
        return {"outcome": {"type": "success"}, "result": result}

    def _restate(self) -> None:
        """A client drops what a snapshot lacks, but keeps its reasoning and activities if the snapshot has none."""
        conversation, own = self._conversation, self.transcript.messages()
        if conversation.question:
            others = [*conversation.opening, *(each for each in conversation.rest if each.role in INSTRUCTORS)]
        else:  # Nothing but their ids tells this run's messages from those of the runs before.
            ids = {each.id for each in own}
            others = [m for m in conversation.rest if m.id not in ids and not m.id.startswith(f"{self.result.run}:")]
        kept = [each for each in others if each.role not in ("reasoning", "activity")]
        self._output.add("MESSAGES_SNAPSHOT", messages=[*kept, *own])
        self.transcript.stale.clear()


def _usage(model: str, usage: Usage) -> dict[str, Any]:
    """A count of 0 may only mean that the provider gave none, and the protocol wants that left out."""
    counts = {
        "model": model,
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "cachedInputTokens": usage.cached_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
    return {name: value for name, value in counts.items() if value}
