"""A remote agent, through the official SDK's client."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple, cast

import httpx
from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    Message,
    Role,
    SendMessageRequest,
    StreamResponse,
    SubscribeToTaskRequest,
    Task,
)
from a2a.utils.errors import TaskNotFoundError

from ....actors.ports.remote import RemoteError, RemoteStatus
from ....topology.values import Json
from .address import Address
from .failures import explain, is_refusal, is_transient
from .parts import parts_of, value_of
from .tasks import is_working, status_of
from .transport import Transport

SILENCE_SECONDS = 60.0
OUTAGE_SECONDS = 30.0
"""How long a task's server may be unreachable, as when it restarts."""
CANCEL_SECONDS = 5.0
POLL_SECONDS = (0.05, 2.0)
"""The first and the longest wait between two polls of a task."""


class _Clients(NamedTuple):
    plain: Client
    """It asks the server to answer at once, so that the task's id can be logged before the work is done."""
    streaming: Client | None


class A2AClient:
    def __init__(self, address: Address) -> None:
        self.id = id(self)
        self._address = address
        # Sending has no time limit, since a server may do all the work before it answers.
        self._http = httpx.AsyncClient(transport=Transport(address), timeout=None, trust_env=False)
        self._connecting: asyncio.Task[_Clients | RemoteError] | None = None

    async def send(self, key: str, content: Json, question: RemoteStatus | None) -> RemoteStatus:
        client = (await self._clients()).plain
        task, context = (question.task, question.context) if question else ("", "")
        # After `retry_failed` one key can carry other content, which a server must not take for a repeat.
        id = hashlib.blake2b(f"{key}\0{task}\0".encode() + bytes(content), digest_size=16).hexdigest()
        try:
            if question:
                # The answer may have arrived just before a crash, or the task may have ended while it waited.
                found = await _get(client, task, history=None)
                status = status_of(found, question.asked, self._address)
                if any(each.message_id == id for each in found.history) or status.state in ("completed", "failed"):
                    return status
            message = Message(
                message_id=id, role=Role.ROLE_USER, task_id=task, context_id=context, parts=parts_of(content)
            )
            (reply,) = [each async for each in client.send_message(SendMessageRequest(message=message))]
            if reply.HasField("message"):
                return RemoteStatus("completed", task, reply.message.context_id, value_of([reply.message.parts]))
            return status_of(reply.task, question.asked if question else None, self._address)
        except Exception as error:
            if question and isinstance(error, TaskNotFoundError):
                return self._task_missing(question)
            if question and is_refusal(error):  # The same answer would be refused again, so the task is given up.
                return RemoteStatus("blocked", task, context, str(explain(error, self._address)))
            raise self._failure(error) from None

    async def follow(self, status: RemoteStatus) -> RemoteStatus:
        clients, clock = await self._clients(), asyncio.get_running_loop().time
        delay, longest = POLL_SECONDS
        failing_since: float | None = None
        while True:
            try:
                status = status_of(await _get(clients.plain, status.task), status.asked, self._address)
            except TaskNotFoundError:
                return self._task_missing(status)
            except Exception as error:
                failing_since = clock() if failing_since is None else failing_since
                if not is_transient(error) or clock() - failing_since >= OUTAGE_SECONDS:
                    raise self._failure(error) from None
            else:
                if status.state != "working":
                    return status
                # Skip the sleep only once, or a stream that reports an end which polls do not show would spin this.
                is_first, failing_since = delay == POLL_SECONDS[0], None
                if clients.streaming and await _wait_until_not_working(clients.streaming, status) and is_first:
                    delay *= 1.5
                    continue
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, longest)

    async def cancel(self, task: str) -> None:
        with suppress(Exception):
            async with asyncio.timeout(CANCEL_SECONDS):
                await (await self._clients()).plain.cancel_task(CancelTaskRequest(id=task))

    async def close(self) -> None:
        if self._connecting and self._connecting.cancel():
            await asyncio.wait([self._connecting])
        await self._http.aclose()

    async def _clients(self) -> _Clients:
        """All callers share one request for the card, and cancelling a caller does not cancel it."""
        if self._connecting is None or (self._connecting.done() and isinstance(self._connecting.result(), RemoteError)):
            self._connecting = asyncio.create_task(self._connect())
        clients = await asyncio.shield(self._connecting)
        if isinstance(clients, RemoteError):
            raise RemoteError(str(clients))
        return clients

    async def _connect(self) -> _Clients | RemoteError:
        def client(*, streaming: bool) -> Client:
            config = ClientConfig(
                streaming=streaming,
                polling=True,
                httpx_client=self._http,
                supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            )
            return ClientFactory(config).create(card)

        try:
            response = await self._http.get(self._address.card_url, timeout=SILENCE_SECONDS)
            card = parse_agent_card(response.raise_for_status().json())
            return _Clients(client(streaming=False), client(streaming=True) if card.capabilities.streaming else None)
        except Exception as error:
            return explain(error, self._address, card=True)

    def _failure(self, error: Exception) -> RemoteError:
        if self._connecting and self._connecting.done():
            self._connecting = None  # Fetch the card again, since the agent may have moved.
        return explain(error, self._address)

    def _task_missing(self, status: RemoteStatus) -> RemoteStatus:
        reason = f"the agent at {self._address.shown} no longer has the task {status.task}"
        return RemoteStatus("failed", status.task, status.context, reason)


async def _get(client: Client, task: str, history: int | None = 0) -> Task:
    request = GetTaskRequest(id=task, history_length=history)
    return await client.get_task(request, context=ClientCallContext(timeout=SILENCE_SECONDS))


async def _wait_until_not_working(client: Client, status: RemoteStatus) -> bool:
    """The stream only says when to poll the task, so nothing is lost if it breaks or is refused."""
    request, context = SubscribeToTaskRequest(id=status.task), ClientCallContext(timeout=SILENCE_SECONDS)
    stream = cast(AsyncGenerator[StreamResponse, None], client.subscribe(request, context=context))
    with suppress(Exception):
        async with aclosing(stream) as events:
            async for event in events:
                update = event.task.status if event.HasField("task") else event.status_update.status
                if not is_working(update, status.asked):
                    return True
    return False
