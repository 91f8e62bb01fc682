"""What is at the path, what can go wrong with it, and what a call costs."""

import os
import random
import shutil
import sqlite3
import tempfile
import zlib
from contextlib import closing, suppress
from pathlib import Path

import pytest
from store_peer import NOBODY, Client, running_peer
from store_support import data_of, put, row

from tellask.actors.errors import StoreError
from tellask.actors.ports.store import Batch
from tellask.runtime.stores import MemoryStore, open_store
from tellask.runtime.stores.sqlite.locks import _offset

LARGE = b'"%s"' % random.Random(0).randbytes(100_000).hex().encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture
def client(path):
    with closing(Client(path)) as opened:
        opened.start("s")
        yield opened


@pytest.fixture
def unprivileged():
    """A process that permissions apply to, and a store's path in a folder of its own."""
    with tempfile.TemporaryDirectory() as folder, running_peer() as peer:
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
        peer.drop_privileges()
        yield peer, Path(folder, "sessions.db")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def connection_of(client):
    return client.store._database._connection


def assert_refused_and_untouched(path, cause):
    before = contents(path.parent)
    for create in (True, False):
        with pytest.raises(StoreError) as caught:
            open_store(path, create=create)
        assert str(caught.value).startswith(f"cannot open the store {path}: {cause}")
        assert "\n" not in str(caught.value)
    assert contents(path.parent) == before


@pytest.mark.parametrize("where", ["memory", ":memory:"])
def test_memory_is_no_file(where):
    assert isinstance(open_store(where), MemoryStore)


@pytest.mark.parametrize("form", [str, Path])
def test_a_url_is_refused_without_its_password(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="mysql:// stores are not supported") as caught:
        open_store(form("mysql://me:secret@db.invalid/runs"))
    assert ("secret" in str(caught.value), contents(tmp_path)) == (False, {})


@pytest.mark.parametrize(("where", "cause"), [("", "is empty"), ("a\0b", "null character"), (".", "it is a folder")])
def test_what_cannot_name_a_file_is_refused(where, cause):
    with pytest.raises(StoreError, match=cause):
        open_store(where)


def test_a_new_store_gets_its_folders_whatever_its_name_and_stays_put_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Client("a/b/é ?#%41.db")) as client:
        client.close()
        monkeypatch.chdir("a")
        client.start("s")
    assert sorted(contents(tmp_path / "a" / "b")) == ["é ?#%41.db", "é ?#%41.db-lock"]


def test_without_create_a_missing_store_is_an_error_and_nothing_is_made(tmp_path):
    with pytest.raises(StoreError, match=r"sessions\.db: it does not exist"):
        open_store(tmp_path / "new" / "sessions.db", create=False)
    assert contents(tmp_path) == {}


def test_a_path_below_a_file_is_refused(path):
    path.touch()
    with pytest.raises(StoreError, match="Not a directory"):
        open_store(path / "sessions.db")


def test_the_format_is_what_the_docs_say(client):
    pragmas = ("application_id", "user_version", "journal_mode", "synchronous")
    assert [connection_of(client).execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas] == [
        0x746C736B,
        2,
        "wal",
        2,
    ]
    client.append("s", b"2", b"3")
    assert connection_of(client).execute("SELECT * FROM events").fetchall() == [
        (1, 1, 1, b"1", zlib.crc32(b"events 1 1 s" + b"1"), None),
        (1, 2, 3, b"2\n3", zlib.crc32(b"events 2 3 s" + b"2\n3"), None),
    ]
    assert _offset("s") == 0x9C012E0F1B


def test_opening_and_reading_write_nothing(path, client):
    client.close()
    os.remove(f"{path}-lock")
    before = contents(path.parent)
    with closing(Client(path)) as reader:
        assert (reader.log("s"), reader.status("s")) == ([b"1"], "interrupted")
    assert contents(path.parent) == before


@pytest.mark.parametrize("text", ["x", "name,age\n" * 500])
def test_a_file_that_is_no_database_is_left_alone(path, text):
    path.write_text(text)
    assert_refused_and_untouched(path, "it is not a SQLite database")


@pytest.mark.parametrize("pragma", ["journal_mode = DELETE", "journal_mode = WAL", "application_id = 7"])
def test_the_database_of_another_program_is_left_alone(path, pragma):
    sql(path, f"PRAGMA {pragma}; CREATE TABLE sessions (x)")
    assert_refused_and_untouched(path, "it is another program's")


