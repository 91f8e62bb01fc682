"""The parent of a system's MCP connections. It routes each request, and replaces a connection that has broken."""

from typing import Any

from pykka import ActorDeadError

from ....actors.errors import Cancelled, SystemClosed
from ....actors.kernel.actor import Ref, Service, Stop, Terminated, ask, logger, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.message import Frozen
from .address import Address
from .connection import Connection
from .messages import CancelCall, Fault, Request, Warn


class _Answered(Frozen, frozen=True):
    request: Request


class Hub(Service):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._current: dict[Address, Ref] = {}
        self._children: dict[Ref, None] = {}
        """Every live connection, including those that have been replaced and are finishing their requests."""
        self._requests: dict[str, tuple[Ref, Future[Any], Future[Any]]] = {}
        """By id: the connection that has the request, its answer, and the reply to the request's sender."""
        self._warned: set[str] = set()
        self._stopping = False

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Request() if self._stopping:
                self.defer().fail(SystemClosed())
            case Request():
                self._route(message, self.defer())
            case _Answered(request) if request.id in self._requests:
                connection, answer, reply = self._requests.pop(request.id)
                error = answer.error
                if isinstance(error, Fault) and error.reconnect and self._current.get(request.address) is connection:
                    del self._current[request.address]
                # ActorDeadError means that the connection ended before it read the request.
                if isinstance(error, ActorDeadError) or (isinstance(error, Fault) and error.retryable):
                    self._route(request, reply)
                else:
                    answer.pipe(reply)
            case CancelCall(id) if id in self._requests:
                connection, _, reply = self._requests.pop(id)
                tell(connection, message)
                reply.fail(Cancelled("the answer is no longer wanted"))
            case Warn(text) if text not in self._warned:
                self._warned.add(text)
                logger.warning("%s", text)
            case Terminated(child):
                del self._children[child]
            case Stop():
                self._stopping = True
                self.clean_up()
        if self._stopping and not self._children:
            self.terminate()

    def clean_up(self) -> None:
        for child in self._children:
            tell(child, Stop())
        for _, _, reply in self._requests.values():
            reply.fail(SystemClosed())
        self._requests = {}

    def _route(self, request: Request, reply: Future[Any]) -> None:
        address = request.address
        if (connection := self._current.get(address)) is None or not connection.is_alive():
            connection = self._current[address] = Connection.start(self.kernel, self.actor_ref, address)
            self._children[connection] = None
        answer = ask(connection, request)
        self._requests[request.id] = connection, answer, reply
        self.tell_when_done(answer, _Answered(request))
