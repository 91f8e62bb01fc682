"""Whatever is done to a stored row, a caller gets `StoreError` or the right answer: no hang, and no other value."""

import json
import random
import re
import sqlite3
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
from click.testing import CliRunner
from starlette.testclient import TestClient
from store_support import sql
from support import WAIT, HookedStore, completed, finish, topology

import tellask
from tellask import StoreCorrupt, StoreError
from tellask.actors.services import store as store_actor
from tellask.cli import main

pytestmark = pytest.mark.logs_errors


def price():
    return 1000


async def order(ctx, waits):
    amount = await ctx.step(price)
    await ctx.set("total", ctx.state.get("total", 0) + amount)
    if waits:
        await ctx.receive()
    return amount


SHOP = topology(order=order, account=tellask.Entity(agent="order"))


def fill(where):
    """Gives each session's events."""
    with tellask.System(where) as system:
        for id in "ab":
            completed(finish(system, SHOP, False, session="done", request_id=id))
        assert finish(system, SHOP, True, session="waiting").status == "waiting"
        account = system.entity(SHOP, "account", "ann")
        account.ask(False, request_id="first").get(WAIT)
        account.tell(False, after=86400).get(WAIT)
        return {info.session: system.events(info.session).get(WAIT) for info in system.sessions().get(WAIT)}


def summary(result):
    if result.error and result.error.type in ("StoreError", "StoreCorrupt"):
        raise StoreError(result.error.message)
    return result.status, result.output, result.state


def go_on(system):
    run = system.attach(SHOP, "waiting")
    run.send("paid").get(WAIT)
    return run.result().get(WAIT)


def answers(system, logs):
    """What to ask, each with its right answer."""
    account = system.entity(SHOP, "account", "ann")
    for session, log in logs.items():
        yield lambda s=session: system.events(s).get(WAIT), log
        yield lambda s=session, n=len(log): list(islice(system.subscribe(s), n)), log  # noqa: B008
    yield lambda: summary(system.status("done").get(WAIT)), ("completed", 1000, {"total": 2000})
    yield lambda: summary(system.status("done", logs["done"][0].run).get(WAIT)), ("completed", 1000, {"total": 1000})
    yield lambda: system.status("waiting").get(WAIT).status, "waiting"
    yield lambda: summary(finish(system, SHOP, False, session="done")), ("completed", 1000, {"total": 3000})
    yield lambda: summary(go_on(system)), ("completed", 1000, {"total": 1000})
    yield lambda: account.state().get(WAIT), {"total": 1000}
    yield lambda: (account.ask(False).get(WAIT), account.state().get(WAIT)), (1000, {"total": 2000})


def count_errors(where, logs):
    errors = 0
    with tellask.System(where) as system:
        for ask, right in answers(system, logs):
            try:
                assert ask() == right
            except StoreError:
                errors += 1
    return errors


