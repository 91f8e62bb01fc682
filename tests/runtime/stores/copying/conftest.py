import pytest
from cli_support import project  # noqa: F401

from tellask.runtime.stores.copying import tables

ROUTES = [
    "sqlite to sqlite",
    *(pytest.param(route, marks=pytest.mark.postgres) for route in ("sqlite to postgres", "postgres to sqlite")),
]


@pytest.fixture(params=ROUTES)
def route(request, tmp_path, monkeypatch):
    """The names of a source and a target, neither of which exists yet."""
    monkeypatch.setattr(tables, "IN_USE_SECONDS", 0.05 if request.param == ROUTES[0] else 0.3)
    return [
        str(tmp_path / f"{n}.db") if kind == "sqlite" else request.getfixturevalue("postgres").url()
        for n, kind in enumerate(request.param.split(" to "))
    ]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(tables, "PAGE_ROWS", 3)
    monkeypatch.setattr(tables, "PAGE_BYTES", 2000)
