"""The kernel, which all actors of one system share: a loop, a run queue, a clock, randomness and a thread pool."""

import asyncio
import contextvars
import logging
import os
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeAlias

import pykka

from .clock import ManualClock, SteadyClock, Timer
from .exits import guard_tasks, unguard_tasks
from .future import Future, block, inherited, this_thread
from .pool import Pool
from .waking import RunQueue, Sleeper, Waker

DELIVERIES_PER_TURN = 4096
"""How many newly sent messages one turn of the loop may deliver, so that a flood cannot starve other callbacks."""
SHORT_TURN = 16
"""A turn with fewer deliveries than this also runs the tasks that it woke, and delivers what they send. On a busy
loop, that takes an agent from one acknowledgment to its next append in one turn in place of three."""
MAX_FOLLOWING = 255
"""How many more messages an actor may take with one. It holds all that it makes of them at once."""
LOOP_ENDED = "the system's event loop has ended"
_FORKED = "the system belongs to the process from which this one was forked"


class Mailbox(Protocol):
    def deliver(self, envelope: Any) -> None:
        """Have the actor handle one message."""

    def refuse(self, envelope: Any) -> None:
        """Tell the sender that the message will never be handled. Any thread may call this."""


Delivery: TypeAlias = tuple[Mailbox, Any]


class DeliveryQueue(RunQueue[Delivery], Protocol):
    def appendleft(self, item: Delivery, /) -> None:
        """Put back what was just taken."""


class Scheduler:
    """Every source of nondeterminism but the loop's clock, so that a simulation can replace them.

    `run_queue` may reorder mailboxes, but not the messages of one mailbox. `woken` may reorder tasks freely.
    """

    now: Callable[[], float] | None = None
    """The time of day, if that is not the real one."""
    raced: set[tuple[str, int]] | None = None
    """If there is a set, it gets the branch and ordinal of each result whose place in the order a function can see."""

    def __init__(self) -> None:
        self.run_queue: DeliveryQueue = deque[Delivery]()
        self.woken: RunQueue[Sleeper] = deque[Sleeper]()
        self.random = random.Random()

    def pool(self, size: int) -> Pool:
        return Pool(size)

    def start_blocking(self, actor: type[pykka.ThreadingActor], *args: Any, **kwargs: Any) -> pykka.ActorRef[Any]:
        """Start an actor whose handlers block."""
        return actor.start(*args, **kwargs)


