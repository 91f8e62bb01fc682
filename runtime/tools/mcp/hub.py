"""The parent of a system's connections. It gives each address one that works, for as long as the system is open."""

import logging

from ....actors.errors import SystemClosed
from ....actors.kernel.actor import Ref, Service, Stop, Terminated, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.message import Frozen
from .address import Address
from .connection import Connection
from .messages import Close, Dismiss, Request, Retired, Warn

logger = logging.getLogger("tellask")


class Hub(Service):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._serving: dict[Address, Ref] = {}
        self._children: dict[Ref, Address] = {}
        """Each connection that has not ended, also those that have retired."""
        self._warned: set[str] = set()
        self._closed = False

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Request() if self._closed:
                self.defer().fail(SystemClosed())
            case Request(address):
                tell(self._serving.get(address) or self._connect(address), message, self.defer())
            case Warn(text) if text not in self._warned:
                self._warned.add(text)
                logger.warning("%s", text)
            case Retired(child):
                self._stop_using(child)
                tell(child, Dismiss())
            case Terminated(child):
                self._stop_using(child)
                del self._children[child]
            case Stop():
                self._closed = True
                for child in self._children:
                    tell(child, Close())
        if self._closed and not self._children:
            self.terminate()

    def _connect(self, address: Address) -> Ref:
        ref = self._serving[address] = Connection.start(self.kernel, self.actor_ref, address)
        self._children[ref] = address
        return ref

    def _stop_using(self, child: Ref) -> None:
        address = self._children[child]
        if self._serving.get(address) is child:
            del self._serving[address]
