"""A connection to PostgreSQL that opens lazily, times out, survives a fork, and raises only `StoreError`."""

import os
import selectors
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeAlias
from zlib import crc32

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ....actors.errors import StoreCorrupt, StoreError
from ....actors.kernel.forks import ForkGuard
from ..refusals import Corrupt, Unusable
from .address import Address

Row: TypeAlias = tuple[Any, ...]

_OLDEST_SERVER = 14
_CONNECT_SECONDS = 5
_SLACK_SECONDS = 1.0
"""The client waits this much longer than the server's timeout, whose error proves that nothing was committed."""
# Prefer poll, since select fails on descriptors above 1023. Unlike epoll, neither needs a descriptor of its own.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_DAMAGE = (Corrupt, psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted)

_SETTINGS = """
    SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS wanted (name, value)
    WHERE (name, current_setting(name)) <> ('synchronous_commit', 'remote_apply')
"""


class _Connection(psycopg.Connection[Row]):
    timeout_seconds: float

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(_within(self.timeout_seconds, gen), *args, **kwargs)


def _within(seconds: float, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Put a deadline on a psycopg operation. TCP's timeouts miss a frozen server, since its kernel still answers."""
    deadline = time.monotonic() + seconds
    try:
        wanted = next(steps)
        while True:
            ready = yield wanted
            if not ready and time.monotonic() > deadline:
                raise Unusable(f"the server did not answer in {seconds:g} seconds")
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value


class Database:
    """A connection in autocommit mode, so the server never holds row locks while it waits for this process."""

    def __init__(
        self, address: Address, role: str, settings: Mapping[str, str], in_child: Callable[[], None] | None = None
    ) -> None:
        self._address = address
        self._role = role
        self._settings = settings
        self._in_child = in_child
        self._is_first_of_store = role == "store"
        self._open_lock = f"{int.from_bytes(b'open')}, {crc32(address.schema.encode()) >> 1}"
        """The keys of the advisory lock that every store object on this schema shares while it is connected."""
        self.connection: _Connection | None = None
        self.guard = ForkGuard(in_child=self._close_in_child)

    @contextmanager
    def using(self, verb: str) -> Iterator[None]:
        """Wrap every use of the connection. A failure closes the connection and is raised as a `StoreError`."""
        with self.guard:
            try:
                yield
            except BaseException as error:
                self.close()
                if not isinstance(error, psycopg.Error | Unusable | OSError):
                    raise
                cause = isinstance(error, psycopg.Error) and error.diag.message_primary
                line = " ".join((cause or str(error).partition("\n")[0]).split())
                kind = StoreCorrupt if isinstance(error, _DAMAGE) else StoreError
                raise kind(f"cannot {verb} the store {self._address.shown}: {line}") from None

    def is_open(self) -> bool:
        """Whether the connection is alive. Unless it listens, data on an idle connection means the server closed it."""
        if self.connection is not None:
            with Selector() as selector:
                selector.register(self.connection.fileno(), selectors.EVENT_READ)
                if selector.select(0):
                    self.close()
        return self.connection is not None

    def open(self) -> _Connection:
        address, lease = self._address, self._address.lease_seconds
        probe, lease_ms = str(max(1, int(lease / 3))), str(int(lease * 1000))
        defaults = {
            "fallback_application_name": f"tellask {self._role}",
            "keepalives_idle": probe,
            "keepalives_interval": probe,
            "tcp_user_timeout": lease_ms,
        }
        if "PGCONNECT_TIMEOUT" not in os.environ:
            defaults["connect_timeout"] = str(_CONNECT_SECONDS)
        if "PGTARGETSESSIONATTRS" not in os.environ:
            # A standby does not see the primary's advisory locks, so it would call every live run interrupted.
            defaults["target_session_attrs"] = "primary"
        options: dict[str, Any] = {**defaults, **conninfo_to_dict(address.for_driver), **address.secrets}
        connection = self.connection = _Connection.connect(autocommit=True, prepare_threshold=1, **options)
        connection.timeout_seconds = address.timeout_seconds + _SLACK_SECONDS
        if connection.info.server_version < _OLDEST_SERVER * 10_000:
            raise Unusable(f"it needs PostgreSQL {_OLDEST_SERVER} or later")
        if self._is_first_of_store:
            _refuse_transaction_pooling(connection, lambda: _Connection.connect(autocommit=True, **options))
            self._is_first_of_store = False
        settings = {
            "search_path": f'"{address.schema}"',
            "synchronous_commit": "on",
            "default_transaction_isolation": "read committed",
            "statement_timeout": str(int(address.timeout_seconds * 1000)),
            "tcp_keepalives_idle": probe,
            "tcp_keepalives_interval": probe,
            "tcp_user_timeout": lease_ms,
            # Force the use of indexes, or a plan that was cached while a table was empty would stay as the table grows.
            "enable_seqscan": "off",
            "enable_bitmapscan": "off",
            "enable_mergejoin": "off",
            "enable_hashjoin": "off",
            "plan_cache_mode": "force_generic_plan",
            "jit": "off",
            **self._settings,
        }
        connection.execute(_SETTINGS, (list(settings), list(settings.values())))
        if self._role == "store":
            connection.execute(f"SELECT pg_advisory_lock_shared({self._open_lock})")
        return connection

    def is_open_elsewhere(self, seconds: float) -> bool:
        """Whether another store object stays connected for this long."""
        with self.using("read"):
            if not self.is_open():
                self.open()
            try:
                wait = f"SET LOCAL lock_timeout = {seconds * 1000:.0f}; SET LOCAL statement_timeout = 0"
                self.run_script(f"{wait}; SELECT pg_advisory_xact_lock({self._open_lock})")
            except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                return True
            return False

    def run(self, statement: str, values: Mapping[str, object] | None = None) -> list[Row]:
        """Run a prepared statement, with no retry. Reconnects first if the connection was closed while idle."""
        connection = self.connection if self.is_open() and self.connection else self.open()
        cursor = connection.execute(statement, values, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def run_script(self, statements: str, values: Mapping[str, object] | None = None) -> list[Row]:
        """Run statements as one transaction, without reconnecting, and return the rows of the first.

        They are sent as a single message. `run` sends several, and between those the server's idle timer is off.
        """
        assert self.connection is not None
        with closing(psycopg.ClientCursor(self.connection)) as cursor:
            cursor.execute(statements, values)
            return cursor.fetchall() if cursor.rownumber is not None else []

    def close(self) -> None:
        with self.guard:
            connection, self.connection = self.connection, None
            if connection is not None:
                connection.close()

    def _close_in_child(self) -> None:
        """In a forked child, close the inherited socket without sending anything that ends the parent's session."""
        if self.connection is not None:
            with suppress(psycopg.Error), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.connection.fileno())
            self.close()
        if self._in_child:
            self._in_child()


def _refuse_transaction_pooling(connection: _Connection, connect: Callable[[], _Connection]) -> None:
    """Raise if a pooler shares server connections among clients. This sets nothing that could leak to the others."""

    def backend(client: _Connection) -> object:
        return client.execute("SELECT pg_backend_pid()", prepare=False).fetchone()

    # A pooler gives its clients process ids of its own making.
    if backend(connection) == (connection.info.backend_pid,):
        return
    with connect() as other:
        other.timeout_seconds = connection.timeout_seconds
        # Two in a row from each, so that a pool which takes its connections in turn shows too.
        seen = {(client is other, backend(client)) for client in (connection, connection, other, other) * 4}
    if len(seen) != 2 or len({pid for _, pid in seen}) != 2:
        raise Unusable(
            "it is behind a pooler in transaction or statement mode, such as PgBouncer with pool_mode = transaction, "
            "where locks and settings do not hold; connect directly, or through a pool in session mode"
        )


def numbers(values: Iterable[float]) -> str:
    """The literal of an array of numbers. Building it is much faster than letting the driver adapt a list."""
    return f"{{{','.join(map(repr, values))}}}"


def texts(values: Iterable[str | None]) -> str:
    """The literal of a bytea array. Text is stored as bytes, so it may hold NUL and sorts alike in every locale."""
    return "{" + ",".join("NULL" if value is None else f"\\\\x{value.encode().hex()}" for value in values) + "}"
