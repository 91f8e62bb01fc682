"""Interprets a provider's error: its message, and whether and when to retry."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from ...actors.errors import ModelError
from ...topology.wording import public_url
from . import quirks

_DURATION = re.compile(r"(?<!\d)(\d{1,12}(?:\.\d+)?) ?(ms|milli|s|m|h)", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}


class ProviderError(ModelError):
    """An error that the provider sent. `HttpModel` looks for a fix to the request, then raises a redacted copy."""

    def __init__(self, prefix: str, status: int, body: bytes, advice: str | None = None) -> None:
        """`status` is 0 for an error inside a stream. `advice` is the header x-should-retry."""
        self.detail, kinds = _read(body)
        self.status = status = status or _status_of(kinds)
        self.by_policy = status != 429 and bool(
            quirks.POLICY.search(self.detail) or any(map(quirks.POLICY_KINDS.search, kinds))
        )
        overflow = status == 413 or (status != 429 and bool(quirks.TOO_LONG.search(" ".join([*kinds, self.detail]))))
        self.unavailable = bool(
            status == 402 or quirks.OUT_OF_CREDIT_KINDS.intersection(kinds) or quirks.OUT_OF_CREDIT.search(self.detail)
        )
        transient = (status in (408, 409, 429) or status >= 500) and status != 501
        retryable = advice == "true" or (advice != "false" and transient and not (overflow or self.unavailable))
        super().__init__(
            f"{prefix}: {self.detail}" if self.detail else prefix,
            retryable=retryable,
            throttled=retryable and status in (429, 529),
            retry_after=_retry_delay_in(body) if retryable else None,
            overflow=overflow,
        )


def status_error(status: int, headers: Mapping[str, str], body: bytes, now: float) -> ModelError:
    """The error for an HTTP status of 300 or more. `headers` must accept lower-case names."""
    if 300 <= status < 400:
        target = public_url(headers.get("location", "another address"))
        return ModelError(f"HTTP {status}: it redirects to {target}; if that is right, make it the base URL")
    error = ProviderError(f"HTTP {status}", status, body, headers.get("x-should-retry"))
    if error.retryable:
        wait = _retry_after(headers, now)
        error.retry_after = error.retry_after if wait is None else wait
        error.throttled |= status == 503 and error.retry_after is not None
    return error


def stream_error(data: bytes) -> ModelError:
    """The error for a failure that the provider reported inside a response with status 200."""
    return ProviderError("the reply broke off with an error", 0, data)


def _status_of(kinds: list[str]) -> int:
    """The HTTP status that an error's code or type corresponds to. If none is known, assume 500."""
    for kind in kinds:
        status = int(kind) if kind.isdecimal() and len(kind) == 3 else quirks.STATUS_OF_KIND.get(kind, 0)
        if status >= 400 or quirks.BAD_INPUT_KINDS.search(kind):
            return max(status, 400)
    return 500


def _retry_delay_in(body: bytes) -> float | None:
    found = quirks.WAIT.search(body.decode(errors="replace"))
    parts = _DURATION.findall(found[1]) if found else []
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts) if parts else None


def _read(body: bytes) -> tuple[str, list[str]]:
    """Extract the message, and the error's code and type. A body in an unknown format is used as the message."""
    text = body.decode(errors="replace").strip()
    try:
        error: Any = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text, []
    if isinstance(error, list) and error:  # Gemini wraps the error in a list.
        error = error[0]
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    if not isinstance(error, dict):
        return text, []
    message = next((error[key] for key in ("message", "error", "detail") if error.get(key)), text)
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter puts the upstream provider's error here.
        message = f"{message}: {metadata['raw']}"
    return str(message), [str(error[key]) for key in ("code", "type") if error.get(key)]


def _retry_after(headers: Mapping[str, str], now: float) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / per_second
            if 0 <= seconds < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - now)
    return None
