"""The actor's side of a user's function: it runs the function's steps, calls and waits, and reports when it is idle.

All of this runs on the loop. A function on a thread reaches it only with the requests below.
"""

import asyncio
import contextvars
from collections.abc import Coroutine, Hashable
from functools import partial
from itertools import chain
from typing import Any

from ...errors import Cancelled
from ...kernel.actor import Ref, Stop, tell
from ...kernel.future import Future, answered, value_of
from ...log.events import (
    AgentCalled,
    EffectCancelled,
    EntityAsked,
    EntityTold,
    Event,
    MessageAwaited,
    MessageReceived,
    StepFinished,
    StepStarted,
    TimerStarted,
    TimerStopped,
    Unscheduled,
)
from ...log.folds.branch import BranchHistory, Outcome
from ...log.folds.waits import wait_id
from ...log.result import Ack
from ...message import Frozen
from ...session.messages import Append, AwaitCommit, AwaitEnd, AwaitInput, CancelBranch, SendToEntity
from ..activation import HAS_OWN_TIMER, Activation, IdleWaits
from ..branch import BranchActor, ChildLost, FromFunction, ended
from .asyncio_internals import blocked_on, has_timeout
from .idleness import Idleness
from .ordering.order import Order
from .steps import StepCode, perform


class StartStep(Frozen, frozen=True):
    """Answered with `StepFinished`. This answer, like all those below, comes in the order of the log."""

    event: StepStarted
    code: StepCode


class StartCall(Frozen, frozen=True):
    """Answered with the child's `Outcome`. `event` is None if the log has it, and `ended_at` if it has the end too."""

    event: AgentCalled | None
    child: Activation
    context: contextvars.Context
    ended_at: int | None


class StartWait(Frozen, frozen=True):
    """Answered when `count` of these effects have been answered, or the timer has."""

    id: int
    ordinals: tuple[int, ...]
    count: int
    timer: int | None


class Recorded(Frozen, frozen=True):
    """Answered with the result that the log holds at `seq`. With none, the function cancelled the effect there."""

    ordinal: int
    seq: int
    result: Event | Outcome | None
    child: str | None = None


class CancelEffect(Frozen, frozen=True):
    event: EffectCancelled
    is_logged: bool


class WaitBegan(Frozen, frozen=True):
    """A thread waits for the effect or the `ctx.wait` with this id. If it runs the function, it gives `effects`."""

    id: int
    waiter: int
    timeout: float | None
    effects: int | None


class AbandonWait(Frozen, frozen=True):
    """Another thread than the loop's wants to stop waiting. Answered with whether it may."""

    id: int
    waiter: int


class TookOver(Frozen, frozen=True):
    """The record has been discarded from this ordinal on."""

    ordinal: int


class _Placed(Frozen, frozen=True):
    """The session has said where an effect's result is in the log. These come in that order."""

    ordinal: int


class _CaughtUp(Frozen, frozen=True):
    """If a message came for a receive before the replay had got to it, that receive has been placed."""


def cancelled() -> Cancelled:
    return Cancelled("the function has cancelled this")


