"""The base of every actor that is a branch of a run: an agent's activation, or a tool call.

Its work is one private coroutine, so its mailbox stays free to hear `Stop` and its children's news. It ends once
that coroutine, its side tasks and its children have.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from msgspec import field

from ..errors import Cancelled
from ..kernel.actor import LoopActor, Ref, Stop, Terminated, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..message import Frozen
from ..session.messages import BranchHistory, CallHistory
from .activation import AcquireSlot, Activation, Idle, Outcome, RunContext

T = TypeVar("T")

UNWIND_SECONDS = 5.0
"""How long a stopped coroutine may take to clean up, before it is abandoned."""

TIMED = ""
"""Among a branch's waits, this says that a timeout is pending, so that the run does not count as waiting."""


class Invoke(Frozen, frozen=True):
    """From a branch's user code, which may be on any thread, to that branch's own actor: do this on the loop."""

    action: Callable[[], None]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """The sender's, so that an agent which a thread calls inherits its variables, and with them its current span."""


class _ChildVanished(Exception):
    """A child ended with no outcome, though nobody stopped it: the run, or the host's loop, is coming down."""


class _GiveUp(Frozen, frozen=True):
    pass


_Item: TypeAlias = tuple[Terminated | Idle | AcquireSlot, int, Future[None] | None]


class _News:
    """What a group of children has said since their supervisor last looked: each message, position and reply."""

    def __init__(self) -> None:
        self.arrived: Future[None] = Future()
        self._items: list[_Item] = []

    def add(self, message: Terminated | Idle | AcquireSlot, position: int, reply: Future[None] | None) -> None:
        self._items.append((message, position, reply))
        self.arrived.resolve()

    def take(self) -> list[_Item]:
        items, self._items, self.arrived = self._items, [], Future()
        return items


_CHILDLESS: dict[Ref, tuple[_News, int]] = {}
"""Shared by the branches that have never had a child, and never written to."""


class Idler(Protocol):
    """Hears that a group of children has nothing to do, and says when they may go on."""

    def report_idle(self, waits: tuple[str, ...]) -> None: ...

    async def acquire_slot(self) -> None: ...


class Closable(Protocol):
    def close(self) -> None: ...


