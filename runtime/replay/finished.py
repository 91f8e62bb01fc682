"""Replays a run that is over, to see whether this code does the same as the code that ran it.

Each agent runs apart from its parent, and is compared with its own record. The parent gets the recorded outcome at
once. So no check depends on the order in which branches ended, or on a timeout coming again. A parent waits only for
a completed child that is no leaf, since the log does not hold that one's output.
"""

import sys
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ...actors.agents.activation import AcquireSlot, Activation, RunConfig, RunContext
from ...actors.agents.llm.entity_tools import EntityTool
from ...actors.errors import ReplayError
from ...actors.kernel.actor import LoopActor, Ref, Terminated, tell
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.log import events
from ...actors.log.effect_names import effect_name
from ...actors.log.events import AgentFinished, Event, ToolReturned
from ...actors.log.failure import Failure
from ...actors.log.folds.branch import BranchHistory, CallHistory, Outcome
from ...actors.log.folds.run import changed_results
from ...actors.log.folds.stream import QueuedItem, StreamHistory
from ...actors.log.result import Ack
from ...actors.log.state import Snapshot, Workspace, changed
from ...actors.message import Frozen
from ...actors.ports.tool import Tool
from ...actors.session.messages import Append, AwaitEnd, FinishBranch, GetCallHistory, StartBranch
from ...topology.errors import ShapeError
from ...topology.functions.tool_names import ASK_PREFIX, TELL_PREFIX
from ...topology.specs import Function, traits_of
from ...topology.values import record
from ..simulation.scheduling import VirtualLoop
from .agents import Reached
from .differences import difference, value_difference
from .findings import Finding
from .playback import Playback, replayable
from .recorded import Attempt, RecordedRun

_TO_ITS_END = sys.maxsize
_TIMED_OUT = "it took longer than its timeout"


class _RecordedChild(LoopActor):
    """Takes a child's place, and ends with an outcome. With none, it waits to be sent one, or to be stopped."""

    def __init__(self, kernel: Kernel, parent: Ref, outcome: Outcome | None) -> None:
        super().__init__(kernel, parent)
        self.outcome = outcome

    def on_start(self) -> None:
        if self.outcome:
            self.terminate()

    def on_receive(self, message: Frozen) -> None:
        self.outcome = message if isinstance(message, Outcome) else None
        self.terminate()


