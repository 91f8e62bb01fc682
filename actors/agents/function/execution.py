"""One execution of a user's function, from its actor's side: where it runs, what it has under way, and its errors."""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ....topology import specs
from ....topology.values import decode
from ...errors import CallError, Cancelled
from ...kernel.actor import ask, tell
from ...kernel.future import Future
from ...kernel.pool import Slot
from ...log.events import AgentCalled, Event, MessageAwaited, MessageReceived, StepFinished, StepStarted
from ...log.failure import Failed, Failure
from ...log.result import Ack
from ...log.run import wait_id
from ...log.state import Workspace
from ...session.messages import Append, AwaitInput, BranchHistory
from ..activation import Activation
from ..agent import AgentActor
from ..branch import BranchActor, Invoke, is_teardown
from . import steps
from .context import Context
from .pending import EffectFuture, Waiter, obstacle

T = TypeVar("T")

Sequel: TypeAlias = Callable[[Any, Any, int, tuple[tuple[int, int], ...]], Awaitable[T]]


class _UnderWay:
    """A function's steps, calls and waits. Many functions have none, so it is made with the first."""

    def __init__(self) -> None:
        self.steps: dict[int, Future[Any]] = {}
        self.active: set[int] = set()
        """The ordinals of the calls that are at work."""
        self.stuck: dict[int, tuple[str, ...]] = {}
        """By ordinal, the effects that cannot move until one of these waits is over."""
        self.waiting: dict[Waiter, EffectFuture[Any]] = {}
        self.failed: list[EffectFuture[Any]] = []


_NOTHING = _UnderWay()


