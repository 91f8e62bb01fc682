"""A SQLite store's files: they must still exist when a commit is acknowledged, and keep nothing that was deleted."""

import random
import sqlite3
import subprocess
from contextlib import closing

import pytest
from store_support import Writer
from support import WAIT, Gate, completed, finish, topology

import tellask
from tellask import StoreError
from tellask.runtime.stores.sqlite import database, wal

SECRET = "the-card-is-4111"


def holds(folder, text):
    """Read by another process, since closing a store's file in this one would drop its locks."""
    return not subprocess.run(["grep", "-rqF", text, folder]).returncode


async def note(ctx, text):
    await ctx.set("note", text)
    return text


NOTES = topology(note=note, box=tellask.Entity(agent="note"))


@pytest.mark.parametrize("ending", ["", "-wal"])
@pytest.mark.parametrize("fate", ["deleted", "moved", "replaced"])
def test_nothing_is_acknowledged_once_the_file_is_gone(tmp_path, ending, fate):
    gate, acknowledged = Gate(), []

    async def work(ctx, input):
        await gate.wait()
        acknowledged.append(await ctx.emit("lost"))

    with tellask.System(tmp_path / "s.db") as system:
        run = system.start(topology(work=work), None)
        gate.reached()
        path = tmp_path / f"s.db{ending}"
        path.rename(tmp_path / "elsewhere") if fate == "moved" else path.unlink()
        if fate == "replaced":
            path.touch()
        gate.open()
        result = run.result().get(WAIT)
    assert (result.status, result.error.type, acknowledged) == ("interrupted", "StoreError", [])
    assert "deleted, moved or replaced while it was in use" in result.error.message


def test_a_deleted_store_is_not_made_again_behind_the_programs_back(tmp_path):
    with tellask.System(tmp_path / "s.db") as system:
        system.publish("s", 1).get(WAIT)
        (tmp_path / "s.db").unlink()
        for cause in "while it was in use", "it does not exist":
            with pytest.raises(StoreError, match=cause):
                system.publish("s", 2).get(WAIT)


def test_a_deleted_session_is_in_none_of_the_files(tmp_path):
    with tellask.System(tmp_path / "s.db") as system, tellask.System(tmp_path / "s.db") as other:
        for size in 1, 10_000, 1:
            completed(finish(system, NOTES, SECRET * size, session="gone"))
            completed(finish(other, NOTES, "stays", session="kept"))
        box = system.entity(NOTES, "box", "ann")
        box.ask(SECRET).get(WAIT)
        box.tell(SECRET, after=3600).get(WAIT)
        assert holds(tmp_path, SECRET)
        assert system.delete("gone").get(WAIT)
        assert system.delete(box.session).get(WAIT)
        assert not holds(tmp_path, SECRET)
        assert other.status("kept").get(WAIT).output == "stays"


@pytest.mark.slow
def test_a_vacuum_erases_the_pieces_of_deleted_sessions_that_sqlite_had_moved_between_pages(tmp_path, opened):
    rng, store = random.Random(0), opened(tmp_path / "s.db")
    writers = [Writer(store, f"s{number}") for number in range(40)]
    for _ in range(1500):
        writer = rng.choice(writers)
        text = f"<{writer.session}>".encode() * rng.choice([3, 30, 100, 2000] * 10 + [20_000])
        writer.append(events=(text,), marks=((str(rng.randrange(3)), text),))
    rng.shuffle(writers)
    for writer in writers[:30]:
        store.delete(writer.session, writer.epoch)
    with closing(sqlite3.connect(tmp_path / "s.db")) as connection:
        connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    writers[-1].append()
    assert [holds(tmp_path, f"<{writer.session}>") for writer in writers] == [False] * 30 + [True] * 10


def test_a_reader_that_keeps_deleted_text_in_the_files_is_warned_of(tmp_path, opened, caplog, monkeypatch):
    monkeypatch.setattr(wal, "EMPTY_SECONDS", 0)
    store = opened(tmp_path / "s.db")
    first, second = Writer(store, "a"), Writer(store, "b")
    first.append(events=(SECRET.encode(),))
    with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM events")
        store.delete("a", first.epoch)
    assert "is still in its files" in caplog.text
    store.delete("b", second.epoch)
    assert not holds(tmp_path, SECRET)


@pytest.mark.slow
def test_the_log_is_checkpointed_as_it_grows_and_never_while_another_could_write(tmp_path, opened, monkeypatch):
    could_write, connect = [], sqlite3.connect

    def watch(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(tmp_path / "s.db", timeout=0, isolation_level=None)) as other:
                try:
                    could_write.append(bool(other.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    could_write.append(False)

    def watched(*args, **options):
        connections.append(connection := connect(*args, **options))
        connection.set_trace_callback(watch)
        return connection

    connections = []
    monkeypatch.setattr(wal, "CHECKPOINT_BYTES", 512 << 10)  # So that the events are too small to be split.
    monkeypatch.setattr(database.sqlite3, "connect", watched)
    writer, sizes = Writer(opened(tmp_path / "s.db"), "s"), []
    for number in range(30):
        writer.append(events=(b"%8d" % number * (wal.CHECKPOINT_BYTES // 64),))
        sizes.append((tmp_path / "s.db-wal").stat().st_size)
    assert could_write == [False] * 4
    assert max(sizes) < 1.25 * wal.CHECKPOINT_BYTES
    with writer.store._database.writing() as connection:
        settings = "wal_autocheckpoint", "fullfsync", "secure_delete"
        assert [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in settings] == [0, 1, 1]
