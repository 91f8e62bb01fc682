"""An event loop whose clock jumps over idle time. Plain functions run on threads that it cannot see: use async ones."""

import asyncio
import selectors
import threading
from contextlib import suppress

import pykka

import tellask
from tellask.actors.kernel.dispatcher import Scheduler
from tellask.actors.message import Frozen


def wait_until_done(store):
    # The first answer may overtake the flush of the commits before it, but the second cannot.
    with suppress(pykka.ActorDeadError, pykka.Timeout):  # It may be stopping.
        store.ask(Frozen(), timeout=5)
        store.ask(Frozen(), timeout=5)


def store_actors():
    targets = [getattr(thread, "_target", None) for thread in threading.enumerate() if "StoreActor" in thread.name]
    return [target.__self__.actor_ref for target in targets if target]


class IdleSkipper(selectors.DefaultSelector):
    """Moves its clock to the next timer, once the store's thread has nothing left that could wake the loop."""

    now = 0.0

    def select(self, timeout=None):
        if timeout:
            for store in store_actors():
                # From another thread, since what the loop sends is handed over only in its next turn.
                (asker := threading.Thread(target=wait_until_done, args=(store,))).start()
                asker.join()
            if not (ready := super().select(0)):
                self.now += timeout
            return ready
        return super().select(timeout)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipper = IdleSkipper()
        super().__init__(self._skipper)

    def time(self):
        return self._skipper.now


def in_virtual_time(work):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


def virtual_time(main, store="memory"):
    """What `await main(system)` gives, on a system whose every clock is virtual."""

    async def with_system():
        scheduler = Scheduler()
        scheduler.now = asyncio.get_running_loop().time
        async with tellask.System(store, _scheduler=scheduler) as system:
            return await main(system)

    return in_virtual_time(with_system())