class BranchActor(LoopActor):
    parent: Ref
    timed = False
    idle = False
    _slot: Future[None] | None = None
    _childless: Future[None] | None = None
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, kernel: Kernel, parent: Ref, run: RunContext, path: str) -> None:
        super().__init__(kernel, parent)
        self.run = run
        self.path = path
        # Whatever every agent comes to have is set here. Set later, it would cost each a dictionary of its own.
        self.stopping = False
        self.task: asyncio.Task[Outcome] | None = None
        self.execution: Closable | None = None
        self._tasks: TaskSet | None = None
        self._children = _CHILDLESS

    async def live(self) -> Outcome:
        """Do the branch's work, and log its end."""
        raise NotImplementedError

    def on_start(self) -> None:
        self.task = self.start_task(self.live())
        self.task.add_done_callback(self._task_ended, context=self.kernel.context)

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Terminated(child):
                news, position = self._children.pop(child)
                news.add(message, position, None)
                if self._childless and not self._children:
                    self._childless.resolve()
                self.end_if_done()
            case Idle(child) | AcquireSlot(child):
                news, position = self._children[child]
                news.add(message, position, self.defer() if isinstance(message, AcquireSlot) else None)
            case Invoke(action, context):
                context.run(action)
            case Stop() if not self.stopping:
                self.stopping = True
                self.abort()
                if self.task:
                    self.task.cancel()
                self._deadline = self._deadline or self.tell_later(UNWIND_SECONDS, _GiveUp())
            case _GiveUp() if self._children:
                self._deadline = self.tell_later(UNWIND_SECONDS, _GiveUp())
            case _GiveUp():
                self.terminate()
        return None

    def clean_up(self) -> None:
        self._tasks = None
        if self._deadline:
            self._deadline.cancel()

    def abort(self) -> None:
        """Tell all that this branch has started to stop."""
        if self.execution is not None:
            self.execution.close()
        for child in self._children:
            tell(child, Stop())

    def end_if_done(self) -> None:
        if self.task is None and not self._children and not self._tasks:
            self.terminate()

    def start_errand(self, work: Coroutine[Any, Any, T], reply: Future[T], context: contextvars.Context | None) -> None:
        if self._tasks is None:
            self._tasks = TaskSet(partial(Cancelled, "the agent has ended or was cancelled"), self.end_if_done)
        self._tasks.start(self, work, reply, context)

    def cancel_errands(self) -> None:
        if self._tasks:
            self._tasks.cancel()

    def ask_session(self, message: Frozen) -> Future[Any]:
        """Ask the session. A branch that has been stopped records nothing more, even if its code goes on."""
        if self.stopping:
            raise asyncio.CancelledError
        return ask(self.run.session, message)

    async def supervise(
        self,
        children: Iterator[Ref | None],
        limit: int,
        on_end: Callable[[int, Outcome], object],
        idler: Idler | None = None,
    ) -> None:
        """Run children, which start as they are drawn, with at most `limit` at work. One that waits is not at work.

        None in place of a child means that no more can start for now. `on_end` gets each one's position and outcome.
        It may raise to fail the lot, or give True to leave the rest, which the caller must then dismiss.
        """
        idler, news = idler or self, _News()
        if self._children is _CHILDLESS:
            self._children = {}
        idle: dict[int, tuple[str, ...]] = {}
        roused: dict[int, Future[None]] = {}
        started = live = 0
        while True:
            while roused and live - len(idle) < limit:
                position = next(iter(roused))
                del idle[position]
                roused.pop(position).resolve()
            while live - len(idle) < limit and (child := next(children, None)):
                self._children[child] = (news, started)
                started += 1
                live += 1
            if not live:
                return
            if live == len(idle):
                idler.report_idle(tuple(wait for waits in idle.values() for wait in waits))
            await news.arrived
            await idler.acquire_slot()
            for message, position, reply in news.take():
                if position in roused:  # It went on without its slot, so what it says now replaces its request.
                    roused.pop(position).resolve()
                if isinstance(message, Idle):
                    idle[position] = message.waits
                elif reply is not None:
                    roused[position] = reply
                elif isinstance(message, Terminated) and isinstance(message.outcome, Outcome):
                    live -= 1
                    idle.pop(position, None)
                    if on_end(position, message.outcome):
                        return
                else:
                    raise _ChildVanished

    async def run_child(self, me: Activation, idler: Idler | None = None) -> Outcome:
        outcomes: dict[int, Outcome] = {}
        await self.supervise(iter([self.spawn(me)]), 1, outcomes.__setitem__, idler)
        return outcomes[0]

    def spawn(self, child: Activation) -> Ref:
        return self.run.spawn(self.kernel, self.actor_ref, self.run, child)

    async def dismiss_children(self) -> None:
        """Stop what is left of an attempt, and wait until it has ended."""
        self.abort()
        if self._children:
            self._childless = Future()
            await self._childless
        if self._tasks:
            await self._tasks.join(UNWIND_SECONDS)

    def report_idle(self, waits: tuple[str, ...]) -> None:
        self.idle = True
        tell(self.parent, Idle(self.actor_ref, (*waits, TIMED) if self.timed else waits))

    async def acquire_slot(self) -> None:
        """If this branch has said that it is idle, wait until its parent has room for it again."""
        if self.idle:
            self.idle = False
            self._slot = ask(self.parent, AcquireSlot(self.actor_ref))
        if self._slot:
            await self._slot

    def _task_ended(self, task: "asyncio.Task[Outcome]") -> None:
        self.task = None
        # `live` raises only if the session refuses to log the end, which it does when the run is being stopped.
        if not task.cancelled() and task.exception() is None:
            self.outcome = task.result()
        self.abort()
        if self._tasks and not self._deadline:
            self._deadline = self.tell_later(UNWIND_SECONDS, _GiveUp())
        self.end_if_done()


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
    return isinstance(error, _ChildVanished | KeyboardInterrupt | GeneratorExit)
