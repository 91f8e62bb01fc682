"""The HTTP client for all model protocols. It sends requests, enforces timeouts and redacts keys from errors."""

import asyncio
import base64
import os
import re
import ssl
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
from msgspec.structs import replace

from ...actors.errors import ModelError
from ...actors.ports.model import Reply, Report, Request, Text
from .endpoints import Endpoint
from .failures import ProviderError, status_error
from .fixes import Draft, RequestEncoder, Wire
from .protocols.decoder import Decoder
from .quirks import PROVIDERS

KEEP_ALIVE_TIMEOUTS = 6
"""A stream may carry only keep-alives for this many times the model's `timeout`, since models can think silently."""
MAX_REPLY_SECONDS = 3600.0
"""The time limit for a whole reply. If the limit on keep-alives is longer, that applies instead."""

_CONNECT_SECONDS = 30
_DRAIN_SECONDS = 0.25
_SLACK = 1.01
"""The idle timer is set 1% too long, so that it need not be rescheduled for every chunk."""
_ERROR_BODY_BYTES = 65536
_MESSAGE_CHARACTERS = 600


class HttpModel:
    """A `Model` at an endpoint. All its requests, and `close`, must run on one loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._urls = {protocol: endpoint.url_for(protocol) for protocol in PROVIDERS[endpoint.provider].protocols}
        # Headers are passed with each request. As the session's defaults they would also reach a proxy, in CONNECT.
        self._headers = {"content-type": "application/json", "user-agent": "tellask", **dict(endpoint.headers)}
        self._proxy = proxy_for(endpoint)
        self._session: aiohttp.ClientSession | None = None
        self._encoder = RequestEncoder(endpoint)

    def __repr__(self) -> str:
        return f"<HttpModel {self.endpoint}>"

    async def respond(self, request: Request, report: Report) -> Reply:
        """Send the request once, with no retry. Cancelling the call closes its connection."""
        protocol, suffix = None, ""
        try:
            draft = self._encoder.draft(request)
            protocol = draft.wire.protocol
            return await self._attempt(draft.wire, report, caches=request.cache != "none")
        except ProviderError as error:
            if error.by_policy:
                return Reply((Text(self._redact(error.detail)),), "refusal")
            failure: ModelError = error
            suffix = self._learn(draft, error)
        except ModelError as error:
            failure = error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError) or _is_not_tls(error)
            failure = ModelError(
                self._describe(error), retryable=not (untrusted or isinstance(error, aiohttp.InvalidURL))
            )
            failure.unavailable = untrusted
        # Raised outside `except`, so that it has no __context__: aiohttp's errors hold the headers, and so the key.
        where = self.endpoint.described(protocol or self.endpoint.default_protocol)
        public = ModelError(
            f"{where}: {self._redact(str(failure))}{suffix}",
            retryable=failure.retryable,
            throttled=failure.throttled,
            retry_after=failure.retry_after,
            overflow=failure.overflow,
        )
        public.unavailable, public.adapted = failure.unavailable, failure.adapted
        raise public

    async def close(self) -> None:
        """Close every connection. Safe to call twice, or before any request."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    def _learn(self, draft: Draft, error: ProviderError) -> str:
        """If the error calls for a fix to the request, make it retryable. Returns a suffix for its message."""
        if error.overflow or error.unavailable:
            return ""
        if fix := self._encoder.learn(draft, error.status, error.detail):
            error.adapted = error.retryable = True
            return f" (asking again {fix.value})"
        if draft.wire.protocol == "chat" and "v1/responses" in error.detail:
            return " (set `protocol: responses` on the model)"
        return ""

    async def _attempt(self, wire: Wire, report: Report, *, caches: bool) -> Reply:
        headers = self._headers
        if wire.beta and wire.beta not in (given := headers.get("anthropic-beta", "")):
            headers = headers | {"anthropic-beta": f"{given},{wire.beta}".lstrip(",")}
        decoder, timeout = wire.decoder(report), self.endpoint.timeout
        # The limiter takes the first report as the sign that the provider has cached the prompt. A reply that is only a
        # tool call reports no text, so send an empty report.
        on_first_content = partial(report, "") if caches else None
        response = None
        try:
            # One idle timer covers the whole exchange. aiohttp's own starts only once the body is sent, which a server
            # may never read, and is recreated for each chunk.
            async with asyncio.timeout(timeout * _SLACK) as idle_timer:
                response = await self._open().post(
                    self._urls[wire.protocol], data=wire.data, headers=headers, proxy=self._proxy, allow_redirects=False
                )
                if response.status < 300:
                    await _read_reply(response.content, decoder, idle_timer, timeout, on_first_content)
            if response.status >= 300:
                raise await self._rejection(response)
            if not response.content.is_eof():
                await _drain(response.content)
        finally:
            # If the body was read to its end, the connection is back in the pool and this does nothing.
            if response is not None:
                response.close()
        reply = decoder.finish()
        if reply.finish == "stop" and reply.usage.output_tokens == wire.max_output_tokens:
            return replace(reply, finish="length")  # llama.cpp reports a reply that hit the limit as complete.
        return reply

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            if self._proxy and not self._proxy.startswith(("http://", "https://")):
                raise ModelError("the proxy that the environment names is not an HTTP proxy; set HTTPS_PROXY to one")
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            )
        return self._session

    async def _rejection(self, response: aiohttp.ClientResponse) -> ModelError:
        body = b""
        with suppress(aiohttp.ClientError, OSError):  # If the body cannot be read, the status alone will do.
            async with asyncio.timeout(self.endpoint.timeout):
                while len(body) < _ERROR_BODY_BYTES and (chunk := await response.content.readany()):
                    body += chunk
        return status_error(response.status, response.headers, body, time.time())

    def _describe(self, error: Exception) -> str:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            return f"its certificate is not trusted: {reason}; for a private authority, set SSL_CERT_FILE"
        if _is_not_tls(error):
            return "it does not speak TLS; its address probably starts with http://"
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error
            known = isinstance(cause, ConnectionError) and not isinstance(error, ssl.SSLError)
            reason = os.strerror(cause.errno) if known and cause.errno else str(cause)
            return f"cannot connect{' through the proxy' if self._proxy else ''}: {reason}"
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return f"cannot connect within {_CONNECT_SECONDS} s"
        if isinstance(error, TimeoutError):
            return f"it sent nothing for {self.endpoint.timeout:g} s"
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return f"the proxy answered HTTP {error.status}"
        if isinstance(error, aiohttp.ClientResponseError):
            return f"the answer is not HTTP: {error.message}"
        if isinstance(error, aiohttp.ClientPayloadError):
            return "the connection broke before the reply was complete"
        if isinstance(error, aiohttp.InvalidURL):
            return "its address, or the proxy's, is not a valid URL"
        return f"the connection failed: {error}"

    def _redact(self, text: str) -> str:
        """Shorten an error to one line for the log, and redact any credential that the server echoed."""
        for secret in sorted(_secrets(self.endpoint, self._proxy), key=len, reverse=True):
            # Match a short dummy key, such as "x", only as a whole word.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "[hidden]", text)
        line = "".join(filter(str.isprintable, " ".join(text.split())[: _MESSAGE_CHARACTERS + 1]))
        return line if len(line) <= _MESSAGE_CHARACTERS else f"{line[:_MESSAGE_CHARACTERS]}..."


