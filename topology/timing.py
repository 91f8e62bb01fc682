"""Checks the arguments that say when a message is due. Each function raises `ValueError`, naming the cause."""

import math
import time
from datetime import datetime, timedelta
from typing import NamedTuple

from .cron import next_tick

MAX_NAME_LENGTH = 200
MAX_SECONDS = 1000 * 365 * 86400


class Timing(NamedTuple):
    after: float | None = None
    at: float | None = None
    """In seconds since the epoch."""
    cron: str | None = None
    timezone: str | None = None
    name: str | None = None


def checked(after: object, at: object, cron: object, timezone: object, name: object) -> Timing:
    if sum(each is not None for each in (after, at, cron)) > 1:
        raise ValueError("a message takes only one of `after`, `at` and `cron`")
    if not isinstance(cron, str | None) or not isinstance(timezone, str | None):
        raise ValueError(f"`cron` and `timezone` are text, such as '0 9 * * *' and 'Europe/Oslo', not {cron!r:.80}")
    if cron is not None:
        next_tick(cron, timezone or "UTC", time.time())
    elif timezone is not None:
        raise ValueError("`timezone` is for `cron`; give `at` a datetime that has its own")
    return Timing(seconds(after, "`after`"), _time(at), cron, timezone, None if name is None else message_name(name))


def seconds(value: object, what: str) -> float | None:
    found = value.total_seconds() if isinstance(value, timedelta) else value
    if found is None:
        return None
    if isinstance(found, bool) or not isinstance(found, int | float) or not 0 <= found <= MAX_SECONDS:
        raise ValueError(f"{what} is a number of seconds or a timedelta, from 0 to 1,000 years, not {value!r:.80}")
    return float(found)


def message_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a message's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}")
    return name


def _time(at: object) -> float | None:
    if isinstance(at, datetime):
        if at.utcoffset() is None:
            raise ValueError(f"`at` has no time zone, so {at} could be any of several times; give it a tzinfo")
        return at.timestamp()
    if at is None:
        return None
    if isinstance(at, bool) or not isinstance(at, int | float) or not math.isfinite(at) or at > MAX_SECONDS:
        raise ValueError(f"`at` is a datetime with a time zone, or seconds since the epoch, not {at!r:.80}")
    return float(at)
