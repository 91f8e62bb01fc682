"""The actor that represents a placed agent, and its whole subtree, to its parent, the session and the limiter.

It outlives workers. When one dies, it sends the same activation to another, where that replays from the log.
"""

import asyncio
import contextvars
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from ....actors.agents.activation import AcquireSlot, Activation, Idle, RunContext
from ....actors.agents.branch import UNWIND_SECONDS, is_teardown
from ....actors.agents.kinds import start_here
from ....actors.agents.llm.model_call import checked_copy
from ....actors.errors import ModelError
from ....actors.kernel.actor import LoopActor, Ref, Stop, Wake, ask, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future, answered
from ....actors.log.events import AgentFinished, Event
from ....actors.log.failure import Failure
from ....actors.log.progress import is_progress
from ....actors.log.raised import Raised
from ....actors.message import Frozen
from ....actors.ports.model import Reasoning, Reply, Usage
from ....actors.ports.reuse import Reserve, ReserveItems, TakeAnswer
from ....actors.services.limiter import AcquirePermit, Holder, ReleasePermit, ReplyStarted, RequestFailed
from ....actors.session.messages import Append, BranchLost, FinishBranch
from ....topology.specs import traits_of
from .. import messages as wire
from .dispatcher import Assign, Unassign, WorkerDied

MAX_DEATHS = 3
"""How many workers may die in a row with no progress. A branch that kills its worker would otherwise never stop."""

_RETRY_HINTS = ("retryable", "throttled", "retry_after", "overflow", "unavailable", "adapted")


class _Answered(Frozen, frozen=True):
    assignment: str
    request: int | str


