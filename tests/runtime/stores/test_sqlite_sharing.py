"""One SQLite store among several stores and processes."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from store_peer import Client, running_peer

from tellask.actors.errors import SessionBusy, StoreError
from tellask.runtime.stores.sqlite import database, locks

BUSY = "SessionBusy: session 's' is in use by another writer"


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "sessions.db")


@pytest.fixture
def here(path):
    with closing(Client(path)) as client:
        yield client


@pytest.fixture
def there(path):
    with running_peer() as peer:
        assert peer.open(path) is None
        yield peer


def kill(peer):
    peer.process.kill()
    peer.process.wait()


def test_a_second_process_can_read_at_once_and_write_only_after_the_release(here, there):
    here.start("s")
    assert (there.acquire("s"), there.log("s"), there.status("s")) == (BUSY, [b"1"], "running")
    assert there.start("another") == 1
    here.store.release("s")
    assert (there.acquire("s"), there.append("s", b"2"), here.log("s")) == (1, 2, [b"1", b"2"])


def test_a_killed_writer_leaves_its_commits_and_frees_its_session_though_its_child_lives(here, there):
    there.start("s")
    there.leave_a_child()
    assert here.status("s") == "running"
    kill(there)
    assert here.status("s") == "interrupted"
    assert (here.acquire("s"), here.append("s", b"2"), here.log("s")) == (1, 2, [b"1", b"2"])


def test_commits_are_recovered_from_the_wal_when_the_only_process_is_killed(path, there):
    there.start("s")
    kill(there)
    assert os.path.getsize(f"{path}-wal") > 0
    with closing(Client(path, create=False)) as client:
        assert client.log("s") == [b"1"]


def test_an_owner_replaced_because_the_lock_file_was_removed_cannot_append(path, here, there):
    here.start("s")
    os.remove(f"{path}-lock")
    assert there.acquire("s") == 1
    with pytest.raises(SessionBusy, match="taken over"):
        here.append("s", b'"late"')
    assert (there.append("s", b"2"), here.log("s")) == (2, [b"1", b"2"])
    there.acquire("new")
    with pytest.raises(SessionBusy, match="in use"):
        here.acquire("new")


def test_stores_in_one_process_exclude_each_other_and_closing_one_keeps_the_locks_of_the_other(path, here, there):
    here.start("s")
    link = Path(path).with_name("link.db")
    link.symlink_to(path)
    with closing(Client(link)) as second:
        with pytest.raises(SessionBusy):
            second.acquire("s")
        second.start("t")
        second.store.release("s")
        assert second.status("s") == "running"
    assert (there.acquire("s"), there.acquire("t")) == (BUSY, 1)
    # If this process had lost its hold on the database, the other would now remove the -wal from under it.
    there.close()
    here.append("s", b"2")
    assert there.log("s") == [b"1", b"2"]


def test_sessions_whose_lock_bytes_collide_are_held_apart_in_one_process(here, monkeypatch):
    monkeypatch.setattr(locks, "_offset", lambda _: 7)
    here.start("a")
    here.start("b")
    here.store.release("a")
    assert (here.status("a"), here.status("b")) == ("interrupted", "running")


@pytest.mark.parametrize(("status", "taken_again"), [("completed", False), ("running", True)])
def test_a_run_that_ends_or_is_resumed_around_the_probe_is_not_interrupted(path, here, status, taken_again):
    here.start("s")
    with closing(Client(path)) as reader:
        probe = reader.store._locks.free

        def probe_between_two_owners(sessions):
            here.append("s", b"2", status=status)
            here.store.release("s")
            free = probe(sessions)
            if taken_again:
                here.acquire("s")
            return free

        reader.store._locks.free = probe_between_two_owners
        assert reader.status("s") == status


def test_a_reader_opens_and_reads_in_the_middle_of_a_write(path, here):
    here.start("s")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer, running_peer() as reader:
        writer.execute("BEGIN EXCLUSIVE")
        writer.execute("DELETE FROM events")
        assert (reader.open(path), reader.log("s"), reader.status("s")) == (None, [b"1"], "running")


def test_a_write_that_waits_too_long_fails_keeps_no_lock_and_can_be_repeated(path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    with closing(Client(path)) as client, closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="kept it locked"):
            client.acquire("s")
        other.execute("ROLLBACK")
        assert client.start("s") == 1


@pytest.mark.slow
def test_processes_that_create_one_store_at_once_all_succeed(tmp_path):
    with running_peer() as peer:
        for attempt in range(5):
            path = str(tmp_path / str(attempt) / "new" / "sessions.db")
            assert peer.create_at_once(path, 8) == [0] * 8
            with closing(Client(path)) as client:
                assert [client.log(str(n)) for n in range(8)] == [[b"1"]] * 8


def test_what_a_forked_child_commits_survives_its_parent_closing_the_store(path, there):
    there.start("parent")
    assert there.outlive_in_a_child(path) == 0
    assert (there.log("parent"), there.log("child")) == ([b"1"], [b"1", b"2"])


def test_a_forked_child_gets_a_lock_only_after_its_parent_releases_it(there):
    there.start("s")
    assert there.acquire_in_a_child("s", False) is False
    assert there.append("s", b"2") == 2
    assert there.acquire_in_a_child("s", True) is True


def test_a_thousand_locks_take_one_descriptor_and_closing_returns_them_all(path):
    def descriptors():
        ours = {file.stat().st_ino for file in Path(path).parent.iterdir()} | seen
        seen.update(ours)
        found = [entry for entry in Path("/dev/fd").iterdir() if entry.exists()]
        return sum(entry.stat().st_ino in ours for entry in found if entry.is_file())

    seen = set()
    with closing(Client(path)) as client:
        client.store.acquire([str(n) for n in range(1000)])
        assert descriptors() == len(["database", "wal", "shm", "lock"])
    assert descriptors() == 0
