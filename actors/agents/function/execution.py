"""One execution of a user's function: it numbers the function's effects, and replays those that the log holds.

The effect methods run on the function's own task or thread, so they need no lock. They reach the actor only through
`_send`. `execute`, `handle` and `close` run on the loop.
"""

import asyncio
import contextvars
import inspect
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from types import UnionType
from typing import Any, TypeAlias, TypeVar

import pykka
from msgspec.structs import replace

from ....topology.errors import TellaskError
from ...errors import Cancelled, ContextError, ReplayError, SystemClosed
from ...kernel.actor import ask, tell
from ...kernel.future import Future, answered
from ...kernel.pool import Slot
from ...log import events
from ...log.branch import FRESH, BranchHistory, Outcome
from ...log.events import AgentCalled, Event, StateSet, StepFinished
from ...log.failure import Failed, Failure
from ...log.result import Ack
from ...log.state import Workspace, Write
from ...log.waits import WaitEnd
from ...message import Frozen
from ...session.messages import Append, AwaitInput, SendToEntity
from ..agent import AgentActor, Restart
from ..branch import BranchActor, FromFunction, ended, is_teardown
from . import effects as requests
from .asyncio_internals import gather_of, only_awaits
from .blame import Setbacks
from .calls import Calls
from .effects import Effects
from .futures import EffectFuture, Waiter
from .outputs import ack_of, output_of
from .record import Record
from .steps import StepCode, digest_of, result_of

T = TypeVar("T")

MAX_OUTSTANDING = 1000

Waited: TypeAlias = tuple[list[EffectFuture[T]], list[EffectFuture[T]]]
Finish: TypeAlias = Callable[[Any, Any, int, tuple[tuple[int, int], ...]], Awaitable[T]]
"""Gets the actor, the function's return value, its number of effects, and `AgentFinished.merged`."""


class _ThreadReply(Future[Any]):
    """A thread can outlive its actor. Its requests then fail as they do when the attempt has ended."""

    def fail(self, error: BaseException) -> None:
        super().fail(ended() if isinstance(error, pykka.ActorDeadError | SystemClosed) else error)


class _Futures(Setbacks):
    """What a function that has started a step, a call or a wait knows of their futures."""

    answered = waits = 0
    sent: Counter[tuple[str, str]] | None = None
    has_tasks = False
    """Whether a task has awaited one, other than for a gather of the function's own."""