class Execution:
    """Methods that the context calls may run on the function's thread, and reach the actor only through `_post`."""

    __slots__ = ("_ctx", "_receipt", "_under_way", "actor", "closed", "on_loop")

    def __init__(
        self,
        actor: BranchActor,
        state: Workspace,
        history: BranchHistory,
        agent: str,
        caller: AgentActor[specs.Function] | None,
    ) -> None:
        self.actor = actor
        self.closed = False
        self.on_loop = True
        self._receipt: Future[None] | None = None
        self._under_way: _UnderWay = _NOTHING
        self._ctx: Context | None = Context(self, state, history, agent, caller)

    async def run(
        self, function: Callable[..., Any], arguments: tuple[object, ...], slot: Slot | None, then: Sequel[T]
    ) -> T:
        """Run the function on the context and the arguments: in the pool if it has a place there, or else on the loop.

        Once all is committed, `then` gets the actor, what the function returned, how many effects it made, and where
        its calls merged. It is called from here, so that a live agent holds one frame less.
        """
        ctx, self.actor.execution = self._ctx, self
        assert ctx is not None
        try:
            if slot is None:
                ctx._adopt(self.actor.task)
                result, arguments = function(ctx, *arguments), ()  # Nothing is kept that a waiting agent can spare.
                result = await result
            else:
                result = await self._in_the_pool(slot, ctx, function, arguments)
            effects, merged = await ctx._settle()
            if self._under_way.steps:
                await self._outwait_steps()
        except Exception as error:
            if is_teardown(error):
                raise
            raise self._explain(ctx._fault or error, ctx) from None
        finally:
            self.close()
        del ctx, arguments
        return await then(self.actor, result, effects, merged)

    async def _in_the_pool(
        self, slot: Slot, ctx: Context, function: Callable[..., Any], arguments: tuple[object, ...]
    ) -> Any:
        self.on_loop = False
        try:
            result = await slot.run(partial(_on_thread, function, ctx, arguments))
        finally:
            if self._receipt and slot.result.done:  # The thread's result, or error, may have overtaken its last calls.
                await self._receipt
        self.on_loop = True
        if not inspect.isawaitable(result):
            return result
        ctx._adopt(self.actor.task)
        return await result

    async def _outwait_steps(self) -> None:
        """Whether a step that nobody awaited gets to finish must not depend on the schedule."""
        for step in list(self._under_way.steps.values()):
            done: Future[None] = Future()
            step.on_done(done.resolve)
            await done

    def append_from_thread(self, event: Event) -> Future[Ack]:
        reply: Future[Ack] = Future()
        self._post(lambda: tell(self.actor.run.session, Append(event), reply), reply)
        return reply

    def step(
        self,
        event: StepStarted,
        recorded: Event | None,
        fn: Callable[..., Any],
        call: Callable[[], Any],
        context: contextvars.Context,
    ) -> Future[Any]:
        pending: EffectFuture[Any] = self._pending(event.ordinal, may_idle=False)

        async def work(intent: Future[Ack]) -> Any:
            try:
                await intent
                step_override = self.actor.run.config.step_override
                end = await (
                    step_override(event, call)
                    if step_override
                    else steps.perform(self.actor.kernel.pool, event, fn, call)
                )
                if self.closed:
                    raise _cancelled()
                await self.actor.ask_session(Append(end))
            finally:
                del self._under_way.steps[event.ordinal]
            return finish(end)

        def finish(end: StepFinished) -> Any:
            pending.failure = end.error
            return steps.result_of(end, fn)

        def start() -> None:
            self._under_way.steps[event.ordinal] = pending
            self._start(work(self.actor.ask_session(Append(event))), pending, context)

        if isinstance(recorded, StepFinished):
            return _replay(pending, partial(finish, recorded))
        self._post(start, pending)
        return pending

    def receive(self, event: MessageAwaited, recorded: Event | None, timeout: float | None) -> Future[MessageReceived]:
        pending: EffectFuture[MessageReceived] = self._pending(event.ordinal, may_idle=True)

        async def work(answer: Future[MessageReceived]) -> MessageReceived:
            received = await answer
            del self._under_way.stuck[event.ordinal]
            await self.actor.acquire_slot()
            return _in_time(received)

        def start() -> None:
            self._under_way.stuck[event.ordinal] = (wait_id(event),)
            self._start(work(self.actor.ask_session(AwaitInput(event, timeout))), pending)

        if isinstance(recorded, MessageReceived):
            return _replay(pending, partial(_in_time, recorded))
        self._post(start, pending)
        return pending

    def call(self, event: AgentCalled | None, child: Activation) -> EffectFuture[Any]:
        """Run a child. `event` is None if the log has it already."""
        pending: EffectFuture[Any] = self._pending(child.index, may_idle=True)

        async def work() -> Any:
            try:
                outcome = pending.outcome = await self.actor.run_child(child, _CallIdler(self, child.index))
            finally:
                self._under_way.active.discard(child.index)
            if outcome.error:
                pending.failure = outcome.error
                raise CallError(outcome.error)
            return decode(outcome.output)

        def start() -> None:
            if event:  # The child's own start is logged after this, and waits for both.
                self.actor.ask_session(Append(event))
            self._under_way.active.add(child.index)
            self._start(work(), pending)

        self._post(start, pending)
        return pending

    def waiting(self, waiter: Waiter, pending: EffectFuture[Any] | None) -> None:
        def note() -> None:
            if pending is not None:
                self._under_way.waiting[waiter] = pending
            elif self._under_way.waiting.pop(waiter, None) and self.actor.idle:
                self._start(self.actor.acquire_slot(), Future())  # It gave up on the wait, and is at work again.
            self._review()

        if pending is not None and self._ctx and isinstance(waiter, asyncio.Future):
            self._ctx._awaits_call(pending, waiter)
        # A waiter may be any thread's, so this always goes by mail.
        tell(self.actor.actor_ref, Invoke(partial(self._unless_closed, note, None)))

    def taken(self, pending: EffectFuture[Any], waiter: Waiter) -> None:
        if ctx := self._ctx:
            if pending.seen_at is None:
                pending.seen_at = ctx._ordinal
            if pending.outcome is not None:
                ctx._took_call(pending, waiter)

    def _pending(self, ordinal: int, *, may_idle: bool) -> EffectFuture[Any]:
        if self._under_way is _NOTHING:
            self._under_way = _UnderWay()
        pending: EffectFuture[Any] = EffectFuture(self, ordinal, may_idle=may_idle)
        pending.on_done(lambda: self._under_way.failed.append(pending) if pending.error and not self.closed else None)
        return pending

    def _post(self, action: Callable[[], None], reply: Future[Any]) -> None:
        if self.on_loop:
            action()
        else:
            # The actor decides whether the call still counts, so an abandoned thread can never write to the log.
            self._receipt = receipt = ask(self.actor.actor_ref, Invoke(partial(self._unless_closed, action, reply)))
            receipt.on_done(lambda: reply.fail(_cancelled()) if receipt.error else None)

    def _unless_closed(self, action: Callable[[], None], reply: Future[Any] | None) -> None:
        if not self.closed:
            action()
        elif reply is not None:
            reply.fail(_cancelled())

    def _start(
        self, work: Coroutine[Any, Any, Any], reply: Future[Any], context: contextvars.Context | None = None
    ) -> None:
        self.actor.start_errand(work, reply, context)
        reply.on_done(self._review)

    def _review(self, _: object = None) -> None:
        """Tell the parent if the function can do nothing until some wait is over."""
        ctx = self._ctx
        if (
            ctx is None
            or self._under_way.steps
            or self._under_way.active
            or not self._under_way.stuck
            or self.actor.idle
        ):
            return
        if any(pending.ordinal not in self._under_way.stuck for pending in self._under_way.waiting.values()):
            return
        found = obstacle(ctx._task or ctx._thread, self._under_way.waiting)
        if found is None:
            self.actor.report_idle(tuple(wait for waits in self._under_way.stuck.values() for wait in waits))
        elif isinstance(found, asyncio.Future) and found is not ctx._task:
            found.remove_done_callback(self._review)
            found.add_done_callback(self._review)

    def _explain(self, error: Exception, ctx: Context) -> Failed:
        """Find what a new attempt must do again: the failures that escaped, and all that was started to handle them."""
        causes = _causes(error)
        escaped = [pending for pending in self._under_way.failed if id(pending.error) in causes]
        moment = min((pending.seen_at or 0 for pending in escaped), default=sys.maxsize)
        # A failure stands only if the function had seen it, and gone on, before the one that it did not survive.
        uncaught = {each.ordinal for each in self._under_way.failed if each.seen_at is None or each.seen_at >= moment}
        uncaught.update(range(moment, ctx._ordinal))
        own = next((pending.failure for pending in escaped if pending.error is error), None)
        return Failed(
            own or Failure.of(error, self.actor.path),
            tuple(sorted(uncaught)),
            tuple(sorted({*self._under_way.active, *self._under_way.stuck})),
        )

    def close(self) -> None:
        self.closed = True
        self._ctx = self.actor.execution = None
        self._under_way.failed.clear()
        self.actor.cancel_errands()


