"""From format 1 to format 2, beside other processes of this release and of the first."""

import io
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from mailbox_peer import at_once, started
from store_support import Writer, data_of, due_now, put, putting, row, slow_on_sqlite, sql, wait_for_lock_waiters
from support.postgres import PASSWORD, copy_format_1

from tellask import Refused, StoreError
from tellask.actors.ports.mailbox import Edit
from tellask.runtime.stores.postgres import format as postgres_format
from tellask.runtime.stores.sqlite.schema import MIGRATION

TESTS = Path(__file__).parents[2]
GOLDEN = TESTS / "contract" / "golden" / "format1.db"

FIRST_RELEASE = """
import sys, tellask
stores = [tellask.open_store(sys.argv[1]) for _ in range(4)]
(lease,) = stores[0].acquire(["waiting"])
batch = tellask.Batch(session="waiting", epoch=lease.epoch, first_seq=lease.last_seq + 1, events=(b"{}",), time=1)
print("ready", flush=True)
input()
for call in (
    lambda: stores[0].commit([batch]),
    lambda: stores[1].acquire(["finished", "new"]),
    lambda: stores[2].delete("waiting", lease.epoch),
    lambda: stores[3].post("waiting", b""),
    lambda: tellask.open_store(sys.argv[1]),
):
    try:
        print(call())
    except tellask.StoreError:
        print("refused")
stores[0].release("waiting")
"""


@pytest.fixture
def old(shared):
    return copy_format_1(GOLDEN, shared)


@pytest.fixture
def old_postgres(postgres):
    return copy_format_1(GOLDEN, postgres.url())


@pytest.fixture
def as_worker(postgres, old_postgres):
    """The store's URL for a role that has only the documented grants."""
    schema = old_postgres.partition("schema=")[2]
    postgres.sql(f"""
        CREATE ROLE of_{schema} LOGIN PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA {schema} TO of_{schema};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO of_{schema}
    """)
    return old_postgres.replace("tester", f"of_{schema}")


def format_of(where):
    return sql(where, "SELECT version FROM tellask_format" if "://" in where else "PRAGMA user_version")[0][0]


def contents(store):
    with closing(sqlite3.connect(f"{GOLDEN.as_uri()}?immutable=1", uri=True)) as golden:
        keys = [key for (key,) in golden.execute("SELECT DISTINCT key FROM marks")]
    return [
        (info, store.read(info.session, 0, 9999), [store.mark(info.session, key) for key in keys])
        for info in store.sessions("")
    ]


