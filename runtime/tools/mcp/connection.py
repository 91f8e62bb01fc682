"""The actor for one connection to one server. It never reconnects: the hub starts a new actor for that.

The SDK's client must be entered and left by the same task, so one task does nothing but keep it open. Each request
has a task of its own, which can be cancelled without touching that one.
"""

import asyncio
import importlib
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from ....actors.kernel.actor import LoopActor, Ref, Stop
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.kernel.tasks import TaskSet
from ....actors.message import Frozen
from .address import Address
from .messages import CallTool, CancelCall, Disconnected, Fault, ListTools, Request, ToolInfo, ToolsChanged

if TYPE_CHECKING:
    from .client import McpClient


class _RequestEnded(Frozen, frozen=True):
    id: str


class Connection(LoopActor):
    def __init__(self, kernel: Kernel, hub: Ref, address: Address) -> None:
        super().__init__(kernel, hub)
        self._address = address
        self._client: McpClient | None = None
        self._opened: Future[McpClient] = Future()
        self._client_task = TaskSet(partial(Fault, "was disconnected"), partial(self.tell_self, Disconnected()))
        """When this has ended, so has the server's process."""
        self._requests: dict[str, TaskSet] = {}
        self._tools: Future[tuple[ToolInfo, ...]] | None = None
        self._draining = False
        """It takes no new requests. Those under way may yet succeed, since over HTTP each has its own socket."""

    def on_start(self) -> None:
        self._client_task.start(self, self._run_client(), self._opened)

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Request() if self._draining:
                self.defer().fail(Fault("was disconnected", reconnect=True, retryable=True))
            case ListTools():
                if self._tools is None or self._tools.error:
                    self._tools = Future()
                    self._start_request(message, self._tools)
                self._tools.pipe(self.defer())
            case CallTool():
                self._start_request(message, self.defer())
            case CancelCall(id) if id in self._requests:
                self._requests[id].cancel()
            case _RequestEnded(id):
                del self._requests[id]
            case ToolsChanged():
                self._tools = None
            case Disconnected():
                self._draining = True
            case Stop():
                self._abort()
        if self._draining and not self._requests:
            if not self._client_task:
                self.terminate()
            elif self._client is not None:
                self._client.close()

    def clean_up(self) -> None:
        self._abort()
        if self._client is not None:
            self._client.close()

    def _abort(self) -> None:
        self._draining = True
        for task in self._requests.values():
            task.cancel()

    def _start_request(self, request: Request, reply: Future[Any]) -> None:
        cancelled = partial(Fault, "was disconnected", in_doubt=True)
        tasks = self._requests[request.id] = TaskSet(cancelled, partial(self.tell_self, _RequestEnded(request.id)))
        tasks.start(self, self._send(request, self._opened.done), reply)

    async def _send(self, request: Request, was_open: bool) -> tuple[object, ...]:
        client = await self._opened
        try:
            if isinstance(request, CallTool):
                return await client.call(request.tool, request.arguments_json)
            return await client.list_tools()
        except Fault as fault:
            if fault.reconnect:
                self.tell_self(Disconnected())
            # A request that fails on a new connection is not retried, or it could go on reconnecting for ever.
            fault.retryable &= was_open
            raise

    async def _run_client(self) -> NoReturn:
        """Ends with a `Fault`, which goes to the requests that still wait for the connection to open."""
        try:
            # The SDK takes a second or more to import, which no other agent should have to wait for.
            module = await asyncio.to_thread(importlib.import_module, ".client", __package__)
        except Exception as error:
            raise Fault(self._address.redact(f"cannot be used: {type(error).__name__}: {error}")) from None
        if not self._draining:
            client = self._client = module.McpClient(self._address, self.actor_ref)
            await client.run(partial(self._opened.resolve, client))
        raise Fault("was disconnected")
