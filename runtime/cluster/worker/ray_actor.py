"""The class that Ray runs as an async actor. It runs a kernel on Ray's loop. The driver calls `push` and `pull`."""

import pickle

from ....actors.errors import SystemClosed
from ....actors.kernel.actor import Ref, Stop, ask
from ....actors.kernel.dispatcher import Kernel, Scheduler
from .host import Deliver, Host, Poll


class Worker:
    _host: Ref

    async def open(self, threads: int) -> None:
        kernel = Kernel(Scheduler(), threads, SystemClosed)
        kernel.run_here()
        self._host = Host.start(kernel)

    async def push(self, batch: bytes) -> None:
        await ask(self._host, Deliver(pickle.loads(batch)))

    async def pull(self) -> bytes:
        return pickle.dumps(await ask(self._host, Poll()))

    async def ping(self) -> None:
        """Ray calls this on a thread of its own, so it answers however busy the agents keep their loop."""

    async def close(self) -> None:
        await ask(self._host, Stop())
