"""The actor that takes the place of the session and the limiter while a run is replayed.

The agents are the production actors. No effect begins before the session has answered its first event, so a request
that is never answered, or *held*, runs nothing. The replay is over when each function has come to the end of its
record, or when nothing can move.
"""

import re
from typing import Any, NamedTuple

from ...actors.agents.activation import Activation, RunConfig, RunContext
from ...actors.agents.chat_options import ChatOptions
from ...actors.agents.kinds import start_here
from ...actors.errors import Refused, ReplayError
from ...actors.kernel.actor import LoopActor, Ref, Stop, Terminated, tell
from ...actors.kernel.dispatcher import Kernel
from ...actors.kernel.future import Future
from ...actors.log.conversation import Exchanges
from ...actors.log.effect_names import effect_name
from ...actors.log.events import AgentCalled, AgentFinished, Event, StepStarted
from ...actors.log.failure import Failure
from ...actors.log.folds.branch import BranchHistory
from ...actors.log.state import Snapshot
from ...actors.message import Frozen
from ...actors.secrets.text import ANY_MASK
from ...actors.services.limiter import AcquirePermit
from ...actors.session.messages import StartDelivery, TakeMessages
from ...topology.views import SharedJson
from ..simulation.foreign import is_of_another_loop
from ..simulation.scheduling import VirtualLoop
from .agents import REPORTING_ACTORS, Ended, Reached
from .findings import Finding
from .recorded import RecordedRun

_ADVICE_ON_RESUMING = re.compile(r"\. (Put the old code back|Resuming).*", re.DOTALL)


class _Problem(NamedTuple):
    """`position` orders a run's problems as the log does."""

    is_unchecked: bool
    position: int
    branch: str
    message: str
    traceback: str | None = None


