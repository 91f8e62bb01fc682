import pytest
from cli_support import project  # noqa: F401
from support import WAIT

from tellask.runtime.stores.copying import tables

ROUTES = [
    "sqlite to sqlite",
    *(pytest.param(route, marks=pytest.mark.postgres) for route in ("sqlite to postgres", "postgres to sqlite")),
]


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """PostgreSQL frees a closed connection's locks only a little later."""
    monkeypatch.setattr(tables, "IN_USE_SECONDS", WAIT / 2)


@pytest.fixture(params=ROUTES)
def route(request, tmp_path):
    """The names of a source and a target, neither of which exists yet."""
    return [
        str(tmp_path / f"{n}.db") if kind == "sqlite" else request.getfixturevalue("postgres").url()
        for n, kind in enumerate(request.param.split(" to "))
    ]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(tables, "PAGE_ROWS", 3)
    monkeypatch.setattr(tables, "PAGE_BYTES", 2000)
