"""One execution of a user's function: it numbers the function's effects, and replays those that the log holds.

The effect methods run on the function's own task or thread, so they need no lock. They reach the actor only through
`send`. `execute` and `close` run on the loop.
"""

import asyncio
import contextvars
import inspect
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import partial
from types import UnionType
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from ...errors import Cancelled, ContextError, ReplayError
from ...kernel.actor import ask
from ...kernel.future import Future, answered
from ...kernel.pool import Slot
from ...log import events
from ...log.events import AgentCalled, Event, StateSet, StepFinished
from ...log.failure import Failed, Failure
from ...log.folds.branch import FRESH, BranchHistory
from ...log.folds.waits import WaitEnd
from ...log.result import Ack
from ...log.state import Workspace, Write
from ...message import Frozen
from ...session.messages import Append, AwaitInput, SendToEntity
from ..agent import AgentActor, Restart
from ..branch import BranchActor, FromFunction, is_teardown
from . import effects as requests
from .blame import EffectFailures
from .calls import Calls
from .channel import Channel
from .futures import EffectFuture
from .outputs import ack_of, output_of
from .record import Record
from .steps import StepCode, digest_of, result_of
from .tracker import Tracker, Waited

T = TypeVar("T")

MAX_OUTSTANDING = 1000

Finish: TypeAlias = Callable[[Any, Any, int, tuple[tuple[int, int], ...]], Awaitable[T]]
"""Gets the actor, the function's return value, its number of effects, and `AgentFinished.merged`."""


