"""A run's branches as sub-agents. Each attempt is one invocation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...actors.log import events
from ...actors.log.folds.projection import OPEN, Transition
from ...topology.topology import Topology
from ...topology.values import NULL
from ..server.adapters.output_branches import gives_the_output
from ..server.documents import public_failure, public_json
from .output import Output, present
from .transcript import Call, Speaker


class _Agent(NamedTuple):
    speaker: Speaker
    call: Call | None


class Subagents:
    """The root is the main agent. So is a branch whose answer is the run's, such as the target of a handoff."""

    def __init__(self, output: Output, topology: Topology, calls: Mapping[str, Call]) -> None:
        self._output = output
        self._topology = topology
        self._calls = calls
        self._open: dict[str, _Agent] = {}
        """By branch, each after its parent."""

    def speaker(self, branch: str) -> Speaker:
        """The agent of this branch, or the nearest one above it."""
        while branch and branch not in self._open:
            branch = branch.rpartition("/")[0]
        return self._open[branch].speaker if branch else Speaker(None, None)

    def apply(self, event: events.Event, change: Transition) -> None:
        branch = change.branch
        if isinstance(event, events.AgentStarted) and change.before not in OPEN and change.after in OPEN:
            is_main = "/" not in branch or gives_the_output(self._topology, branch)
            speaker = Speaker(change.name, None if is_main else f"{event.run}:{event.seq}")
            self._open[branch] = _Agent(speaker, self._calls.get(event.call or ""))
            self._announce(branch)
        elif isinstance(event, events.AgentFinished) and branch == event.branch and branch in self._open:
            self._end(self._open.pop(branch).speaker.subagent, event)

    def announce_all(self) -> None:
        for branch in self._open:
            self._announce(branch)

    def suspend_all(self, interrupts: Mapping[str | None, Sequence[str]]) -> None:
        for agent in reversed(self._open.values()):
            if subagent := agent.speaker.subagent:
                outcome = present(type="suspended", interruptIds=interrupts.get(subagent))
                self._output.add("SUBAGENT_FINISHED", subagentRunId=subagent, outcome=outcome)

    def _announce(self, branch: str) -> None:
        (name, subagent), call = self._open[branch]
        if subagent:
            spec = self._topology.agents.get(name or "")
            self._output.add(
                "SUBAGENT_STARTED",
                subagentRunId=subagent,
                name=name,
                description=spec.description if spec else None,
                parentSubagentRunId=self.speaker(branch.rpartition("/")[0]).subagent,
                parentToolCallId=call and call.id,
                parentMessageId=call and call.message,
                metadata={"branch": branch},
            )

    def _end(self, subagent: str | None, event: events.AgentFinished) -> None:
        if subagent is None:
            return
        if event.status == "completed":
            result = None if event.output_json == NULL else public_json(event.output_json)
            self._output.add("SUBAGENT_FINISHED", subagentRunId=subagent, result=result)
        elif event.error:
            failure = public_failure(event.error)
            self._output.add("SUBAGENT_ERROR", subagentRunId=subagent, message=failure.message, code=failure.type)
        else:
            self._output.add("SUBAGENT_ERROR", subagentRunId=subagent, message="it was cancelled", code="Cancelled")
