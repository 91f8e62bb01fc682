"""The actor that watches the store for what other processes do: logs that grow, and mail for this one.

However many sessions are followed or live, each look is one message to the store.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from ..kernel.actor import LoopActor, Ref, ask, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..message import Frozen
from .store import Poll, PollResult, StoreChanged

LOOK_SECONDS = 0.1
HINT_SECONDS = 0.01
"""After a hint it waits this long, so that a busy database does not keep it looking."""


class WatchLog(Frozen, frozen=True):
    """Send `LogChanged`, once, when the session's log is longer than `seq`, or if that `existed`, shorter."""

    ref: Ref
    session: str
    seq: int
    existed: bool


class LogChanged(Frozen, frozen=True):
    """`seq` is the log's end."""

    seq: int


class Listen(Frozen, frozen=True):
    """From now on, hand over the mail for this address. With None, no longer."""

    address: str
    deliver: Callable[[bytes], None] | None


class _Due(Frozen, frozen=True):
    pass


class _Looked(Frozen, frozen=True):
    sighting: Future[PollResult]


class StorePoller(LoopActor):
    def __init__(self, kernel: Kernel, parent: Ref, store: Ref) -> None:
        super().__init__(kernel, parent)
        self._store = store
        self._expected: dict[Ref, WatchLog] = {}
        self._listeners: dict[str, Callable[[bytes], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._looking = self._hinted = False

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Listen(address, None):
                self._listeners.pop(address, None)
            case Listen(address, deliver) if deliver:
                self._listeners[address] = deliver
            case WatchLog(ref):
                self._expected[ref] = message
            case StoreChanged() if not self._hinted:
                self._hinted = True
                self._cancel_timer()
            case _Due() if not self._looking:
                self._cancel_timer()
                self._look()
            case _Looked(sighting):
                self._looking = False
                if sighting.error is None:  # Otherwise the next look finds what this one missed.
                    self._report(sighting.get())
        if not (self._timer or self._looking) and (self._expected or self._listeners):
            self._timer = self.tell_later(HINT_SECONDS if self._hinted else LOOK_SECONDS, _Due())
        return None

    def clean_up(self) -> None:
        self._cancel_timer()

    def _look(self) -> None:
        self._hinted = False
        self._expected = {ref: expect for ref, expect in self._expected.items() if ref.is_alive()}
        if self._expected or self._listeners:
            self._looking, ref = True, self.actor_ref
            sessions = tuple({expect.session: None for expect in self._expected.values()})
            sighting = ask(self._store, Poll(sessions, tuple(self._listeners)))
            sighting.on_done(lambda: tell(ref, _Looked(sighting)))

    def _report(self, sighting: PollResult) -> None:
        for address, data in sighting.mail:
            if deliver := self._listeners.get(address):
                deliver(data)
        for ref, expect in list(self._expected.items()):
            end = sighting.ends.get(expect.session, 0)
            if end > expect.seq or (expect.existed and end < expect.seq):
                del self._expected[ref]
                tell(ref, LogChanged(end))

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
