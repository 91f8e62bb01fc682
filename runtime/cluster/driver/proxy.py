"""The actor that stands in for a placed agent under its parent, and speaks for the agent's whole subtree.

It outlives workers: after a death it sends the same activation elsewhere, where it replays from the log.
"""

import asyncio
import contextvars
from functools import partial
from typing import Any

from msgspec.structs import replace

from ....actors.agents.activation import AcquireSlot, Activation, Idle, RunContext
from ....actors.agents.branch import UNWIND_SECONDS, is_teardown
from ....actors.agents.kinds import start_here
from ....actors.agents.llm.model_call import checked_copy
from ....actors.errors import ModelError
from ....actors.kernel.actor import LoopActor, Ref, Stop, ask, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future, answered
from ....actors.log.branch import LEAVES
from ....actors.log.events import AgentFinished, ModelCalled, ModelFailed, StepStarted, ToolCalled
from ....actors.log.failure import Failure
from ....actors.message import Frozen
from ....actors.ports.model import Reasoning, Reply, Usage
from ....actors.services.limiter import AcquirePermit, Holder, ReleasePermit, ReplyStarted, RequestFailed
from ....actors.session.messages import Append, BranchLost, FinishBranch
from ..messages import (
    Abandon,
    Answer,
    Finished,
    Idled,
    Letter,
    ModelFault,
    Respond,
    Roused,
    Stranded,
    Streamed,
)
from .dispatcher import Leave, Lost, Place

MAX_DEATHS = 3
"""In a row with no progress. A branch that kills its worker would otherwise do so for ever."""

_REPEATED = (StepStarted, ModelCalled, ModelFailed, ToolCalled)
_ADVICE = ("retryable", "throttled", "retry_after", "overflow", "unavailable", "mended")


class _Seek(Frozen, frozen=True):
    pass


class _GiveUp(Frozen, frozen=True):
    pass


def start_placed(dispatcher: Ref, parcel: bytes, kernel: Kernel, parent: Ref, run: RunContext, me: Activation) -> Ref:
    if run.config.topology.agents[me.agent].placement is None:
        return start_here(kernel, parent, run, me)
    return RemoteAgentProxy.start(kernel, parent, dispatcher, parcel, run, me)


class RemoteAgentProxy(LoopActor):
    parent: Ref

    def __init__(
        self, kernel: Kernel, parent: Ref, dispatcher: Ref, parcel: bytes, run: RunContext, me: Activation
    ) -> None:
        super().__init__(kernel, parent)
        self._dispatcher = dispatcher
        self._parcel = parcel
        self._run = run
        self._me = me
        self._context = contextvars.copy_context()
        self._seat: str | None = None
        self._stays = self._deaths = 0
        self._idle = False
        self._slot: Future[None] = answered(None)
        self._holders: set[Holder] = set()
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._deadline: asyncio.TimerHandle | None = None

    def on_start(self) -> None:
        self._stays += 1
        self._seat = f"{self.actor_urn}:{self._stays}"
        tell(self._dispatcher, Place(self._seat, self.actor_ref, self._parcel, self._run, self._me))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Letter(seat) if seat == self._seat:
                self._route(message)
            case Lost(cause):
                self._deaths += 1
                why = f"its worker died {MAX_DEATHS} times with no progress between; the last time: {cause}"
                self._vanish(Failure("WorkerLost", why) if self._deaths >= MAX_DEATHS else None)
            case _Seek():
                self.on_start()
            case Stop() if self._seat is None:
                self.terminate()
            case Stop() if self._deadline is None:
                tell(self._dispatcher, Letter(self._seat or "", message))
                # The worker's loop may be blocked, and its own deadline with it.
                self._deadline = self.tell_later(2 * UNWIND_SECONDS, _GiveUp())
            case _GiveUp():
                self.terminate()

    def clean_up(self) -> None:
        self._leave()
        if self._deadline:
            self._deadline.cancel()

    def _route(self, letter: Letter) -> None:
        run = self._run
        match message := letter.message:
            case Append() | FinishBranch():
                if self._deaths and self._is_progress(message):
                    self._deaths = 0
                self._pass_back(ask(run.session, message), letter)
            case Finished(outcome):
                self.outcome = outcome
                self.terminate()
            case Stranded(reason):
                self._vanish(reason)
            case Idled(waits):
                self._idle = True
                tell(self.parent, Idle(self.actor_ref, waits))
            case Roused():
                self._pass_back(self._rouse(), letter)
            case AcquirePermit(holder):
                self._holders.add(holder)
                self._pass_back(ask(run.limiter, message), letter)
            case ReplyStarted():
                tell(run.limiter, message)
            case RequestFailed():
                self._pass_back(ask(run.limiter, message), letter)
            case ReleasePermit(holder):
                self._holders.remove(holder)
                tell(run.limiter, message)
            case Respond():
                assert letter.call is not None
                self._requests[letter.call] = self.start_task(self._respond(message, letter), self._context.copy())
            case Abandon(call):
                if request := self._requests.pop(call, None):
                    request.cancel()
            case _ if letter.call is None:
                tell(run.session, message)
            case _:
                self._pass_back(ask(run.session, message), letter)

    def _pass_back(self, future: Future[Any], question: Letter) -> None:
        future.on_done(lambda: self._answer(question, Answer(None if future.error else future.get(), future.error)))

    def _answer(self, question: Letter, message: Answer | Streamed) -> None:
        tell(self._dispatcher, Letter(question.seat, message, question.call))

    def _is_progress(self, message: Append | FinishBranch) -> bool:
        """Whether a replay will not say this again."""
        if isinstance(event := message.event, AgentFinished):
            return self._run.config.topology.agents[event.agent].kind in LEAVES
        return not isinstance(event, _REPEATED)

    def _rouse(self) -> Future[None]:
        if self._idle:
            self._idle, self._slot = False, ask(self.parent, AcquireSlot(self.actor_ref))
        return self._slot

    def _vanish(self, reason: Failure | None) -> None:
        self._leave()
        branch, stopping = self._me.branch, self._deadline is not None
        tell(self._run.session, BranchLost(branch, None if stopping or not reason else replace(reason, branch=branch)))
        if stopping:
            self.terminate()
        elif reason is None:
            # A replay is work, so a branch that had given up its slot needs it back.
            self._rouse().on_done(partial(tell, self.actor_ref, _Seek()))

    def _leave(self) -> None:
        if self._seat is not None:
            tell(self._dispatcher, Leave(self._seat))
        for request in self._requests.values():
            request.cancel()
        for holder in self._holders:
            tell(self._run.limiter, ReleasePermit(holder))
        self._seat, self._requests, self._holders = None, {}, set()

    async def _respond(self, message: Respond, letter: Letter) -> None:
        def report(progress: str | Reasoning | Usage | None) -> None:
            if isinstance(progress, Reasoning):
                self._answer(letter, Streamed(checked_copy(progress, Reasoning)))
            elif progress is not None:
                self._answer(
                    letter, Streamed(str(progress) if isinstance(progress, str) else checked_copy(progress, Usage))
                )

        model, requests = self._run.config.bindings[message.agent].models[message.position].model, self._requests
        answer: Reply | ModelFault
        try:
            answer = checked_copy(await model.respond(message.request, report), Reply)
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            if isinstance(error, asyncio.CancelledError) and is_teardown(error):
                raise
            answer = ModelFault(Failure.of(error, message.request.branch))
            if isinstance(error, ModelError):
                answer = ModelFault(answer.failure, tuple((name, getattr(error, name)) for name in _ADVICE))
        requests.pop(letter.call or 0, None)
        self._answer(letter, Answer(answer))
