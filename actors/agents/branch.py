"""The base of every actor that is a branch of a run: an agent's activation, or a tool call.

The branch's work is one private coroutine, so its mailbox stays free for `Stop` and for its children's messages.
The actor terminates once that coroutine, its background tasks and its children have ended.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from itertools import chain
from typing import Any, Protocol, TypeAlias, TypeVar

from ..errors import Cancelled
from ..kernel.actor import LoopActor, Ref, Stop, Terminated, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.exits import is_from_outside
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..log.folds.branch import BranchHistory, CallHistory, Outcome
from ..message import Frozen
from ..ports.tracing import NO_SPAN
from ..secrets.secrets import Secrets
from .activation import HOLDS_THREAD, AcquireSlot, Activation, Deadline, Idle, IdleWaits, RunContext

T = TypeVar("T")

UNWIND_SECONDS = 5.0
"""How long a stopped coroutine may take to clean up, before it is abandoned."""


class FromFunction(Frozen, frozen=True):
    """A request from a user's function to its own actor. It is refused if that attempt has ended by then."""

    attempt: int
    request: Frozen | None
    """None only waits until the earlier requests have been handled."""


class ChildLost(Exception):
    """A child ended with no outcome though nobody stopped it: the run, or the host's loop, is shutting down."""


class _UnwindTimeout(Frozen, frozen=True):
    pass


_Report: TypeAlias = tuple[Terminated | Idle | AcquireSlot, int, Future[None] | None]


class _ChildReports:
    """Buffers a group of children's messages for `supervise`, each with its child's position and its reply."""

    def __init__(self) -> None:
        self.arrived: Future[None] = Future()
        self._items: list[_Report] = []

    def add(self, message: Terminated | Idle | AcquireSlot, position: int, reply: Future[None] | None) -> None:
        self._items.append((message, position, reply))
        self.arrived.resolve()

    def wake(self) -> None:
        self.arrived.resolve()

    def take(self) -> list[_Report]:
        items, self._items, self.arrived = self._items, [], Future()
        return items


_CHILDLESS: dict[Ref, tuple[_ChildReports, int]] = {}
"""Shared by the branches that have never had a child, and never written to."""


class SlotHolder(Protocol):
    """Gives up its slot when all of a group of children are idle, and gets it back before one of them goes on."""

    def report_idle(self, waits: IdleWaits) -> None: ...

    async def acquire_slot(self) -> None: ...


class Background(Protocol):
    """Work of the supervisor's own, which feeds it children or takes their outcomes."""

    def advance(self, working: int, wake: Callable[[], None]) -> bool:
        """Begin what can begin, with this many children at work. True if something is under way that will `wake`."""


class RunningFunction(Protocol):
    attempt: int

    def handle(self, request: Frozen, reply: Future[Any]) -> None: ...

    def close(self) -> None: ...


def ended() -> Cancelled:
    return Cancelled("the agent has ended or was cancelled")