def start_placed(dispatcher: Ref, bundle: bytes, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
    if run.config.topology.agents[me.agent].placement is None:
        return start_here(kernel, parent, run, me)
    return RemoteAgentProxy.start(kernel, parent, dispatcher, bundle, run, me)


class RemoteAgentProxy(LoopActor):
    parent: Ref

    def __init__(
        self, kernel: Kernel, parent: Ref, dispatcher: Ref, bundle: bytes, run: RunContext, me: Activation
    ) -> None:
        super().__init__(kernel, parent)
        self._dispatcher = dispatcher
        self._bundle = bundle
        self._run = run
        self._me = me
        self._context = contextvars.copy_context()
        self._assignment = ""
        """Empty while it has none."""
        self._deaths = 0
        self._idle = False
        self._slot: Future[None] = answered(None)
        self._permit_holders: set[Holder] = set()
        self._answers: dict[int | str, Future[Any]] = {}
        self._model_calls: dict[str, asyncio.Task[None]] = {}
        self._stop_timer: asyncio.TimerHandle | None = None

    def on_start(self) -> None:
        self._assignment, run = uuid4().hex, self._run
        start = wire.StartActivation(
            self._assignment,
            run.session_id,
            run.id,
            run.number,
            self._me,
            run.message,
            reuses=run.answers is not None,
            chat=run.chat,
        )
        tell(self._dispatcher, Assign(self.actor_ref, start, self._bundle, run.task.json))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case wire.Packet(assignment) if assignment == self._assignment:
                self._route(message)
            case _Answered(assignment, request) if assignment == self._assignment:
                answer = self._answers.pop(request)
                error = None if answer.error is None else (Raised.of(answer.error), Failure.of(answer.error))
                response = wire.Response(None if error else answer.get(), error)
                tell(self._dispatcher, wire.Packet(assignment, response, request))
            case WorkerDied(cause):
                self._deaths += 1
                why = f"its worker died {MAX_DEATHS} times with no progress between; the last time: {cause}"
                self._lose_assignment(Failure("WorkerLost", why) if self._deaths >= MAX_DEATHS else None)
            case Wake():
                self.on_start()
            case Stop() if not self._assignment:
                self.terminate()
            case Stop() if self._stop_timer is None:
                tell(self._dispatcher, wire.Packet(self._assignment, message))
                # If the worker's loop is blocked, the agent's own deadline cannot fire, so stop waiting for it.
                finished = wire.Packet(self._assignment, wire.Finished(None))
                self._stop_timer = self.tell_later(2 * UNWIND_SECONDS, finished)

    def clean_up(self) -> None:
        self._unassign()
        if self._stop_timer:
            self._stop_timer.cancel()

    def _route(self, packet: wire.Packet) -> None:
        match message := packet.message:
            case Append(event) | FinishBranch(event):
                if self._deaths and self._is_progress(event):
                    self._deaths = 0
                self._forward(packet, self._run.session)
            case wire.Finished(outcome):
                self.outcome = outcome
                self.terminate()
            case wire.StartFailed(reason):
                self._lose_assignment(reason)
            case Idle(_, waits):
                self._idle = True
                tell(self.parent, Idle(self.actor_ref, waits))
            case AcquireSlot():
                self._respond_when_done(packet, self._acquire_slot())
            case AcquirePermit(holder):
                self._permit_holders.add(holder)
                self._forward(packet, self._run.limiter)
            case ReleasePermit(holder):
                self._permit_holders.remove(holder)
                self._forward(packet, self._run.limiter)
            case ReplyStarted() | RequestFailed():
                self._forward(packet, self._run.limiter)
            case Reserve() | ReserveItems() | TakeAnswer() if self._run.answers:
                self._forward(packet, self._run.answers)
            case wire.CallModel(call):
                work = self._call_model(packet.assignment, message)
                self._model_calls[call] = self.start_task(work, self._context.copy())
            case wire.EndModelCall(call):
                self._model_calls.pop(call).cancel()
            case _:
                self._forward(packet, self._run.session)

    def _forward(self, packet: wire.Packet, target: Ref) -> None:
        if packet.request is None:
            tell(target, packet.message)
        else:
            self._respond_when_done(packet, ask(target, packet.message))

    def _respond_when_done(self, packet: wire.Packet, answer: Future[Any]) -> None:
        """Answers pass through this actor's mailbox, so they reach the worker in the order in which they were given."""
        assert packet.request is not None
        self._answers[packet.request] = answer
        self.tell_when_done(answer, _Answered(packet.assignment, packet.request))

    def _is_progress(self, event: Event) -> bool:
        """The end of an agent that only runs children does not count, since a replay sends that again."""
        if isinstance(event, AgentFinished):
            return traits_of(self._run.config.topology.agents[event.agent].kind).leaf
        return is_progress(event)

    def _acquire_slot(self) -> Future[None]:
        if self._idle:
            self._idle, self._slot = False, ask(self.parent, AcquireSlot(self.actor_ref))
        return self._slot

    def _lose_assignment(self, reason: Failure | None) -> None:
        """With a reason the run pauses. Without one, the activation goes to another worker."""
        self._unassign()
        branch, stopping = self._me.branch, self._stop_timer is not None
        tell(self._run.session, BranchLost(branch, None if stopping or not reason else replace(reason, branch=branch)))
        if stopping:
            self.terminate()
        elif reason is None:
            # A replay is work, so a branch that had given up its slot needs it back.
            self.tell_when_done(self._acquire_slot(), Wake())

    def _unassign(self) -> None:
        tell(self._dispatcher, Unassign(self._assignment))
        for task in self._model_calls.values():
            task.cancel()
        for holder in self._permit_holders:
            tell(self._run.limiter, ReleasePermit(holder))
        self._assignment, self._answers, self._model_calls, self._permit_holders = "", {}, {}, set()

    async def _call_model(self, assignment: str, message: wire.CallModel) -> None:
        def send(item: str | Reasoning | Usage | Reply | wire.ModelFailure) -> None:
            tell(self._dispatcher, wire.Packet(assignment, wire.Response(item), message.call))

        def report(item: str | Reasoning | Usage | None) -> None:
            if isinstance(item, str):
                send(str(item))
            elif item is not None:
                send(checked_copy(item, Reasoning) if isinstance(item, Reasoning) else checked_copy(item, Usage))

        model = self._run.config.bindings[message.agent].models[message.position].model
        try:
            send(checked_copy(await model.respond(message.request, report), Reply))
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            if isinstance(error, asyncio.CancelledError) and is_teardown(error):
                raise
            hints = tuple((name, getattr(error, name)) for name in _RETRY_HINTS if isinstance(error, ModelError))
            send(wire.ModelFailure(Failure.of(error, message.request.branch), hints))