class Playback(LoopActor):
    """A subclass implements `serve`, and holds a request by leaving its reply alone."""

    unused_branches = 0

    def __init__(self, kernel: Kernel, loop: VirtualLoop, session: str, recorded: RecordedRun, config: RunConfig):
        super().__init__(kernel, None)
        self.session = session
        self.recorded = recorded
        self.config = config
        self.reached: set[str] = set()
        """The branches that the code has come to."""
        self.expected: dict[str, int] = {}
        """The branches that are behind their records, each with the number of effects that it has to make."""
        self._status = recorded.record.status
        self._made: dict[str, int] = {}
        self._clock = loop.clock
        self._children: set[Ref] = set()
        self._problem: _Problem | None = None
        self._stopping = False

    def serve(self, message: Frozen, reply: Future[Any]) -> None:
        raise NotImplementedError

    def position_of(self, path: str) -> int:
        raise NotImplementedError

    def begin(self) -> Ref | None:
        """Start the root agent."""
        recorded, me, started = self.recorded, self.actor_ref, self.recorded.record.started
        try:
            run, task, root = recorded.record.id, started.input_json, recorded.record.root_in(self.config.topology)
        except Refused as error:
            self.depart("", str(error))
            return None
        chat = ChatOptions.of(started, self.config.topology)
        context = RunContext(
            self.config,
            self.session,
            run,
            recorded.number,
            SharedJson(task),
            me,
            me,
            self.spawn,
            None,
            started.message,
            chat,
        )
        activation = Activation(root, root, 0, task, Snapshot.of(recorded.state), Exchanges(recorded.exchanges))
        return self.adopt(self.spawn(self.kernel, me, context, activation))

    def spawn(self, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
        self.reached.add(me.branch)
        actor = REPORTING_ACTORS.get(run.config.topology.agents[me.agent].kind)
        return (actor.start if actor else start_here)(kernel, parent, run, me)

    def adopt(self, child: Ref) -> Ref:
        self._children.add(child)
        if self._stopping:
            tell(child, Stop())
        return child

    def on_receive(self, message: Frozen) -> Any:
        self._clock.note_progress()
        match message:
            case Stop():
                self._stopping = True
                for child in self._children:
                    tell(child, Stop())
            case Terminated(child):
                self._children.discard(child)
            case Reached(ordinal, event):
                self._made[event.branch] = ordinal + 1
                if ordinal + 1 >= self.expected.get(event.branch, 0):
                    self.expected.pop(event.branch, None)
            case Ended(path, effects):
                self._made[path] = effects
            case AcquirePermit():
                return "go"  # The request's `model_called` comes next, and is held.
            case TakeMessages() | StartDelivery():
                return ()
        reply = self.defer()
        try:
            if not self._stopping:
                self.serve(message, reply)
        except Exception as error:  # Otherwise the agents would only stand still, as they do at the end of a record.
            self._note(_Problem(True, 0, "", f"its log could not be replayed: {Failure.of(error).cause}"))
        return None

    @property
    def has_stopped(self) -> bool:
        return self._stopping and not self._children

    @property
    def is_over(self) -> bool:
        """Whether letting time pass could show no more. This holds only while the loop is idle."""
        return self._problem is not None or not self.expected

    def conclude(self, hang: str | None) -> Finding | None:
        """The run's first departure, or else what could not be checked. `hang` is why the loop gave up, if it did."""
        for path in (self.expected or [""]) if hang else ():
            why = f"it does not come to rest at the end of its record: {hang}"
            self._note(_Problem(True, self.position_of(path), path, why))
        if (problem := self._problem) is None:
            return None
        if self.recorded.lacks_conversations and not problem.is_unchecked:
            why = (
                f"its agents remembered turns that have been trimmed from the log, and without those {problem.message}"
            )
            problem = problem._replace(is_unchecked=True, message=why)
        if ANY_MASK.search(problem.message) and not self.config.secrets:
            problem = problem._replace(message=f"{problem.message}. The log is masked, so the replay needs its secrets")
        return Finding(
            kind="unchecked" if problem.is_unchecked else "departure",
            session=self.session,
            run=self.recorded.record.id,
            number=self.recorded.number,
            status=self._status,
            branch=problem.branch,
            message=self.config.secrets.mask(problem.message),
            traceback=self.config.secrets.mask(problem.traceback),
        )

    def depart(self, path: str, message: str, at: Event | None = None) -> None:
        self._note(_Problem(False, at.seq if at else self.position_of(path), path, message))

    def depart_by_failing(self, path: str, error: Failure, instead: str) -> None:
        """`instead` says what the log has."""
        message, is_unchecked = f"{instead}, but the code now fails with {error.cause}", is_of_another_loop(error)
        if error.type == ReplayError.__name__:
            message = error.message if self.recorded.can_go_on else _ADVICE_ON_RESUMING.sub("", error.message)
        elif is_unchecked:
            message = f"it uses an object of another event loop ({error.cause}). Use that object inside ctx.step"
        elif self.config.deps is None and "'NoneType' object" in error.message:
            message += ". If it reads ctx.deps, the replay needs those too"
        self._note(_Problem(is_unchecked, self.position_of(path), path, message, error.traceback))

    def left_out(self, failed: AgentFinished, history: BranchHistory) -> str | None:
        """What the log has next, if a leaf has failed before the end of its record."""
        made = max(failed.effects, self._made.get(failed.branch, 0))
        rest = enumerate(history.effects[made : replayable(history)], made)
        return next((f"the log has {effect_name(effect)} at ordinal {n}" for n, effect in rest if effect), None)

    def _note(self, problem: _Problem) -> None:
        if self._problem is None or problem[:2] < self._problem[:2]:
            self._problem = problem


def replayable(history: BranchHistory) -> int:
    """How many effects a leaf makes with no result from one that has to run again.

    What was begun in answer to a failure is voided with it, but for calls and cancelled steps.
    """
    effects, failed_calls = list(enumerate(history.effects)), set(history.failed_calls)
    first_gap = next((n for n, effect in effects if effect is None or n in failed_calls), len(effects))
    ended = (n + 1 for n, effect in effects if effect and not isinstance(effect, AgentCalled | StepStarted))
    return max((first_gap, *ended))
