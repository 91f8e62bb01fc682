"""Starts a trial's servers on loopback, and calls them with one kind of HTTP client."""

import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp

START_SECONDS = 60


class Client:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http

    async def call(self, url: str, body: object = None) -> Any:
        """Posts the body as JSON, or gets the address if there is none."""
        async with self._http.request("GET" if body is None else "POST", url, json=body) as response:
            response.raise_for_status()
            return await response.json()

    async def call_when_up(self, url: str, body: object = None) -> Any:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                return await self.call(url, body)
            except aiohttp.ClientError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.1)


@asynccontextmanager
async def client() -> AsyncIterator[Client]:
    """It keeps a connection for each call in flight."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=60)) as http:
        yield Client(http)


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
