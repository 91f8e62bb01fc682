"""What a provider's error means: its message, and whether and when to try again."""

import math
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from ...actors.errors import ModelError
from ...topology.wording import public_url

# An error inside a stream has no status of its own, so its type stands for one.
_STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}
# These come as a 429, but no wait will help.
_OUT_OF_CREDIT = frozenset({"insufficient_quota", "billing_not_active"})


def status_error(status: int, headers: Mapping[str, str], body: bytes, now: float) -> ModelError:
    """The error for a response that is not a success. `headers` must answer to names in lower case."""
    if 300 <= status < 400:
        target = public_url(headers.get("location", "another address"))
        return ModelError(f"HTTP {status}: it redirects to {target}; if that is right, make it the base URL")
    message, kinds = _read(body)
    verdict = headers.get("x-should-retry")
    retryable = verdict == "true" or (verdict != "false" and _is_transient(status, kinds))
    wait = _retry_after(headers, now) if retryable else None
    return ModelError(
        f"HTTP {status}: {message}" if message else f"HTTP {status}",
        retryable=retryable,
        throttled=retryable and (status in (429, 529) or (status == 503 and wait is not None)),
        retry_after=wait,
    )


def stream_error(data: bytes) -> ModelError:
    """The error for one that came after a 200. It is the server's own fault unless it says otherwise."""
    message, kinds = _read(data)
    statuses = (int(kind) if kind.isdecimal() and len(kind) == 3 else _STATUS_OF_KIND.get(kind, 0) for kind in kinds)
    status = next((status for status in statuses if status >= 400), 500)
    retryable = _is_transient(status, kinds)
    return ModelError(
        f"the reply broke off with an error: {message}",
        retryable=retryable,
        throttled=retryable and status in (429, 529),
    )


def _is_transient(status: int, kinds: list[str]) -> bool:
    return (status in (408, 409, 429) or status >= 500) and _OUT_OF_CREDIT.isdisjoint(kinds)


def _read(body: bytes) -> tuple[str, list[str]]:
    """The provider's message, and the error's code and type. A body of no known shape is its own message."""
    text = body.decode(errors="replace").strip()
    try:
        error: Any = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text, []
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    if not isinstance(error, dict):
        return text, []
    message = next((error[key] for key in ("message", "error", "detail") if error.get(key)), text)
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter keeps the real cause here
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
