"""An a2a agent's URL and headers with environment variables filled in, and how to keep those out of errors."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from ....actors.errors import Refused
from ....topology.specs import A2A
from ....topology.wording import public_url
from ...variables import HIDDEN, Variables

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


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
        variables = Variables(f"the agent {name!r}", strip=True)
        url, headers = variables.fill(spec.url), variables.headers(spec.headers)
        for key in headers:
            if not _HEADER_NAME.fullmatch(key):
                raise variables.bad_header(key)
        if not _is_usable(url):
            raise Refused(f"the url of the agent {name!r} has no valid host and port")
        if "@" in urlsplit(url).netloc:
            raise Refused(f"the url of the agent {name!r} holds credentials; give them in `headers`")
        secrets = tuple(secret for secret, _ in variables.secrets())
        return cls(public_url(spec.url), url, tuple(sorted(headers.items())), secrets)

    @property
    def card_url(self) -> str:
        parts = urlsplit(self.url)
        if parts.path.endswith(".json"):
            return self.url
        return parts._replace(path=f"{parts.path.rstrip('/')}/.well-known/agent-card.json").geturl()

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


def _is_usable(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