class BranchActor(LoopActor):
    parent: Ref
    holds_thread = False
    idle = False
    unread: tuple[int, ...] = ()
    """The ordinals of the receives whose results its function had not been given when it returned."""
    span = request_span = NO_SPAN
    """Kept here so that they end even if the coroutine that opened them is abandoned."""
    clock: asyncio.Timeout | None = None
    _slot: Future[None] | None = None
    _childless: Future[None] | None = None
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, kernel: Kernel, parent: Ref, run: RunContext, path: str) -> None:
        super().__init__(kernel, parent)
        self.run = run
        self.path = path
        # Attributes that every agent gets are set here, so that CPython shares their keys between instances.
        self.stopping = False
        self.task: asyncio.Task[Outcome] | None = None
        self.execution: RunningFunction | None = None
        self._tasks: TaskSet | None = None
        self._children = _CHILDLESS

    async def work(self) -> Outcome:
        """Do the branch's work, and log its end."""
        raise NotImplementedError

    def on_start(self) -> None:
        self.task = self.start_task(self.work())
        self.task.add_done_callback(self, context=self.kernel.context)

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case _ if type(message) is Terminated:
                reports, position = self._children.pop(message.child)
                reports.add(message, position, None)
                if self._childless and not self._children:
                    self._childless.resolve()
                self._terminate_if_done()
            case Idle(child) | AcquireSlot(child):
                reports, position = self._children[child]
                reports.add(message, position, self.defer() if isinstance(message, AcquireSlot) else None)
            case FromFunction(attempt, request) if request is not None:
                if self.execution is None or self.execution.attempt != attempt:
                    self.defer().fail(ended())  # So a thread that was abandoned can never write to the log.
                else:
                    self.execution.handle(request, self.defer())
            case Stop() if not self.stopping:
                self.stopping = True
                self.abort()
                if self.task:
                    self.task.cancel()
                self._deadline = self._deadline or self.tell_later(UNWIND_SECONDS, _UnwindTimeout())
            case _UnwindTimeout() if self._children:
                self._deadline = self.tell_later(UNWIND_SECONDS, _UnwindTimeout())
            case _UnwindTimeout():
                self.terminate()
        return None

    def clean_up(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self.task is not None or self._children:  # The actor has failed, or abandons its coroutine.
            self.abort()
            self.stopping = True
        self._tasks = None
        if self.run.trace is not None:
            self.request_span.end()
            self.span.end()

    @property
    def secrets(self) -> Secrets:
        """The journal masks what it logs. A branch masks what it also goes on to use, so that replay sees the same."""
        return self.run.config.secrets

    @property
    def is_ending(self) -> bool:
        """Whether its coroutine is being cancelled by the runtime, and not by the user's code."""
        return self.stopping or (self.clock is not None and self.clock.expired())

    def abort(self) -> None:
        """Stop this branch's function and its children, without waiting for them."""
        if self.execution is not None:
            self.execution.close()
        for child in self._children:
            tell(child, Stop())

    def _terminate_if_done(self) -> None:
        if self.task is None and not self._children and not self._tasks:
            self.terminate()

    def start_background(
        self, work: Coroutine[Any, Any, T], reply: Future[T], context: contextvars.Context | None
    ) -> asyncio.Task[T]:
        if self._tasks is None:
            self._tasks = TaskSet(ended, self._terminate_if_done)
        return self._tasks.start(self, work, reply, context)

    def cancel_background(self) -> None:
        if self._tasks:
            self._tasks.cancel()

    def ask_session(self, message: Frozen) -> Future[Any]:
        """A branch that has been stopped logs nothing more, even if its code swallows the cancellation."""
        if self.stopping:
            raise asyncio.CancelledError
        return ask(self.run.session, message)

    async def supervise(
        self,
        children: Iterator[Ref | None],
        limit: int,
        on_end: Callable[[int, Outcome], object],
        holder: SlotHolder | None = None,
        background: Background | None = None,
    ) -> None:
        """Run children with at most `limit` at work. An idle child does not count.

        The iterator starts each child as it is drawn, and yields None if none can start yet. `on_end` gets a child's
        position and outcome. It may raise, or return True to stop supervising; the caller then calls `stop_children`.
        """
        holder, reports = holder or self, _ChildReports()
        if self._children is _CHILDLESS:
            self._children = {}
        idle: dict[int, IdleWaits] = {}
        want_slots: dict[int, Future[None]] = {}
        started = live = 0
        while True:
            while want_slots and live - len(idle) < limit:
                position = next(iter(want_slots))
                del idle[position]
                want_slots.pop(position).resolve()
            while live - len(idle) < limit and (child := next(children, None)):
                self._children[child] = (reports, started)
                started += 1
                live += 1
            is_busy = background is not None and background.advance(live - len(idle), reports.wake)
            if not live and not is_busy:
                return
            if live == len(idle) and not is_busy:
                holder.report_idle(tuple(chain.from_iterable(idle.values())))
            await reports.arrived
            await holder.acquire_slot()
            for message, position, reply in reports.take():
                if position in want_slots:  # The child did not wait for its slot, so this message replaces its request.
                    want_slots.pop(position).resolve()
                if isinstance(message, Idle):
                    idle[position] = message.waits
                elif reply is not None:
                    want_slots[position] = reply
                elif isinstance(message, Terminated) and isinstance(message.outcome, Outcome):
                    live -= 1
                    idle.pop(position, None)
                    if on_end(position, message.outcome):
                        return
                else:
                    raise ChildLost

    async def run_child(self, me: Activation, holder: SlotHolder | None = None) -> Outcome:
        outcomes: dict[int, Outcome] = {}
        await self.supervise(iter([self.spawn(me)]), 1, outcomes.__setitem__, holder)
        return outcomes[0]

    def spawn(self, child: Activation, run: RunContext | None = None) -> Ref:
        return self.run.spawn(self.kernel, self.actor_ref, run or self.run, child)

    async def stop_children(self) -> None:
        """Stop what is left of an attempt, and wait until it has ended."""
        self.abort()
        if self._children:
            self._childless = Future()
            await self._childless
        if self._tasks:
            await self._tasks.join(UNWIND_SECONDS)

    def report_idle(self, waits: IdleWaits) -> None:
        self.idle = True
        if self.clock and (when := self.clock.when()) is not None:
            waits += (Deadline(self.path, self.kernel.now() + when - self.kernel.loop.time()),)
        tell(self.parent, Idle(self.actor_ref, waits + (HOLDS_THREAD,) * self.holds_thread))

    async def acquire_slot(self) -> None:
        """If this branch has reported that it is idle, wait until its parent gives it a slot again."""
        if self.idle:
            self.idle = False
            self._slot = ask(self.parent, AcquireSlot(self.actor_ref))
        if self._slot:
            await self._slot

    def __call__(self, task: "asyncio.Task[Outcome]") -> None:
        """Its task has ended. The actor is the callback itself, which saves each live agent a bound method."""
        self.task = None
        # `work` raises only if the session refuses to log the end, which it does when the run is being stopped.
        if not task.cancelled() and task.exception() is None:
            self.outcome = task.result()
        self.abort()
        if self._tasks and not self._deadline:
            self._deadline = self.tell_later(UNWIND_SECONDS, _UnwindTimeout())
        self._terminate_if_done()


def outcome_of(history: BranchHistory | CallHistory | None) -> Outcome:
    """A branch that has ended takes its outcome from the log, so that live and replayed cannot differ."""
    assert history is not None
    assert history.outcome is not None
    return history.outcome


def is_teardown(error: BaseException) -> bool:
    """Whether an exception means that the task or the run is being ended from outside, which is no agent's fault."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(error, ChildLost) or is_from_outside(error)
