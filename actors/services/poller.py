"""The actor that polls the store for what other processes do: logs that grow, and mail for this process.

Each poll is one message to the store, however many sessions are followed or live.
"""

import asyncio
from typing import Any

from ..kernel.actor import Ref, Service, Stop, Wake, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future, value_of
from ..message import Frozen
from .store import Poll, PollResult, StoreChanged

INTERVAL_SECONDS = 0.1
HINT_SECONDS = 0.01
"""The delay after a hint from the store, so that a busy database is not polled without pause."""


class WatchLog(Frozen, frozen=True):
    """Send `LogChanged`, once, when the session's log is longer than `seq`, or if that event `existed`, shorter."""

    ref: Ref
    session: str
    seq: int
    existed: bool


class LogChanged(Frozen, frozen=True):
    last_seq: int


class Listen(Frozen, frozen=True):
    """Send `Mail` to `ref` for all that is posted to this address, until `Unlisten`."""

    address: str
    ref: Ref


class Unlisten(Frozen, frozen=True):
    address: str


class Mail(Frozen, frozen=True):
    address: str
    data: bytes


class _Tick(Frozen, frozen=True):
    pass


class StorePoller(Service):
    def __init__(self, kernel: Kernel, parent: Ref, store: Ref) -> None:
        super().__init__(kernel, parent)
        self._store = store
        self._watches: dict[Ref, WatchLog] = {}
        self._listeners: dict[str, Ref] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._poll: Future[PollResult] | None = None
        self._hinted = False

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Listen(address, ref):
                self._listeners[address] = ref
            case Unlisten(address):
                self._listeners.pop(address, None)
            case WatchLog(ref):
                self._watches[ref] = message
            case StoreChanged() if not self._hinted:
                self._hinted = True
                self._cancel_timer()
            case _Tick() if not self._poll:
                self._cancel_timer()
                self._start_poll()
            case Wake() if self._poll:
                if result := value_of(self._poll):  # After an error, the next poll finds what this one missed.
                    self._report(result)
                self._poll = None
            case Stop():
                self.terminate()
                return None
        if not (self._timer or self._poll) and (self._watches or self._listeners):
            self._timer = self.tell_later(HINT_SECONDS if self._hinted else INTERVAL_SECONDS, _Tick())
        return None

    def clean_up(self) -> None:
        self._cancel_timer()

    def _start_poll(self) -> None:
        self._hinted = False
        self._watches = {ref: watch for ref, watch in self._watches.items() if ref.is_alive()}
        if self._watches or self._listeners:
            sessions = tuple({watch.session: None for watch in self._watches.values()})
            self._poll = ask(self._store, Poll(sessions, tuple(self._listeners)))
            self.tell_when_done(self._poll, Wake())

    def _report(self, result: PollResult) -> None:
        for address, data in result.mail:
            if listener := self._listeners.get(address):
                tell(listener, Mail(address, data))
        for ref, watch in list(self._watches.items()):
            end = result.ends.get(watch.session, 0)
            if end > watch.seq or (watch.existed and end < watch.seq):
                del self._watches[ref]
                tell(ref, LogChanged(end))

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