def migrate(where):
    done = subprocess.run(
        [sys.executable, "-m", "tellask", "migrate", "--store", where], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_reading_does_not_migrate_and_the_first_write_does_without_rewriting_events(old, opened):
    store = opened(old)
    before = contents(store)
    assert (store.peek([("a", 1)], 0), store.mailbox(["a"]), due_now(store)) == ([[]], [None], [])
    assert (store.expire(9, 9), store.collect(["a"]), len(store.ends(["waiting"])), format_of(old)) == (False, [], 1, 1)
    store.acquire(["new"])
    assert (format_of(old), contents(store)) == (2, before)
    assert sql(old, "SELECT count(checksum) FROM events") == [(0,)]
    writer = Writer(store, "finished")
    writer.append(events=(b"new",))
    assert store.read("finished", writer.last_seq - 2, 9)[1:] == [b"new"]


@pytest.mark.parametrize(
    "sees_it",
    [
        lambda store: data_of(store.peek([("a", 1)], 0)[0]) == [b"sent"],
        lambda store: due_now(store) == ["a"],
        lambda store: store.read("new", 0, 9) == [b"2"],
        lambda store: store.info("new").trimmed == 1,
        lambda store: store.collect(["a"]) == [("a", b"mail")],
        lambda store: put(store, row()) == [2],
        lambda store: "checksum" in error_of(store.mark, "new", "k"),
    ],
    ids=["peek", "due", "read", "info", "collect", "edit", "mark"],
)
def test_a_store_that_was_opened_in_format_1_notices_another_s_migration(old, opened, sees_it):
    reader, migrator = opened(old), opened(old)
    assert (contents(reader) != [], due_now(reader)) == (True, [])
    writer = Writer(migrator, "new")
    writer.append(events=(b"1", b"2"), marks=(("k", b"v"),), mailbox=Edit(put=(row(data=b"sent"),)))
    migrator.trim("new", writer.epoch, 1, [])
    migrator.post("a", b"mail")
    sql(old, "UPDATE marks SET value = 'w' WHERE key = 'k'")
    assert sees_it(reader)


def error_of(call, *arguments):
    try:
        call(*arguments)
    except StoreError as error:
        return str(error)


@slow_on_sqlite
def test_processes_that_migrate_at_once_all_go_on(old, opened):
    assert at_once(old, *[("write", str(n)) for n in range(3)]) == [None] * 3
    assert opened(old).mailbox(["a"])[0].messages == 3


@pytest.mark.slow
def test_a_replica_of_the_first_release_can_change_nothing_after_the_migration(old, opened, tmp_path):
    archive = subprocess.run(["git", "archive", "--prefix=tellask/", "e06b3b5"], cwd=TESTS.parent, capture_output=True)
    if archive.returncode:
        pytest.skip("the first release is not in this checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "first", filter="data")
    command, environment = [sys.executable, "-c", FIRST_RELEASE, old], {**os.environ, "PYTHONPATH": "first"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as replica:
        assert replica.stdout.readline() == "ready\n"
        store = opened(old)
        store.require_mailboxes()
        before = contents(store), sql(old, "SELECT * FROM sessions ORDER BY id")
        assert replica.communicate("\n")[0].split() == ["refused"] * 5
    assert (contents(store), sql(old, "SELECT * FROM sessions ORDER BY id")) == before


@pytest.mark.parametrize(
    "statements",
    [pytest.param(n, marks=() if n == 12 else pytest.mark.slow) for n in range(1, len(MIGRATION) + 4)],
)
def test_a_migration_of_sqlite_that_is_killed_leaves_format_1(tmp_path, opened, statements):
    path = copy_format_1(GOLDEN, str(tmp_path / "old.db"))
    with started(path, ("die_while_migrating", statements)) as (process,):
        assert process.wait() == -signal.SIGKILL
    assert (format_of(path), sql(path, "PRAGMA integrity_check")) == (1, [("ok",)])
    store = opened(path)
    put(store, row())
    assert contents(store) == contents(opened(copy_format_1(GOLDEN, str(tmp_path / "whole.db"))))


@pytest.mark.postgres
@pytest.mark.parametrize("victim", ["process", "backend", "server"])
def test_a_migration_of_postgres_that_is_killed_is_whole_or_absent(postgres, old_postgres, opened, victim):
    before = contents(opened(old_postgres))
    # The migration's last change to a table is the one to `tellask_format`, and there it waits for the test.
    gate = """
        CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NEW; END';
        CREATE TRIGGER gate BEFORE UPDATE ON tellask_format FOR EACH ROW EXECUTE FUNCTION gate()
    """
    sql(old_postgres, gate)
    with postgres.connect() as holder:
        holder.execute("SELECT pg_advisory_lock(7)")
        with started(old_postgres, ("write", "new")) as (process,):
            wait_for_lock_waiters(postgres, 1)
            process.kill()
        if victim == "backend":
            postgres.terminate("tellask store")
        elif victim == "server":
            postgres.restart()
    # The server finishes a statement that it has, though the process that sent it is gone.
    assert victim == "process" or format_of(old_postgres) == 1
    store = opened(old_postgres)
    put(store, row())
    assert (format_of(old_postgres), contents(store)) == (2, before)


@pytest.mark.postgres
def test_a_role_that_cannot_migrate_goes_on_in_format_1_and_then_in_format_2(old_postgres, as_worker, opened):
    store = opened(as_worker)
    writer, deleted = Writer(store, "s"), Writer(store, "deleted")
    writer.append(status="running", marks=(("k", b"v"),))
    store.post("s", b"mail")
    store.delete("deleted", deleted.epoch)
    assert (store.collect(["s"]), store.mark("s", "k"), len(store.read("s", 0, 9))) == ([("s", b"mail")], b"v", 1)
    with pytest.raises(Refused, match=r"may not migrate it; run `tellask migrate`"):
        store.require_mailboxes()
    for call in (
        lambda: store.edit([putting(row())]),
        lambda: writer.append(status="running", asleep=True),
        lambda: store.trim("s", writer.epoch, 0, []),
    ):
        with pytest.raises(StoreError, match="run `tellask migrate`"):
            call()
    status, output = migrate(as_worker)
    assert (status, "as the role that owns its tables" in output, format_of(old_postgres)) == (2, True, 1)
    other = opened(as_worker)
    Writer(other, "released")

    status, output = migrate(old_postgres)
    assert (status, output.endswith("has format 2\n"), PASSWORD in output) == (0, True, False)
    writer.append()
    other.release("released")
    assert (sql(old_postgres, "SELECT count(checksum) FROM events"), store.info("s").status) == ([(1,)], "running")
    store.require_mailboxes()
    writer.append(mailbox=Edit(put=(row("s"),)))
    assert store.edit([putting(row("s"), receipt=("id", 1))])[0].outcome == "done"
    assert (store.expire(9, 9), due_now(store), due_now(other)) == (False, ["s"], [])
    store.trim("s", writer.epoch, 1, ["k"])
    store.delete("s", writer.epoch)
    Writer(store, "released")


@pytest.mark.postgres
def test_large_values_stay_in_their_rows_until_the_store_is_migrated(old_postgres, as_worker, opened):
    writer, large = Writer(store := opened(as_worker), "s"), b"7" * 100_000
    writer.append(events=(large,), marks=(("k", large),))
    assert (store.read("s", 0, 9), store.mark("s", "k"), store.fitting("s", 0, 9, 99_000)) == ([large], large, 1)
    assert migrate(old_postgres)[0] == 0
    for _ in range(2):
        writer.append(events=(large,), marks=(("k", large),))
    assert (store.read("s", 0, 9), store.mark("s", "k"), store.find_damage()) == ([large] * 3, large, [])
    assert sql(old_postgres, "SELECT last_seq FROM events WHERE full_size IS NOT NULL") == [(3,)]
    store.delete("s", writer.epoch)
    assert sql(old_postgres, "SELECT count(*) FROM blobs") == [(0,)]


@pytest.mark.postgres
def test_what_a_migration_makes_belongs_to_the_owner_of_the_tables(postgres, opened):
    postgres.sql(f"CREATE ROLE keeper LOGIN PASSWORD '{PASSWORD}'; GRANT CREATE ON DATABASE postgres TO keeper")
    url = postgres.url(schema="kept")
    copy_format_1(GOLDEN, url.replace("tester", "keeper"))
    opened(url).require_mailboxes()
    owners = """
        SELECT relowner::regrole::text FROM pg_class WHERE relnamespace = 'kept'::regnamespace
        UNION SELECT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'kept'::regnamespace
    """
    assert postgres.sql(owners) == [("keeper",)]
    put(opened(url.replace("tester", "keeper")), row())


@pytest.mark.postgres
def test_a_migration_gives_way_to_a_backup(postgres, old_postgres, opened, monkeypatch):
    monkeypatch.setattr(postgres_format, "_LOCK_WAITS_MS", (1, 1))
    store = opened(old_postgres)
    with postgres.connect() as backup, backup.transaction():
        backup.execute(f"LOCK {old_postgres.partition('schema=')[2]}.events IN ACCESS SHARE MODE")
        Writer(store, "s").append()
        with pytest.raises(Refused, match="keeps its tables in use"):
            store.require_mailboxes()
    store.require_mailboxes()
    assert format_of(old_postgres) == 2


@pytest.mark.slow
def test_the_command_migrates_a_store_and_makes_none(old, tmp_path):
    assert (migrate(old)[0], format_of(old)) == (0, 2)
    status, output = migrate(str(tmp_path / "absent.db"))
    assert (status, "does not exist" in output) == (2, True)
