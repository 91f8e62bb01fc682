"""Passes many rows to SQLite in few statements."""

import sqlite3
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import TypeAlias

from .database import transaction

Values: TypeAlias = tuple[object, ...]

# Limits for one statement. They bound memory, since a cached statement keeps its program and its last values.
_STATEMENT_ROWS = 2048
_STATEMENT_BYTES = 2 << 20


def insert(connection: sqlite3.Connection, view: str, rows: Sequence[Values]) -> None:
    """Insert all of the rows, or none. Each ends in its data, and the view must ignore a row of zeros."""
    template = f"INSERT INTO {view} VALUES {{}}"
    size = sum(map(len, map(itemgetter(-1), rows)))
    if not rows:
        return
    if size <= _STATEMENT_BYTES and len(rows) <= _max_rows(connection, len(rows[0])):
        connection.execute(*next(statements(connection, template, rows)))
    elif connection.in_transaction:
        _insert_many(connection, template, rows)
    else:
        with transaction(connection):
            _insert_many(connection, template, rows)


def statements(
    connection: sqlite3.Connection, template: str, rows: Sequence[Values]
) -> Iterator[tuple[str, list[object]]]:
    """Yield (SQL, values) that put the rows into `template`, in as few statements as SQLite's limits allow.

    Preparing a statement costs more than running it. So each is padded with rows of zeros to a power of two, which
    leaves a dozen distinct statements, and they all stay in the connection's cache.
    """
    if not rows:
        return
    width = len(rows[0])
    most = _max_rows(connection, width)
    for start in range(0, len(rows), most):
        part = rows[start : start + most]
        count = 1 << (len(part) - 1).bit_length()
        values = list(chain.from_iterable(part))
        values += [0] * (count * width - len(values))
        yield _sql(template, width, count), values


def _insert_many(connection: sqlite3.Connection, template: str, rows: Sequence[Values]) -> None:
    used = {}
    for sql, values in statements(connection, template, rows):
        connection.execute(sql, values)
        used[sql] = len(values)
    # Run each statement again with zeros. That inserts nothing, and frees the large values that the cache holds.
    for sql, count in used.items():
        connection.execute(sql, [0] * count)


def _max_rows(connection: sqlite3.Connection, width: int) -> int:
    # One row's worth of variables is left for the template's own.
    allowed = max(connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width - 1, 1)
    return min(1 << (allowed.bit_length() - 1), _STATEMENT_ROWS)


@cache
def _sql(template: str, width: int, count: int) -> str:
    return template.format(",".join([f"({','.join('?' * width)})"] * count))