class Kernel:
    """Delivers messages on one loop. Those that are sent before there is a loop wait in the run queue."""

    loop: asyncio.AbstractEventLoop

    def __init__(
        self,
        scheduler: Scheduler,
        threads: int,
        closed_error: Callable[..., Exception],
        clock: ManualClock | None = None,
    ) -> None:
        self.steady_clock = SteadyClock()
        self.now = clock.now if clock else scheduler.now or self.steady_clock.now
        self._clock = clock
        self.random = scheduler.random
        self.raced = scheduler.raced
        self.pool = scheduler.pool(threads)
        self.start_blocking = scheduler.start_blocking
        self._woken = scheduler.woken
        self.closed = False
        self.closed_error = closed_error
        self.run_queue = scheduler.run_queue
        self.thread = 0
        self._claim = threading.Lock()
        self.due = True
        self.ended: Future[None] = Future()
        self._awaited: dict[Future[Any], None] = {}
        # Handlers run in a context of their own, not in that of whichever sender happened to wake the loop.
        self.context = contextvars.Context()
        _kernels.add(self)

    def run_here(self) -> bool:
        """Use the running loop. False if the kernel has one already."""
        if not self._claim.acquire(blocking=False):
            return False
        self._attach()
        return True

    def run_on_thread(self) -> None:
        """Start a loop on a daemon thread, unless the kernel has one already."""
        if self._claim.acquire(blocking=False):
            threading.Thread(target=self._run_loop, name="tellask-loop", daemon=True).start()

    def wake(self) -> None:
        """Schedule a turn for a message that was just queued. This is safe from any thread, and never blocks."""
        # No message is missed: senders append and then read the flags, `_turn` and `close` do the reverse.
        if self.closed:
            self._refuse_all()
        elif not self.due:
            self.due = True
            try:
                if threading.get_ident() == self.thread:
                    self.loop.call_soon(self._turn, context=self.context)
                else:
                    self.loop.call_soon_threadsafe(self._turn, context=self.context)
            except RuntimeError:  # The host closed its loop without closing the system.
                self.close(LOOP_ENDED)

    def is_next(self, mailbox: Mailbox) -> bool:
        """Whether the next message in the run queue is for this mailbox."""
        if not self.run_queue:
            return False
        self.run_queue.appendleft(delivery := self.run_queue.popleft())
        return delivery[0] is mailbox

    def take_following(self, mailbox: Mailbox, kind: type) -> list[Any]:
        """The envelopes that are next in the run queue, as far as they are for this mailbox and of this kind."""
        run_queue, taken = self.run_queue, []
        for _ in range(min(len(run_queue), MAX_FOLLOWING)):
            to, envelope = run_queue.popleft()
            if to is not mailbox or type(envelope.message) is not kind:
                run_queue.appendleft((to, envelope))
                break
            taken.append(envelope)
        return taken

    def fail_on_close(self, reply: Future[Any]) -> None:
        """Call this before the request is sent: a `close` that misses the reply has then begun to refuse requests."""
        self._awaited[reply] = None
        reply.on_done(partial(self._awaited.pop, reply, None))

    def call_at(self, when: float, callback: Callable[[], None]) -> Timer:
        """Call back when `now` is about this. The callback may be called on any thread."""
        if self._clock:
            return self._clock.call_at(when, callback)
        return self.loop.call_later(when - self.now(), callback, context=self.context)

    def refuse(self, reply: Future[Any] | None) -> None:
        """Answer a message that its actor will never handle."""
        if reply is not None:
            reply.fail(self.closed_error() if self.closed else pykka.ActorDeadError("the actor has ended"))

    def close(self, why: str | None = None) -> None:
        """Refuse all messages from now on, fail what callers still await, and let the kernel's threads end.

        Call it on the loop, or from any thread once the loop has ended. It may be called again.
        """
        if why and not self.closed:
            self.closed_error = partial(self.closed_error, why)
        self.closed = True
        if self._waker in (wakers := this_thread.wakers):
            wakers.remove(self._waker)
            if all(waker.loop is not self.loop for waker in wakers):
                unguard_tasks(self.loop)
        self._refuse_all()
        with suppress(KeyError):
            while True:
                self._awaited.popitem()[0].fail(self.closed_error())
        self.pool.close()
        self.ended.resolve()

    def _attach(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self._waker = Waker(self.loop, self._woken)
        this_thread.wakers.append(self._waker)
        guard_tasks(self.loop)
        self.loop.call_soon(self._turn, context=self.context)

    def _run_loop(self) -> None:
        with asyncio.Runner() as runner:
            try:
                runner.run(self._serve())
            except BaseException:
                logging.getLogger("tellask").exception("%s, so the system is closed", LOOP_ENDED)
                self.close(LOOP_ENDED)

    async def _serve(self) -> None:
        self._attach()
        await self.ended

    def _turn(self) -> None:
        run_queue, woken, budget = self.run_queue, self._woken, SHORT_TURN
        try:
            while True:
                for delivered in range(len(run_queue) + DELIVERIES_PER_TURN):
                    try:
                        mailbox, envelope = run_queue.popleft()
                    except IndexError:
                        budget -= delivered
                        break
                    mailbox.deliver(envelope)
                else:
                    return
                budget -= len(woken)
                if budget < 0 or not woken or self.closed:
                    return
                self._waker.wake_all()
        finally:
            self.due = False
            if run_queue:
                self.due = True
                self.loop.call_soon(self._turn, context=self.context)

    def _refuse_all(self) -> None:
        while True:
            try:
                mailbox, envelope = self.run_queue.popleft()
            except IndexError:
                return
            mailbox.refuse(envelope)


_kernels: "weakref.WeakSet[Kernel]" = weakref.WeakSet()


def _close_after_fork() -> None:
    """A child has none of its parent's threads, so a call to an inherited system must fail rather than hang."""
    this_thread.wakers.clear()
    this_thread.wait = block
    for kernel in list(_kernels):
        if not kernel.closed:
            kernel.closed, kernel.closed_error = True, partial(kernel.closed_error, _FORKED)
        kernel.run_queue = deque[Delivery]()
        inherited.extend((future, kernel.closed_error()) for future in (*kernel._awaited, kernel.ended))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
