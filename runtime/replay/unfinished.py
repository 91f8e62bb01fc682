"""Replays a run that could still go on, to see whether resuming it with this code would.

It is resumed as the session would resume it, on a fold that is thrown away. So what has completed is not run again,
and whatever resuming allows is no departure. All that would take the run past its record is held.
"""

from functools import partial
from typing import Any

from msgspec.structs import replace

from ...actors.agents.activation import RunConfig
from ...actors.agents.llm.approval import Arguments, bind_approved
from ...actors.errors import Refused, ReplayError
from ...actors.kernel.actor import Ref
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.log import events
from ...actors.log.events import AgentFinished, ApprovalRequested, Event, ToolReturned
from ...actors.log.failure import Failure
from ...actors.log.folds.branch import Branch, BranchHistory
from ...actors.message import Frozen
from ...actors.ports.model import Text
from ...actors.session.journal import Journal
from ...actors.session.live_run import LiveRun
from ...actors.session.messages import Append, AwaitInput, CancelBranch, FinishBranch, GetCallHistory, StartBranch
from ...topology.specs import Function
from ..simulation.scheduling import VirtualLoop
from ..tools.function import FunctionTool
from .findings import Finding
from .playback import Playback, replayable
from .recorded import RecordedRun

_LOGGED_AGAIN = (
    events.StateSet,
    events.AgentCalled,
    events.FannedOut,
    events.Prompted,
    events.Nudged,
    events.AnswerRejected,
)
"""Changed code logs these in the place of a recorded effect, and goes on with its record. They begin no work."""


class _Flush(Frozen, frozen=True):
    pass


