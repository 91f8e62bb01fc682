"""The locks of all the sessions that one store object owns, on one connection.

That connection holds one advisory lock, on a random token. A session is locked while the token in its `owner`
column is. The server ends the connection once it has been silent for the lease time, which frees them all.

Sessions are taken and released on this same connection, and any failure closes it. So a statement whose outcome is
unknown leaves nothing locked: the next connection has a new token, and takes back only what is known to be held.

Every statement locks rows in the order of their names, here and in a commit, so replicas cannot deadlock.
"""

import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress

from ....actors.errors import StoreError
from ....actors.ports.store import Lease
from .address import Address
from .link import Link, numbers, texts

_BEAT_SECONDS = 1.0
_CLAIMS_AT_ONCE = 1000
"""The answer must fit in the socket's buffer, or a frozen process would keep the server waiting with rows locked."""

GONE = "coalesce(pg_try_advisory_xact_lock_shared(owner), true)"
"""Whether a session has no live owner. Those who ask share the lock, so none takes another for the owner."""

_FREE = f"(owner IS DISTINCT FROM %(token)s AND {GONE})".replace("owner", "s.owner")
# The first test keeps those who wait for a session from locking its row.
_CLAIM = f"""
    WITH wanted AS (SELECT * FROM unnest(%(names)s::bytea[]) AS wanted (name)), won AS (
        INSERT INTO sessions AS s (name, owner)
        SELECT name, %(token)s FROM wanted
        WHERE coalesce((SELECT {_FREE} FROM sessions s WHERE s.name = wanted.name), true) ORDER BY name
        ON CONFLICT (name) DO UPDATE SET epoch = DEFAULT, owner = excluded.owner WHERE {_FREE}
        RETURNING name, epoch, last_seq
    )
    SELECT string_agg(concat_ws(' ', array_position(%(names)s::bytea[], name) - 1, epoch, last_seq), ',') FROM won
"""
# A crash of the server frees every session anyway, so this need not wait for the disk.
_HAND_OVER = """
    SET LOCAL synchronous_commit = off;
    UPDATE sessions SET owner = %(owner)s WHERE id = ANY (ARRAY(
        SELECT id FROM unnest(%(names)s::bytea[], %(epochs)s::bigint[]) AS held (name, epoch),
        LATERAL (SELECT id FROM sessions WHERE name = held.name AND epoch = held.epoch FOR NO KEY UPDATE) AS s
    ))
"""


class Presence:
    _held: dict[str, int]
    _heart: threading.Thread | None

    def __init__(self, address: Address) -> None:
        settings = {"idle_session_timeout": str(int(address.lease_seconds * 1000))}
        self._link = Link(address, "presence", settings, in_child=self._forget)
        self._beat_seconds = min(_BEAT_SECONDS, address.lease_seconds / 4)
        self._forget()

    def epoch_of(self, session: str) -> int | None:
        """The epoch with which the session was taken here, unless it has been released."""
        return self._held.get(session)

    def take(self, sessions: Sequence[str]) -> dict[str, Lease]:
        leases = {}
        with self._link.using("write to"):
            if self._heart is None:
                self._heart = threading.Thread(target=self._beat, name="tellask-presence", daemon=True)
                self._heart.start()
            self._appear()
            wanted = sorted(set(sessions).difference(self._held))
            for start in range(0, len(wanted), _CLAIMS_AT_ONCE):
                names = wanted[start : start + _CLAIMS_AT_ONCE]
                ((won,),) = self._link.say(_CLAIM, {"names": texts(names), "token": self._token})
                for entry in won.split(",") if won else ():
                    position, epoch, last_seq = map(int, entry.split())
                    leases[names[position]] = Lease(epoch, last_seq)
            self._held.update((session, lease.epoch) for session, lease in leases.items())
        return leases

    def release(self, sessions: Sequence[str]) -> None:
        with suppress(StoreError), self._link.using("write to"):
            epochs = {session: self._held.pop(session) for session in sessions if session in self._held}
            if epochs and self._link.is_open():
                self._hand_over(epochs, None)

    def close(self) -> None:
        if self._heart is not None:
            self._closing.set()
            self._heart.join()
        with suppress(StoreError), self._link.using("close"):
            self._forget()
            if self._link.is_open():
                # The server would do it too, but only some time after this call has returned.
                self._link.say("SELECT pg_advisory_unlock_all()")
            self._link.close()

    def _forget(self) -> None:
        self._held = {}
        self._token = 0
        self._heart = None
        self._closing = threading.Event()

    def _appear(self) -> None:
        if not self._link.is_open():
            self._link.open()
            self._token = secrets.randbits(63)
            self._link.say("SELECT pg_advisory_lock(%(token)s::bigint)", {"token": self._token})
            if self._held:
                self._hand_over(self._held, self._token)

    def _hand_over(self, epochs: dict[str, int], owner: int | None) -> None:
        names = sorted(epochs)
        values = {"names": texts(names), "epochs": numbers(epochs[name] for name in names), "owner": owner}
        self._link.say(_HAND_OVER, values)

    def _beat(self) -> None:
        while not self._closing.wait(self._beat_seconds):
            with suppress(StoreError), self._link.using("reach"):
                if self._link.is_open():
                    self._link.say("SELECT")
                elif self._held:
                    self._appear()
