"""Sends the SDK's httpx requests with aiohttp, and adds the address's headers to those for its own origin.

httpx's own pool is too slow: it scans all its connections for each request, and each followed task holds one.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx

from ...tracing.host import inject_trace_context
from .address import Address

CONNECT_SECONDS = 30.0


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, address: Address) -> None:
        self._address = address
        self._session: aiohttp.ClientSession | None = None
        self._proxies: dict[str, str | None] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, headers = request.url, request.headers.copy()
        if origin_of(url) == origin_of(httpx.URL(self._address.url)):
            headers.update(dict(self._address.headers))
        inject_trace_context(headers)
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
        )
        with _as_httpx_errors():
            response = await self._session.request(
                request.method,
                str(url),
                headers=headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
                proxy=self._proxy(url),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=CONNECT_SECONDS, sock_read=request.extensions["timeout"]["read"]
                ),
            )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _proxy(self, url: httpx.URL) -> str | None:
        if (origin := origin_of(url)) not in self._proxies:
            local = url.host in ("localhost", "127.0.0.1", "::1")
            self._proxies[origin] = None if local or proxy_bypass(url.host) else getproxies().get(url.scheme)
        return self._proxies[origin]


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.content.iter_any():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """Only a connector's error is quoted: the others can hold the URL, or a proxy's credentials."""
    try:
        yield
    except TimeoutError as error:
        raise httpx.TransportError("it did not answer in time") from error
    except aiohttp.ClientConnectorError as error:
        raise httpx.TransportError(str(error.os_error)) from error
    except (aiohttp.ClientError, OSError) as error:
        raise httpx.TransportError(f"the connection failed ({type(error).__name__})") from error
