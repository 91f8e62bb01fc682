"""Ticks of cron lines, above all on the days when the clocks change."""

import subprocess
import sys
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tellask.topology.cron import next_tick


def at(text):
    return datetime.fromisoformat(text).timestamp()


def ticks(cron, zone, start, end):
    while (start := next_tick(cron, zone, start)) < end:
        yield datetime.fromtimestamp(start, ZoneInfo(zone))


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (at("2027-01-01T09:00Z") - 1e-6, "2027-01-01T09:00Z"),
        (at("2027-01-01T09:00Z") - 3e-7, "2027-01-01T09:00Z"),
        (at("2027-01-01T09:00Z"), "2027-01-02T09:00Z"),
        (at("2027-01-01T09:00Z") + 0.5, "2027-01-02T09:00Z"),
    ],
)
def test_the_next_tick_is_the_first_strictly_after(after, expected):
    assert next_tick("0 9 * * *", "UTC", after) == at(expected)


ZONES = ["Europe/Berlin", "America/New_York", "Australia/Sydney", "Australia/Lord_Howe", "America/Santiago"]


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize(("hour", "minute"), [(0, 0), (1, 30), (2, 0), (2, 15), (2, 30), (3, 0), (9, 0), (23, 30)])
def test_a_daily_line_gives_one_tick_a_day_through_both_changes_of_summer_time(zone, hour, minute):
    start, end = (datetime(year, 1, 1, tzinfo=ZoneInfo(zone)).timestamp() for year in (2027, 2028))
    found = list(ticks(f"{minute} {hour} * * *", zone, start - 1, end))
    assert [tick.date() for tick in found] == [date(2027, 1, 1) + timedelta(days) for days in range(365)]
    assert sum((tick.hour, tick.minute) != (hour, minute) for tick in found) <= 1


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("2027-03-28T01:59+01:00", "2027-03-28T03:00+02:00"),
        ("2027-10-31T02:10+02:00", "2027-10-31T02:30+02:00"),
        ("2027-10-31T02:40+02:00", "2027-11-01T02:30+01:00"),
        ("2027-10-31T02:10+01:00", "2027-11-01T02:30+01:00"),
    ],
)
def test_a_skipped_time_fires_after_the_gap_and_a_repeated_one_only_the_first_time(after, expected):
    assert next_tick("30 2 * * *", "Europe/Berlin", at(after)) == at(expected)


@pytest.mark.parametrize(("day", "hours"), [("2027-03-28", 23), ("2027-10-31", 25)])
def test_an_hourly_line_fires_every_hour_that_the_day_has(day, hours):
    start = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo("Europe/Berlin"))
    found = ticks("0 * * * *", "Europe/Berlin", start.timestamp() - 1, (start + timedelta(1)).timestamp())
    assert len(list(found)) == hours


def test_a_rare_line_is_found():
    assert next_tick("0 0 29 2 *", "UTC", at("2097-01-01T00:00Z")) == at("2104-02-29T00:00Z")


@pytest.mark.parametrize(
    ("cron", "zone", "phrase"),
    [
        ("", "UTC", "has 0 fields, but needs 5"),
        ("@daily", "UTC", "has 1 field, but needs 5"),
        ("0 30 2 * * *", "UTC", "has 6 fields, but needs 5"),
        ("60 9 * * *", "UTC", "bad minute, '60'; use 0 to 59"),
        ("*/0 9 * * *", "UTC", "bad minute"),
        ("0 24 * * *", "UTC", "bad hour, '24'"),
        ("0 9 32 * *", "UTC", "bad day-of-month, '32'"),
        ("0 9 * 13 *", "UTC", "bad month"),
        ("0 9 * * monday", "UTC", "bad day-of-week, 'monday'"),
        ("0 9 30 2 *", "UTC", "never fires"),
        ("0 9 */20 * 1#2", "UTC", "never fires"),
        ("0 9 * * *", "Europe/Berln", "no time zone 'Europe/Berln'; did you mean 'Europe/Berlin'?"),
        ("0 9 * * *", "New York", "did you mean 'America/New_York'?"),
        ("0 9 * * *", "PST", "use an IANA name"),
        ("0 9 * * *", "UTC+2", "use an IANA name"),
        ("0 9 * * *", "Europe", "no time zone 'Europe'"),
        ("0 9 * * *", "../zone", "no time zone"),
        ("0 9 * * *", "", "no time zone ''"),
        ("0 9 * * *", "localtime", "differs from host to host"),
    ],
)
def test_a_bad_line_or_zone_is_named(cron, zone, phrase):
    with pytest.raises(ValueError, match=r"cron line|zone|IANA") as caught:
        next_tick(cron, zone, 0)
    assert phrase in str(caught.value)


def test_importing_tellask_does_not_import_cronsim():
    code = "import sys, tellask; assert 'cronsim' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
