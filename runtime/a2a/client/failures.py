"""Classifies a failed request, and describes it in a message that holds no secret."""

import httpx

from ....actors.ports.remote import RemoteError
from .address import Address
from .transport import origin_of

_MAX_CHARACTERS = 500


def explain(error: Exception, address: Address, *, card: bool = False) -> RemoteError:
    """The SDK's own messages about HTTP quote whole URLs, so this describes their causes."""
    match _http_cause(error):
        case httpx.HTTPStatusError(response=response):
            what = f"answered HTTP {response.status_code}{' for its card' if card else ''}"
            what += _hint(response, address, card)
        case httpx.TransportError() as cause:
            what = f"cannot be reached: {cause}"
        case _ if card:
            what = f"has no usable agent card: {error}"
        case _:
            what = f"could not serve the request: {type(error).__name__}: {error}"
    return RemoteError(f"the agent at {address.shown} {address.redact(what)[:_MAX_CHARACTERS]}")


def is_transient(error: Exception) -> bool:
    """Whether the same request may soon succeed."""
    cause = _http_cause(error)
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code in (408, 429, 500, 502, 503, 504)
    return cause is not None


def is_refusal(error: Exception) -> bool:
    """Whether the agent itself refused the request, as opposed to the network, a gateway or authentication."""
    cause = _http_cause(error)
    return cause is None or (isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code in (400, 413, 415))


def _hint(response: httpx.Response, address: Address, card: bool) -> str:
    if response.status_code in (401, 403):
        if (origin := origin_of(response.url)) != origin_of(httpx.URL(address.url)):
            return f"; its card points to {origin}, and `headers` go only to the origin of `url`"
        return "; check the credentials in `headers`"
    if response.is_redirect:
        return "; redirects are not followed"
    return "; `url` is the agent's base URL, or its card's" if card and response.status_code == 404 else ""


def _http_cause(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, httpx.HTTPStatusError | httpx.TransportError):
        error = error.__cause__
    return error
