"""Starts a trial's servers on loopback, and calls them with one kind of HTTP client."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

START_SECONDS = 60
RAMP_SECONDS = 1
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Client:
    """HTTP/1.1 on bare sockets, since it shares the cores with the server that it measures.

    It keeps a connection for each call in flight. A caller that calls again at once gets the same connection.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    def close(self) -> None:
        for connection in self._idle:
            connection.transport.close()

    async def connect(self, count: int, path: str) -> None:
        """Opens connections one by one, while those that are open keep getting the path.

        The worker with the least to do then accepts the next. Of idle workers on one socket, one gets nearly all.
        """
        all_open = asyncio.Event()

        async def keep_busy(connection: _Connection) -> None:
            while not all_open.is_set():
                await self._send(connection, path, None)
            self._idle.append(connection)

        async with asyncio.TaskGroup() as callers:
            for _ in range(count):
                callers.create_task(keep_busy(await self._open()))
                await asyncio.sleep(RAMP_SECONDS / count)
            all_open.set()

    async def call(self, path: str, body: object = None) -> Any:
        """Posts the body as JSON, or gets the path if there is none."""
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        connection = self._idle.pop() if self._idle else await self._open()
        try:
            return await self._send(connection, path, body)
        finally:
            self._idle.append(connection)

    async def call_when_up(self, path: str, body: object = None) -> Any:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return await self.call(path, body)
            except ConnectionError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.1)

    async def _open(self) -> "_Connection":
        return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", self._port))[1]

    async def _send(self, connection: "_Connection", path: str, body: object) -> Any:
        request = f"{path} HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\n"
        if body is None:
            request = f"GET {request}\r\n"
        else:
            text = json.dumps(body)
            request = f"POST {request}Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
        head, content = await connection.send(request.encode())
        if not head.startswith(b"HTTP/1.1 2"):
            raise ConnectionError(f"{path} gave {head.splitlines()[0].decode()}: {content.decode()}")
        return json.loads(content)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._received = b""
        self._response: asyncio.Future | None = None

    def send(self, request: bytes) -> asyncio.Future[tuple[bytes, bytes]]:
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._response

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, ended, content = self._received.partition(b"\r\n\r\n")
        if not ended:
            return
        if not (length := _LENGTH.search(head)):
            raise ConnectionError(f"the response has no Content-Length: {head.decode()}")
        if len(content) >= int(length[1]):
            self._received = b""
            self._response.set_result((head, content))

    def connection_lost(self, error: Exception | None) -> None:
        if self._response and not self._response.done():
            self._response.set_exception(error or ConnectionError("the server closed the connection"))


@contextmanager
def running(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen]:
    # A trial's own output is its result.
    with subprocess.Popen(command, stdout=sys.stderr, **options) as server:
        try:
            yield server
        finally:
            server.terminate()
            try:
                server.wait(10)
            except subprocess.TimeoutExpired:
                server.kill()
