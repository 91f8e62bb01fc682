"""A stored row that was damaged, moved or renumbered is an error, and never another value."""

import pytest
from store_support import Writer, put, row, sql

from tellask import StoreError
from tellask.runtime.stores import checksums


@pytest.fixture
def filled(shared, opened):
    store = opened(shared)
    writer = Writer(store, "s")
    for event in b"1", b"2", b"3":
        writer.append(events=(event,), marks=(("k", b"v"),))
    Writer(store, "t").append()
    put(store, row("a", b"v", due=1, name="n"), row("b", kind="failed"))
    return store


@pytest.mark.parametrize(
    ("damage", "session", "cause"),
    [
        (["UPDATE events SET lines = '7' WHERE last_seq = 2"], "s", "events 2 to 2 of session 's' do not match"),
        (["UPDATE events SET checksum = checksum + 1"], "s", "events 1 to 1 of session 's' do not match"),
        (
            [
                "DELETE FROM events WHERE last_seq = 2",
                "UPDATE events SET first_seq = 2, last_seq = 2 WHERE last_seq = 3",
            ],
            "s",
            "events 2 to 2 of session 's' do not match",
        ),
        (
            ["DELETE FROM events WHERE session = 2", "UPDATE events SET session = 2 WHERE last_seq = 1"],
            "t",
            "events 1 to 1 of session 't' do not match",
        ),
        (["DELETE FROM events WHERE last_seq = 3"], "s", "session 's' has lost events between 3 and 3"),
        (["DELETE FROM events"], "s", "session 's' has lost events between 1 and 3"),
    ],
)
def test_damaged_events_are_named(shared, filled, damage, session, cause):
    for statement in damage:
        sql(shared, statement)
    with pytest.raises(StoreError, match=f"cannot read the store .*: it is corrupt: {cause}"):
        filled.read(session, 0, 9)


@pytest.mark.parametrize(
    ("damage", "session", "key"), [("value = 'w'", "s", "k"), ("key = 'l'", "s", "l"), ("session = 2", "t", "k")]
)
def test_a_damaged_mark_is_named(shared, filled, damage, session, key):
    sql(shared, f"UPDATE marks SET {damage}")
    with pytest.raises(StoreError, match=f"the mark '{key}' of session '{session}' does not match"):
        filled.mark(session, key)


@pytest.mark.parametrize(
    "damage", ["data = 'w'", "position = 9", "due = due + 1", "name = NULL", "kind = 'signal'", "address = 'b'"]
)
def test_a_damaged_mailbox_row_is_named(shared, filled, damage):
    sql(shared, f"UPDATE mailbox_rows SET {damage} WHERE address = 'a'")
    with pytest.raises(StoreError, match=r"row \d of the mailbox '[ab]' does not match its checksum"):
        filled.peek([("a", 9), ("b", 9)], 9)


def test_trimming_does_not_give_damaged_events_a_new_checksum(shared, opened):
    store = opened(shared)
    writer = Writer(store, "s")
    writer.append(events=(b"1", b"2"))
    sql(shared, "UPDATE events SET lines = '1\n7'")
    with pytest.raises(StoreError, match="do not match their checksum"):
        store.trim("s", writer.epoch, 1, [])
    assert store.info("s").trimmed == 0


def test_trimmed_events_are_gone_from_the_table(shared, opened):
    store = opened(shared)
    writer = Writer(store, "s")
    writer.append(events=(b"1",))
    writer.append(events=(b"2", b"3"))
    store.trim("s", writer.epoch, 2, [])
    assert sql(shared, "SELECT first_seq, last_seq, lines FROM events") == [(3, 3, b"3")]


def test_the_checksums_are_part_of_the_format():
    found = checksums.of_chunk("s", 1, 2, bytes(20_000)), checksums.of_mark("s", "k", b"v"), checksums.of_row(row())
    assert found == (2972316623, 896686189, 3391210823)