class FinishedPlayback(Playback):
    def __init__(self, kernel: Kernel, loop: VirtualLoop, session: str, recorded: RecordedRun, config: RunConfig):
        super().__init__(kernel, loop, session, recorded, config)
        self._root: Ref | None = None
        self._awaited: dict[Ref, Ref] = {}
        """For each agent whose output the log lacks, the child that its parent has in its place."""

    def position_of(self, path: str) -> int:
        attempt = self._attempt(path) or self.recorded.attempts.get(path.rpartition("/")[0])
        return attempt.end.seq if attempt else self.recorded.history.seq

    def begin(self) -> Ref | None:
        self._root = super().begin()
        return self._root

    def spawn(self, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
        attempt = self._attempt(me.branch)
        if attempt is None or not self._fits(attempt, me):
            if attempt is None and not self._may_go_further(me.branch.rpartition("/")[0]):
                self.depart(me.branch, "the code now runs it, but the log does not have it")
            return _RecordedChild.start(kernel, parent, None)
        self.reached.add(me.branch)  # Also if its record holds nothing to compare it with.
        if attempt.end.status == "completed" and not traits_of(attempt.kind).leaf:
            child = _RecordedChild.start(kernel, parent, None)
            self._awaited[self.adopt(super().spawn(kernel, self.actor_ref, run, me))] = child
            return child
        if _can_be_compared(attempt):
            self.adopt(super().spawn(kernel, self.actor_ref, run, me))
        return _RecordedChild.start(
            kernel, parent, None if attempt.end.status == "cancelled" else attempt.after.outcome
        )

    def serve(self, message: Frozen, reply: Future[Any]) -> None:
        attempts = self.recorded.attempts
        match message:
            case StartBranch(event):
                reply.resolve(self._start(attempts[event.branch]))
            case Reached(ordinal, event, None) if ordinal in dict(attempts[event.branch].before.notes.cancelled):
                pass  # An earlier attempt cancelled this wait, and the fold keeps only that.
            case Reached(ordinal, event, recorded):
                self._check_effect(ordinal, event, recorded)
            case Append(events.EffectCancelled() as event) if not self._may_go_further(event.branch):
                self.depart(event.branch, f"the code now cancels its effect at ordinal {event.ordinal}")
            case Append(events.Effect() as event) if event.branch in attempts:
                self._append(attempts[event.branch], event, reply)
            case Append(events.ItemFinished() as event):
                self._check_item(attempts[event.branch], event)
            case AwaitEnd(path) if (attempt := self._attempt(path)) and attempt.end.status != "cancelled":
                reply.resolve(Ack(attempt.end.seq))
            case GetCallHistory(path):
                self._start_call(path, reply)
            case FinishBranch(ToolReturned() as event):
                self._finish_call(event, reply)
            case FinishBranch(AgentFinished() as event):
                self.expected.pop(event.branch, None)
                if self._ends_as_recorded(attempt := attempts[event.branch], event):
                    reply.resolve(replace(attempt.after, final=True))
            case Terminated(child, Outcome() as outcome) if child is self._root:
                self._check_result(outcome)
            case Terminated(child, Outcome() as outcome) if child in self._awaited:
                tell(self._awaited.pop(child), outcome)
            case AcquireSlot():
                reply.resolve()

    def conclude(self, hang: str | None) -> Finding | None:
        finding = super().conclude(hang)
        self.unused_branches = 0 if finding else len(self.recorded.attempts.keys() - self.reached)
        return finding

    def _difference(self, recorded: Event, event: Event) -> str | None:
        """Both are masked, as a session would log them today."""
        return difference(*self.config.secrets.mask((recorded, event)))

    def _attempt(self, path: str) -> Attempt | None:
        """None also for a branch that only an earlier attempt of its parent had."""
        return self.recorded.attempts.get(path) if self._is_recorded(path) else None

    def _is_recorded(self, path: str) -> bool:
        parent = self.recorded.attempts.get(path.rpartition("/")[0])
        return parent is None or path in parent.children

    def _may_go_further(self, path: str) -> bool:
        if not path:
            return not self.recorded.attempts  # The run was cancelled before its root had started.
        return _was_cut_short(self.recorded.attempts[path])

    def _fits(self, attempt: Attempt, me: Activation) -> bool:
        spec, before = self.config.topology.agents[me.agent], attempt.before
        if spec.kind != attempt.kind:
            self.depart(me.branch, f"the log has it as a {attempt.kind}, but the topology makes it a {spec.kind}")
        elif me.index != attempt.index:
            self.depart(me.branch, "the log has it in another place among its parent's children")
        elif why := changed_results(next(iter(before.effects), None), before.stream, spec):
            self.depart(me.branch, f"in the log the map {why}")
        else:
            return True
        return False

    def _start(self, attempt: Attempt) -> BranchHistory:
        history, end, traits = attempt.before, attempt.end, traits_of(attempt.kind)
        effects = history.effects[: end.effects] if traits.leaf and end.status == "completed" else history.effects
        if not _was_cut_short(attempt):
            self.expected[end.branch] = _TO_ITS_END
        elif attempt.kind == Function.kind and (count := replayable(history)):
            self.expected[end.branch] = count
        if attempt.kind == Function.kind:
            effects = (*effects, None)  # So that the record has gone past a `ctx.patched` after its last effect.
        inherited, stream = history.inherited if traits.remote else 0, history.stream
        stream = stream and _with_items_queued(stream, attempt.results.values())
        # With its outcome at hand, a called agent would not be started, and so would not be checked.
        notes = replace(history.notes, call_ends=tuple(replace(end, outcome=None) for end in history.notes.call_ends))
        return replace(history, status="open", effects=effects, inherited=inherited, stream=stream, notes=notes)

    def _check_item(self, attempt: Attempt, event: events.ItemFinished) -> None:
        """An item has no recorded result if its map ended first."""
        if (recorded := attempt.results.get(event.index)) and (why := self._difference(recorded, event)):
            self.depart(event.child or event.branch, why, recorded)

    def _check_effect(self, ordinal: int, event: Event, recorded: Event | None) -> bool:
        """Whether the effect is the same as the recorded one."""
        if recorded is None:
            if not self._may_go_further(event.branch):
                status = self.recorded.attempts[event.branch].end.status
                does = f"the code now does {effect_name(event)} at ordinal {ordinal}"
                self.depart(event.branch, f"{does}, where the log has it as {status}")
            return False
        if isinstance(recorded, events.EntityAnswered):
            recorded = self.recorded.asks[event.branch, ordinal]
        if why := self._difference(recorded, event):
            self.depart(event.branch, f"at ordinal {ordinal}, {why}", recorded)
        return why is None

    def _append(self, attempt: Attempt, event: events.Effect, reply: Future[Ack]) -> None:
        """An effect is appended if it is new or has changed, or if the log does not have its end."""
        effects = attempt.before.effects
        recorded = effects[event.ordinal] if event.ordinal < len(effects) else None
        if isinstance(event, events.StepStarted | events.TimerStarted | events.TimerFired | events.TimerStopped):
            return  # The function has reported it.
        if self._check_effect(event.ordinal, event, recorded) and recorded and isinstance(event, events.StateSet):
            reply.resolve(Ack(recorded.seq))  # The value is equal, with its keys in another order.

    def _start_call(self, path: str, reply: Future[CallHistory]) -> None:
        call = self.recorded.calls.get(path) if self._is_recorded(path) else None
        if call is None:
            return  # The agent's attempt ended before this call began.
        if path in self.recorded.attempts:
            reply.resolve(CallHistory())  # The called agent is replayed too.
            return
        if call.intent and not getattr(call.intent, "client", False):
            agent = self.recorded.attempts[path.rpartition("/")[0]].end.agent
            if (tool := self._tool(agent, call.intent.tool)) is None:
                self.depart(path, f"{agent} no longer has the tool {call.intent.tool!r}", call.intent)
                return
            try:
                tool.bind(bytes(call.intent.args_json).decode())
            except ShapeError as error:
                self.depart(path, f"the call's arguments no longer fit the tool: {error}", call.intent)
        reply.resolve(call)

    def _tool(self, agent: str, name: str) -> Tool | None:
        topology, message = self.config.topology, self.recorded.record.started.message
        spec, own = topology.agents[agent], message.entity if message else None
        for prefix, edges in ((ASK_PREFIX, getattr(spec, "asks", ())), (TELL_PREFIX, getattr(spec, "tells", ()))):
            if name.startswith(prefix) and (entity := name.removeprefix(prefix)) in edges:
                return EntityTool(topology, entity, own, asks=prefix == ASK_PREFIX)
        return self.config.bindings[agent].tools.get(name)

    def _finish_call(self, event: ToolReturned, reply: Future[CallHistory]) -> None:
        call = self.recorded.calls[event.branch]
        returned = call.outcome and call.outcome.returned
        if returned and returned.status != "cancelled" and (why := self._difference(returned, event)):
            self.depart(event.branch, why, returned)
        else:
            reply.resolve(call)

    def _ends_as_recorded(self, attempt: Attempt, event: AgentFinished) -> bool:
        end, error, path = attempt.end, event.error, event.branch
        if error and end.error and error.cause == end.error.cause and not _was_cut_short(attempt):
            return True
        if error:
            if instead := self._why_not_failed(attempt, event, error):
                self.depart_by_failing(path, error, instead)
            return False
        if _was_cut_short(attempt):
            return False
        if end.error:
            self.depart(path, f"the log has it failing with {end.error.cause}, but it now completes")
        elif child := self._unreached_child(attempt):
            self.depart(child, f"the log has it, but {path} no longer runs it")
        elif why := self._difference(end, event):
            self.depart(path, why)
        else:
            return True
        return False

    def _why_not_failed(self, attempt: Attempt, event: AgentFinished, error: Failure) -> str | None:
        end = attempt.end
        if error.type == ReplayError.__name__ or not _was_cut_short(attempt):
            return f"the log has it failing with {end.error.cause}" if end.error else f"the log has it as {end.status}"
        if end.error and error.cause == end.error.cause:
            return None
        if traits_of(attempt.kind).leaf:
            return self.left_out(event, attempt.before)
        child = self._unreached_child(attempt) if error.branch == end.branch else None
        return child and f"the log goes on with {child}"

    def _unreached_child(self, attempt: Attempt) -> str | None:
        """A leaf's calls are among its effects, and it may end without waiting for one."""
        joined = () if traits_of(attempt.kind).leaf else (path for path, counts in attempt.children.items() if counts)
        return next((path for path in joined if path not in self.reached), None)

    def _check_result(self, outcome: Outcome) -> None:
        finished, topology = self.recorded.record.finished, self.config.topology
        if finished is None or finished.status != "completed":
            return
        state, root = (
            Workspace(Snapshot.of(self.recorded.state), topology.state),
            self.recorded.record.root_in(topology),
        )
        try:
            state.apply(outcome.writes)
        except Exception as error:  # A user's reducer.
            self.depart_by_failing(root, Failure.of(error), "the log has the run as completed")
            return
        recorded_state = record(changed(self.recorded.state, finished.changes))
        outputs = self.config.secrets.mask((finished.output_json, outcome.output))
        states = self.config.secrets.mask((recorded_state, record(state.encoded())))
        if why := value_difference("the run's output", *outputs) or value_difference("the run's final state", *states):
            self.depart(root, why, finished)


def _with_items_queued(stream: StreamHistory, results: Iterable[events.ItemFinished]) -> StreamHistory:
    """The finished items run again, and nothing is delivered. The map's writes stay as they are recorded."""
    again = (QueuedItem(r.index, r.input_json, r.since, None if r.child else r.error, r.retried) for r in results)
    # An item that could not be read may fail the map at once, so those come when all others have started.
    items = tuple(sorted((*again, *stream.unfinished), key=lambda item: item.error is not None))
    return replace(stream, unfinished=items, started=len(items), failures=0, to_retry=b"")


def _was_cut_short(attempt: Attempt) -> bool:
    """Whether something other than its own code ended it, such as a timeout, a model or a child."""
    error = attempt.end.error
    if error is None:
        return attempt.end.status == "cancelled"
    return attempt.kind != Function.kind or (error.branch == attempt.end.branch and _TIMED_OUT in error.message)


def _can_be_compared(attempt: Attempt) -> bool:
    """The record of an agent that failed by departing from it was made by other code."""
    if attempt.end.error and attempt.end.error.type == ReplayError.__name__ and traits_of(attempt.kind).leaf:
        return False
    return bool(attempt.before.effects or attempt.children) or not _was_cut_short(attempt)
