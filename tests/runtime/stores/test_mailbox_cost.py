"""No call works harder because other mailboxes, the rest of its own, or the rest of a log hold many rows."""

import sys
from contextlib import contextmanager

import pytest
from store_support import Writer, change, put, putting, row

from tellask.actors.ports.mailbox import Edit
from tellask.runtime.stores import MemoryStore, open_store
from tellask.runtime.stores.sqlite.store import SqliteStore

MANY = 3000
FAR = 1e9

_READ_BY_POSTGRES = """
    SELECT sum(pg_stat_get_tuples_returned(oid))::bigint FROM pg_class
    WHERE relnamespace = current_schema()::regnamespace
"""


@contextmanager
def counting(store, counts):
    """Count lines of Python, steps of SQLite, or the rows and index entries that PostgreSQL reads."""
    steps = []
    if isinstance(store, MemoryStore):

        def trace(*_):
            steps.append(1)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        yield
        sys.settrace(previous)
    elif isinstance(store, SqliteStore):
        store._database._connection.set_progress_handler(lambda: steps.append(1), 1)
        yield
        store._database._connection.set_progress_handler(None, 0)
    else:

        def total():
            store._client.read("SELECT pg_stat_force_next_flush()::text")
            return store._client.read(_READ_BY_POSTGRES)[0][0]

        # The connection that holds the locks reads too, and would report that at a time of its own.
        if (locks := store._locks._database).is_open():
            with locks.using("read"):
                locks.run("SELECT pg_stat_force_next_flush()::text")
        before = total()
        yield
        steps = range(total() - before)
    counts.append(len(steps))


def work_of_each_call(store, writer):
    counts = {}

    def measured(name, call, *arguments, **keywords):
        with counting(store, counts.setdefault(name, [])):
            return call(*arguments, **keywords)

    for blocked in True, False:
        request = putting(row(name="n"), receipt=(str(writer.last_seq), FAR), if_absent=True, max_messages=10**9)
        (last,) = measured("edit", store.edit, [request])
        first = measured("peek", store.peek, [("a", 1)], 5)[0][0]
        measured("find", store.find, "a", "n")
        measured("rows", store.rows, "a", "message", (0, last.position - 1), 1)
        measured("due", store.due, "t", 5, None, 1)
        measured("due after", store.due, "t", FAR, (FAR, "y"), 1)
        measured("mailbox", store.mailbox, ["a"])
        measured("mailboxes", store.mailboxes, "", "", 1)
        measured("expire", store.expire, 5, 5)
        edit = Edit(take=(("a", first.position),), put=(row(), row(due=FAR)), block=("a", "t", blocked))
        measured("commit", writer.append, mailbox=edit, status="completed")
        measured("take the last", change, store, take=(("a", last.position),))
        measured("read", store.read, "a", 0, 1)
        for status in "running", "interrupted":
            measured("sessions", store.sessions, "", status)
        measured("delete", store.delete, "d", Writer(store, "d").epoch)
        store.release("d")
    return {name: max(each) for name, each in counts.items()}


@pytest.mark.postgres
def test_the_work_does_not_grow_where_postgres_has_found_the_tables_empty(postgres, opened):
    assert_work_does_not_grow(opened(postgres.url()), analyzed=True)


def test_reading_a_page_costs_the_same_in_a_log_of_ten_times_the_size(store):
    writer, counts = Writer(store, "s"), []
    for size in 60, 600:
        while writer.last_seq < size:
            writer.append(marks=((str(writer.last_seq), b"v"),))
        with counting(store, counts):
            for after in 0, size - 20:
                assert len(store.read("s", after, store.fitting("s", after, 20, 10**6))) == 20
                assert store.fitting("s", after, 20, 30) < 20
            assert (store.mark("s", "7"), store.info("s").events) == (b"v", size)
    assert counts[1] < 1.2 * counts[0]


@pytest.mark.slow
def test_the_work_of_a_call_does_not_grow(store):
    assert_work_does_not_grow(store, analyzed=False)


def assert_work_does_not_grow(store, analyzed):
    def analyze():
        if analyzed:
            store._client.write("VACUUM ANALYZE mailboxes, mailbox_rows, receipts, sessions, events")

    analyze()  # PostgreSQL keeps the plans that it makes now, for empty tables.
    writer = Writer(store, "a")
    put(store, row(), row())
    work_of_each_call(store, writer)
    few = work_of_each_call(store, writer)
    names = [f"m{n}" for n in range(MANY)]
    store.edit([putting(row(name, due=FAR, name="n"), receipt=("id", FAR)) for name in names])
    store.edit([putting(row(due=FAR * (n % 2), name=str(n)), receipt=(f"id{n}", FAR)) for n in range(2 * MANY)])
    store.edit([putting(row(f"answer{n}", topology="", due=FAR)) for n in range(MANY // 3)])
    finished = map(Writer, [store] * MANY, names, store.acquire(names))
    store.commit([each.batch(status="completed") for each in finished])
    for _ in range(1 + analyzed):
        many = work_of_each_call(store, writer)
        assert {name: (few[name], count) for name, count in many.items() if count > 1.5 * few[name] + 30} == {}
        analyze()


def test_sqlite_runs_one_statement_for_a_commit_with_edits_and_for_a_peek_and_two_for_edits(tmp_path):
    store, names = open_store(tmp_path / "store.db"), [str(n) for n in range(8)]
    writers = list(map(Writer, [store] * len(names), names, store.acquire(names)))
    statements = set()
    store._database._connection.set_trace_callback(statements.add)
    positions = put(store, *map(row, names))
    store.peek([(name, 9) for name in names], 0)
    edits = [Edit(take=(taken,), block=(taken[0], "t", True)) for taken in zip(names, positions, strict=True)]
    store.commit([writer.batch(mailbox=edit) for writer, edit in zip(writers, edits, strict=True)])
    store.close()
    assert len([text for text in statements if not text.startswith("--")]) == 4
