"""What the actors of one system have in common: a loop, the mail, a clock, chance and a thread pool."""

import asyncio
import contextvars
import os
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import pykka

from .future import Future, this_thread
from .pool import Pool
from .waking import Line, Sleeper, Waker

DELIVERIES_PER_TURN = 4096
"""How far past the mail that was waiting one turn may go, so that a flood of messages cannot starve the loop."""
SHORT_TURN = 16
"""A turn that has done less than this goes on with the tasks that it woke, and their mail. So on a busy loop, an
agent gets from one acknowledgment to its next append without standing in line three times."""


class Mailbox(Protocol):
    def deliver(self, envelope: Any) -> None:
        """Have the actor handle one message."""

    def refuse(self, envelope: Any) -> None:
        """Tell the sender that the message will never be handled. Any thread may call this."""


Delivery: TypeAlias = tuple[Mailbox, Any]


class Scheduler:
    """The source of all that varies between runs of one program. Delays follow the loop's own clock.

    `mail` may reorder mailboxes, but not the messages of one mailbox. `woken` may reorder tasks freely.
    """

    def __init__(self) -> None:
        self.mail: Line[Delivery] = deque[Delivery]()
        self.woken: Line[Sleeper] = deque[Sleeper]()
        self.random = random.Random()
        self.now: Callable[[], float] = time.time

    def pool(self, size: int) -> Pool:
        return Pool(size)

    def start_blocking(self, actor: type[pykka.ThreadingActor], *args: Any, **kwargs: Any) -> pykka.ActorRef[Any]:
        """Start an actor whose handlers block."""
        return actor.start(*args, **kwargs)


class Kernel:
    """Delivers messages on one loop. Mail that is posted before there is a loop waits for it."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, scheduler: Scheduler, threads: int, closed_error: Callable[[], Exception]) -> None:
        self.now = scheduler.now
        self.random = scheduler.random
        self.pool = scheduler.pool(threads)
        self.start_blocking = scheduler.start_blocking
        self._woken = scheduler.woken
        self.closed = False
        self.closed_error = closed_error
        self.mail = scheduler.mail
        self.thread = 0
        self._claim = threading.Lock()
        self.due = True
        self._ended: Future[None] = Future()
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
            threading.Thread(target=lambda: asyncio.run(self._serve()), name="tellask-loop", daemon=True).start()

    def wake(self) -> None:
        """See to a message that has been added to the mail. This is safe from any thread, and never blocks."""
        # A message goes in before the flags are read, and `_turn` and `close` set them before they read the mail.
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
                self.closed = True
                self._refuse_all()

    def close(self) -> None:
        """Refuse all mail from now on, and let the kernel's threads end. Called on the loop."""
        self.closed = True
        this_thread.wakers.remove(self._waker)
        self._refuse_all()
        self.pool.close()
        self._ended.set()

    def _attach(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self._waker = Waker(self.loop, self._woken)
        this_thread.wakers.append(self._waker)
        self.loop.call_soon(self._turn, context=self.context)

    async def _serve(self) -> None:
        self._attach()
        await self._ended

    def _turn(self) -> None:
        mail, woken, budget = self.mail, self._woken, SHORT_TURN
        try:
            while True:
                for delivered in range(len(mail) + DELIVERIES_PER_TURN):
                    try:
                        mailbox, envelope = mail.popleft()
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
            if mail:
                self.due = True
                self.loop.call_soon(self._turn, context=self.context)

    def _refuse_all(self) -> None:
        while True:
            try:
                mailbox, envelope = self.mail.popleft()
            except IndexError:
                return
            mailbox.refuse(envelope)


_kernels: "weakref.WeakSet[Kernel]" = weakref.WeakSet()


def _disown_after_fork() -> None:
    """A child has none of its parent's threads, so a call to an inherited system must fail rather than hang."""
    this_thread.wakers.clear()
    for kernel in list(_kernels):
        kernel.closed = True
        kernel.mail = deque[Delivery]()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