def checked(where, *arguments):
    result = CliRunner().invoke(main, ["log", "--check", "--store", where, *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def literal(where, data):
    return f"'\\x{data.hex()}'" if where.startswith("postgresql") else f"x'{data.hex()}'"


def flip_a_bit(where, rng):
    columns = "session", "first_seq", "last_seq", "checksum", "lines"
    row = dict(zip(columns, rng.choice(sorted(sql(where, f"SELECT {', '.join(columns)} FROM events"))), strict=True))
    if (column := rng.choice(columns)) == "lines":
        data = bytearray(row["lines"])
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        value = literal(where, data)
    else:
        value = row[column] ^ 1 << rng.choice([rng.randrange(4), rng.randrange(63)])
    this = f"session = {row['session']} AND last_seq = {row['last_seq']}"
    taken = f"session = {(row | {column: value})['session']} AND last_seq = {(row | {column: value})['last_seq']}"
    if column in ("session", "last_seq") and sql(where, f"SELECT 1 FROM events WHERE {taken}"):
        return flip_a_bit(where, rng)  # The primary key does not let SQL do that; the test on the file's bytes does.
    return sql(where, f"UPDATE events SET {column} = {value} WHERE {this}")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def new_place(request, tmp_path):
    numbers = iter(range(10**6))
    if request.param == "postgres":
        return request.getfixturevalue("postgres").url
    return lambda: str(tmp_path / f"{next(numbers)}.db")


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that a subscriber meets the damage after its first read."""
    monkeypatch.setattr(store_actor, "PAGE_BYTES", 300)


def test_an_undamaged_store_gives_every_answer_and_passes_the_check(shared):
    logs = fill(shared)
    assert checked(shared) == (0, "the log obeys every rule\n")
    assert count_errors(shared, logs) == 0


def flips(new_place, seeds):
    for seed in seeds:
        logs = fill(where := new_place())
        flip_a_bit(where, random.Random(seed))
        assert checked(where)[0] == 1, seed
        assert count_errors(where, logs), seed


@pytest.mark.slow
def test_a_flipped_bit_in_a_row_of_events_is_an_error(new_place):
    flips(new_place, range(6))


@pytest.mark.slow
@pytest.mark.parametrize("new_place", ["sqlite"], indirect=True)
def test_many_more_flipped_bits_are_errors(new_place):
    flips(new_place, range(6, 60))


@pytest.mark.parametrize(
    "new_place",
    [pytest.param("sqlite", marks=pytest.mark.slow), pytest.param("postgres", marks=pytest.mark.postgres)],
    indirect=True,
)
@pytest.mark.parametrize(("table", "key"), [("events", "last_seq"), ("marks", "key")])
def test_each_missing_row_gives_an_error_or_the_right_answers(new_place, table, key):
    for position in range(100):
        logs = fill(where := new_place())
        one = f"SELECT session, {key} FROM {table} ORDER BY session, {key} LIMIT 1 OFFSET {position}"
        if not sql(where, f"DELETE FROM {table} WHERE (session, {key}) IN ({one}) RETURNING 1"):
            break
        errors = count_errors(where, logs)
        assert table == "marks" or (errors and checked(where)[0] == 1)
    assert 3 < position < 99


def test_a_value_of_another_type_is_damage_that_no_subscriber_waits_out(tmp_path):
    logs = fill(where := str(tmp_path / "s.db"))
    # Not x'00', which SQLite reads as JSON's null since 3.45, and so as a row of format 1.
    sql(where, "UPDATE events SET checksum = x'ff' WHERE 13 BETWEEN first_seq AND last_seq")
    with tellask.System(where) as system, pytest.raises(tellask.StoreCorrupt):
        system.events("done").get(WAIT)
    assert count_errors(where, logs)


@pytest.mark.slow
def test_a_flipped_bit_in_the_pages_that_hold_events_gives_an_error_or_the_right_answers(tmp_path):
    logs = fill(original := str(tmp_path / "original.db"))
    with closing(sqlite3.connect(original)) as connection:
        rows = [lines for (lines,) in connection.execute("SELECT lines FROM events")]
    whole, rng = Path(original).read_bytes(), random.Random(0)
    for trial in range(100):
        # A row's header, rowid and numbers come just before its lines, and its checksum just after them.
        start = whole.index(lines := rng.choice(rows))
        data = bytearray(whole)
        data[start + rng.choice([-rng.randint(1, 14), len(lines) + rng.randrange(4)])] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{trial}.db").write_bytes(data)
        count_errors(path, logs)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ("DELETE FROM sessions WHERE name = 'done'", "events or marks of a session whose row is missing"),
        ("UPDATE sessions SET last_seq = 3 WHERE name = 'done'", "'done' has events outside those"),
        ("UPDATE sessions SET trimmed = 1 WHERE name = 'done'", "'done' has events outside those"),
        ("UPDATE sessions SET status = 'vaiting' WHERE name = 'waiting'", "the row of session 'waiting' is damaged"),
        ("UPDATE sessions SET status = 'failed' WHERE name = 'done'", "'done' is listed as failed"),
        ("UPDATE sessions SET topology = 'other' WHERE name = 'done'", "'done' is listed as completed in 'other'"),
        ("UPDATE marks SET value = '7' WHERE key = 'checkpoint'", "the mark 'checkpoint' of session 'done' does not"),
        ("DELETE FROM marks WHERE key <> 'checkpoint'", "session 'done' has lost the mark 'run:"),
        ("UPDATE mailbox_rows SET data = '7'", "of the mailbox '.*ann' does not match its checksum"),
        ("UPDATE mailboxes SET messages = 2", "does not have the rows that it records"),
        ("UPDATE mailboxes SET due = NULL", "does not have the rows that it records"),
        ("DELETE FROM mailboxes", "is missing, though it has rows"),
        ("UPDATE receipts SET position = position + 1", "the receipt .* does not match its checksum"),
    ],
)
def test_the_check_of_a_whole_store_names_the_damage(shared, damage, said):
    fill(shared)
    sql(shared, damage)
    status, output = checked(shared, "--json")
    assert status == 1
    assert any(re.search(said, finding["rule"]) for finding in json.loads(output)), output


LARGE = random.Random(0).randbytes(50_000).hex()
A_BLOB = "digest = (SELECT digest FROM blob_uses GROUP BY digest ORDER BY count(*) DESC, digest LIMIT 1)"


def fill_with_a_large_value(where):
    with tellask.System(where) as system:
        completed(finish(system, topology(echo=lambda ctx, text: text), LARGE, session="s"))
    assert checked(where) == (0, "the log obeys every rule\n")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (f"UPDATE blobs SET data = {{flipped}} WHERE {A_BLOB}", "a stored value of session 's' does not match its"),
        (f"UPDATE blobs SET digest = 'other' WHERE {A_BLOB}", "a stored value of session 's' does not match its"),
        (f"UPDATE blobs SET session = 9 WHERE {A_BLOB}", "stored values that nothing uses"),
        (f"DELETE FROM blobs WHERE {A_BLOB}", "session 's' has lost a stored value"),
        (f"DELETE FROM blob_uses WHERE {A_BLOB}", "session 's' does not record which stored values"),
        (
            "UPDATE events SET full_size = full_size + 1; UPDATE marks SET full_size = full_size + 1",
            "match its checksum",
        ),
        ("UPDATE events SET full_size = NULL; UPDATE marks SET full_size = NULL", "match its checksum"),
    ],
)
def test_a_damaged_or_lost_large_value_is_an_error(shared, opened, damage, said):
    fill_with_a_large_value(shared)
    data = bytearray(sql(shared, f"SELECT data FROM blobs WHERE {A_BLOB}")[0][0])
    data[500] ^= 1
    for statement in damage.format(flipped=literal(shared, data)).split(";"):
        sql(shared, statement)
    store = opened(shared)
    for read in lambda: store.read("s", 0, 9), lambda: store.mark("s", "checkpoint"):
        with pytest.raises(StoreCorrupt, match="of session 's'"):
            read()
    status, output = checked(shared)
    assert (status, said in output, checked(shared, "s")[0]) == (1, True, 1), output


@pytest.mark.parametrize(
    "damage", ["UPDATE blob_uses SET last_seq = 1", "DELETE FROM blob_uses WHERE holder <> 'events'"]
)
def test_the_check_finds_uses_by_which_trimming_would_free_too_much(shared, damage):
    fill_with_a_large_value(shared)
    sql(shared, damage)
    status, output = checked(shared)
    assert (status, "session 's' does not record which stored values" in output) == (1, True)


def test_the_check_of_one_session_looks_at_no_other(shared):
    fill(shared)
    sql(shared, "DELETE FROM events WHERE last_seq = (SELECT last_seq FROM sessions WHERE name = 'done')")
    assert checked(shared, "waiting") == (0, "the log obeys every rule\n")
    assert re.search("session 'done' has lost events between", checked(shared, "done")[1])


def test_a_log_is_not_cut_short_by_a_damaged_row_of_its_session(shared):
    fill(shared)
    sql(shared, "UPDATE sessions SET last_seq = 2 WHERE name = 'waiting'")
    with tellask.System(shared) as system, pytest.raises(StoreCorrupt, match=r"'waiting' has an event \d"):
        system.status("waiting").get(WAIT)


def test_damaged_mail_is_left_out(shared, opened):
    store = opened(shared)
    store.post("a", b"1000")
    store.post("b", b"1000")
    sql(shared, "UPDATE mail SET data = (SELECT data FROM mail WHERE address = 'b')")
    assert store.collect({"a", "b"}) == [("b", b"1000")]


def test_a_users_store_that_has_lost_the_end_of_a_log_is_an_error():
    class Forgetful(HookedStore):
        lost = False

        def read(self, session, after, limit):
            lines = super().read(session, after, limit)
            return [line for line in lines if not (self.lost and b"run_suspended" in line)]

    with tellask.System(store := Forgetful()) as system:
        end = finish(system, orders := topology(order=order), True, session="s").seq
    store.lost = True
    with tellask.System(store) as system:
        said = f"session 's' is damaged: it ends at event {end - 1}, and should end at {end}"
        for ask in system.status("s"), system.resume(orders, "s").result():
            with pytest.raises(StoreCorrupt, match=said):
                ask.get(WAIT)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE marks SET value = (SELECT value FROM marks WHERE key > 'sorted:' LIMIT 1) WHERE key > 'sorted:'",
        "DELETE FROM sessions WHERE name = 'done'",
    ],
    ids=["another run's value", "no session"],
)
def test_a_list_of_runs_is_not_made_from_a_damaged_index(shared, opened, damage):
    fill(shared)
    store, everything = opened(shared), [(b"", b"z")]
    assert len(store.sorted_marks(everything, 10)) == 3
    sql(shared, damage)
    with pytest.raises(StoreCorrupt, match=r"the mark 'sorted:.* does not match its checksum"):
        store.sorted_marks(everything, 10)


def test_a_stream_of_a_damaged_log_is_an_error_and_not_one_to_open_again(shared, caplog):
    fill(shared)
    sql(shared, "UPDATE events SET checksum = checksum + 1 WHERE first_seq = 1")
    with tellask.System(shared) as system, TestClient(tellask.App(SHOP, system=system, grace=0, a2a=False)) as http:
        assert [http.get(f"/sessions/done/{path}").status_code for path in ("stream", "timeline/stream")] == [503, 503]
    assert "of session 'done' do not match their checksum" in caplog.text
