"""Tells other replicas that the store has changed, by LISTEN and NOTIFY. A lost notification only delays them.

It has its own thread and connection. A NOTIFY inside a commit would hold a server-wide lock until the commit was on
disk, and so serialize all replicas' commits. The connection that holds the session locks must not listen either: a
server that is blocked sending notifications to a frozen process does not run the idle timer that ends its lease.
"""

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ....actors.errors import StoreError
from ....actors.kernel.forks import ForkGuard
from .address import Address
from .database import Database, Selector

_MIN_INTERVAL_SECONDS = 0.02
"""The shortest time between two notifications from one process."""
_RETRY_SECONDS = 1.0


class Notifier:
    _callbacks: tuple[Callable[[], None], ...]
    _thread: threading.Thread | None
    _due: bool
    _senders: set[int]

    def __init__(self, address: Address) -> None:
        self._database = Database(address, "hints", {"synchronous_commit": "off", "idle_session_timeout": "0"})
        self._channel = f'"{address.schema}"'
        self._wakeup: tuple[socket.socket, ...] = ()
        self._guard = ForkGuard(in_child=self._forget)
        self._forget()

    def subscribe(self, callback: Callable[[], None], on: bool) -> None:
        with self._guard:
            others = tuple(each for each in self._callbacks if each != callback)
            self._callbacks = (*others, callback) if on else others
            if on:
                self._wake_thread()

    def notify(self) -> None:
        """Tell the other processes, soon, that something has changed."""
        if not self._due:
            with self._guard:
                self._due = True
                self._wake_thread()

    def close(self) -> None:
        if (thread := self._thread) is not None:
            self._closing.set()
            with self._guard:
                self._wake_thread()
            thread.join()
        with self._guard:
            self._forget()
        self._database.close()

    def _forget(self) -> None:
        for end in self._wakeup:
            end.close()
        self._wakeup = ()
        self._callbacks = ()
        self._thread = None
        self._closing = threading.Event()
        self._due = False

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._wakeup = socket.socketpair()
            self._wakeup[0].setblocking(False)
            self._thread = threading.Thread(target=self._serve, name="tellask-hints", daemon=True)
            self._thread.start()
        with suppress(BlockingIOError):
            self._wakeup[0].send(b".")

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                descriptor, sent, received = self._exchange()
            except StoreError:
                self._closing.wait(_RETRY_SECONDS)
                continue
            for callback in self._callbacks if received else ():
                callback()
            if sent:
                self._closing.wait(_MIN_INTERVAL_SECONDS)
            with Selector() as selector:
                selector.register(descriptor, selectors.EVENT_READ)
                wakeup = selector.register(self._wakeup[1], selectors.EVENT_READ)
                if any(key == wakeup for key, _ in selector.select()):
                    self._wakeup[1].recv(4096)

    def _exchange(self) -> tuple[int, bool, bool]:
        """Send and receive notifications. Returns the socket, whether one was sent, and whether another's arrived."""
        with self._database.using("listen to"):
            if (connection := self._database.connection) is None:
                connection = self._database.open()
                connection.add_notify_handler(lambda notice: self._senders.add(notice.pid))
                self._senders = {0}  # Notifications were missed while disconnected, so act as if one had arrived.
                self._database.run_script(f"LISTEN {self._channel}")
            if sent := self._due:
                self._due = False
                self._database.run_script(f"NOTIFY {self._channel}")
            connection.pgconn.consume_input()
            while notice := connection.pgconn.notifies():
                self._senders.add(notice.be_pid)
            senders, self._senders = self._senders, set()
            return connection.fileno(), sent, bool(senders - {connection.pgconn.backend_pid})
