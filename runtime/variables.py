"""`${NAME}` in a spec's URL, headers and environment, and the values that must then be kept out of messages."""

import os
import re
from collections.abc import Mapping

from ..actors.errors import Refused

HIDDEN = "***"

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_SHORTEST_SECRET = 6
"""Hiding shorter values, such as `1` or `debug`, would only garble a message."""


class Variables:
    """Fills in one spec, which errors call `owner`. With `strip`, white space around a variable's value is dropped."""

    def __init__(self, owner: str, *, strip: bool = False) -> None:
        self._owner = owner
        self._strip = strip
        self._secrets: dict[str, str] = {}

    def fill(self, text: str) -> str:
        return _VARIABLE.sub(self._look_up, text)

    def headers(self, given: Mapping[str, str] | None) -> dict[str, str]:
        headers = {key: self.fill(value).strip() for key, value in (given or {}).items()}
        for key, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise self.bad_header(key)
            self.hide(value.rpartition(" ")[2])  # A server that quotes a token leaves its scheme out.
        return headers

    def bad_header(self, key: str) -> Refused:
        return Refused(f"the header {key!r} of {self._owner} holds a character that HTTP forbids")

    def hide(self, value: str) -> None:
        self._secrets.setdefault(value, HIDDEN)

    def secrets(self) -> tuple[tuple[str, str], ...]:
        """Each value that must not be shown, with what may stand in for it. Longest first: one may hold another."""
        long_enough = (pair for pair in self._secrets.items() if len(pair[0]) >= _SHORTEST_SECRET)
        return tuple(sorted(long_enough, key=lambda pair: (-len(pair[0]), pair[0])))

    def _look_up(self, match: re.Match[str]) -> str:
        raw = os.environ.get(match[1], "")
        if not (value := raw.strip() if self._strip else raw):
            raise Refused(f"{self._owner} needs the environment variable {match[1]}, which is not set")
        self._secrets[value.strip()] = match[0]
        return value
