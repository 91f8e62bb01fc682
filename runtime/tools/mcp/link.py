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

from ....actors.ports.model import Text
from ....topology.values import Json, decode
from . import transports
from .address import Address
from .content import listed, parts_of
from .messages import Fault, Listed, Returned
from .stderr import Stderr

_SUBSCRIBE_SECONDS = 5
_QUOTED_CHARACTERS = 2000
_GATEWAY_GAVE_UP = (502, 504)
_BLAMES_SESSION = re.compile(r"session|not initiali[sz]ed", re.IGNORECASE)


class Link:
    """`changed` is called when the server's tools may have changed, and `lost` when it has gone."""

    def __init__(self, address: Address, changed: Callable[[], None], lost: Callable[[], None]) -> None:
        self._address = address
        self._patience = address.spec.connect_timeout
        self._changed = changed
        self._lost = lost
        # The SDK shields its clean-up from this kind of cancellation only. Cancelling the task could leak a process.
        self._scope = anyio.CancelScope()
        self._client: Client | None = None
        self._stderr: Stderr | None = None
        self._has_ended = False

    async def hold(self, opened: Callable[[], None]) -> None:
        """Connect, and stay connected until `release`. Raises a `Fault` if the connection cannot be made."""
        transports.answers.set([])
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                self._scope.deadline = anyio.current_time() + self._patience
                with self._scope:
                    await self._converse(transport, opened)
        except Exception as error:
            raise await self._fault(self._why_not_open(error)) from None
        raise await self._fault(f"did not answer within its connect_timeout of {self._patience:g} s")

    def release(self) -> None:
        self._scope.cancel()

    async def list_tools(self) -> tuple[Listed, ...]:
        tools: dict[str, Listed] = {}
        cursors: list[str | None] = [None]
        try:
            async with asyncio.timeout(self._patience), self._requesting(harmless=True) as client:
                while True:
                    page = await client.list_tools(cursor=cursors[-1])
                    tools |= {tool.name: listed(tool) for tool in page.tools}
                    if not page.next_cursor or page.next_cursor in cursors:
                        return tuple(tools.values())
                    cursors.append(page.next_cursor)
        except TimeoutError:
            words = f"did not list its tools within its connect_timeout of {self._patience:g} s"
            raise await self._fault(words, breaks=True) from None

    async def call(self, tool: str, arguments: Json) -> Returned:
        async with self._requesting(harmless=False) as client:
            result = await client.call_tool(tool, decode(arguments))
            parts = parts_of(result)
        if result.is_error:
            parts = tuple(Text(self._address.redact(part.text)) if isinstance(part, Text) else part for part in parts)
        return Returned(parts, result.is_error)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        if self._address.url:
            http = await stack.enter_async_context(transports.http_client(self._address))
            return transports.over_http(self._address, http)
        self._stderr = Stderr()
        stack.enter_context(self._stderr.sink)
        return transports.over_stdio(self._address, self._stderr, self._note_end)

    def _note_end(self) -> None:
        self._has_ended = True
        self._lost()

    async def _converse(self, transport: Any, opened: Callable[[], None]) -> None:
        # A result that breaks the server's own schema is still the only account of what the call did.
        client = Client(transport, message_handler=self._hear, cache=None, validate_tool_results=False)
        async with client, anyio.create_task_group() as tasks:
            self._scope.deadline = math.inf
            subscribed = anyio.Event()
            tasks.start_soon(self._subscribe, client, subscribed)
            with anyio.move_on_after(_SUBSCRIBE_SECONDS):
                await subscribed.wait()
            self._client = client
            opened()
            await anyio.sleep_forever()

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed()

    async def _subscribe(self, client: Client, subscribed: anyio.Event) -> None:
        """Newer versions of the protocol announce changes only to a client that asks."""
        tools, honored = client.server_capabilities.tools, False
        if tools is not None and tools.list_changed:
            with suppress(ListenNotSupportedError, SubscriptionLost, MCPError):
                async with client.listen(tools_list_changed=True) as changes:
                    honored = bool(changes.honored.tools_list_changed)
                    subscribed.set()
                    async for _ in changes:
                        self._changed()
        subscribed.set()
        if honored:
            # Changes would now go unheard. Connecting again mends that, but would cost a process its state.
            (self._lost if self._address.url else self._changed)()

    @asynccontextmanager
    async def _requesting(self, *, harmless: bool) -> AsyncIterator[Client]:
        assert self._client is not None
        if self._has_ended:
            raise await self._fault("has ended", breaks=True, repeatable=True)
        transports.answers.set([])
        try:
            yield self._client
        except SessionNotFoundError:
            raise Fault("has forgotten its session", breaks=True, repeatable=True) from None
        except ConnectionClosedError as error:
            if transports.was_never_sent(error):
                raise await self._fault(f"cannot be reached: {_describe(error)}", breaks=True) from None
            words = "was disconnected before it answered"
            raise await self._fault(words, in_doubt=True, breaks=True, repeatable=harmless) from None
        except MCPError as error:
            raise await self._refused(self._client, error, harmless=harmless) from None
        except Exception as error:
            words = f"gave no answer that can be read: {_describe(error)}"
            raise Fault(self._address.redact(words)[:_QUOTED_CHARACTERS], in_doubt=True) from None

    async def _refused(self, client: Client, error: MCPError, *, harmless: bool) -> Fault:
        """Tell a refused request from a forgotten session, which many servers do not answer with the protocol's 404.

        The session is gone if a request that cannot be at fault is refused too. It may have ended after the call ran,
        so the call is repeated only if both refusals blame the session in the same words.
        """
        words, answer = self._address.redact(_refusal(error)), transports.last_answer()
        if any(each.status in _GATEWAY_GAVE_UP for each in transports.answers.get()):
            return Fault(words, in_doubt=True)
        blames_session = bool(_BLAMES_SESSION.search(answer.reason))
        if answer.status != 400 and not blames_session:
            return Fault(words)
        probe = await self._probe(client)
        is_gone = probe.status in (answer.status, 404)
        return Fault(words, breaks=is_gone, repeatable=is_gone and (harmless or (blames_session and probe == answer)))

    async def _probe(self, client: Client) -> transports.Answer:
        """Every server with tools can list them, but not every one answers a ping."""
        transports.answers.set([])
        with suppress(Exception):
            async with asyncio.timeout(self._patience):
                await client.list_tools()
        return transports.last_answer()

    def _why_not_open(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self._address.url:
            is_refusal = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
            return _refusal(error) if is_refusal else f"cannot be reached: {_describe(error)}"
        if isinstance(error, ConnectionClosedError):
            return "ended before it was ready"
        return _refusal(error) if isinstance(error, MCPError) else f"could not be started: {_describe(error)}"

    async def _fault(self, words: str, **traits: bool) -> Fault:
        words = self._address.redact(words)
        # Cut only after redacting, or half of a secret could remain.
        if self._stderr and (tail := self._address.redact(await self._stderr.tail()).strip()):
            words += f"; its stderr ends with:\n{tail[-_QUOTED_CHARACTERS:]}"
        return Fault(words, **traits)


def _refusal(error: BaseException) -> str:
    status = transports.last_answer().status
    return f"answered with {f'HTTP {status}' if status >= 400 else 'an error'}: {error}"


def _describe(error: BaseException) -> str:
    if isinstance(error, ConnectionClosedError):
        error = error.__cause__ or error
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}"
    return str(error) or type(error).__name__