def test_the_wal_of_another_program_is_not_recovered(path, tmp_path_factory):
    live = tmp_path_factory.mktemp("live")
    with closing(sqlite3.connect(live / path.name)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
        shutil.copytree(live, path.parent, dirs_exist_ok=True)
    assert_refused_and_untouched(path, "it is another program's")


def test_a_newer_format_is_refused(path, client):
    client.close()
    sql(path, "PRAGMA user_version = 3")
    assert_refused_and_untouched(path, "it has format 3, newer than the format 2")


def test_a_truncated_store_is_corrupt(path, client):
    client.close()
    os.truncate(path, 8192)
    assert_refused_and_untouched(path, "it is corrupt")


def test_a_store_with_damaged_pages_fails_until_it_is_restored(path, client):
    client.close()
    whole = path.read_bytes()
    path.write_bytes(whole[:4096].ljust(len(whole), b"\xff"))
    with pytest.raises(StoreError, match=r"cannot read the store .*sessions\.db: it is corrupt"):
        client.log("s")
    path.write_bytes(whole)
    assert client.log("s") == [b"1"]


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_gap_in_a_log_is_corruption_and_not_a_shifted_page(path, client, lost):
    client.append("s", b"2")
    client.append("s", b"3")
    sql(path, f"DELETE FROM events WHERE last_seq = {lost}")
    with pytest.raises(StoreError, match="it is corrupt: session 's' has lost events"):
        client.log("s")


def test_a_creation_that_was_cut_short_is_done_again(path, tmp_path_factory):
    live = tmp_path_factory.mktemp("live")
    with closing(sqlite3.connect(live / path.name, isolation_level=None)) as connection:
        connection.executescript("PRAGMA cache_size = 1; BEGIN; CREATE TABLE t AS SELECT zeroblob(500000)")
        shutil.copytree(live, path.parent, dirs_exist_ok=True)
    assert path.stat().st_size > 0
    with closing(Client(path)) as client:
        assert client.start("s") == 1


def test_a_backup_taken_during_a_run_is_a_store(path, client):
    backup = path.with_name("backup.db")
    sql(path, f"VACUUM INTO '{backup}'")
    with closing(Client(backup, create=False)) as restored:
        assert (restored.status("s"), restored.acquire("s"), restored.append("s", b"2")) == ("interrupted", 1, 2)
        assert connection_of(restored).execute("PRAGMA journal_mode").fetchone() == ("wal",)


@pytest.mark.parametrize(("part", "cause"), [("file", "it is read-only"), ("folder", "its folder is read-only")])
def test_a_read_only_store_can_be_read_and_is_written_again_once_it_is_writable(unprivileged, part, cause):
    peer, path = unprivileged
    assert (peer.open(str(path)), peer.start("s"), peer.close()) == (None, 1, None)
    target = path if part == "file" else path.parent
    target.chmod(0o555)
    before = contents(path.parent)
    assert (peer.open(str(path)), peer.log("s"), peer.status("s")) == (None, [b"1"], "interrupted")
    assert peer.acquire("s") == f"StoreError: cannot write to the store {path}: {cause}"
    assert contents(path.parent) == before
    target.chmod(0o755)
    assert (peer.acquire("s"), peer.append("s", b"2")) == (1, 2)


def test_a_reader_who_may_not_write_follows_a_writer_that_comes_and_goes(unprivileged):
    reader, path = unprivileged
    with closing(Client(path)) as writer:
        writer.start("s")
        path.chmod(0o444)
        assert (reader.open(str(path)), reader.log("s"), reader.status("s")) == (None, [b"1"], "running")
        writer.append("s", b"2")
        assert reader.log("s") == [b"1", b"2"]
    assert (reader.log("s"), reader.status("s")) == ([b"1", b"2"], "interrupted")


def test_no_store_can_be_made_in_a_read_only_folder(unprivileged):
    peer, path = unprivileged
    path.parent.chmod(0o555)
    assert peer.open(str(path)) == f"StoreError: cannot open the store {path}: its folder is read-only"


def test_a_full_store_commits_nothing_of_the_group_and_goes_on_when_there_is_room(path, client):
    connection_of(client).execute("PRAGMA max_page_count = 20")
    leases = zip("ab", client.store.acquire(["a", "b"]), (b"1", LARGE), strict=True)
    batches = [Batch(session=s, epoch=lease.epoch, first_seq=1, events=(event,), time=1) for s, lease, event in leases]
    with pytest.raises(StoreError) as caught:
        client.store.commit(batches)
    assert str(caught.value) == f"cannot write to the store {path}: the disk is full"
    assert [client.log(session) for session in "sab"] == [[b"1"], [], []]
    connection_of(client).execute("PRAGMA max_page_count = 1000")
    assert client.store.commit(batches) == [None, None]


def test_a_store_that_cannot_grow_is_still_read_and_released_and_loses_nothing(path):
    with running_peer() as peer:
        assert (peer.open(str(path)), peer.start("s"), peer.limit_files(1)) == (None, 1, None)
        assert peer.append("s", LARGE).startswith(
            f"StoreError: cannot write to the store {path}: the disk failed or is"
        )
        assert (peer.log("s"), peer.release("s"), peer.status("s")) == ([b"1"], None, "interrupted")
        assert peer.acquire("s").startswith("StoreError")
        assert (peer.limit_files(None), peer.acquire("s"), peer.append("s", b"2")) == (None, 1, 2)
    with closing(Client(path)) as client:
        assert client.log("s") == [b"1", b"2"]


def test_an_id_that_is_not_unicode_is_named_and_keeps_no_lock(client):
    with pytest.raises(StoreError, match="is not valid Unicode"):
        client.store.acquire(["good", "\udc80"])
    assert client.acquire("good") == 0


def test_a_group_commit_is_one_statement(client):
    names = [str(n) for n in range(10)]
    batches = [
        Batch(session=name, epoch=lease.epoch, first_seq=1, events=(b"1",) * 300, time=1, marks=(("k", b"v"),))
        for name, lease in zip(names, client.store.acquire(names), strict=True)
    ]
    statements = set()
    connection_of(client).set_trace_callback(statements.add)
    client.store.commit(batches)
    assert [text.split()[0] for text in statements if not text.startswith("--")] == ["INSERT"]


def test_a_commit_and_a_page_may_exceed_the_limits_of_one_statement(client):
    connection_of(client).setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 24)
    connection_of(client).setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 500_000)
    events = [LARGE, *(LARGE[start:][:60_000] for start in range(1, 20))]
    client.append("s", *events)
    assert client.log("s") == [b"1", *events]


