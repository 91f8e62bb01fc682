"""Requests' bodies. One is read only when a route asks for it, which is after the guard, and within limits."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from ...topology.values import nested_deeper
from .problems import Problem

MAX_NESTING = 100
MAX_VALUES = 1_000_000
"""Decoded, three bytes of JSON can take seventy. A larger `max_body_bytes` allows one for each `BYTES_PER_VALUE`."""
BYTES_PER_VALUE = 17
MAX_ARRIVING_BYTES = 128 << 20
"""For all bodies that are still arriving, or twice `max_body_bytes` if that is more."""
PIECE_BYTES = 64 << 10
"""A body of this size is never refused for lack of room, since the server buffers as much for any connection."""
PIECE_SECONDS = 30.0
"""The time for each piece, so that a client cannot keep its room by sending a byte now and then."""
LINGER_SECONDS = 5.0
"""How long the rest of a refused body is discarded. Closing at once would reset the connection, and lose the answer."""

_EXCHANGE = "tellask.exchange"


class BodyLimits:
    """Shared by an app's requests, on the server's loop."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.max_values = max(MAX_VALUES, max_bytes // BYTES_PER_VALUE)
        self.max_arriving = max(MAX_ARRIVING_BYTES, 2 * max_bytes)
        self.arriving = 0


class Exchange:
    """One request's `receive` and `send`. Whoever reads through it, also the host's `tenant`, is under the limits."""

    def __init__(self, limits: BodyLimits, scope: Scope, receive: Receive, send: Send) -> None:
        self.limits = limits
        self.has_answered = False
        self._receive, self._send = receive, send
        headers = Headers(scope=scope)
        length = headers.get("content-length", "")
        self._declared = int(length[:20]) if length.isdecimal() else 0
        self._is_arriving = self._declared > 0 or "transfer-encoding" in headers
        self._can_close = scope.get("http_version") == "1.1"
        self._is_read = False
        scope[_EXCHANGE] = self

    async def receive(self) -> Message:
        if self._is_read:
            return await self._receive()
        if self._declared > self.limits.max_bytes:
            raise self._too_large()
        try:
            return await self._read()
        except TimeoutError:
            late = f"each {PIECE_BYTES >> 10} KiB of a request's body must arrive within {PIECE_SECONDS:g} seconds"
            raise Problem(408, late) from None

    async def send(self, message: Message) -> None:
        """An answer that leaves the body unread ends the connection, which a stalled client would keep for good."""
        self.has_answered = True
        if self._is_arriving and self._can_close and not self._is_read:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            elif not message.get("more_body"):
                await self._send({**message, "more_body": True})
                await self._discard()
                message = {"type": "http.response.body"}
        await self._send(message)

    async def _read(self) -> Message:
        limits, body, due = self.limits, bytearray(), PIECE_BYTES
        try:
            async with asyncio.timeout(PIECE_SECONDS) as clock:
                while (message := await self._receive())["type"] == "http.request":
                    body += (chunk := message.get("body", b""))
                    limits.arriving += len(chunk)
                    if len(body) > limits.max_bytes:
                        self._is_arriving &= bool(message.get("more_body"))
                        raise self._too_large()
                    if not message.get("more_body"):
                        message = {"type": "http.request", "body": bytes(body)}
                        break
                    if len(body) > PIECE_BYTES and limits.arriving > limits.max_arriving:
                        full = f"this server is receiving its limit of {limits.max_arriving:,} bytes; try again"
                        raise Problem(429, full)
                    if len(body) >= due:
                        due = len(body) + PIECE_BYTES
                        clock.reschedule(asyncio.get_running_loop().time() + PIECE_SECONDS)
            self._is_read = True
            return message
        finally:
            limits.arriving -= len(body)
            body.clear()  # An error's traceback keeps this frame while the client is answered.

    async def _discard(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass

    def _too_large(self) -> Problem:
        return Problem(413, f"a request's body may have {self.limits.max_bytes:,} bytes at most")


async def json_text(request: Request, *, cost_per_value: int = 1) -> bytes:
    """The body, once it is known that decoding it takes bounded memory and stack."""
    data, max_values = await request.body(), request.scope[_EXCHANGE].limits.max_values // cost_per_value
    if b"\0" in data:  # A decoder that guesses UTF-16 would see another structure than the one that is checked here.
        raise Problem(400, "a request's body must be JSON in UTF-8")
    structure = b"".join(_outside_strings(data))
    if sum(map(structure.count, (b",", b"[", b"{"))) > max_values:
        raise Problem(413, f"a request's JSON may have {max_values:,} values at most")
    if nested_deeper(structure, MAX_NESTING):
        raise Problem(400, f"a request's JSON may be nested {MAX_NESTING} deep at most")
    return data


def _outside_strings(data: bytes) -> Iterator[bytes]:
    """It goes by pieces, since splitting and joining take some hundred bytes for each string."""
    text, is_inside = data.replace(b"\\\\", b"").replace(b'\\"', b""), 0
    for start in range(0, len(text), PIECE_BYTES):
        parts = text[start : start + PIECE_BYTES].split(b'"')
        yield b"".join(parts[is_inside::2])
        is_inside = (is_inside + len(parts) - 1) % 2
