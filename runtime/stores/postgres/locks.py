"""The PostgreSQL store's single-writer locks. One connection holds the locks of all sessions that a store owns.

That connection holds one advisory lock, on a random token. A session is locked while its row has as its owner a token
that is locked. The server closes the connection once it has been idle for the lease time, which frees every session.

Sessions are taken and released on this same connection, and any failure closes it. So a statement with an unknown
outcome leaves nothing locked: the next connection has a new token, and takes back only the sessions in `_held`.

Every statement, here and in commit.py, locks rows in the order of their names, so replicas cannot deadlock.
"""

import secrets
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ....actors.errors import StoreError
from ....actors.ports.store import Lease
from ..formats import in_format
from .address import Address
from .database import Database, Row, numbers, texts
from .format import Format

_HEARTBEAT_SECONDS = 1.0
_CLAIMS_AT_ONCE = 1000
"""Small enough that the result fits the socket's buffer. Otherwise a frozen client would keep the rows locked."""

OWNER_GONE = "coalesce(pg_try_advisory_xact_lock_shared(s.<owner>), true)"
"""SQL for "the session `s` has no live owner". Its lock is shared, so one test never takes another for the owner."""

_FREE = f"(s.<owner> IS DISTINCT FROM %(token)s AND {OWNER_GONE})"
# `_FREE` is tested twice. The first test keeps a replica that polls for a busy session from locking that session's row.
_CLAIM = f"""
    WITH wanted AS (SELECT * FROM unnest(%(names)s::bytea[]) AS wanted (name)), won AS (
        INSERT INTO sessions AS s (name, <owner>)
        SELECT name, %(token)s FROM wanted
        WHERE coalesce((SELECT {_FREE} FROM sessions s WHERE s.name = wanted.name), true) ORDER BY name
        ON CONFLICT (name) DO UPDATE SET <epoch> = DEFAULT, <owner> = excluded.<owner> WHERE {_FREE}
        RETURNING name, <epoch> AS epoch, last_seq
    )
    SELECT string_agg(concat_ws(' ', array_position(%(names)s::bytea[], name) - 1, epoch, last_seq), ',') FROM won
"""
# Sets the sessions' owner. A crash of the server frees every session anyway, so this need not wait for the disk.
_SET_OWNER = """
    SET LOCAL synchronous_commit = off;
    UPDATE sessions SET <owner> = %(owner)s WHERE id = ANY (ARRAY(
        SELECT id FROM unnest(%(names)s::bytea[], %(epochs)s::bigint[]) AS held (name, epoch),
        LATERAL (SELECT id FROM sessions WHERE name = held.name AND <epoch> = held.epoch FOR NO KEY UPDATE) AS s
    ))
"""


class SessionLocks:
    token: int
    _held: dict[str, int]
    _heartbeat: threading.Thread | None

    def __init__(self, address: Address, format: Format) -> None:
        self._format = format
        settings = {"idle_session_timeout": str(int(address.lease_seconds * 1000))}
        self._database = Database(address, "presence", settings, in_child=self._forget)
        self._heartbeat_seconds = min(_HEARTBEAT_SECONDS, address.lease_seconds / 4)
        self._forget()

    def epoch_of(self, session: str) -> int | None:
        """The epoch at which this store locked the session, or None if it does not hold the session."""
        return self._held.get(session)

    def take(self, sessions: Sequence[str]) -> dict[str, Lease]:
        leases = {}
        with self._database.using("write to"):
            if self._heartbeat is None:
                self._heartbeat = threading.Thread(target=self._send_heartbeats, name="tellask-presence", daemon=True)
                self._heartbeat.start()
            self._connect()
            wanted = sorted(set(sessions).difference(self._held))
            for start in range(0, len(wanted), _CLAIMS_AT_ONCE):
                names = wanted[start : start + _CLAIMS_AT_ONCE]
                ((won,),) = self._run(_CLAIM, {"names": texts(names), "token": self.token})
                for entry in won.split(",") if won else ():
                    position, epoch, last_seq = map(int, entry.split())
                    leases[names[position]] = Lease(epoch, last_seq)
            self._held.update((session, lease.epoch) for session, lease in leases.items())
        return leases

    def release(self, sessions: Sequence[str]) -> None:
        with suppress(StoreError), self._database.using("write to"):
            epochs = {session: self._held.pop(session) for session in sessions if session in self._held}
            if epochs and self._database.is_open():
                self._set_owner(epochs, None)

    def close(self) -> None:
        if self._heartbeat is not None:
            self._closing.set()
            self._heartbeat.join()
        with suppress(StoreError), self._database.using("close"):
            self._forget()
            if self._database.is_open():
                # Closing also frees the lock, but only some time after this method has returned.
                self._database.run_script("SELECT pg_advisory_unlock_all()")
            self._database.close()

    def _forget(self) -> None:
        self._held = {}
        self.token = 0
        self._heartbeat = None
        self._closing = threading.Event()

    def _connect(self) -> None:
        if not self._database.is_open():
            self._database.open()
            self.token = secrets.randbits(63)
            self._database.run_script("SELECT pg_advisory_lock(%(token)s::bigint)", {"token": self.token})
            if self._held:
                self._set_owner(self._held, self.token)

    def _set_owner(self, epochs: dict[str, int], owner: int | None) -> None:
        names = sorted(epochs)
        values = {"names": texts(names), "epochs": numbers(epochs[name] for name in names), "owner": owner}
        self._run(_SET_OWNER, values)

    def _run(self, script: str, values: Mapping[str, object]) -> list[Row]:
        database = self._database
        return self._format.run(database, lambda version: database.run_script(in_format(script, version), values))

    def _send_heartbeats(self) -> None:
        while not self._closing.wait(self._heartbeat_seconds):
            with suppress(StoreError), self._database.using("reach"):
                if self._database.is_open():
                    self._database.run_script("SELECT")
                elif self._held:
                    self._connect()
