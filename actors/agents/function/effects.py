"""The actor's side of a user's function: it runs the function's steps, calls and waits, and detects when it is idle.

All of this runs on the loop. The function reaches it only with the requests below, which are answered with values.
"""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

from ...kernel.future import Future
from ...log.branch import Outcome
from ...log.events import AgentCalled, MessageAwaited, MessageReceived, StepFinished, StepStarted
from ...log.result import Ack
from ...log.run import wait_id
from ...message import Frozen
from ...session.messages import Append, AwaitInput
from ..activation import Activation
from ..branch import BranchActor, ended
from .futures import gather_of, parts_of
from .steps import StepCode, perform

OWNER = 0
"""The waiter id of the function's own task or thread. Any other waiter goes by its task's `id` or its thread's."""


class StartStep(Frozen, frozen=True):
    """Answered with `StepFinished`, once that is committed."""

    event: StepStarted
    code: StepCode


class StartCall(Frozen, frozen=True):
    """Answered with the child's `Outcome`. `event` is None if the log has it already."""

    event: AgentCalled | None
    child: Activation
    context: contextvars.Context


class WaitsFor(Frozen, frozen=True):
    """A task or thread now waits for the effect with this ordinal, or with None no longer does."""

    waiter: int
    ordinal: int | None


class Effects:
    def __init__(self, actor: BranchActor) -> None:
        self.actor = actor
        self.closed = False
        self.steps: dict[int, Future[Any]] = {}
        self.working: set[int] = set()
        """The ordinals of the calls that are at work."""
        self.idle: dict[int, tuple[str, ...]] = {}
        """By ordinal, the calls and receives that can do nothing until one of these waits ends."""
        self._waiters: dict[int, int] = {}

    def handle(self, request: Frozen, reply: Future[Any]) -> None:
        """An effect's first event is sent from here and not from its task, so the log has them in call order."""
        actor = self.actor
        match request:
            case StartStep(event, code):
                self.steps[event.ordinal] = reply
                self._start(self._step(request, actor.ask_session(Append(event))), reply, code.context)
            case AwaitInput(MessageAwaited() as event):
                self.idle[event.ordinal] = (wait_id(event),)
                self._start(self._receive(event.ordinal, actor.ask_session(request)), reply)
            case StartCall(event, child, context):
                if event:  # Not awaited: the child's `agent_started` follows it, and the child awaits that.
                    actor.ask_session(Append(event))
                self.working.add(child.index)
                self._start(self._call(child), reply, context)
            case WaitsFor(waiter, int(ordinal)):
                self._waiters[waiter] = ordinal
                self.check_idle()
            case WaitsFor(waiter):
                if self._waiters.pop(waiter, None) is not None and actor.idle:
                    self._start(actor.acquire_slot(), Future())  # It stopped waiting, as by a timeout, and works again.
                self.check_idle()

    def check_idle(self, _: object = None) -> None:
        """Tell the parent if the function can do nothing until some wait ends."""
        task = self.actor.task
        if self.closed or self.steps or self.working or not self.idle or self.actor.idle or task is None:
            return
        if any(ordinal not in self.idle for ordinal in self._waiters.values()):
            return
        runnable = None if OWNER in self._waiters else self._runnable_part(task)
        if runnable is None:
            self.actor.report_idle(tuple(wait for waits in self.idle.values() for wait in waits))
        elif runnable is not task:
            runnable.remove_done_callback(self.check_idle)
            runnable.add_done_callback(self.check_idle)

    def _runnable_part(self, task: "asyncio.Future[Any]") -> "asyncio.Future[Any] | None":
        """The task, or a part of the `gather` that it awaits, that does not wait for an effect. None if all do.

        Waiting for anything else counts as runnable. At worst, that keeps a run live that could have been suspended.
        """
        if id(task) in self._waiters:
            return None
        parts = [part for part in parts_of(gather_of(task)) if not part.done()]
        return next(filter(None, map(self._runnable_part, parts)), None) if parts else task

    def _start(
        self, work: Coroutine[Any, Any, Any], reply: Future[Any], context: contextvars.Context | None = None
    ) -> None:
        self.actor.start_background(work, reply, context)
        reply.on_done(self.check_idle)

    async def _step(self, request: StartStep, started: Future[Ack]) -> StepFinished:
        actor, event, code = self.actor, request.event, request.code
        try:
            await started
            override = actor.run.config.step_override
            end = await (override(event, code.call) if override else perform(actor.kernel.pool, event, code))
            if self.closed:
                raise ended()
            await actor.ask_session(Append(end))
        finally:
            del self.steps[event.ordinal]
        return end

    async def _receive(self, ordinal: int, answer: Future[MessageReceived]) -> MessageReceived:
        received = await answer
        del self.idle[ordinal]
        await self.actor.acquire_slot()
        return received

    async def _call(self, child: Activation) -> Outcome:
        try:
            return await self.actor.run_child(child, _CallSlot(self, child.index))
        finally:
            self.working.discard(child.index)


class _CallSlot:
    """Counts the waits of a called agent as the function's own."""

    def __init__(self, effects: Effects, ordinal: int) -> None:
        self._effects = effects
        self._ordinal = ordinal

    def report_idle(self, waits: tuple[str, ...]) -> None:
        self._effects.working.discard(self._ordinal)
        self._effects.idle[self._ordinal] = waits
        self._effects.check_idle()

    async def acquire_slot(self) -> None:
        self._effects.working.add(self._ordinal)
        self._effects.idle.pop(self._ordinal, None)
        await self._effects.actor.acquire_slot()