class Effects:
    def __init__(self, actor: BranchActor, history: BranchHistory, *, is_tool: bool) -> None:
        self.actor = actor
        self.order = Order(actor, history, self._check_idle, is_tool=is_tool)
        self.closed = False
        self.steps: dict[int, Future[Any]] = {}
        """The steps that are running, each with a future that is answered when its end is committed."""
        self.sends: dict[int, Future[Any]] = {}
        """The messages to entities that are not yet known to be sent or refused."""
        self.receives: set[int] = set()
        """The ordinals of the receives whose results the function has not been given."""
        self.working: set[int] = set()
        """The ordinals of the calls that are at work."""
        self.idle: dict[int, IdleWaits] = {}
        """By ordinal, the calls and waits that can do nothing until one of these waits ends."""
        self._attempt, self._recorded = history.failures, len(history.effects)
        self._results = self.order.results
        self._places: dict[int, Future[Any]] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._children: dict[int, Ref] = {}
        self._owner_thread: int | None = None
        self._idleness: Idleness | None = None

    def handle(self, request: Frozen, reply: Future[Any]) -> None:
        """An effect's first event is sent from here and not from its task, so the log has them in call order."""
        actor = self.actor
        match request:
            case _Placed(ordinal):
                self._place(ordinal)
            case _CaughtUp():
                self.order.unplaced -= 1
                self.order.advance()
            case StartStep(event, code):
                work = self._step(request, actor.ask_session(Append(event)), committed := Future[Ack]())
                self.steps[event.ordinal] = self._start(event.ordinal, reply, committed, work, code.context)
            case Recorded(ordinal, seq, result, child):
                if isinstance(result, MessageReceived):
                    self._note_receive(ordinal, reply)
                self.track(ordinal, reply, seq, answered(cancelled() if result is None else result))
                if child:  # A crash may have come between the cancel and the end of the child.
                    actor.ask_session(CancelBranch(child))
            case SendToEntity(EntityTold(ordinal=ordinal) | Unscheduled(ordinal=ordinal)):
                self.sends[ordinal] = sent = actor.ask_session(request)
                self.track(ordinal, reply, sent, sent)
            case AwaitInput(
                MessageAwaited(ordinal=ordinal) | TimerStarted(ordinal=ordinal) | EntityAsked(ordinal=ordinal) as event
            ) | SendToEntity(EntityAsked(ordinal=ordinal) as event):
                self.idle[ordinal] = (wait_id(event),)
                if isinstance(event, MessageAwaited):
                    self._note_receive(ordinal, reply)
                self._start(ordinal, reply, answer := actor.ask_session(request), self._receive(ordinal, answer))
                if ordinal < self._recorded and len(self._results.outstanding) > 1:
                    self.order.unplaced += 1
                    actor.tell_when_done(actor.ask_session(AwaitCommit()), FromFunction(self._attempt, _CaughtUp()))
            case StartCall(event, child, context, ended_at):
                if event:  # Not awaited: the child's `agent_started` follows it, and the child awaits that.
                    actor.ask_session(Append(event))
                self.working.add(child.index)
                place = ended_at or actor.ask_session(AwaitEnd(child.branch))
                self._start(child.index, reply, place, self._call(child), context)
            case StartWait(id, ordinals, count, timer):
                self._results.expect_wait(id, reply, ordinals, count, timer)
                if timer is not None:
                    reply.on_done(partial(self._stop_timer, timer))
            case CancelEffect(event, is_logged):
                if not is_logged:
                    actor.ask_session(Append(event)).pipe(reply)
                self._stop(event.ordinal)
            case WaitBegan(id, waiter, timeout, effects):
                if effects is not None:
                    self._owner_thread = waiter
                    self.order.started(effects)
                self.order.wait_began(id, waiter, timeout)
            case AbandonWait(id, waiter):
                if may := self.order.may_time_out(id, waiter):
                    self.wait_abandoned(id, waiter)
                reply.resolve(may)
            case TookOver(ordinal):
                self.order.take_over(ordinal)

    def track(self, ordinal: int, reply: Future[Any], place: Future[Any] | int, value: Future[Any]) -> None:
        """Answer `reply` with the value when its turn comes. `place` is a seq, or a reply that will have one."""
        self._results.expect(ordinal, reply)
        if isinstance(place, int):
            self._results.recorded.add(ordinal)
            self._results.place(ordinal, place)
        else:
            self._places[ordinal] = place
            self.actor.tell_when_done(place, FromFunction(self._attempt, _Placed(ordinal)))
        if value is not place:
            value.on_done(partial(self._fill, ordinal, value))

    def wait_abandoned(self, id: int, waiter: Hashable, *, missed: bool = False) -> None:
        if not self.actor.stopping:
            self._work_again()
            self.order.wait_abandoned(id, waiter, missed=missed)

    def close(self) -> None:
        self.closed = True
        self.order.close()
        self._results.fail_all(ended())
        self._tasks.clear()
        self.actor.cancel_background()

    def _start(
        self,
        ordinal: int,
        reply: Future[Any],
        place: Future[Any] | int,
        work: Coroutine[Any, Any, Any],
        context: contextvars.Context | None = None,
    ) -> Future[Any]:
        self._tasks[ordinal] = self.actor.start_background(work, value := Future[Any](), context)
        self.track(ordinal, reply, place, value)
        return value

    def _place(self, ordinal: int) -> None:
        if (place := self._places.get(ordinal)) is None or not place.done:
            return
        del self._places[ordinal]
        self.sends.pop(ordinal, None)
        if place.error:
            self.order.end(ordinal, place.error)
            return
        self._results.place(ordinal, place.get().seq)
        if ordinal not in self._tasks and self._results.value(ordinal) is None:
            self._results.fill(ordinal, place.get())  # An append, whose `Ack` is also its value.
        self.order.advance()

    def _fill(self, ordinal: int, value: Future[Any]) -> None:
        self._tasks.pop(ordinal, None)
        if value.error:
            self.order.end(ordinal, value.error)
        elif ordinal in self._results.outstanding:
            self._results.fill(ordinal, value_of(value))
            if (place := self._places.get(ordinal)) and not place.done:  # A child that ended and logged nothing.
                del self._places[ordinal]
                self._results.place(ordinal, self._results.latest_seq)
        self.order.advance()

    def _stop(self, ordinal: int) -> None:
        """The function no longer wants this effect's result."""
        self._places.pop(ordinal, None)
        self.steps.pop(ordinal, None)
        self.order.end(ordinal, cancelled())
        if self.idle.pop(ordinal, None):
            self._work_again()
        if child := self._children.get(ordinal):
            self.working.add(ordinal)
            tell(child, Stop())
        elif (task := self._tasks.get(ordinal)) and ordinal not in self.working:
            task.cancel()

    def _stop_timer(self, ordinal: int) -> None:
        actor = self.actor
        if ordinal in self.idle and not (self.closed or actor.stopping):
            actor.ask_session(Append(TimerStopped(run=actor.run.id, branch=actor.path, ordinal=ordinal)))
        self._stop(ordinal)

    def _note_receive(self, ordinal: int, reply: Future[Any]) -> None:
        self.receives.add(ordinal)
        reply.on_done(partial(self.receives.discard, ordinal))

    def _work_again(self) -> None:
        """The function has been moved on by something that is not a result, such as a timer."""
        if self.actor.idle:
            self.actor.start_background(self.actor.acquire_slot(), Future(), None)

    def _check_idle(self, woken: set[Hashable]) -> None:
        """Tell the parent if the function can do nothing until some wait ends."""
        if self._idleness:
            self._idleness.note(woken)
        results, owner = self._results, self.order.owner
        if not self.idle or len(self.idle) < len(results.outstanding) or not results.wanted:
            return
        if self.working or self.actor.idle or self.order.wakes.ahead:
            return
        if (owner or self._owner_thread) not in results.blocked:
            self._idleness = self._idleness or Idleness()
            if not (owner and self._idleness.is_idle(owner, results.blocked, self._settle)):
                return
        if owner and blocked_on(owner) is None:  # Its timers can be seen only once it has yielded.
            self.actor.kernel.loop.call_soon(self.order.advance)
            return
        has_timer = self.order.thread_has_timeout or has_timeout(owner, self.actor.clock)
        has_timer |= self._idleness is not None and self._idleness.has_timer
        self.actor.report_idle((*chain.from_iterable(self.idle.values()), *([HAS_OWN_TIMER] if has_timer else ())))

    def _settle(self, _: object) -> None:
        self.order.settle()

    async def _step(self, request: StartStep, started: Future[Ack], committed: Future[Ack]) -> StepFinished:
        actor, event, code = self.actor, request.event, request.code
        try:
            await started
            override = actor.run.config.step_override
            end = await (override(event, code.call) if override else perform(actor.kernel.pool, event, code))
            if self.closed or event.ordinal not in self.steps:
                raise ended()
            tell(actor.run.session, Append(end := actor.secrets.mask(end)), committed)
            await committed
        finally:
            self.steps.pop(event.ordinal, None)
        return end

    async def _receive(self, ordinal: int, answer: Future[Event]) -> Event:
        received = await answer
        del self.idle[ordinal]
        await self.actor.acquire_slot()
        return received

    async def _call(self, child: Activation) -> Outcome:
        actor, ordinal, outcomes = self.actor, child.index, dict[int, Outcome]()
        try:
            if ordinal in self._results.outstanding:
                ref = self._children[ordinal] = actor.spawn(child)
                await actor.supervise(iter([ref]), 1, outcomes.__setitem__, _CallSlot(self, ordinal))
                return outcomes[0]
        except ChildLost:
            if ordinal in self._results.outstanding or self.closed:
                raise
        finally:
            self._children.pop(ordinal, None)
            self.working.discard(ordinal)
        actor.ask_session(CancelBranch(child.branch))
        raise cancelled()

    def set_idle(self, ordinal: int, waits: IdleWaits | None) -> None:
        if waits is None:
            self.working.add(ordinal)
            self.idle.pop(ordinal, None)
        elif ordinal in self._results.outstanding:
            self.working.discard(ordinal)
            self.idle[ordinal] = waits
            self.order.advance()


class _CallSlot:
    """Counts the waits of a called agent as the function's own."""

    def __init__(self, effects: Effects, ordinal: int) -> None:
        self._effects = effects
        self._ordinal = ordinal

    def report_idle(self, waits: IdleWaits) -> None:
        self._effects.set_idle(self._ordinal, waits)

    async def acquire_slot(self) -> None:
        self._effects.set_idle(self._ordinal, None)
        await self._effects.actor.acquire_slot()