class _CallIdler:
    """Counts a call whose agent waits as one of the function's own waits."""

    def __init__(self, execution: Execution, ordinal: int) -> None:
        self._execution = execution
        self._ordinal = ordinal

    def report_idle(self, waits: tuple[str, ...]) -> None:
        self._execution._under_way.active.discard(self._ordinal)
        self._execution._under_way.stuck[self._ordinal] = waits
        self._execution._review()

    async def acquire_slot(self) -> None:
        self._execution._under_way.active.add(self._ordinal)
        self._execution._under_way.stuck.pop(self._ordinal, None)
        await self._execution.actor.acquire_slot()


def _on_thread(function: Callable[..., Any], ctx: Context, arguments: tuple[object, ...]) -> Any:
    ctx._adopt(None)
    return function(ctx, *arguments)


def _replay(pending: EffectFuture[T], result: Callable[[], T]) -> EffectFuture[T]:
    try:
        pending.resolve(result())
    except Exception as error:
        pending.fail(error)
    return pending


def _in_time(received: MessageReceived) -> MessageReceived:
    if received.sent is None:
        raise TimeoutError("no message came in time")
    return received


def _causes(error: BaseException) -> set[int]:
    """The ids of an exception, and of all that led to it."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (each := stack.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            stack += [each.__cause__, each.__context__]
            stack += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return seen


def _cancelled() -> Cancelled:
    return Cancelled("the agent has ended or was cancelled")
