"""PostgreSQL URLs. None of this needs the driver or a server."""

import sys
from pathlib import Path

import pytest

from tellask import Refused, StoreError, open_store
from tellask.runtime.console.options import RunOptions
from tellask.runtime.stores.postgres.address import Address


def test_a_url_is_split_into_what_is_shown_what_is_ours_and_what_is_secret():
    address = Address("postgres://me:se%40cret@a:1,b:2/db?schema=x&sslmode=require&lease=2.5&sslpassword=k%26")
    assert address.shown == "postgres://me@a:1,b:2/db?schema=x&sslmode=require&lease=2.5"
    assert address.for_driver == "postgres://me@a:1,b:2/db?sslmode=require"
    assert address.secrets == {"password": "se@cret", "sslpassword": "k&"}
    assert (address.schema, address.lease_seconds, address.timeout_seconds) == ("x", 2.5, 30)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("me:sec@ret@host/db", "%40"),
        ("me:sec/ret@host/db", "%2F"),
        ("host/db?password=sec&ret", "%26"),
        ("host/db?Password=secret", "lower case"),
        ("me:secret@host/db?schema=My-Schema", "schema must be"),
        ("me:secret@host/db?lease=0", "lease must be"),
        ("me:secret@host/db?timeout=soon", "timeout must be"),
    ],
)
def test_a_wrong_url_is_refused_without_its_password(rest, cause):
    with pytest.raises(StoreError, match=cause) as caught:
        Address(f"postgresql://{rest}")
    assert not any(part in str(caught.value) for part in ("secret", "sec@", "sec/", "ret@"))


def test_a_url_is_not_taken_for_a_path():
    with pytest.raises(StoreError, match="must be a string"):
        open_store(Path("postgresql://me:secret@host/db"))


@pytest.mark.parametrize(
    "keywords",
    ["host=db password=secret", " password = 'secret'", "application_name=a user=secret", "Server=a;Password=secret"],
)
def test_keywords_are_refused_without_being_repeated_and_make_no_file(keywords, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="postgresql:// URL") as caught:
        open_store(keywords)
    assert "secret" not in str(caught.value)
    assert not list(tmp_path.iterdir())
    open_store("./host=a/runs.db").close()


def test_a_missing_driver_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tellask.runtime.stores.postgres.store", None)
    with pytest.raises(Refused, match=r"pip install 'psycopg\[binary\]'"):
        open_store("postgresql://host/db")


def test_the_command_that_goes_on_has_no_password(monkeypatch):
    def command(store):
        job = RunOptions(file="t.yaml", store=store, model=None, base_url=None, deps=None, as_json=False)
        return job.command("resume", "s").partition("--store ")[2]

    assert command("postgresql://me:secret@host/db") == "postgresql://me@host/db"
    monkeypatch.setenv("TELLASK_STORE", "postgresql://me:secret@host/db")
    assert command(None) == '"$TELLASK_STORE"'
