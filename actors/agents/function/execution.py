"""One execution of a user's function: it numbers the function's effects, and replays those that the log holds.

The effect methods run on the function's own task or thread, so they need no lock. They reach the actor only through
`_send`. `execute`, `handle` and `close` run on the loop.
"""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import pykka

from ....topology.values import decode
from ...errors import CallError, Cancelled, ContextError, ReplayError, SystemClosed
from ...kernel.actor import ask, tell
from ...kernel.future import Future, answered
from ...kernel.pool import Slot
from ...log.branch import BranchHistory, Outcome
from ...log.events import (
    AgentCalled,
    Event,
    MessageAwaited,
    MessageReceived,
    StateSet,
    StepFinished,
    StepStarted,
    effect_name,
)
from ...log.failure import Failed, Failure
from ...log.result import Ack
from ...log.state import Workspace, Write
from ...message import Frozen
from ...session.messages import Append, AwaitInput
from ..agent import AgentActor
from ..branch import BranchActor, FromFunction, ended, is_teardown
from .calls import Calls
from .effects import OWNER, Effects, StartCall, StartStep, WaitsFor
from .futures import EffectFuture, Waiter
from .steps import StepCode, result_of

T = TypeVar("T")

MAX_OUTSTANDING = 1000

Finish: TypeAlias = Callable[[Any, Any, int, tuple[tuple[int, int], ...]], Awaitable[T]]
"""Gets the actor, the function's return value, its number of effects, and `AgentFinished.merged`."""


class _ThreadReply(Future[Any]):
    """A thread can outlive its actor. Its requests then fail as they do when the attempt has ended."""

    def fail(self, error: BaseException) -> None:
        super().fail(ended() if isinstance(error, pykka.ActorDeadError | SystemClosed) else error)


