"""When a cron line fires. cronsim and the zone database are loaded on first use, to keep `import tellask` quick."""

import math
from datetime import UTC, datetime, tzinfo

from .wording import closest, excerpt

_FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")
_RANGES = ("0 to 59", "0 to 23", "1 to 31, or L", "1 to 12, or JAN to DEC", "0 to 7, or SUN to SAT")


def next_tick(cron: str, timezone: str, after: float) -> float:
    """The first tick strictly after `after`, in epoch seconds. Raises `ValueError` for a bad line or zone.

    A line with a fixed hour and minute fires once on a day when the clocks change: at the end of a skipped hour, and
    in the first pass of a repeated one. A line whose hour or minute starts with `*` follows the clock as it runs.
    """
    from cronsim import CronSim, CronSimError

    fields = _split(cron)
    start = datetime.fromtimestamp(math.floor(after), find_zone(timezone))
    try:
        # In the second pass of a repeated hour, cronsim may first give a tick of the first pass, which is in the past.
        for tick in CronSim(cron, start):
            if tick.timestamp() > after:
                return tick.timestamp()
    except CronSimError:
        # cronsim refuses February 30 in the same words as a day 32. Only the latter is also wrong on its own.
        for index, field in enumerate(fields):
            try:
                CronSim("* " * index + field + " *" * (len(fields) - index - 1), start)
            except CronSimError:
                raise ValueError(
                    f"the cron line {excerpt(cron)} has a bad {_FIELDS[index]}, {excerpt(field)}; "
                    f"use {_RANGES[index]}, a list (a,b), a rising range (a-b), * or a step (*/n)"
                ) from None
    raise ValueError(f"the cron line {excerpt(cron)} never fires: no date has that day, month and day of the week")


def _split(cron: str) -> list[str]:
    """The five fields. cronsim also takes six, but then skips or repeats a daily tick when the clocks change."""
    fields = cron.split()
    if len(fields) != len(_FIELDS):
        raise ValueError(
            f"the cron line {excerpt(cron)} has {len(fields)} field{'s' * (len(fields) != 1)}, but needs 5: "
            f"{' '.join(_FIELDS)}, as in '0 9 * * *' for 09:00 each day"
        )
    return fields


def find_zone(name: str) -> tzinfo:
    """The zone with this IANA name. Raises `ValueError` if there is none."""
    if name == "UTC":  # The default needs no zone database.
        return UTC
    import zoneinfo

    if name == "localtime":
        raise ValueError("'localtime' differs from host to host; use an IANA name such as 'Europe/Berlin'")
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError, TypeError):
        hint = _zone_hint(name, sorted(zoneinfo.available_timezones()))
        raise ValueError(f"there is no time zone {excerpt(name)}; {hint}") from None


def _zone_hint(name: str, zones: list[str]) -> str:
    if not zones:
        return "this system has no zone database, so install the package tzdata"
    # Abbreviations and offsets that look alike (PST and MST) are different times, so only places are matched loosely.
    places = [zone for zone in zones if "/" in zone and not zone.startswith("Etc/")]
    spellings = {zone.rpartition("/")[2]: zone for zone in places} | {zone: zone for zone in places}
    meant = next((zone for zone in zones if zone.lower() == name.strip().lower()), None)
    if meant is None and len(name) > 3:
        meant = spellings.get(closest(name, spellings) or "")
    return f"did you mean {meant!r}?" if meant else "use an IANA name such as 'Europe/Berlin' or 'UTC'"
