"""Lengths of time, written as `30d`, as a number of seconds, or as a timedelta."""

import re
from datetime import timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdw])")
DURATION_RULE = "a number with the unit s, m (minutes), h, d or w, such as 30d, or a number of seconds"


def seconds_of(duration: float | str | timedelta) -> float:
    """Raises `ValueError` for text that is not a number with a unit."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return float(duration)
    if found := DURATION.fullmatch(duration):
        return float(found[1]) * _SECONDS[found[2]]
    raise ValueError(f"expected {DURATION_RULE}")
