import pytest

import tellask
from tellask.testing import VirtualClock

NOON = 1_900_000_800 + 36_000 - 1_900_000_800 % 86_400 + 7200
"""2030-03-17 12:00 UTC."""


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path):
    where = {"memory": "memory", "sqlite": tmp_path / "store.db"}.get(request.param)
    store = tellask.open_store(where or request.getfixturevalue("postgres").url())
    yield store
    store.close()


@pytest.fixture
def clock():
    return VirtualClock(NOON)


@pytest.fixture
def system(store, clock):
    with tellask.System(store, clock=clock) as system:
        yield system