class UnfinishedPlayback(Playback):
    _live: LiveRun

    def __init__(self, kernel: Kernel, loop: VirtualLoop, session: str, recorded: RecordedRun, config: RunConfig):
        super().__init__(kernel, loop, session, recorded, config)
        self._run = run = recorded.record
        self._waiting = recorded.waiting_branches()
        self._positions = {path: position for position, path in enumerate(run.branches)}
        self._errors = {path: branch.error.cause for path, branch in run.branches.items() if branch.error}
        self._open = dict.fromkeys(path for path, branch in run.branches.items() if branch.status == "open")
        self._stopped: set[str] = set()
        """The open branches that resuming would cancel, as the code that made the record was about to."""
        self._journal = Journal(session, kernel.now, partial(self.tell_self, _Flush()))
        self._journal.history = recorded.history
        self._journal.seq = self._journal.committed_seq = recorded.history.seq

    def position_of(self, path: str) -> int:
        return self._positions.get(path, len(self._positions))

    def begin(self) -> Ref | None:
        try:
            self._run.require_fit(self.config.topology)
        except Refused as error:
            named = (path for path, branch in self._run.branches.items() if repr(branch.name) in str(error))
            self.depart(next(named, ""), f"resuming it is refused: {error}")
            return None
        self._journal.append(events.RunResumed(run=self._run.id, branch=""))
        root = super().begin()
        assert root is not None
        self._live = LiveRun(self, self._journal, self._run, self.config, root, self.actor_ref)
        return root

    def serve(self, message: Frozen, reply: Future[Any]) -> None:
        branches = self._run.branches
        match message:
            case _Flush():
                self._journal.begin_commit("")
                self._journal.end_commit().acknowledge(self._journal.committed_seq)
            case StartBranch(event) if event.branch in branches or self._is_in_completed(event.branch):
                self._live.receive(message, history := Future[BranchHistory]())
                history.on_done(partial(self._started, event.branch, history, reply))
            case GetCallHistory(path) if path in branches:
                self.reached.add(path)
                self._live.receive(message, reply)
            case Append(events.Joined() as event):
                self._stop_inside(branches[event.branch])
            case CancelBranch(path) if branch := branches.get(path):
                self.expected.pop(path, None)
                self._stop_inside(branch)
                self._stopped.add(path)
            case Append(event) if self._replaces_an_effect(event):
                self._live.append(event, reply)
            case AwaitInput(ApprovalRequested() as event):
                self._check_approved_values(event)
            case FinishBranch(ToolReturned() as event):  # Decisions are held, so a call that needs one has no tool.
                told = "".join(part.text for part in event.content if isinstance(part, Text))
                self._cannot_run(event, f"the model would be told: {told}")
            case FinishBranch(AgentFinished() as event) if branch := branches.get(event.branch):
                self.expected.pop(branch.path, None)
                if message.children is None:  # Otherwise it has completed, and says which children it ran.
                    self._stop_inside(branch)
                if event.error:
                    self._check_failure(branch, event, event.error)
                elif branch.status == "completed":
                    self._live.receive(message, reply)

    def conclude(self, hang: str | None) -> Finding | None:
        for path in () if hang else self._open:
            parent = self._run.branches.get(path.rpartition("/")[0])
            if path in self.reached or path in self._stopped or parent is None or parent.path not in self.reached:
                continue
            if parent.kind != Function.kind:  # A function's calls are among its effects.
                self.depart(path, f"the log has it as begun and not finished, but {parent.path} no longer runs it")
        return super().conclude(hang)

    def _stop_inside(self, branch: Branch) -> None:
        for inner in branch.unfinished():
            self._stopped.add(inner.path)
            self.expected.pop(inner.path, None)

    def _is_in_completed(self, path: str) -> bool:
        parent = self._run.branches.get(path.rpartition("/")[0])
        return parent is not None and parent.status == "completed"

    def _started(self, path: str, answer: Future[BranchHistory], reply: Future[BranchHistory]) -> None:
        if answer.error:
            self.depart(path, str(answer.error))
            return
        history, branch = answer.get(), self._run.branches[path]
        if history.status == "open" and branch.traits.leaf and not history.effects:
            return  # There is nothing to check, and a function that has no steps may do its work directly.
        if path in self._stopped:
            return
        if history.status == "open" and branch.kind == Function.kind and (count := replayable(history)):
            self.expected[path] = count
        # With no inherited effects, code that would take over the record raises the error that describes that.
        reply.resolve(history if branch.traits.remote else replace(history, inherited=0))

    def _replaces_an_effect(self, event: Event) -> bool:
        if isinstance(event, events.Discarded):  # Only of effects that had failed, and would run again anyway.
            return True
        branch = self._run.branches.get(event.branch)
        return isinstance(event, _LOGGED_AGAIN) and branch is not None and event.ordinal in branch.effects

    def _check_approved_values(self, event: ApprovalRequested) -> None:
        """Bind the call as it will be bound once it is approved. An MCP server's tool has no signature here."""
        agent = self._run.branches[event.branch.rpartition("/")[0]].name
        try:
            for tool in map(FunctionTool, self.config.topology.tools[agent]):
                if tool.definition.name == event.tool and not event.client:
                    bind_approved(tool, Arguments(event.args_json, event.bound_json, event.digests))
        except Exception as error:  # A `ShapeError`, or whatever a user's validator raises.
            self._cannot_run(event, f"the tool has changed: {Failure.of(error).message}")

    def _cannot_run(self, event: ApprovalRequested | ToolReturned, why: str) -> None:
        branch, decision = self._run.branches.get(event.branch), self._run.decisions.get(event.id)
        if branch and isinstance(branch.intent, ApprovalRequested) and (decision is None or decision.approved):
            state = "has been approved" if decision else "waits for approval"
            self.depart(branch.path, f"the call {state}, but can no longer run; {why}")

    def _check_failure(self, branch: Branch, event: AgentFinished, error: Failure) -> None:
        """At the end of its record an agent may fail, since the code that made the record might have failed too."""
        if error.type == ReplayError.__name__:
            instead: str | None = "the log has other effects"
        elif error.cause == self._errors.get(branch.path):
            instead = None
        else:
            instead = self._why_not_failed(branch, event, error)
        if instead:
            self.depart_by_failing(branch.path, error, instead)

    def _why_not_failed(self, branch: Branch, event: AgentFinished, error: Failure) -> str | None:
        if branch.status == "completed":
            return "the log has it as completed"
        if branch.traits.leaf and (effect := self.left_out(event, branch.history())):
            return effect
        if branch.path in self._waiting:
            return "the log has it waiting"
        if branch.kind == Function.kind:
            return None
        if error.branch != branch.path:
            return "the log has it tolerating failures" if branch.tolerant else None
        begun = (c.path for c in branch.joined_children() if c.status in ("open", "completed"))
        return next((f"the log goes on with {path}" for path in begun if path not in self.reached), None)
