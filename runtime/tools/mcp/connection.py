"""One connection to one server, from its opening to its end. Reconnecting is a new actor.

The SDK's client must be entered and left by the same task, so one task does nothing but hold it. Each request has a
task of its own, which can be cancelled without touching that one.
"""

import asyncio
import importlib
from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from ....actors.errors import SystemClosed
from ....actors.kernel.actor import LoopActor, Ref, tell
from ....actors.kernel.dispatcher import Kernel
from ....actors.kernel.future import Future
from ....actors.message import Frozen
from .address import Address
from .messages import CallTool, Close, Dismiss, Fault, Listed, ListTools, Request, Retired, Returned

if TYPE_CHECKING:
    from .link import Link


class _ToolsChanged(Frozen, frozen=True):
    pass


class _Lost(Frozen, frozen=True):
    """The server has gone, or no longer knows this connection."""


class _Settled(Frozen, frozen=True):
    """A request has been answered, or its sender has given up."""

    reply: Future[Any]


class _Done(Frozen, frozen=True):
    """A request's task has ended."""

    reply: Future[Any]


class _Released(Frozen, frozen=True):
    """The task that held the client has ended, and so has any process."""


class Connection(LoopActor):
    def __init__(self, kernel: Kernel, hub: Ref, address: Address) -> None:
        super().__init__(kernel, hub)
        self._hub = hub
        self._address = address
        self._link: Link | None = None
        self._opened: Future[Link] = Future()
        self._holder: asyncio.Task[None] | None = None
        self._requests: dict[Future[Any], tuple[Request | None, asyncio.Task[Any]]] = {}
        """The task of each reply, with the request if that may still go to another connection."""
        self._listing: Future[tuple[Listed, ...]] | None = None
        self._retired = False
        self._dismissed = False

    def on_start(self) -> None:
        self._holder = self.start_task(self._hold())
        self._holder.add_done_callback(lambda _: self.tell_self(_Released()))

    def on_receive(self, message: Frozen) -> None:
        match message:
            case Request() if self._retired:
                tell(self._hub, message, self.defer())
            case ListTools():
                if self._listing is None or self._listing.error:
                    self._listing = Future()
                    self._begin(message, self._list(), self._listing)
                self._listing.pipe(self.defer())
            case CallTool():
                self._begin(message, self._call(message), self.defer())
            case _ToolsChanged():
                self._listing = None
            case _Settled(reply) if reply in self._requests:
                self._requests[reply][1].cancel()
            case _Done(reply):
                self._answer(reply)
            case _Lost():
                self._retire()
            case _Released():
                self._retire()
                self._opened.fail(self._cause())
                self._holder = None
            case Dismiss():
                self._dismissed = True
            case Close():
                self._retired = self._dismissed = True
                for reply in self._requests:
                    reply.fail(SystemClosed())
        # A request that is under way on a retired connection may yet succeed: over HTTP each has its own socket.
        if self._dismissed and not self._requests:
            if self._holder is None:
                self.terminate()
            elif self._link is not None:
                self._link.release()

    def _begin(self, request: Request, work: Coroutine[Any, Any, Any], reply: Future[Any]) -> None:
        task = self.start_task(work)
        # One that a new connection cannot serve is not passed on, or it could go round for ever.
        self._requests[reply] = request if self._opened.done else None, task
        task.add_done_callback(lambda _: self.tell_self(_Done(reply)))
        reply.on_done(partial(self.tell_self, _Settled(reply)))

    def _answer(self, reply: Future[Any]) -> None:
        request, task = self._requests.pop(reply)
        error = SystemClosed() if task.cancelled() else task.exception()
        if isinstance(error, Fault) and error.breaks:
            self._retire()
        if error is None:
            reply.resolve(task.result())
        elif isinstance(error, Fault) and error.repeatable and request is not None and not reply.done:
            tell(self._hub, request, reply)
        else:
            reply.fail(error)

    def _retire(self) -> None:
        if not self._retired:
            self._retired = True
            tell(self._hub, Retired(self.actor_ref))

    def _cause(self) -> Fault:
        """Why the holder has ended."""
        assert self._holder is not None
        error = None if self._holder.cancelled() else self._holder.exception()
        if error is None or isinstance(error, Fault):
            return error or Fault("was disconnected")
        return Fault(self._address.redact(f"cannot be used: {type(error).__name__}: {error}"))

    async def _hold(self) -> None:
        # The SDK takes a second or more to import, which no other agent should have to wait for.
        module = await asyncio.to_thread(importlib.import_module, ".link", __package__)
        if not self._dismissed:
            link: Link = module.Link(
                self._address, partial(self.tell_self, _ToolsChanged()), partial(self.tell_self, _Lost())
            )
            self._link = link
            await link.hold(partial(self._opened.resolve, link))

    async def _list(self) -> tuple[Listed, ...]:
        return await (await self._opened).list_tools()

    async def _call(self, request: CallTool) -> Returned:
        return await (await self._opened).call(request.tool, request.arguments_json)