class Execution:
    __slots__ = (
        *("_backlog", "_calls", "_closed", "_effects", "_fault", "_futures", "_history", "_key_read_at", "_last"),
        *("_patches", "_record", "_task", "_thread", "actor", "attempt", "ordinal", "state"),
    )

    def __init__(self, actor: BranchActor, state: Workspace, history: BranchHistory) -> None:
        self.actor = actor
        self.state = state
        self.attempt = history.failures
        self.ordinal = 0
        self._history = history
        self._record = (
            None if history is FRESH else Record(history, actor.path, None if self._is_tool else self._discard)
        )
        self._calls: Calls | None = None
        self._last: Future[Ack] | None = None
        self._backlog: deque[Future[Ack]] | None = None
        """Earlier appends that were still uncommitted when the next one was made."""
        self._futures: _Futures | None = None
        self._patches: dict[str, bool] | None = None
        self._key_read_at = -1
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
            if isinstance(self._fault, Restart):
                await self._wait_for_steps()
                raise Restart from None
            raise self._explain(self._fault or error) from None
        finally:
            self.close()
        actor, effects = self.actor, self.ordinal
        del self, arguments
        return await finish(actor, result, effects, merged)

    def handle(self, request: Frozen, reply: Future[Any]) -> None:
        if type(request) is Append:
            tell(self.actor.run.session, request, reply)
            return
        if self._effects is None:
            self._effects = Effects(self.actor, self._history, is_tool=self._is_tool)
            self._effects.order.owner = self._task
        self._effects.handle(request, reply)
        if self._task:
            self._effects.order.started(self.ordinal)

    def close(self) -> None:
        was_closed, self._closed, self.actor.execution, self._calls, self._futures = (
            self._closed,
            True,
            None,
            None,
            None,
        )
        if self._record:
            self._record.close()
        if self._effects and not was_closed:
            self._effects.close()

    def next_ordinal(self, *, starting: bool = True) -> int:
        """The ordinal that the next effect gets. Raises if the caller, whether `starting` one or not, may not."""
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
        if self._futures is not None:
            self.merge_calls()
            if starting:
                self._check_order()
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

    def key_of(self, ordinal: int | None) -> str:
        """What identifies an effect within its branch. With None, the effect is the next one."""
        if ordinal is None:
            ordinal = self._key_read_at = self.ordinal
        discards = self._record.discards.get(ordinal) if self._record else None
        return f"{ordinal}{self._history.notes.key_scope}" + (f"\0{discards}" if discards else "")

    def append(self, event: Event) -> Future[Ack]:
        ordinal, recorded = self.ordinal, None
        if self._record is None:
            self.ordinal += 1
        else:
            recorded = self._match(event)
        if recorded is None or _writes_another_value(event, recorded):
            future = ask(self.actor.run.session, Append(event)) if self._task else self._send(Append(event))
            last, self._last = self._last, future
            if last is not None and not last.done:
                self._backlog = self._backlog or deque()
                self._backlog.append(last)
        else:
            future = answered(Ack(recorded.seq))
        if (effects := self._effects) is None or not (self._task and effects.order.results.outstanding):
            return future
        # Other results may come while the function waits for this `Ack`, so it takes its turn among them.
        effects.track(ordinal, answer := Future[Ack](), future if recorded is None else recorded.seq, future)
        effects.order.started(self.ordinal)
        return self._future(ordinal, answer, _itself)

    def write(self, event: StateSet) -> Future[Ack]:
        write = Write(event.key, event.value_json, event.branch)
        self.state.apply((write,))
        if self._calls:
            self._calls.wrote(write, event.ordinal)
        return self.append(event)

    def step(self, event: events.StepStarted, code: StepCode) -> EffectFuture[Any]:
        if self._futures and self._futures.has_tasks:
            event = replace(event, digest=digest_of(code.call))
        recorded = self._match(event)
        request = self._replayed(event.ordinal, recorded, StepFinished) or requests.StartStep(event, code)
        return self._start(event.ordinal, request, partial(result_of, code))

    def await_input(
        self, event: events.MessageAwaited | events.TimerStarted | events.EntityAsked, result: Callable[[Any], T]
    ) -> EffectFuture[T]:
        recorded = self._match(event)
        request = SendToEntity(event) if isinstance(event, events.EntityAsked) and not recorded else AwaitInput(event)
        return self._start(event.ordinal, self._replayed(event.ordinal, recorded, WaitEnd) or request, result)

    def send(self, event: events.EntityTold | events.Unscheduled) -> Future[Ack]:
        request = self._replayed(event.ordinal, self._match(event), events.ToEntity) or SendToEntity(event)
        return self._future(event.ordinal, self._send(request), ack_of)

    def count_message(self, entity: str, key: str) -> int:
        """How many messages the function has sent to this entity, with the one that it is about to."""
        known = self._futures = self._futures or _Futures()
        sent = known.sent = known.sent or Counter()
        sent[entity, key] += 1
        return sent[entity, key]

    def call(self, event: AgentCalled, caller: AgentActor[Any]) -> EffectFuture[Any]:
        ordinal, recorded, ended_at = event.ordinal, self._match(event), None
        # A child that has started keeps its logged input, unless it failed and the changed code gives it another.
        if isinstance(recorded, AgentCalled) and (
            recorded.input_json == event.input_json or ordinal not in self._history.failed_calls
        ):
            event, retry = recorded, caller.run.config.topology.agents[event.agent].retry
            end = self._record.call_ends.get(ordinal) if self._record else None
            ended_at = end.seq if end and not (retry and 0 < end.failures < retry.attempts) else None
        calls = self._calls = self._calls or Calls(caller.me.exchanges)
        differences = {"exchanges": calls.exchanges, "round": None, "concurrent": True}
        child = caller.child(event.agent, event.child, ordinal, event.input_json, **differences)
        request: Frozen = requests.StartCall(
            None if event is recorded else event, child, contextvars.copy_context(), ended_at
        )
        if replayed := self._replayed(ordinal, None, Event):
            request = replace(replayed, child=event.child)
        return calls.add(self._start(ordinal, request, output_of))

    def wait(self, futures: list[EffectFuture[T]], count: int, timer: events.TimerStarted | None) -> Future[Waited[T]]:
        known = self._futures = self._futures or _Futures()
        known.waits += 1
        fired: Future[Any] = Future()
        if timer:
            fired = self._send(self._replayed(timer.ordinal, self._match(timer), WaitEnd) or AwaitInput(timer))

        def split(_: object) -> Waited[T]:
            done = sorted((future for future in futures if future.position), key=attrgetter("position"))
            for future in done:
                self.seen(future, None)
            if timer and len(done) < count and fired.done and not fired.error:
                known.given_up.append((timer.ordinal, self.ordinal))
            return done, [future for future in futures if not future.position]

        ordinals = tuple(future.ordinal for future in futures)
        request = requests.StartWait(-known.waits, ordinals, count, timer.ordinal if timer else None)
        return self._future(-known.waits, self._send(request), split)

    def patched(self, event: events.Patched) -> bool:
        patches = self._patches = self._patches or dict.fromkeys(self._history.notes.patches, True)
        if event.name not in patches:
            patches[event.name] = not (self._record and self._record.has_passed(self.ordinal))
            if patches[event.name]:
                self._last = self._send(Append(event))
        return patches[event.name]

    def merge_calls(self, *, returning: bool = False) -> None:
        """Only the function's own thread may change its state. Results that another thread took merge later."""
        if self._calls and (returning or threading.get_ident() == self._thread):
            try:
                self._calls.merge(self.state, self.ordinal, returning=returning)
            except Exception as error:
                self._fault = self._fault or error

    def wait_began(self, future: EffectFuture[Any], waiter: Waiter, timeout: float | None = None) -> None:
        if self._closed:
            return
        self._note_race(future, waiter)
        if isinstance(waiter, asyncio.Future) and waiter is not self._task:
            self._note_gather(future, waiter)
            if self._futures and gather_of(self._task) is None:
                self._futures.has_tasks = True
        if self._effects and self._is_on_the_loop():
            self._effects.order.wait_began(future.ordinal, waiter)
        else:
            effects = self.ordinal if waiter == self._thread else None
            self._post(requests.WaitBegan(future.ordinal, _id_of(waiter), timeout, effects))

    def wait_abandoned(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if self._closed:
            return
        if self._effects and self._is_on_the_loop():
            self._effects.wait_abandoned(
                future.ordinal, waiter, missed=bool(future.position and future.seen_at is None)
            )
        else:
            self._post(requests.AbandonWait(future.ordinal, _id_of(waiter)))

    def time_out(self, future: EffectFuture[Any]) -> bool:
        """The loop decides, so that the result cannot come between the timeout and its being logged."""
        return bool(self._post(requests.AbandonWait(future.ordinal, threading.get_ident())).get())

    def is_own_thread(self) -> bool:
        return self._task is None and threading.get_ident() == self._thread

    def seen(self, future: EffectFuture[Any], taker: "Waiter | None") -> None:
        if future.seen_at is None:
            future.seen_at = self.ordinal
        self._note_race(future, taker)
        if isinstance(future.error, TellaskError) and not future.failure and isinstance(taker, asyncio.Task):
            taker.add_done_callback(_read_error)
        if taker is not None and future.outcome is not None and self._calls:
            self._note_gather(future, taker)
            self._calls.took(future, by_owner=taker in (self._task, self._thread))
            self.merge_calls()

    def cancel(self, future: EffectFuture[Any]) -> None:
        if self._closed or self._futures is None:
            return
        if threading.get_ident() != self._thread:
            raise ContextError("only the thread that runs the agent or tool may cancel one of its effects")
        logged_at = self._record.cancelled.get(future.ordinal) if self._record else None
        self._check_order(logged_at)
        if self._fault is not None:
            raise self._fault
        is_logged = self._record is not None and future.ordinal in self._record.cancelled
        event = events.EffectCancelled(run=self.actor.run.id, branch=self.actor.path, ordinal=future.ordinal)
        self._futures.given_up.append((future.ordinal, self.ordinal))
        self._futures.answered += 1
        future.was_cancelled, future.seen_at, future.position = True, self.ordinal, self._futures.answered
        future.fail(requests.cancelled())
        committed = self._send(requests.CancelEffect(event, is_logged))
        self._last = self._last if is_logged else committed

    @property
    def _is_tool(self) -> bool:
        return not isinstance(self.actor, AgentActor)

    def _is_on_the_loop(self) -> bool:
        return self._task is not None and threading.get_ident() == self._thread

    def _note_gather(self, future: EffectFuture[Any], waiter: Waiter) -> None:
        if self._calls and threading.get_ident() == self._thread:
            self._calls.awaited(future, waiter, self._task)

    def _note_race(self, future: EffectFuture[Any], waiter: "Waiter | None") -> None:
        """Only the function's own await, and its own gather of futures, hide when a result came."""
        if (raced := self.actor.kernel.raced) is None or (waiter and waiter in (self._task, self._thread)):
            return
        if not (only_awaits(waiter) and gather_of(self._task) and future.error is None):
            raced.add((self.actor.path, future.ordinal))

    def _post(self, request: Frozen) -> Future[Any]:
        tell(self.actor.actor_ref, FromFunction(self.attempt, request), reply := _ThreadReply())
        return reply

    def _send(self, request: Frozen) -> Future[Any]:
        """An async function is its actor's own coroutine, so only a thread has to go through the mailbox."""
        if self._task is None:
            return self._post(request)
        self.handle(request, reply := Future[Any]())
        return reply

    def _replayed(self, ordinal: int, recorded: Event | None, end: type[Event] | UnionType) -> requests.Recorded | None:
        """The request for an effect's result, if the log has its end or says that the function cancelled it."""
        if self._record and (seq := self._record.cancelled.get(ordinal)):
            return requests.Recorded(ordinal, seq, None)
        return requests.Recorded(ordinal, recorded.seq, recorded) if recorded and isinstance(recorded, end) else None

    def _start(self, ordinal: int, request: Frozen, result: Callable[[Any], T]) -> EffectFuture[T]:
        future = self._future(ordinal, self._send(request), result)
        future.can_cancel = True
        return future

    def _future(self, ordinal: int, answer: Future[Any], result: Callable[[Any], T]) -> EffectFuture[T]:
        """The future for user code. Its result is made from `answer` in the same way, live and on replay."""
        future: EffectFuture[T] = EffectFuture(self, ordinal)
        known = self._futures = self._futures or _Futures()

        def complete() -> None:
            if future.was_cancelled:
                return
            known.answered += 1
            future.position = known.answered
            if answer.error:
                future.fail(answer.error)
                return
            end = answer.get()
            future.failure = None if isinstance(end, events.EntityAnswered) else getattr(end, "error", None)
            future.outcome = end if isinstance(end, Outcome) else None
            try:
                value = result(end)
            except Exception as error:
                known.failed.append(future)
                if future.outcome and future.failure and future.failure.type == ReplayError.__name__:
                    future.seen_at, self._fault = self.ordinal, self._fault or error  # No handler may hide that.
                future.fail(error)
            else:
                future.resolve(value)

        answer.on_done(complete)
        return future

    def _match(self, event: Event) -> Event | None:
        """Use up the next ordinal, and give the event that the log holds for it."""
        self.ordinal += 1
        if self._record is None:
            return None
        try:
            return self._record.match(self.ordinal - 1, event)
        except (ReplayError, Restart) as error:
            self._fault = error
            raise

    def _check_order(self, until: int | None = None) -> None:
        """If replay has not woken the function as it was woken live, the rest of the record may not be its own."""
        if (effects := self._effects) is None:
            return
        if self._task:
            effects.order.before_acting(self.ordinal, until)
        if (why := effects.order.wakes.diverged) and self._record and self._fault is None:
            try:
                self._record.diverge(self.ordinal, why)
                self._send(requests.TookOver(self.ordinal))
            except (ReplayError, Restart) as error:
                self._fault = error

    def _discard(self, ordinals: tuple[int, ...], unannounced: tuple[str, ...]) -> None:
        run, path = self.actor.run.id, self.actor.path
        self._last = self._send(
            Append(events.Discarded(run=run, branch=path, ordinals=ordinals, unannounced=unannounced))
        )
        if self._record and len(self._record.effects) < len(self._history.effects):
            self._send(requests.TookOver(len(self._record.effects)))
        if self._key_read_at in ordinals:  # The code has read the discarded effect's key, and may be passing it on.
            raise Restart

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
        if self._effects:
            self._effects.order.owner = self._task
        return await result

    async def _wait_for_effects(self) -> None:
        if self._futures is not None:
            self.merge_calls(returning=True)
            self._check_order()
        if self._fault:
            raise self._fault
        if self._record is not None:
            self._key_read_at = -1
            self._record.depart(self.ordinal, "the code now does nothing more")
        if (last := self._last) is not None and (last.error is not None or not last.done):
            await last
        if self._effects is not None:
            await self._wait_for_steps()
            if self._futures and self._futures.sent:
                await self._require_sent(self._effects, self._futures)

    async def _require_sent(self, effects: Effects, known: _Futures) -> None:
        """A message that was refused fails the function, unless its code has seen that."""
        for sent in list(effects.sends.values()):
            await sent
        await ask(self.actor.actor_ref, FromFunction(self.attempt, None))  # Their results have their places after this.
        for future in known.failed:
            if future.error and future.seen_at is None and not future.can_cancel:
                raise future.error
        for undelivered in effects.order.results.failed().values():
            if isinstance(undelivered, events.EntityTold):
                ack_of(undelivered)

    async def _wait_for_steps(self) -> None:
        """Steps that nobody awaited run to their end, or the schedule would decide whether they do."""
        for step in list(self._effects.steps.values()) if self._effects else ():
            step.on_done((done := Future[None]()).resolve)
            await done

    def _explain(self, error: Exception) -> Failed:
        if self._record is None or self._record.departed is None:
            return (self._futures or Setbacks()).explain(error, self.actor.path, self.ordinal, self._effects)
        failed = Failed(Failure.of(error, self.actor.path))  # Nothing is voided, since the old code may be put back.
        failed.effects, failed.departed = self.ordinal, self._record.departed
        return failed


def _itself(ack: Ack) -> Ack:
    return ack


def _read_error(task: "asyncio.Task[Any]") -> None:
    """asyncio logs the error of a task that nobody awaits, but a cancel or a run that has stopped is not its fault."""
    if not task.cancelled():
        task.exception()


def _id_of(waiter: Waiter) -> int:
    return waiter if isinstance(waiter, int) else id(waiter)


def _writes_another_value(event: Event, recorded: Event) -> bool:
    """Later agents see the value that the code writes now, so a different one must be logged again."""
    return isinstance(event, StateSet) and getattr(recorded, "value_json", None) != event.value_json
