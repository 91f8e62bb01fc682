"""The scalars that come out of arrays and tables are plain values."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from support import completed, finish, topology

from tellask import NotJSON


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(3), 3),
        (np.uint64(2**63), 2**63),
        (np.bool_(True), True),
        (np.float32(0.5), 0.5),
        (np.str_("a"), "a"),
        (np.array([[1, 2]]), [[1, 2]]),
        ({np.int64(1): np.float64(2)}, {"1": 2.0}),
        (np.datetime64("2020-01-02"), "2020-01-02"),
        (np.datetime64("2020-01-02T03:04:05", "ns"), "2020-01-02T03:04:05"),
        (pd.Timestamp("2020-01-02 03:04:05", tz="UTC"), "2020-01-02T03:04:05Z"),
        (pd.Timestamp("2020-01-02 03:04:05.000000006"), "2020-01-02T03:04:05.000000006"),
        (pd.Timedelta(minutes=1), "PT60S"),
    ],
    ids=repr,
)
def test_it_arrives_as_the_plain_value(system, value, expected):
    output = completed(finish(system, topology(main=lambda ctx, input: input), value))
    assert (type(output), output) == (type(expected), expected)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (np.array([1, np.nan]), r"no nan at \[1\]"),
        (pd.NaT, "no NaT"),
        (np.datetime64("NaT", "ns"), "is NaT"),
        (np.timedelta64(1, "ns"), "finer than a microsecond"),
        (pd.Timedelta(1), "finer than a microsecond"),
        (pd.NA, "NAType"),
        (np.complex128(1j), "complex"),
        (pd.DataFrame({"a": [1]}), "DataFrame"),
    ],
    ids=range(8),
)
def test_what_has_no_plain_value_is_refused(system, value, reason):
    with pytest.raises(NotJSON, match=reason):
        system.publish("s", value)


def test_a_typed_step_may_return_them_unless_digits_would_be_lost(system):
    def read(when) -> tuple[int, datetime]:
        return np.int64(3), pd.Timestamp(when, tz="UTC")

    agents = topology(main=lambda ctx, when: ctx.step(read, when).get() == (3, datetime(2020, 1, 2, tzinfo=UTC)))
    assert completed(finish(system, agents, "2020-01-02")) is True
    assert "`[1]` would come back" in finish(system, agents, "2020-01-02 00:00:00.000000001").error.message
