"""What every request passes before a route sees it: where it comes from, and its token."""

import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.routing import BaseRoute, Match, Route
from starlette.types import Scope

from .problems import Problem

_PROBES = ("/health", "/ready")


class OpenRoute(Route):
    """A route that needs no token, for the methods that it declares."""


def asks_for_page(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") and scope["path"].removeprefix(scope.get("root_path", "")) in ("", "/")


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    def __init__(self, *, token: str | None, local_only: bool, origins: Sequence[str]) -> None:
        self._token = token
        self._local_only = local_only
        self._origins = origins

    def admit(self, request: Request, routes: Sequence[BaseRoute]) -> None:
        """Raises `Problem`. It reads only the headers."""
        if self._local_only:
            self._require_local(request)
        if self._token is None:
            self._require_own_origin(request)
        elif not _is_open(request.scope, routes):
            self._require_token(request, self._token)

    def _require_local(self, request: Request) -> None:
        """Checks the Host header too, against DNS rebinding: a web page can point its own name at 127.0.0.1."""
        reached, port = request.scope.get("server") or (None, None)
        host = _hostname(f"//{request.headers.get('host', '')}")
        in_process = port is not None and host == reached and not _is_address(reached)  # As a test client is.
        if not in_process and not (is_loopback(reached) and is_loopback(host)):
            raise Problem(403, "this server answers only on localhost; give it a token to serve other hosts")

    def _require_own_origin(self, request: Request) -> None:
        """Refuses cross-site requests: for any page, a browser sends its cookies and can reach localhost."""
        headers = request.headers
        origin = headers.get("origin")
        if origin is None or origin in self._origins or origin.partition("://")[2] == headers.get("host"):
            return
        if self._local_only or headers.get("sec-fetch-site") != "same-origin":  # A proxy may have changed the Host.
            raise Problem(403, f"requests from pages of {origin!r:.80} are not allowed")

    def _require_token(self, request: Request, token: str) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
            raise Problem(401, "this needs the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})


def _is_open(scope: Scope, routes: Sequence[BaseRoute]) -> bool:
    if scope["path"].removeprefix(scope.get("root_path", "")) in _PROBES or asks_for_page(scope):
        return True
    return any(isinstance(route, OpenRoute) and route.matches(scope)[0] is Match.FULL for route in routes)


def _hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _is_address(host: str | None) -> bool:
    return host is None or ":" in host or host.replace(".", "").isdecimal()
