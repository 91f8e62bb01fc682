"""One execution of a user's function, from its actor's side: where it runs, its steps, its waits and its errors."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from ...topology.shapes import returns
from ...topology.signatures import is_async
from ...topology.values import decode, encode
from ..errors import Cancelled, StepError
from ..events import Event, MessageAwaited, MessageReceived, StepFinished, StepStarted
from ..failure import Failed, Failure, Raised
from ..kernel.actor import ask, tell
from ..kernel.errands import Errands
from ..kernel.future import Future
from ..result import Ack
from ..session.messages import Append, Await, Past
from ..session.record import wait_id
from ..state import Workspace
from .branch import BranchActor, Invoke, is_teardown
from .context import Context


class Script:
    """Methods that the context calls may run on the function's thread, and reach the actor only through `_post`."""

    closed = False
    _on_loop = True
    _blocked_on: str | None = None

    def __init__(self, actor: BranchActor) -> None:
        self.actor = actor
        self._errands: Errands | None = None
        self._steps: dict[int, Future[Any]] = {}
        self._waits: set[str] = set()
        self._step_errors: list[tuple[Exception, StepFinished]] = []

    async def run(
        self,
        function: Callable[[Context], Any],
        *,
        on_loop: bool,
        state: Workspace,
        past: Past,
        agent: str,
        tells: tuple[str, ...] | None,
    ) -> tuple[Any, int]:
        """What the function returned and how many effects it made, once all of those are committed."""
        ctx = Context(self, state, past, agent, tells)
        self.actor.on_abort = self._close
        try:
            if on_loop:
                ctx._adopt(self.actor.task)
                result = await function(ctx)
            else:
                self._on_loop = False
                result = await self.actor.kernel.pool.run(partial(_on_thread, function, ctx))
                self._on_loop = True
                if inspect.isawaitable(result):
                    ctx._adopt(self.actor.task)
                    result = await result
            effects = await ctx._settle()
            # Whether a step that nobody awaited gets to finish must not depend on the schedule.
            for step in list(self._steps.values()):
                done: Future[None] = Future()
                step.on_done(done.set)
                await done
            return result, effects
        except Exception as error:
            if is_teardown(error):
                raise
            raise self._explain(ctx._departure or error) from None
        finally:
            self._close()

    def append(self, event: Event) -> Future[Ack]:
        if self._on_loop:
            return ask(self.actor.scene.log, Append(event))
        return self._post(partial(tell, self.actor.scene.log, Append(event)), Future())

    def start_step(
        self, event: StepStarted, fn: Callable[..., Any], call: Callable[[], Any], context: contextvars.Context
    ) -> Future[Any]:
        def start(reply: Future[Any]) -> None:
            self._steps[event.ordinal] = reply
            self._start(self._step(self.actor.log(Append(event)), event, fn, call), reply, context)

        return self._post(start, Future())

    def replay_step(self, event: StepFinished, fn: Callable[..., Any]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set(self._result_of(event, fn))
        except Exception as error:
            future.fail(error)
        return future

    def receive(self, event: MessageAwaited, timeout: float | None, recorded: Event | None) -> Future[MessageReceived]:
        id = wait_id(event)

        def start(reply: Future[MessageReceived]) -> None:
            self._waits.add(id)
            self._start(self._wait(id, self.actor.log(Await(event, timeout))), reply, None)

        if isinstance(recorded, MessageReceived):
            future: Future[MessageReceived] = Future()
            if recorded.sent is None:
                future.fail(_no_message())
            else:
                future.set(recorded)
            return future
        return self._post(start, _Letter(partial(self._watch, id), self.actor.task if self._on_loop else None))

    def _post(self, action: Callable[[Future[Any]], None], reply: Future[Any]) -> Future[Any]:
        if self._on_loop:
            action(reply)
        else:
            # The actor decides whether the call still counts, so an abandoned thread can never write to the log.
            tell(self.actor.actor_ref, Invoke(partial(self._unless_closed, action)), reply)
        return reply

    def _unless_closed(self, action: Callable[[Future[Any]], None], reply: Future[Any]) -> None:
        if self.closed:
            reply.fail(_cancelled())
        else:
            action(reply)

    def _start(self, work: Coroutine[Any, Any, Any], reply: Future[Any], context: contextvars.Context | None) -> None:
        if self._errands is None:
            self._errands = Errands(_cancelled, self._review)
        self._errands.start(self.actor, work, reply, context)

    async def _step(
        self, intent: Future[Ack], event: StepStarted, fn: Callable[..., Any], call: Callable[[], Any]
    ) -> Any:
        finished = partial(StepFinished, run=event.run, branch=event.branch, ordinal=event.ordinal, name=event.name)
        try:
            await intent
            try:
                value = call() if is_async(fn) else await self.actor.kernel.pool.run(call)
                if inspect.isawaitable(value):
                    value = await value
                end = finished(output_json=encode(value, f"what the step {event.name} returned"))
                result = self._result_of(end, fn)
            except BaseException as error:
                if self.closed or is_teardown(error):
                    raise _cancelled() from None
                end = finished(error=Failure.of(error, event.branch), raised=Raised.of(error))
            if self.closed:
                raise _cancelled()
            await self.actor.log(Append(end))
            return self._result_of(end, fn) if end.error else result
        finally:
            del self._steps[event.ordinal]

    def _result_of(self, event: StepFinished, fn: Callable[..., Any]) -> Any:
        """A step's value or error, always made from its event, so that live and replayed look the same."""
        if event.error:
            error = event.raised.rebuild(event.error) if event.raised else StepError(event.error.cause)
            self._step_errors.append((error, event))
            raise error
        shape = returns(fn)
        return decode(event.output_json) if shape is None else shape.decode(event.output_json)

    async def _wait(self, id: str, answer: Future[MessageReceived]) -> MessageReceived:
        received = await answer
        self._waits.discard(id)
        if self._blocked_on == id:
            await self.actor.rouse()
        if received.sent is None:
            raise _no_message()
        return received

    def _watch(self, id: str, blocked: bool) -> None:
        """The function has begun to wait for this message, or has stopped."""

        def note(reply: Future[None]) -> None:
            self._blocked_on = id if blocked else None
            if self.actor.idle and not blocked:
                self._start(self.actor.rouse(), reply, None)
            self._review()

        if not self.closed:
            self._post(note, Future())

    def _review(self) -> None:
        if self._blocked_on in self._waits and not (self._steps or self.actor.idle or self.closed):
            self.actor.report_idle((str(self._blocked_on),))

    def _explain(self, error: Exception) -> Failed:
        """Find the steps whose failure the function did not survive: the first that escaped, and any after it."""
        causes = _causes(error)
        escaped = [event for raised, event in self._step_errors if id(raised) in causes]
        first = min((event.ordinal for event in escaped), default=None)
        uncaught = {event.ordinal for _, event in self._step_errors if first is not None and event.ordinal >= first}
        own = next((event.error for raised, event in self._step_errors if raised is error), None)
        return Failed(own or Failure.of(error, self.actor.path), tuple(sorted(uncaught)))

    def _close(self) -> None:
        self.closed = True
        self.actor.on_abort = None
        errands, self._errands = self._errands, None
        if errands:
            errands.cancel()


class _Letter(Future[MessageReceived]):
    """A future that says when the function itself is blocked on it. Until then, the function may be at work."""

    def __init__(self, watch: Callable[[bool], None], task: "asyncio.Task[Any] | None") -> None:
        super().__init__()
        self._watch = watch
        self._task = task
        self._thread = threading.get_ident()

    def get(self, timeout: float | None = None) -> MessageReceived:
        if self.done or self._task or threading.get_ident() != self._thread:
            return super().get(timeout)
        self._watch(True)
        try:
            return super().get(timeout)
        finally:
            self._watch(False)

    def __await__(self) -> Generator[Any, None, MessageReceived]:
        if self.done or asyncio.current_task() is not self._task:
            return (yield from super().__await__())
        self._watch(True)
        try:
            return (yield from super().__await__())
        finally:
            self._watch(False)


def _on_thread(function: Callable[[Context], Any], ctx: Context) -> Any:
    ctx._adopt(None)
    return function(ctx)


def _causes(error: BaseException) -> set[int]:
    """The ids of an exception, and of all that led to it."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (each := stack.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            stack += [
                each.__cause__,
                each.__context__,
                *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
            ]
    return seen


def _cancelled() -> Cancelled:
    return Cancelled("the agent has ended or was cancelled")


def _no_message() -> TimeoutError:
    return TimeoutError("no message came in time")