class Execution:
    __slots__ = (
        *("_backlog", "_calls", "_closed", "_effects", "_failed", "_fault", "_history", "_last", "_recorded", "_task"),
        *("_thread", "actor", "attempt", "ordinal", "state"),
    )

    def __init__(self, actor: BranchActor, state: Workspace, history: BranchHistory) -> None:
        self.actor = actor
        self.state = state
        self.attempt = history.failures
        self.ordinal = 0
        self._history = history
        self._recorded = history.effects
        self._calls: Calls | None = None
        self._last: Future[Ack] | None = None
        self._backlog: deque[Future[Ack]] | None = None
        """Earlier appends that were still uncommitted when the next one was made."""
        self._failed: list[EffectFuture[Any]] | None = None
        """The effects that have failed. None until the function starts its first step, call or wait."""
        self._fault: Exception | None = None
        """An error that fails the agent even if its code catches it."""
        self._thread = 0
        self._task: asyncio.Task[Any] | None = None
        """The task that runs the function, or None while a pool thread does."""
        self._closed = False
        self._effects: Effects | None = None

    async def execute(
        self, function: Callable[..., Any], arguments: tuple[object, ...], slot: Slot | None, finish: Finish[T]
    ) -> T:
        """Run the function, on a thread if there is a `slot`, and wait until all of its effects are committed.

        `finish` is called from here and not by the caller, which saves each live agent a coroutine frame.
        """
        self.actor.execution = self
        try:
            if slot is None:
                self._thread, self._task = self.actor.kernel.thread, self.actor.task
                result, arguments = function(*arguments), ()  # So that a waiting agent does not hold its input.
                result = await result
            else:
                result = await self._in_the_pool(slot, partial(function, *arguments))
            await self._wait_for_effects()
            merged = tuple(self._calls.merged) if self._calls else ()
        except Exception as error:
            if is_teardown(error):
                raise
            raise self._explain(self._fault or error) from None
        finally:
            self.close()
        actor, effects = self.actor, self.ordinal
        del self, arguments
        return await finish(actor, result, effects, merged)

    def handle(self, request: Frozen, reply: Future[Any]) -> None:
        if type(request) is Append:
            tell(self.actor.run.session, request, reply)
        else:
            self._effects = self._effects or Effects(self.actor)
            self._effects.handle(request, reply)

    def close(self) -> None:
        self._closed, self.actor.execution, self._calls = True, None, None
        if self._failed:
            self._failed.clear()
        if self._effects:
            self._effects.closed = True
            self.actor.cancel_background()

    def next_ordinal(self) -> int:
        """The ordinal that the next effect gets. Raises if the caller may not start one."""
        if self._closed:
            raise Cancelled(f"{self.actor.path} has ended or was cancelled, so its context takes no more calls")
        task = self._task
        if threading.get_ident() != self._thread or (
            task is not None and asyncio.current_task(task.get_loop()) is not task
        ):
            raise ContextError(
                "only the task or thread that runs the agent or tool may start an effect, so that the order is the "
                "same on replay. Call ctx there and gather the futures, as in gather(ctx.step(a), ctx.step(b)); put "
                "a chain of work inside one step, or make it an agent of its own"
            )
        if self._calls is not None:
            self.merge_calls()
        if self._fault is not None:
            raise self._fault
        if (backlog := self._backlog) is not None:
            while backlog and backlog[0].done:
                backlog.popleft()
            if len(backlog) + 1 >= MAX_OUTSTANDING:
                raise ContextError(
                    f"more than {MAX_OUTSTANDING:,} appends would be outstanding; wait for one now and then"
                )
        return self.ordinal

    def append(self, event: Event) -> Future[Ack]:
        if not self._recorded:
            self.ordinal += 1
        elif (recorded := self._match(event)) is not None and not _writes_another_value(event, recorded):
            return answered(Ack(recorded.seq))
        future = ask(self.actor.run.session, Append(event)) if self._task else self._send(Append(event))
        last, self._last = self._last, future
        if last is not None and not last.done:
            self._backlog = self._backlog or deque()
            self._backlog.append(last)
        return future

    def write(self, event: StateSet) -> Future[Ack]:
        write = Write(event.key, event.value_json, event.branch)
        self.state.apply((write,))
        if self._calls:
            self._calls.wrote(write, event.ordinal)
        return self.append(event)

    def step(self, event: StepStarted, code: StepCode) -> Future[Any]:
        recorded = self._match(event)
        answer = answered(recorded) if isinstance(recorded, StepFinished) else self._send(StartStep(event, code))
        return self._future(event.ordinal, answer, partial(result_of, code), may_idle=False)

    def receive(self, event: MessageAwaited, timeout: float | None) -> Future[MessageReceived]:
        recorded = self._match(event)
        answer = answered(recorded) if isinstance(recorded, MessageReceived) else self._send(AwaitInput(event, timeout))
        return self._future(event.ordinal, answer, _message_of, may_idle=True)

    def call(self, event: AgentCalled, caller: AgentActor[Any]) -> Future[Any]:
        recorded = self._match(event)
        # A child that has started keeps its logged input, unless it failed and the changed code gives it another.
        if isinstance(recorded, AgentCalled) and (
            recorded.input_json == event.input_json or event.ordinal not in self._history.failed_calls
        ):
            event = recorded
        calls = self._calls = self._calls or Calls(caller.me.exchanges)
        differences = {"exchanges": calls.exchanges, "round": None, "concurrent": True}
        child = caller.child(event.agent, event.child, event.ordinal, event.input_json, **differences)
        answer = self._send(StartCall(None if event is recorded else event, child, contextvars.copy_context()))
        return calls.add(self._future(event.ordinal, answer, _output_of, may_idle=True))

    def merge_calls(self, *, returning: bool = False) -> None:
        """Only the function's own thread may change its state. Results that another thread took merge later."""
        if self._calls and (returning or threading.get_ident() == self._thread):
            try:
                self._calls.merge(self.state, self.ordinal, returning=returning)
            except Exception as error:
                self._fault = self._fault or error

    def waiting(self, waiter: Waiter, future: EffectFuture[Any] | None) -> None:
        if future is not None and isinstance(waiter, asyncio.Future):
            self._note_gather(future, waiter)
        key = OWNER if waiter == (self._task or self._thread) else waiter if isinstance(waiter, int) else id(waiter)
        tell(
            self.actor.actor_ref, FromFunction(self.attempt, WaitsFor(key, None if future is None else future.ordinal))
        )

    def taken(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if future.seen_at is None:
            future.seen_at = self.ordinal
        if future.outcome is not None and self._calls:
            self._note_gather(future, waiter)
            self._calls.took(future, by_owner=waiter in (self._task, self._thread))
            self.merge_calls()

    def _note_gather(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if self._calls and threading.get_ident() == self._thread:
            self._calls.awaited(future, waiter, self._task)

    def _send(self, request: Frozen) -> Future[Any]:
        """An async function is its actor's own coroutine, so only a thread has to go through the mailbox."""
        if self._task:
            self.handle(request, reply := Future[Any]())
        else:
            tell(self.actor.actor_ref, FromFunction(self.attempt, request), reply := _ThreadReply())
        return reply

    def _future(
        self, ordinal: int, answer: Future[Any], result: Callable[[Any], T], *, may_idle: bool
    ) -> EffectFuture[T]:
        """The future for user code. Its result is made from `answer` in the same way, live and on replay."""
        future: EffectFuture[T] = EffectFuture(self, ordinal, may_idle=may_idle)
        failed = self._failed = [] if self._failed is None else self._failed

        def complete() -> None:
            try:
                end = answer.get()
                future.failure = getattr(end, "error", None)
                future.outcome = end if isinstance(end, Outcome) else None
                value = result(end)
            except Exception as error:
                if not self._closed:
                    failed.append(future)
                future.fail(error)
            else:
                future.resolve(value)

        answer.on_done(complete)
        return future

    def _match(self, event: Event) -> Event | None:
        """Use up the next ordinal, and give the event that the log holds for it."""
        ordinal = self.ordinal
        self.ordinal += 1
        recorded = self._recorded[ordinal] if ordinal < len(self._recorded) else None
        if recorded is None or effect_name(recorded) == effect_name(event):
            return recorded
        self._depart(ordinal, effect_name(event))
        return None

    def _depart(self, ordinal: int, instead: str) -> None:
        """The code differs from the log. That is allowed only for an earlier attempt's effects: it may be a fix."""
        recorded = self._recorded[ordinal]
        if recorded is not None and ordinal >= self._history.inherited:
            self._fault = ReplayError(
                f"{self.actor.path} departs from the log at ordinal {ordinal}: the log has {effect_name(recorded)}, "
                f"but the code now does {instead}. Keep what can vary inside ctx.step; resuming again goes on from here"
            )
            raise self._fault
        self._recorded = ()

    async def _in_the_pool(self, slot: Slot, call: Callable[[], Any]) -> Any:
        def on_thread() -> Any:
            self._thread = threading.get_ident()
            return call()

        try:
            result = await slot.run(on_thread)
        finally:
            if self.ordinal and slot.result.done:  # The thread's result or error can overtake its last requests.
                await ask(self.actor.actor_ref, FromFunction(self.attempt, None))
        if not inspect.isawaitable(result):
            return result
        self._thread, self._task = self.actor.kernel.thread, self.actor.task
        return await result

    async def _wait_for_effects(self) -> None:
        self.merge_calls(returning=True)
        if self._fault:
            raise self._fault
        if len(self._recorded) > (end := max(self.ordinal, self._history.inherited)):
            self._depart(end, "nothing more")
        if (last := self._last) is not None and (last.error is not None or not last.done):
            await last
        # Steps that nobody awaited run to their end, or the schedule would decide whether they do.
        for step in list(self._effects.steps.values()) if self._effects else ():
            step.on_done((done := Future[None]()).resolve)
            await done

    def _explain(self, error: Exception) -> Failed:
        """Find what a new attempt must do again: the failures that escaped, and all that was started to handle them."""
        causes, failed, effects = _causes(error), self._failed or (), self._effects
        escaped = [future for future in failed if id(future.error) in causes]
        first = min((future.seen_at or 0 for future in escaped), default=sys.maxsize)
        # A failure is kept only if the function had seen it, and gone on, before the first one that escaped.
        uncaught = {future.ordinal for future in failed if future.seen_at is None or future.seen_at >= first}
        uncaught.update(range(first, self.ordinal))
        own = next((future.failure for future in escaped if future.error is error), None)
        unseen = sorted({*effects.working, *effects.idle}) if effects else ()
        return Failed(own or Failure.of(error, self.actor.path), tuple(sorted(uncaught)), tuple(unseen))


def _writes_another_value(event: Event, recorded: Event) -> bool:
    """Later agents see the value that the code writes now, so a different one must be logged again."""
    return isinstance(event, StateSet) and getattr(recorded, "value_json", None) != event.value_json


def _message_of(received: MessageReceived) -> MessageReceived:
    if received.sent is None:
        raise TimeoutError("no message came in time")
    return received


def _output_of(outcome: Outcome) -> Any:
    if outcome.error:
        raise CallError(outcome.error)
    return decode(outcome.output)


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
