"""Expands `${NAME}` in a spec's URL, headers and environment, and remembers the values to redact from errors."""

import os
import re
from collections.abc import Mapping

from ..actors.errors import Refused
from ..actors.masking import quoted_forms

HIDDEN = "***"

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_SHORTEST_SECRET = 6
"""Shorter values, such as `1` or `debug`, are not redacted: that would only garble a message."""


class Variables:
    """Expands the variables of one spec, which errors name as `owner`. `strip` trims white space around each value."""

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
            self.hide(value.rpartition(" ")[2])  # A server may echo the token without its "Bearer " prefix.
        return headers

    def bad_header(self, key: str) -> Refused:
        return Refused(f"the header {key!r} of {self._owner} holds a character that HTTP forbids")

    def hide(self, value: str) -> None:
        self._secrets.setdefault(value, HIDDEN)

    def secrets(self) -> tuple[tuple[str, str], ...]:
        """Pairs of a secret and the text to show instead. Longest first, since one secret may contain another."""
        forms = {form: shown for secret, shown in self._secrets.items() for form in quoted_forms(secret)}
        long_enough = (pair for pair in (forms | self._secrets).items() if len(pair[0]) >= _SHORTEST_SECRET)
        return tuple(sorted(long_enough, key=lambda pair: (-len(pair[0]), pair[0])))

    def _look_up(self, match: re.Match[str]) -> str:
        raw = os.environ.get(match[1], "")
        if not (value := raw.strip() if self._strip else raw):
            raise Refused(f"{self._owner} needs the environment variable {match[1]}, which is not set")
        self._secrets[value.strip()] = match[0]
        return value
