"""The steps that the tests of stores share."""

import sqlite3
import time
from contextlib import closing

import pytest

from tellask.actors.ports.mailbox import Edit, Request, Row
from tellask.actors.ports.store import Batch

# For a test that takes seconds. Its PostgreSQL case is not marked `slow`, since `make test-slow` needs no server.
slow_on_sqlite = pytest.mark.parametrize(
    "shared",
    [pytest.param("sqlite", marks=pytest.mark.slow), pytest.param("postgres", marks=pytest.mark.postgres)],
    indirect=True,
)


def numbered(first, count):
    return [b'{"seq":%d}' % seq for seq in range(first, first + count)]


class Writer:
    def __init__(self, store, session, lease=None):
        self.store = store
        self.session = session
        lease = lease or store.acquire([session])[0]
        self.epoch = lease.epoch
        self.last_seq = lease.last_seq

    def batch(self, count=1, **fields):
        first = self.last_seq + 1
        usual = {"epoch": self.epoch, "first_seq": first, "events": tuple(numbered(first, count)), "time": 1.0}
        return Batch(session=self.session, **usual | fields)

    def append(self, count=1, **fields):
        batch = self.batch(count, **fields)
        assert list(self.store.commit([batch])) == [None]
        self.last_seq += len(batch.events)


def kinds(answers):
    return [type(answer) for answer in answers]


def row(address="a", data=b"", kind="message", topology="t", **fields):
    return Row(address=address, topology=topology, kind=kind, data=data, **fields)


def putting(*rows, **conditions):
    return Request(edit=Edit(put=rows), **conditions)


def put(store, *rows):
    """Put each row with an edit of its own, and give their positions."""
    answers = store.edit([putting(each) for each in rows])
    assert {answer.outcome for answer in answers} == {"done"}
    return [answer.position for answer in answers]


def change(store, **edit):
    (answer,) = store.edit([Request(edit=Edit(**edit))])
    return answer


def data_of(rows):
    return [each.data for each in rows]


def due_now(store, now=0, topology="t"):
    return [address for _, address in store.due(topology, now, None, 10_000).mailboxes]


def sql(where, statement):
    """Run a statement on a store's tables, as their owner, and give its rows."""
    if not where.startswith("postgresql://"):
        with closing(sqlite3.connect(where, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
    import psycopg

    base, _, schema = where.partition("?schema=")
    with psycopg.connect(base, autocommit=True, options=f"-c search_path={schema}") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.rownumber is not None else []


def wait_for_lock_waiters(postgres, count):
    """The server tells nobody when a statement starts to wait."""
    deadline = time.monotonic() + 30
    while len(postgres.sql("SELECT DISTINCT pid FROM pg_locks WHERE NOT granted")) != count:
        assert time.monotonic() < deadline
