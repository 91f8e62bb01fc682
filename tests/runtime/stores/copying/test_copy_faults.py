"""A copy is whole, or it is refused and its target cannot be used."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from copy_support import GOLDEN, contents, during, fill, only
from store_support import Writer, put, row, sql
from support.postgres import PASSWORD, copy_format_1

from tellask import Refused, StoreCorrupt, StoreError, open_store
from tellask.actors.ports.mailbox import Edit
from tellask.runtime.stores.copying import tables
from tellask.runtime.stores.copying.copy import copy_store
from tellask.runtime.stores.sqlite.database import Database
from tellask.runtime.stores.sqlite.store import SqliteStore

KILLED = """
import contextlib, os, sys
from tellask.runtime.stores.copying.copy import copy_store
copy_store(*sys.argv[1:], lambda *_: contextlib.nullcontext(lambda _: os.kill(os.getpid(), 9)))
"""


def assert_unfinished(where):
    with pytest.raises(StoreError, match="`tellask copy` has not finished writing it") as raised:
        open_store(where)
    assert PASSWORD not in str(raised.value)


def assert_missing(where):
    with pytest.raises(StoreError, match="it does not exist"):
        open_store(where, create=False)


def assert_in_use(*route):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "IN_USE_SECONDS", 0.1)
        with pytest.raises(Refused, match="is in use; stop every process"):
            copy_store(*route)


def write(where, act):
    with closing(open_store(where)) as store:
        act(store)


@pytest.mark.parametrize(
    "route",
    [
        pytest.param("sqlite to sqlite", marks=pytest.mark.slow),
        pytest.param("sqlite to postgres", marks=pytest.mark.postgres),
    ],
    indirect=True,
)
def test_a_killed_copy_cannot_be_used_and_is_whole_after_another_though_the_source_went_on(route):
    source, target = route
    fill(source)
    assert subprocess.run([sys.executable, "-c", KILLED, *route]).returncode == -signal.SIGKILL
    assert_unfinished(target)
    with pytest.raises(StoreError, match="has not finished"):
        copy_store(target, source)
    with closing(open_store(source)) as store:
        Writer(store, "s9").append()
        store.delete("s8", Writer(store, "s8").epoch)
    copy_store(source, target)
    assert contents(target) == contents(source)


@pytest.mark.slow
@pytest.mark.usefixtures("small_pages")
def test_a_copy_that_stops_before_any_one_of_its_writes_is_finished_by_the_next(tmp_path, monkeypatch):
    source, writing = fill(str(tmp_path / "source.db")), Database.writing
    whole = contents(source)

    def copy_until(count, target):
        left = itertools.count(count, -1)
        with monkeypatch.context() as patch:
            patch.setattr(Database, "writing", lambda self: writing(self) if next(left) > 0 else sys.exit())
            copy_store(source, target)

    for count in itertools.count(1):
        target = str(tmp_path / f"{count}.db")
        try:
            copy_until(count, target)
            break
        except SystemExit:
            assert_unfinished(target)
        with pytest.raises(SystemExit):
            copy_until(min(count, 8), target)
        copy_store(source, target)
        assert contents(target) == whole
    assert count > 25


@pytest.mark.parametrize("which", [0, 1], ids=["source", "target"])
def test_a_store_that_is_open_elsewhere_is_refused_though_nothing_runs(route, which):
    fill(route[0])
    open_store(route[1]).close()
    with closing(open_store(route[which])):
        assert_in_use(*route)
    assert contents(route[1])["sessions"] == []


def test_a_live_run_shows_that_a_read_only_source_is_in_use(tmp_path, monkeypatch):
    source = str(tmp_path / "source.db")
    with closing(open_store(source)) as store:
        Writer(store, "live").append(status="running")
        monkeypatch.setattr(Database, "_why_read_only", lambda self: "it is read-only")
        assert_in_use(source, str(tmp_path / "target.db"))


CHANGES = {
    "a delivery": lambda store: Writer(store, "c").append(mailbox=Edit(take=(("c", 9),))),
    "a replaced timer": lambda store: put(store, row("asleep", kind="signal", due=7, name="wake")),
    "a trim": lambda store: store.trim("trimmed", Writer(store, "trimmed").epoch, 500, []),
    "a deletion": lambda store: store.delete("s9", Writer(store, "s9").epoch),
}


@pytest.mark.usefixtures("small_pages")
@pytest.mark.parametrize(("phase", "change"), list(zip(itertools.cycle(["copying", "verifying"]), CHANGES)))
@only("postgres to sqlite")
def test_a_source_that_changes_meanwhile_fails_the_copy(route, phase, change):
    source, target = route
    fill(source)
    with pytest.raises(Refused, match="changed while it was copied"):
        copy_store(source, target, during(phase, lambda: write(source, CHANGES[change])))
    assert_unfinished(target)
    copy_store(source, target)
    assert contents(target) == contents(source)


@only("sqlite to postgres")
def test_nobody_opens_the_target_meanwhile_and_a_second_copy_is_refused(route, tmp_path):
    source, target = route

    def intrude():
        assert_unfinished(target)
        assert_in_use(copy_format_1(GOLDEN / "format1.db", str(tmp_path / "other.db")), target)

    copy_store(fill(source), target, during("verifying", intrude))
    assert contents(target) == contents(source)


@pytest.mark.parametrize(
    ("statement", "where"),
    [
        ("UPDATE sessions SET created = 5 WHERE trimmed > 0", "the session 'trimmed'"),
        ("DELETE FROM receipts WHERE position = 8", "the table receipts"),
    ],
)
@pytest.mark.usefixtures("small_pages")
@only()
def test_a_target_that_does_not_keep_what_was_written_fails_the_verification(route, statement, where):
    source, target = route
    with pytest.raises(StoreError, match=f"differs from its source in {where}"):
        copy_store(fill(source), target, during("verifying", lambda: sql(target, statement)))
    assert_unfinished(target)


@pytest.mark.parametrize("act", [lambda store: Writer(store, "s9").append(), lambda store: put(store, row())])
@only()
def test_a_target_that_holds_anything_is_left_as_it_is(route, act):
    source, target = route
    write(target, act)
    before = contents(target)
    with pytest.raises(Refused, match="is not empty"):
        copy_store(fill(source), target)
    assert contents(target) == before


@only()
def test_a_target_that_is_written_just_before_it_is_claimed_stays_its_writers(route, monkeypatch):
    source, target = route
    fill(source)
    monkeypatch.setattr(SqliteStore, "require_mailboxes", lambda _: write(target, lambda store: put(store, row())))
    with pytest.raises(Refused, match="is not empty"):
        copy_store(source, target)
    assert [box.address for box in contents(target)["mailboxes"]] == ["a"]


@only("sqlite to postgres")
def test_an_earlier_copy_that_has_gone_on_is_not_overwritten(route):
    source, target = route
    copy_store(fill(source), target)
    write(target, CHANGES["a replaced timer"])
    before = contents(target)
    with pytest.raises(Refused, match="is not empty"):
        copy_store(source, target)
    assert contents(target) == before


def test_one_store_under_two_names_is_refused(shared):
    if "://" in fill(shared):
        others = [shared.replace("postgresql://", "postgres://") + "&lease=5"]
    else:
        os.symlink(shared, f"{shared}.soft")
        os.link(shared, f"{shared}.hard")
        others = [f"{shared}.soft", f"{shared}.hard"]
    for other in shared, *others:
        with pytest.raises(Refused, match="are the same store"):
            copy_store(shared, other)


@only("postgres to sqlite")
def test_a_missing_source_makes_no_store(route, project):
    done = project.call("copy", "--from", route[0], "--to", route[1])
    assert (done.status, done.out, "it does not exist" in done.err, PASSWORD in done.err) == (2, "", True, False)
    assert_missing(route[0])
    assert_missing(route[1])


@pytest.mark.parametrize(
    ("target", "cause"),
    [("memory", "ends with its process"), ("notes.txt", "not a SQLite database"), ("mysql://a:secret@b", "mysql://")],
)
def test_a_target_that_is_no_lasting_store_is_refused(project, target, cause):
    Path("notes.txt").write_text("mine")
    open_store("a.db").close()
    done = project.call("copy", "--from", "a.db", "--to", target)
    assert (done.status, cause in done.err, "secret" in done.err) == (2, True, False)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE events SET checksum = 1 WHERE last_seq = 600", "of session 'trimmed' do not match their checksum"),
        ("UPDATE mailboxes SET messages = 9", "does not have the rows"),
        ("UPDATE sessions SET created = NULL", "sessions.created has the wrong form"),
    ],
)
@only()
def test_a_damaged_source_gives_no_usable_target(route, statement, cause):
    source, target = route
    sql(fill(source), statement)
    with pytest.raises(StoreCorrupt, match=cause):
        copy_store(source, target)
    with pytest.raises(StoreError, match=r"has not finished|does not exist"):
        open_store(target, create=False)


def test_damage_to_events_that_have_no_checksum_is_noticed(tmp_path):
    source = copy_format_1(GOLDEN / "format1.db", str(tmp_path / "old.db"))
    sql(source, "UPDATE events SET lines = substr(lines, 2) WHERE first_seq = 1")
    with pytest.raises(StoreCorrupt, match="event 1 of session 'finished' is missing or cannot be read"):
        copy_store(source, str(tmp_path / "new.db"))


@pytest.mark.postgres
def test_an_empty_target_of_format_1_is_migrated_if_the_role_may(postgres, tmp_path):
    source, target = fill(str(tmp_path / "a.db")), copy_format_1(GOLDEN / "format1.db", postgres.url(schema="older"))
    sql(target, "TRUNCATE sessions, events, marks")
    postgres.sql(f"""
        CREATE ROLE of_older LOGIN PASSWORD '{PASSWORD}';
        GRANT USAGE ON SCHEMA older TO of_older;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA older TO of_older
    """)
    with pytest.raises(Refused, match="run `tellask migrate` as the role that owns its tables"):
        copy_store(source, target.replace("tester", "of_older"))
    assert contents(target)["sessions"] == []
    copy_store(source, target)
    assert contents(target) == contents(source)