class Execution(Channel):
    __slots__ = ("_backlog", "_key_read_at", "_last", "_patches", "_record", "tracker")

    def __init__(self, actor: BranchActor, state: Workspace, history: BranchHistory) -> None:
        super().__init__(actor, state, history)
        self.tracker: Tracker | None = None
        self._record = (
            None if history is FRESH else Record(history, actor.path, None if self.is_tool else self._discard)
        )
        self._last: Future[Ack] | None = None
        self._backlog: deque[Future[Ack]] | None = None
        """Earlier appends that were still uncommitted when the next one was made."""
        self._patches: dict[str, bool] | None = None
        self._key_read_at = -1

    async def execute(
        self, function: Callable[..., Any], arguments: tuple[object, ...], slot: Slot | None, finish: Finish[T]
    ) -> T:
        """Run the function, on a thread if there is a `slot`, and wait until all of its effects are committed.

        `finish` is called from here and not by the caller, which saves each live agent a coroutine frame.
        """
        self.actor.execution = self
        try:
            if slot is None:
                self.thread, self.task = self.actor.kernel.thread, self.actor.task
                result, arguments = function(*arguments), ()  # So that a waiting agent does not hold its input.
                result = await result
            else:
                result = await self._in_the_pool(slot, partial(function, *arguments))
            await self._wait_for_effects()
            merged = tuple(self.tracker.calls.merged) if self.tracker and self.tracker.calls else ()
        except Exception as error:
            if is_teardown(error):
                raise
            if not self.closed:
                self._note_divergence()  # Its error may come from having seen something else than it did live.
            if isinstance(self.fault, Restart):
                await self._wait_for_steps()
                raise Restart from None
            raise self._explain(self.fault or error) from None
        finally:
            self.close()
        actor, effects = self.actor, self.ordinal
        del self, arguments
        return await finish(actor, result, effects, merged)

    def close(self) -> None:
        was_closed, self.closed, self.actor.execution = self.closed, True, None
        tracker, self.tracker = self.tracker, None
        if tracker:
            tracker.close()
        if self._record:
            self._record.close()
        if self.effects and not was_closed:
            self.effects.close()

    def next_ordinal(self, *, starting: bool = True) -> int:
        """The ordinal that the next effect gets. Raises if the caller, whether `starting` one or not, may not."""
        if self.closed:
            raise Cancelled(f"{self.actor.path} has ended or was cancelled, so its context takes no more calls")
        task = self.task
        if threading.get_ident() != self.thread or (
            task is not None and asyncio.current_task(self.actor.kernel.loop) is not task
        ):
            raise ContextError(
                "only the task or thread that runs the agent or tool may start an effect, so that the order is the "
                "same on replay. Call ctx there and gather the futures, as in gather(ctx.step(a), ctx.step(b)); put "
                "a chain of work inside one step, or make it an agent of its own"
            )
        if self.tracker is not None:
            self.tracker.merge_calls()
            if starting:
                self._check_order()
        if self.fault is not None:
            raise self.fault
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
        return f"{ordinal}{self.history.notes.key_scope}" + (f"\0{discards}" if discards else "")

    def append(self, event: Event) -> Future[Ack]:
        ordinal, recorded = self.ordinal, None
        if self._record is None:
            self.ordinal += 1
        else:
            recorded = self._match(event)
        if recorded is None or _writes_another_value(event, recorded):
            future = ask(self.actor.run.session, Append(event)) if self.task else self.send(Append(event))
            last, self._last = self._last, future
            if last is not None and not last.done:
                self._backlog = self._backlog or deque()
                self._backlog.append(last)
        else:
            future = answered(Ack(recorded.seq))
        if (effects := self.effects) is None or not (self.task and effects.order.results.outstanding):
            return future
        # Other results may come while the function waits for this `Ack`, so it takes its turn among them.
        effects.track(ordinal, answer := Future[Ack](), future if recorded is None else recorded.seq, future)
        effects.order.started(self.ordinal)
        return self._track().future(ordinal, answer, _itself)

    def write(self, event: StateSet) -> Future[Ack]:
        write = Write(event.key, event.value_json, event.branch)
        self.state.apply((write,))
        if self.tracker and self.tracker.calls:
            self.tracker.calls.wrote(write, event.ordinal)
        return self.append(event)

    def step(self, event: events.StepStarted, code: StepCode) -> EffectFuture[Any]:
        if self.tracker and (self.tracker.has_tasks or self._is_unsure):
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

    def tell_entity(self, event: events.EntityTold | events.Unscheduled) -> Future[Ack]:
        request = self._replayed(event.ordinal, self._match(event), events.ToEntity) or SendToEntity(event)
        return self._track().future(event.ordinal, self.send(request), ack_of)

    def count_message(self, entity: str, key: str) -> int:
        """How many messages the function has sent to this entity, with the one that it is about to."""
        sent = self._track().sent = self._track().sent or Counter()
        sent[entity, key] += 1
        return sent[entity, key]

    def call(self, event: AgentCalled, caller: AgentActor[Any]) -> EffectFuture[Any]:
        ordinal, recorded, end = event.ordinal, self._match(event), None
        # A child that has started keeps its logged input, unless it failed and the changed code gives it another.
        if isinstance(recorded, AgentCalled) and (
            recorded.input_json == event.input_json or ordinal not in self.history.failed_calls
        ):
            event, end = recorded, self._record.call_ends.get(ordinal) if self._record else None
        tracker = self._track()
        calls = tracker.calls = tracker.calls or Calls(caller.me.exchanges)
        request: Frozen
        if cancelled := self._replayed(ordinal, None, Event):
            request = replace(cancelled, child=event.child)
        elif end and end.outcome:
            request = requests.Recorded(ordinal, end.seq, end.outcome)
        else:
            retry = caller.run.config.topology.agents[event.agent].retry
            ended_at = end.seq if end and not (retry and 0 < end.failures < retry.attempts) else None
            differences = {"exchanges": calls.exchanges, "round": None, "concurrent": True}
            child = caller.child(event.agent, event.child, ordinal, event.input_json, **differences)
            request = requests.StartCall(
                None if event is recorded else event, child, contextvars.copy_context(), ended_at
            )
        return calls.add(self._start(ordinal, request, output_of))

    def wait(self, futures: list[EffectFuture[T]], count: int, timer: events.TimerStarted | None) -> Future[Waited[T]]:
        fired: Future[Any] = Future()
        if timer:
            fired = self.send(self._replayed(timer.ordinal, self._match(timer), WaitEnd) or AwaitInput(timer))
        return self._track().wait(futures, count, timer.ordinal if timer else None, fired)

    def patched(self, event: events.Patched) -> bool:
        patches = self._patches = self._patches or dict.fromkeys(self.history.notes.patches, True)
        if event.name not in patches:
            patches[event.name] = not (self._record and self._record.has_passed(self.ordinal))
            if patches[event.name]:
                self._last = self.send(Append(event))
        return patches[event.name]

    def before_cancel(self, ordinal: int) -> None:
        self._check_order(self._record.cancelled.get(ordinal) if self._record else None)
        if self.fault is not None:
            raise self.fault

    def cancel(self, ordinal: int) -> None:
        is_logged = self._record is not None and ordinal in self._record.cancelled
        event = events.EffectCancelled(run=self.actor.run.id, branch=self.actor.path, ordinal=ordinal)
        committed = self.send(requests.CancelEffect(event, is_logged))
        self._last = self._last if is_logged else committed

    @property
    def _is_unsure(self) -> bool:
        return self.effects is not None and self.effects.order.is_unsure

    def _track(self) -> Tracker:
        tracker = self.tracker = self.tracker or Tracker(self)
        return tracker

    def _replayed(self, ordinal: int, recorded: Event | None, end: type[Event] | UnionType) -> requests.Recorded | None:
        """The request for an effect's result, if the log has its end or says that the function cancelled it."""
        if self._record and (seq := self._record.cancelled.get(ordinal)):
            return requests.Recorded(ordinal, seq, None)
        return requests.Recorded(ordinal, recorded.seq, recorded) if recorded and isinstance(recorded, end) else None

    def _start(self, ordinal: int, request: Frozen, result: Callable[[Any], T]) -> EffectFuture[T]:
        future = self._track().future(ordinal, self.send(request), result)
        future.can_cancel = True
        return future

    def _match(self, event: Event) -> Event | None:
        """Use up the next ordinal, and give the event that the log holds for it."""
        self.ordinal += 1
        if self._record is None:
            return None
        try:
            return self._record.match(self.ordinal - 1, event, is_unsure=self._is_unsure)
        except (ReplayError, Restart) as error:
            self.fault = error
            raise

    def _check_order(self, until: int | None = None) -> None:
        """If replay has not woken the function as it was woken live, the rest of the record may not be its own."""
        if self.effects and self.task:
            self.effects.order.before_acting(self.ordinal, until)
        self._note_divergence()

    def _note_divergence(self) -> None:
        if self.effects is None or self._record is None or self.fault is not None:
            return
        try:
            if unknown := self.effects.order.unknown:
                self._record.refuse_to_guess(self.ordinal, unknown)
            elif why := self.effects.order.wakes.diverged:
                self._record.diverge(self.ordinal, why)
                self.send(requests.TookOver(self.ordinal))
        except (ReplayError, Restart) as error:
            self.fault = error

    def _discard(self, ordinals: tuple[int, ...]) -> None:
        run, path = self.actor.run.id, self.actor.path
        self._last = self.send(Append(events.Discarded(run=run, branch=path, ordinals=ordinals)))
        if self._record and len(self._record.effects) < len(self.history.effects):
            self.send(requests.TookOver(len(self._record.effects)))
        if self._key_read_at in ordinals:  # The code has read the discarded effect's key, and may be passing it on.
            raise Restart

    async def _in_the_pool(self, slot: Slot, call: Callable[[], Any]) -> Any:
        def on_thread() -> Any:
            self.thread = threading.get_ident()
            return call()

        try:
            result = await slot.run(on_thread)
        finally:
            if self.ordinal and slot.result.done:  # The thread's result or error can overtake its last requests.
                await ask(self.actor.actor_ref, FromFunction(self.attempt, None))
        if not inspect.isawaitable(result):
            return result
        self.thread, self.task = self.actor.kernel.thread, self.actor.task
        if self.effects:
            self.effects.order.owner = self.task
        return await result

    async def _wait_for_effects(self) -> None:
        if self.tracker is not None:
            self.tracker.merge_calls(returning=True)
            self._check_order()
        if self.fault:
            raise self.fault
        if self._record is not None:
            self._key_read_at = -1
            self._record.depart(self.ordinal, "the code now does nothing more", has_returned=True)
        if (last := self._last) is not None and (last.error is not None or not last.done):
            await last
        if self.effects is not None:
            if self.effects.receives or self.actor.unread:
                self.actor.unread = tuple(sorted(self.effects.receives))
            await self._wait_for_steps()
            if self.tracker and self.tracker.sent:
                await self._require_sent(self.effects, self.tracker.failures)

    async def _require_sent(self, effects: requests.Effects, failures: EffectFailures) -> None:
        """A message that was refused fails the function, unless its code has seen that."""
        if effects.sends:
            await next(reversed(effects.sends.values()))
            await ask(self.actor.actor_ref, FromFunction(self.attempt, None))  # By then each has its result.
        for future in failures.failed:
            if future.error and future.seen_at is None and not future.can_cancel:
                raise future.error
        for undelivered in effects.order.results.failed().values():
            if isinstance(undelivered, events.EntityTold):
                ack_of(undelivered)

    async def _wait_for_steps(self) -> None:
        """Steps that nobody awaited run to their end, or the schedule would decide whether they do."""
        for step in list(self.effects.steps.values()) if self.effects else ():
            step.on_done((done := Future[None]()).resolve)
            await done

    def _explain(self, error: Exception) -> Failed:
        if self._record is None or (self._record.departed is None and not self._record.is_ambiguous):
            failures = self.tracker.failures if self.tracker else EffectFailures()
            return failures.explain(error, self.actor.path, self.ordinal, self.effects)
        failed = Failed(Failure.of(error, self.actor.path))  # Nothing is voided, since the old code may be put back.
        failed.effects, failed.departed, failed.ambiguous = (
            self.ordinal,
            self._record.departed,
            self._record.is_ambiguous,
        )
        return failed


def _itself(ack: Ack) -> Ack:
    return ack


def _writes_another_value(event: Event, recorded: Event) -> bool:
    """Later agents see the value that the code writes now, so a different one must be logged again."""
    return isinstance(event, StateSet) and getattr(recorded, "value_json", None) != event.value_json
