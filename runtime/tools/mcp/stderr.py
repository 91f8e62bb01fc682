"""Keeps the end of a server's standard error, to quote when the server fails."""

import asyncio
import contextlib
import os
import threading

from ....actors.kernel.future import Future

_KEPT_BYTES = 16_384
_EOF_SECONDS = 0.5
"""How long the end of the stream may lag behind the end of the connection. A surviving child can hold it open."""


class Stderr:
    """A pipe that is always drained, so that a server that logs a lot neither blocks nor fills memory or disk."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        self.sink = os.fdopen(writer, "w")
        """The end that the process writes to. Close it once the process has started."""
        self._tail = b""
        self._ended: Future[None] = Future()
        threading.Thread(target=self._drain, args=(reader,), name="tellask-mcp-stderr", daemon=True).start()

    async def tail(self) -> str:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EOF_SECONDS):
                await self._ended
        return self._tail.decode(errors="replace")

    def _drain(self, reader: int) -> None:
        try:
            while chunk := os.read(reader, _KEPT_BYTES):
                self._tail = (self._tail + chunk)[-_KEPT_BYTES:]
        finally:
            os.close(reader)
            self._ended.resolve()
