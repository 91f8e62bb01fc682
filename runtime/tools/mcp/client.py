"""The SDK's client, with each way in which it fails turned into a `Fault`."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import Client, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from ....actors.errors import ToolError
from ....actors.kernel.actor import Ref, tell
from ....actors.ports.model import Content, Text
from ....topology.values import Json, decode
from . import transports
from .address import Address
from .content import parts_of, tool_info
from .messages import Disconnected, Fault, ToolInfo, ToolsChanged
from .stderr import Stderr

_SUBSCRIBE_SECONDS = 5
_QUOTED_CHARACTERS = 2000
_GATEWAY_ERRORS = (502, 504)
_MENTIONS_SESSION = re.compile(r"session|not initiali[sz]ed", re.IGNORECASE)


class McpClient:
    def __init__(self, address: Address, connection: Ref) -> None:
        self._address = address
        self._connection = connection
        self._timeout = address.connect_timeout
        # The SDK shields its clean-up only from anyio's cancellation. `Task.cancel` could leak the server's process.
        self._scope = anyio.CancelScope()
        self._client: Client | None = None
        self._stderr: Stderr | None = None
        self._has_ended = False

    async def run(self, on_open: Callable[[], None]) -> None:
        """Connect, and stay connected until `close`. Raises a `Fault` if the connection cannot be made."""
        transports.responses.set([])
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                self._scope.deadline = anyio.current_time() + self._timeout
                with self._scope:
                    await self._stay_connected(transport, on_open)
        except Exception as error:
            raise await self._fault(self._why_not_open(error)) from None
        raise await self._fault(f"did not answer within its connect_timeout of {self._timeout:g} s")

    def close(self) -> None:
        self._scope.cancel()

    async def list_tools(self) -> tuple[ToolInfo, ...]:
        tools: dict[str, ToolInfo] = {}
        cursors: list[str | None] = [None]
        try:
            async with asyncio.timeout(self._timeout), self._requesting(read_only=True) as client:
                while True:
                    page = await client.list_tools(cursor=cursors[-1])
                    tools |= {tool.name: tool_info(tool) for tool in page.tools}
                    if not page.next_cursor or page.next_cursor in cursors:
                        return tuple(tools.values())
                    cursors.append(page.next_cursor)
        except TimeoutError:
            text = f"did not list its tools within its connect_timeout of {self._timeout:g} s"
            raise await self._fault(text, reconnect=True) from None

    async def call(self, tool: str, arguments: Json) -> tuple[Content, ...]:
        async with self._requesting(read_only=False) as client:
            result = await client.call_tool(tool, decode(arguments))
            parts = parts_of(result)
        if result.is_error:
            raise ToolError("\n".join(map(self._error_text, parts)))
        return parts

    def _error_text(self, part: Content) -> str:
        if isinstance(part, Text):
            return self._address.redact(part.text)
        return f"[{type(part).__name__.lower()}, not shown]"

    async def _transport(self, stack: AsyncExitStack) -> Any:
        if self._address.url:
            return await transports.over_http(self._address, stack)
        self._stderr = Stderr()
        stack.enter_context(self._stderr.sink)
        return transports.over_stdio(self._address, self._stderr, self._on_stream_ended)

    def _on_stream_ended(self) -> None:
        self._has_ended = True
        tell(self._connection, Disconnected())

    async def _stay_connected(self, transport: Any, on_open: Callable[[], None]) -> None:
        # A result that breaks the server's own schema is still the only record of what the call did.
        client = Client(transport, message_handler=self._on_notification, cache=None, validate_tool_results=False)
        async with client, anyio.create_task_group() as tasks:
            self._scope.deadline = math.inf
            subscribed = anyio.Event()
            tasks.start_soon(self._subscribe, client, subscribed)
            with anyio.move_on_after(_SUBSCRIBE_SECONDS):
                await subscribed.wait()
            self._client = client
            on_open()
            await anyio.sleep_forever()

    async def _on_notification(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            tell(self._connection, ToolsChanged())

    async def _subscribe(self, client: Client, subscribed: anyio.Event) -> None:
        """Newer versions of the protocol announce changes only to a client that asks."""
        tools, honored = client.server_capabilities.tools, False
        if tools is not None and tools.list_changed:
            with suppress(ListenNotSupportedError, SubscriptionLost, MCPError):
                async with client.listen(tools_list_changed=True) as changes:
                    honored = bool(changes.honored.tools_list_changed)
                    subscribed.set()
                    async for _ in changes:
                        tell(self._connection, ToolsChanged())
        subscribed.set()
        if honored:
            # The subscription has ended, so changes would be missed. Over HTTP, reconnect. A process would lose its
            # state that way, so it only has its tools listed again.
            tell(self._connection, Disconnected() if self._address.url else ToolsChanged())

    @asynccontextmanager
    async def _requesting(self, *, read_only: bool) -> AsyncIterator[Client]:
        assert self._client is not None
        if self._has_ended:
            raise await self._fault("has ended", reconnect=True, retryable=True)
        transports.responses.set([])
        try:
            yield self._client
        except SessionNotFoundError:
            raise Fault("has forgotten its session", reconnect=True, retryable=True) from None
        except ConnectionClosedError as error:
            if transports.was_never_sent(error):
                raise await self._fault(f"cannot be reached: {_describe(error)}", reconnect=True) from None
            text = "was disconnected before it answered"
            raise await self._fault(text, in_doubt=True, reconnect=True, retryable=read_only) from None
        except MCPError as error:
            raise await self._classify_refusal(self._client, error, read_only=read_only) from None
        except Exception as error:
            text = f"gave no answer that can be read: {_describe(error)}"
            raise Fault(self._address.redact(text)[:_QUOTED_CHARACTERS], in_doubt=True) from None

    async def _classify_refusal(self, client: Client, error: MCPError, *, read_only: bool) -> Fault:
        """Tell a refused request from an expired session, for which many servers do not send the protocol's 404.

        The session has expired if a probe that is surely valid is refused too. It may have expired after the call ran,
        so the call is retried only if both refusals mention the session and are identical.
        """
        text, response = self._address.redact(_describe_refusal(error)), transports.last_response()
        if any(each.status in _GATEWAY_ERRORS for each in transports.responses.get()):
            return Fault(text, in_doubt=True)
        mentions_session = bool(_MENTIONS_SESSION.search(response.reason))
        if response.status != 400 and not mentions_session:
            return Fault(text)
        probe = await self._probe(client)
        is_gone = probe.status in (response.status, 404)
        is_safe = read_only or (mentions_session and probe == response)
        return Fault(text, reconnect=is_gone, retryable=is_gone and is_safe)

    async def _probe(self, client: Client) -> transports.HttpResponse:
        """The probe lists tools, since every server with tools can do that, and not every one answers a ping."""
        transports.responses.set([])
        with suppress(Exception):
            async with asyncio.timeout(self._timeout):
                await client.list_tools()
        return transports.last_response()

    def _why_not_open(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        is_closed = isinstance(error, ConnectionClosedError)
        if isinstance(error, MCPError) and not is_closed:
            return _describe_refusal(error)
        if self._address.url:
            return f"cannot be reached: {_describe(error)}"
        return "ended before it was ready" if is_closed else f"could not be started: {_describe(error)}"

    async def _fault(self, text: str, **flags: bool) -> Fault:
        text = self._address.redact(text)
        # Cut only after redacting, or half of a secret could remain.
        if self._stderr and (tail := self._address.redact(await self._stderr.tail()).strip()):
            text += f"; its stderr ends with:\n{tail[-_QUOTED_CHARACTERS:]}"
        return Fault(text, **flags)


def _describe_refusal(error: BaseException) -> str:
    status = transports.last_response().status
    return f"answered with {f'HTTP {status}' if status >= 400 else 'an error'}: {error}"


def _describe(error: BaseException) -> str:
    if isinstance(error, ConnectionClosedError):
        error = error.__cause__ or error
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}"
    return str(error) or type(error).__name__
