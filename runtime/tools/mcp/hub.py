"""The parent of a system's connections. It gives each address one that works, for as long as the system is open."""

import logging

from ....actors.errors import SystemClosed
from ....actors.kernel.actor import Ended, LoopActor, Ref, tell
from ....actors.kernel.core import Kernel
from ....actors.kernel.future import Future
from ....actors.message import Frozen
from .address import Address
from .connection import Connection
from .messages import Close, Dismiss, Request, Retired, Warn

logger = logging.getLogger("tellask")


class Hub(LoopActor):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, None)
        self._serving: dict[Address, Ref] = {}
        self._children: dict[Ref, Address] = {}
        """Each connection that has not ended, also those that have retired."""
        self._warned: set[str] = set()
        self._closed: Future[None] | None = None

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Request() if self._closed is not None:
                self.defer().fail(SystemClosed())
            case Request(address):
                tell(self._serving.get(address) or self._connect(address), message, self.defer())
            case Warn(text) if text not in self._warned:
                self._warned.add(text)
                logger.warning("%s", text)
            case Retired(child):
                self._stop_using(child)
                tell(child, Dismiss())
            case Ended(child):
                self._stop_using(child)
                del self._children[child]
            case Close():
                self._closed = self.defer()
                for child in self._children:
                    tell(child, message)
        if self._closed is not None and not self._children:
            self.end()
            self._closed.set()

    def _connect(self, address: Address) -> Ref:
        ref = self._serving[address] = Connection.start(self.kernel, self.actor_ref, address)
        self._children[ref] = address
        return ref

    def _stop_using(self, child: Ref) -> None:
        address = self._children[child]
        if self._serving.get(address) is child:
            del self._serving[address]
