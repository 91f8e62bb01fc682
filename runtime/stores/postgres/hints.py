"""LISTEN and NOTIFY, on a connection and a thread of their own. A hint that is lost costs only time.

A NOTIFY inside each commit would hold one lock of the whole server until that commit was on disk, and so put the
commits of all replicas in single file. And a server that is stuck sending hints to a frozen process does not run
its idle timer, so the connection that holds the locks must not be the one that listens.
"""

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ....actors.errors import StoreError
from ....actors.kernel.forks import ForkGuard
from .address import Address
from .link import Link, Selector

_GAP_SECONDS = 0.02
"""The least time between two hints from one process."""
_RETRY_SECONDS = 1.0


class Hints:
    _callbacks: tuple[Callable[[], None], ...]
    _thread: threading.Thread | None
    _due: bool
    _senders: set[int]

    def __init__(self, address: Address) -> None:
        self._link = Link(address, "hints", {"synchronous_commit": "off", "idle_session_timeout": "0"})
        self._channel = f'"{address.schema}"'
        self._bell: tuple[socket.socket, ...] = ()
        self._guard = ForkGuard(in_child=self._forget)
        self._forget()

    def follow(self, callback: Callable[[], None], on: bool) -> None:
        with self._guard:
            others = tuple(each for each in self._callbacks if each != callback)
            self._callbacks = (*others, callback) if on else others
            if on:
                self._ring()

    def give(self) -> None:
        """Tell the other processes, soon, that something has changed."""
        if not self._due:
            with self._guard:
                self._due = True
                self._ring()

    def close(self) -> None:
        if (thread := self._thread) is not None:
            self._closing.set()
            with self._guard:
                self._ring()
            thread.join()
        with self._guard:
            self._forget()
        self._link.close()

    def _forget(self) -> None:
        for end in self._bell:
            end.close()
        self._bell = ()
        self._callbacks = ()
        self._thread = None
        self._closing = threading.Event()
        self._due = False

    def _ring(self) -> None:
        if self._thread is None:
            self._bell = socket.socketpair()
            self._bell[0].setblocking(False)
            self._thread = threading.Thread(target=self._serve, name="tellask-hints", daemon=True)
            self._thread.start()
        with suppress(BlockingIOError):
            self._bell[0].send(b".")

    def _serve(self) -> None:
        while not self._closing.is_set():
            try:
                descriptor, gave, heard = self._exchange()
            except StoreError:
                self._closing.wait(_RETRY_SECONDS)
                continue
            for callback in self._callbacks if heard else ():
                callback()
            if gave:
                self._closing.wait(_GAP_SECONDS)
            with Selector() as selector:
                selector.register(descriptor, selectors.EVENT_READ)
                bell = selector.register(self._bell[1], selectors.EVENT_READ)
                if any(key == bell for key, _ in selector.select()):
                    self._bell[1].recv(4096)

    def _exchange(self) -> tuple[int, bool, bool]:
        """The descriptor to watch, whether a hint was given, and whether one was heard."""
        with self._link.using("listen to"):
            if (connection := self._link.connection) is None:
                connection = self._link.open()
                connection.add_notify_handler(lambda notice: self._senders.add(notice.pid))
                self._senders = {0}  # Whatever was said meanwhile was missed.
                self._link.say(f"LISTEN {self._channel}")
            if gave := self._due:
                self._due = False
                self._link.say(f"NOTIFY {self._channel}")
            connection.pgconn.consume_input()
            while notice := connection.pgconn.notifies():
                self._senders.add(notice.be_pid)
            senders, self._senders = self._senders, set()
            return connection.fileno(), gave, bool(senders - {connection.pgconn.backend_pid})
