"""An a2a agent's URL and headers with the environment filled in, and the means to keep them out of messages."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from ...actors.errors import Refused
from ...topology.specs import A2A

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CREDENTIALS_AND_QUERY = re.compile(r"(?<=://)[^/]*@|[?#].*")
_SHORTEST_SECRET = 6
"""Hiding shorter values, such as `1` or `debug`, would only garble a message."""


@dataclass(frozen=True)
class Address:
    """Equal addresses share a client."""

    shown: str
    url: str = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    """Longest first, since one may hold another."""

    @classmethod
    def of(cls, name: str, spec: A2A) -> Self:
        secrets: set[str] = set()

        def look_up(match: re.Match[str]) -> str:
            if not (value := os.environ.get(match[1], "").strip()):
                raise Refused(f"the agent {name!r} needs the environment variable {match[1]}, which is not set")
            secrets.add(value)
            return value

        url = _VARIABLE.sub(look_up, spec.url)
        headers = {key: _VARIABLE.sub(look_up, value).strip() for key, value in (spec.headers or {}).items()}
        for key, value in headers.items():
            if not (_HEADER_NAME.fullmatch(key) and value.isascii() and value.isprintable()):
                raise Refused(f"the header {key!r} of the agent {name!r} holds a character that HTTP forbids")
            secrets.add(value.rpartition(" ")[2])  # A server that quotes a token leaves its scheme out.
        if not _is_usable(url):
            raise Refused(f"the url of the agent {name!r} has no valid host and port")
        if "@" in urlsplit(url).netloc:
            raise Refused(f"the url of the agent {name!r} holds credentials; give them in `headers`")
        hidden = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=lambda s: (-len(s), s))
        return cls(_CREDENTIALS_AND_QUERY.sub("", spec.url), url, tuple(sorted(headers.items())), tuple(hidden))

    @property
    def card_url(self) -> str:
        parts = urlsplit(self.url)
        if parts.path.endswith(".json"):
            return self.url
        return parts._replace(path=f"{parts.path.rstrip('/')}/.well-known/agent-card.json").geturl()

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def _is_usable(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
