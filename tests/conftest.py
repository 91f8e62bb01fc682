import logging
import signal

import pytest
from support.postgres import Postgres

import tellask

PROVIDER_VARIABLES = [
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "OLLAMA_HOST",
    "TELLASK_STORE",
]


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would each process that the tests start."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_developer_settings(monkeypatch):
    for name in PROVIDER_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_logged_errors(request, caplog):
    """A crashed handler or a lost task is only logged, so it has to be looked for."""
    yield
    if not request.node.get_closest_marker("logs_errors"):
        records = [r for when in ("setup", "call", "teardown") for r in caplog.get_records(when)]
        ours = [r for r in records if r.levelno >= logging.ERROR and r.name in ("tellask", "pykka", "asyncio")]
        assert not ours, [logging.Formatter().format(record) for record in ours]


@pytest.fixture
def system():
    with tellask.System("memory") as system:
        yield system


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def shared(request, tmp_path):
    """The name of a new store that several systems or processes can open."""
    return str(tmp_path / "shared.db") if request.param == "sqlite" else request.getfixturevalue("postgres").url()


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    """A store that outlives the systems that use it."""
    store = tellask.open_store("memory" if request.param == "memory" else tmp_path / "store.db")
    yield store
    store.close()
