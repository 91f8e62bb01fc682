"""The one class that has a socket. It carries either protocol's bytes, and keeps keys out of its errors."""

import asyncio
import base64
import os
import re
import ssl
import time
import urllib.request
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit

import aiohttp
import msgspec

from ...actors.errors import ModelError
from ...actors.model import Reply, Report, Request
from ...topology.values import Json
from . import anthropic, openai
from .decoder import Decoder
from .endpoints import Endpoint
from .failures import status_error
from .schemas import portable

_CONNECT_SECONDS = 30
_DRAIN_SECONDS = 0.25
_ERROR_BODY_BYTES = 65536
_MESSAGE_CHARACTERS = 600
_ABOUT_THE_CONSTRAINT = re.compile(r"response_format|output_config|output.format|schema|grammar", re.IGNORECASE)


class HttpModel:
    """A `Model` at an endpoint. All its requests, and `close`, must run on one loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        native = endpoint.provider == "anthropic"
        self._request_body = anthropic.request_body if native else openai.request_body
        self._decoder = anthropic.MessagesDecoder if native else openai.ChatDecoder
        # These go with each request. As the session's defaults they would also go to a proxy, in its CONNECT.
        self._headers = {"content-type": "application/json", "user-agent": "tellask", **dict(endpoint.headers)}
        self._proxy = proxy_for(endpoint)
        self._session: aiohttp.ClientSession | None = None
        self._refused_schemas: set[bytes] = set()

    def __repr__(self) -> str:
        return f"<HttpModel {self.endpoint}>"

    async def respond(self, request: Request, report: Report) -> Reply:
        """Make one attempt. Cancelling it closes its connection."""
        try:
            return await self._attempt(request, report)
        except ModelError as error:
            failure = error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            failure = ModelError(self._describe(error), retryable=not isinstance(error, aiohttp.InvalidURL))
        # Raised out here so that it has no context: aiohttp's errors carry the request's headers.
        raise ModelError(
            f"{self.endpoint}: {self._fit_to_store(str(failure))}",
            retryable=failure.retryable,
            throttled=failure.throttled,
            retry_after=failure.retry_after,
        )

    async def close(self) -> None:
        """Close every connection. It may be called twice, or before any request."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _attempt(self, request: Request, report: Report) -> Reply:
        schema = self._constraint(request)
        try:
            data = msgspec.json.encode(self._request_body(request, self.endpoint, schema))
        except UnicodeEncodeError as error:
            raise ModelError(f"the request holds text that is not valid Unicode: {error}") from None
        # aiohttp's own clock starts only once the body is sent, and a server may never read it.
        async with asyncio.timeout(self.endpoint.timeout):
            response = await self._open().post(
                self.endpoint.url, data=data, headers=self._headers, proxy=self._proxy, allow_redirects=False
            )
        try:
            if response.status >= 300:
                raise await self._rejection(response, schema)
            return await _read_reply(response.content, self._decoder(report))
        finally:
            # A body that was read to its end has already given its connection back, so this closes only the others.
            response.close()

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            if self._proxy and not self._proxy.startswith(("http://", "https://")):
                raise ModelError("the proxy that the environment names is not an HTTP proxy; set HTTPS_PROXY to one")
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=self.endpoint.timeout),
            )
        return self._session

    def _constraint(self, request: Request) -> Json | None:
        """The schema for the provider to enforce, where that is known to be safe."""
        schema = portable(bytes(request.output_schema_json))
        if schema is None or bytes(schema) in self._refused_schemas:
            return None
        # Self-hosted servers enforce a schema from the first token, which leaves the model no way to call a tool.
        self_hosted = self.endpoint.provider == "ollama" or self.endpoint.local
        return schema if self.endpoint.official or (self_hosted and not request.tools) else None

    async def _rejection(self, response: aiohttp.ClientResponse, schema: Json | None) -> ModelError:
        body = b""
        with suppress(aiohttp.ClientError, OSError):  # the status says enough
            while len(body) < _ERROR_BODY_BYTES and (chunk := await response.content.readany()):
                body += chunk
        error = status_error(response.status, response.headers, body, time.time())
        # No list of the models that take a constraint stays true, so one that refuses it is asked again without.
        if schema is not None and response.status in (400, 422) and _ABOUT_THE_CONSTRAINT.search(str(error)):
            self._refused_schemas.add(bytes(schema))
            error.retryable = True
        return error

    def _describe(self, error: Exception) -> str:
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

    def _fit_to_store(self, text: str) -> str:
        """One short line, without any credential that the server may have echoed."""
        for secret in sorted(_secrets(self.endpoint, self._proxy), key=len, reverse=True):
            # A stand-in key such as "x" must not take letters out of other words.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "[hidden]", text)
        line = "".join(filter(str.isprintable, " ".join(text.split())[: _MESSAGE_CHARACTERS + 1]))
        return line if len(line) <= _MESSAGE_CHARACTERS else f"{line[:_MESSAGE_CHARACTERS]}..."


async def _read_reply(body: aiohttp.StreamReader, decoder: Decoder) -> Reply:
    while not decoder.done and (chunk := await body.readany()):
        decoder.feed(chunk)
    if not body.is_eof():
        # The connection can be used again only if the body ends, but a whole reply should not wait long for that.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while await body.readany():
                    pass
    return decoder.finish()


def proxy_for(endpoint: Endpoint) -> str | None:
    """The proxy that the environment names. aiohttp's `trust_env` would look again, on a thread, for each request."""
    if endpoint.local:
        return None
    url, proxies = urlsplit(endpoint.url), urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _secrets(endpoint: Endpoint, proxy: str | None) -> set[str]:
    """Any header or query value might be a key. So might the password in a login."""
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
