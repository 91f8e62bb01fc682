from contextlib import ExitStack, closing
from itertools import count

import pytest

from tellask.runtime.stores import open_store


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def new_store(request, tmp_path):
    """Makes an empty store, for each kind of store that the contract tests cover."""
    numbers = count()

    def make():
        if request.param == "postgres":
            return open_store(request.getfixturevalue("postgres").url())
        return open_store("memory" if request.param == "memory" else tmp_path / f"{next(numbers)}.db")

    return make


@pytest.fixture
def store(new_store):
    with closing(new_store()) as opened:
        yield opened


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda where, **options: stack.enter_context(closing(open_store(where, **options)))


@pytest.fixture
def pair(shared, opened):
    return opened(shared), opened(shared)