def _is_not_tls(error: Exception) -> bool:
    reason = getattr(error.os_error, "reason", None) if isinstance(error, aiohttp.ClientConnectorSSLError) else None
    return reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


async def _read_reply(
    body: aiohttp.StreamReader,
    decoder: Decoder,
    idle_timer: asyncio.Timeout,
    timeout: float,
    on_first_content: Callable[[], None] | None = None,
) -> None:
    """Feed the body to the decoder. `idle_timer` bounds each wait, and the other limits are checked per chunk."""
    clock, keep_alive_limit = asyncio.get_running_loop().time, KEEP_ALIVE_TIMEOUTS * timeout
    now = began = grown_at = clock()
    size = 0
    while True:
        if (idle_timer.when() or 0) < now + timeout:
            idle_timer.reschedule(now + timeout * _SLACK)
        if not (chunk := await body.readany()):
            return
        decoder.feed(chunk)
        now = clock()
        if decoder.size > size:
            if on_first_content and not size:
                on_first_content()
            size, grown_at = decoder.size, now
        if decoder.done:
            return
        if now - grown_at > keep_alive_limit:
            error = ModelError(
                f"it sent only keep-alives for {keep_alive_limit:g} s, which is {KEEP_ALIVE_TIMEOUTS} times `timeout`"
            )
            error.unavailable = True
            raise error
        if now - began > (most := max(MAX_REPLY_SECONDS, keep_alive_limit)):
            raise ModelError(f"the reply passed the limit of {most:g} s without ending")


async def _drain(body: aiohttp.StreamReader) -> None:
    """Briefly read what follows a complete reply: the connection can be reused only if its body ends."""
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while await body.readany():
                pass


def proxy_for(endpoint: Endpoint) -> str | None:
    """The proxy from the environment, read once. aiohttp's `trust_env` would read it on a thread for each request."""
    if endpoint.local:
        return None
    url, proxies = urlsplit(endpoint.url), urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _secrets(endpoint: Endpoint, proxy: str | None) -> set[str]:
    """The strings to redact from errors: header and query values, which may be keys, and passwords in URLs."""
    found = {value for name, value in parse_qsl(urlsplit(endpoint.url).query) if name != "api-version"}
    for name, value in endpoint.headers:
        if name == "authorization":
            scheme, _, token = value.rpartition(" ")
            found.add(token)
            if scheme == "Basic":
                with suppress(ValueError):
                    found.add(base64.b64decode(token).decode().partition(":")[2])
        elif not name.startswith("anthropic-"):
            found.add(value)
    with suppress(ValueError):
        password = urlsplit(proxy or "").password or ""
        found |= {password, unquote(password)}
    return found - {""}