def test_an_append_and_a_page_take_as_many_steps_in_a_long_session_as_in_a_short_one(client):
    def steps():
        taken = []
        connection_of(client).set_progress_handler(lambda: taken.append(1), 1)
        last = client.append("s", b"1")
        assert (client.store.read("s", 0, 1), client.store.read("s", last - 1, 1)) == ([b"1"], [b"1"])
        connection_of(client).set_progress_handler(None, 0)
        return len(taken)

    steps()
    short = steps()
    client.append("s", *[b"1"] * 100_000)
    assert steps() == short


def test_an_ordinary_commit_does_not_write_a_large_mark_again(path, client):
    client.append("s", b"2", marks=(("checkpoint", LARGE * 10),))
    connection_of(client).execute("PRAGMA wal_checkpoint(TRUNCATE)")
    client.append("s", b"3", status="completed", marks=(("other", b"v"),))
    assert os.path.getsize(f"{path}-wal") < 50_000


def test_edits_and_pages_of_rows_may_exceed_the_limits_of_one_statement(client):
    connection_of(client).setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 24)
    connection_of(client).setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 500_000)
    put(client.store, *[row("all", LARGE)] * 5, *[row(str(n), LARGE) for n in range(30)])
    assert data_of(client.store.rows("all", "message", None, 9)) == [LARGE] * 5
    assert list(map(data_of, client.store.peek([(str(n), 1) for n in range(30)], 0))) == [[LARGE]] * 30


def test_flipping_any_bit_of_a_stored_chunk_is_an_error_or_changes_nothing(path, client):
    client.append("s", b'"second"', b'"third"')
    client.append("s", b"4")
    log = client.log("s")
    client.close()
    whole = path.read_bytes()
    # The row's cell: its size, rowid, header, session and seqs, then its lines and its checksum.
    start = whole.index(b'"second"\n"third"') - 10
    for bit in range(8 * start, 8 * (start + 10 + 16 + 6)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with suppress(StoreError):
            assert client.log("s") == log
        client.close()
