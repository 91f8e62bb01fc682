"""The actor that finds the mailboxes with work, and has their sessions deliver it.

It hears at once of the rows that this process commits, and its `Scanner` finds the others. It keeps nothing for an
idle entity or for a timer that is not due.
"""

import math
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

from ...topology.errors import TellaskError
from ...topology.topology import Topology
from ..agents.activation import RunConfig
from ..errors import Refused, SessionBusy, StoreCorrupt, StoreError, SystemClosed
from ..kernel.actor import LoopActor, Ref, Stop, Wake, ask, logger
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..log import mail
from ..log.addresses import Address
from ..log.failure import Failure
from ..message import Frozen
from ..ports.mailbox import Row
from ..ports.store import SessionInfo
from ..session.messages import CheckMailbox, Deliver, GetConfig, NotHosted, RowsAdded, Slept, Woke
from .hosts import Host, Hosts
from .mailbox_calls import RequireMailboxes
from .poller import HINT_SECONDS, INTERVAL_SECONDS
from .recovery import Recovery
from .scanner import Scan, Scanner
from .senders import AskTimedOut, RemoveMessage, Resend, Senders, SendMessage
from .store import StoreChanged

MAX_ACTIVE = 1000
"""How many mailboxes are served at a time. One that a live run has asked does not wait for a place."""
MAX_QUEUED = 10_000
"""How many more are remembered. A later scan finds the rest."""
SWEEP_SECONDS, RETRY_SECONDS = 2.0, 1.0


class AddHost(Frozen, frozen=True):
    """Answered once the topology's schedules are stored."""

    host: Host


class Settle(Frozen, frozen=True):
    """Look for all that is due, and finish what is under way here. Answered with whether any is still undelivered."""


class Drain(Frozen, frozen=True):
    """The system is closing: deliver nothing more."""


class _Delivered(Frozen, frozen=True):
    address: str


class _Retry(Frozen, frozen=True):
    address: str


class Delivery(LoopActor):
    parent: Ref

    def __init__(
        self, kernel: Kernel, parent: Ref, store: Ref, mailboxes: Ref, address: str, polls: bool, has_mailboxes: bool
    ) -> None:
        """`address` is where the answers to this system's own callers go."""
        super().__init__(kernel, parent)
        self._store = store
        self._polls = polls
        self._has_mailboxes = has_mailboxes
        self._hosts = Hosts()
        self._senders = Senders(self, store, mailboxes, address, self._row_added)
        self._scanner = Scanner(self, store, self._hosts, self._offer, self._senders.asks)
        self._recovery = Recovery(parent, store, self._hosts, self._resume)
        tasks = partial(TaskSet, SystemClosed, self._task_ended)
        self._edits, self._scans, self._searches, self._settling = tasks(), tasks(), tasks(), tasks()
        self._queue: OrderedDict[str, bool] = OrderedDict()
        """The addresses that wait for a place, each with whether it may have signals."""
        self._active: dict[str, list[Future[Any]]] = {}
        """By address, the replies to `Deliver` that are awaited."""
        self._failed: set[str] = set()
        """The addresses whose last delivery failed, until their retry."""
        self._scheduled: dict[str, Topology] = {}
        """By name, the hosted topologies that have `schedules`."""
        self._undeclared: set[str] = set()
        """Those of them whose schedules the store has failed to take."""
        self._swept_at = -math.inf
        self._scan_again = self._draining = self._stopping = False

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case RowsAdded(rows, error):
                for row in rows:
                    self._row_added(row, error)
            case _Delivered(address):
                self._delivered(address)
            case GetConfig(session, topology, tenant):
                self._find_config(session, topology, tenant, self.defer())
            case SendMessage(is_ask=True):
                self._edits.start(self, self._senders.ask(message, self.defer()), Future())
                self._scanner.scan_in(INTERVAL_SECONDS)
            case SendMessage():
                self._edits.start(self, self._senders.tell(message), self.defer())
            case RemoveMessage():
                self._edits.start(self, self._senders.remove(message), self.defer())
            case Resend():
                self._edits.start(self, self._senders.resend(message), self.defer())
            case AskTimedOut(token, text):
                self._edits.start(self, self._senders.time_out(token, text), Future())
            case CheckMailbox(address) | _Retry(address):
                self._failed.discard(address)
                self._enqueue(address, has_signals=True)
            case Slept(session, config):
                self._hosts.add_sleeper(session, config)
                self._scanner.skipped.pop(session, None)
                self._scanner.scan_in(INTERVAL_SECONDS)
            case Woke(session):
                self._hosts.remove_sleeper(session)
            case AddHost(host):
                self._hosts.add(host)
                self._edits.start(self, self._host(host), self.defer())
            case StoreChanged():
                self._scanner.scan_in(HINT_SECONDS)
            case Scan():
                self._scanner.fired(message)
                self._scan_again = True
            case Settle() if self._draining:
                raise SystemClosed
            case Settle():
                self._settling.start(self, self._settle(), self.defer())
            case Drain() | Stop():
                self._draining, self._stopping = True, isinstance(message, Stop)
                for tasks in (self._scans, self._searches, self._settling):
                    tasks.cancel()
        self._go_on()
        return None

    def clean_up(self) -> None:
        self._scanner.stop()
        for token in list(self._senders.asks):
            self._senders.end_ask(token, SystemClosed())

    def _task_ended(self) -> None:
        self.tell_self(Wake())

    def _go_on(self) -> None:
        if self._draining:
            if self._stopping and not (self._edits or self._scans or self._searches or self._settling):
                self.terminate()
            return
        while self._queue and len(self._active) < MAX_ACTIVE:
            self._deliver(Deliver(*self._queue.popitem(last=False)))
        if self._scan_again and not self._scans:
            self._scan_again = False
            self._scanner.cancel_soon()
            self._scans.start(self, self._scan(), Future())

    def _row_added(self, row: Row, error: Failure | None = None) -> None:
        """After an `error` the row may or may not be in the store."""
        if not row.topology:
            if error is None or error.type != SessionBusy.__name__:  # Otherwise the run's new owner will answer.
                self._senders.answer(row, StoreError(error.message) if error else None)
        elif row.kind == "failed":
            if error is None:
                failed = mail.message_of(row)
                logger.warning(
                    "a tell to %s has failed, and is kept as %s: %s", Address.of(row.address), failed.id, failed.error
                )
        elif row.due > self.kernel.now():
            self._scanner.scan_at(row.due)
        elif error:
            self._scanner.scan_in(INTERVAL_SECONDS)
        else:
            is_awaited = row.kind == "signal" or (row.name or "").startswith(mail.ASK)
            self._enqueue(row.address, has_signals=row.kind == "signal", at_once=is_awaited)

    def _offer(self, address: str) -> bool:
        is_news = not (address in self._queue or address in self._failed or len(self._active.get(address, ())) > 1)
        if is_news:
            self._enqueue(address, has_signals=True)
            self._go_on()
        return is_news

    def _enqueue(self, address: str, *, has_signals: bool, at_once: bool = False) -> None:
        if self._draining or (Address.of(address) and self._hosts.find(address, "") is None):
            return
        if at_once or (has_signals and address in self._active):
            self._deliver(Deliver(address, has_signals))
        elif address in self._queue or len(self._queue) < MAX_QUEUED:
            self._queue[address] = has_signals or self._queue.get(address, False)

    def _deliver(self, command: Deliver) -> Future[Any]:
        reply = ask(self.parent, command)
        self._active.setdefault(command.session, []).append(reply)
        self.tell_when_done(reply, _Delivered(command.session))
        return reply

    def _resume(self, info: SessionInfo) -> Future[Any]:
        return self._deliver(Deliver(info.session, has_signals=True, resume=True))

    def _delivered(self, address: str) -> None:
        replies = self._active[address]
        reply = replies.pop(next(n for n, each in enumerate(replies) if each.done))
        if not replies:
            del self._active[address]
        if isinstance(reply.error, StoreCorrupt):
            self._senders.end_asks_to(address, reply.error)
        match reply.error:
            case None if reply.get() == "more":
                self._enqueue(address, has_signals=False)
            case None if reply.get() == "interrupted":
                self._swept_at = -math.inf
            case None | SessionBusy() | SystemClosed():
                pass
            case NotHosted() | Refused() as error:
                if isinstance(error, Refused) and address not in self._scanner.skipped:
                    logger.error("the session %r cannot be resumed: %s", address, error)
                self._scanner.skipped[address] = None
            case error if address not in self._failed:
                logger.warning(
                    "nothing could be delivered to the session %r, and it is tried again: %s", address, error
                )
                self._failed.add(address)
                self.tell_later(RETRY_SECONDS, _Retry(address))
        self._scanner.scan_in(INTERVAL_SECONDS)

    def _find_config(self, session: str, topology: str, tenant: str | None, reply: Future[RunConfig]) -> None:
        if (host := self._hosts.find(session, topology)) is None:
            reply.fail(NotHosted())
        elif host.configure or host.admit:
            stop = self._active[session][0] if session in self._active and Address.of(session) is None else None
            self._searches.start(self, _configured(host, tenant, session, stop), reply)
        else:
            reply.resolve(host.config)

    async def _host(self, host: Host) -> None:
        self._scanner.skipped.clear()
        self._recovery.refused.clear()
        self._scan_again, self._swept_at = True, -math.inf
        self._go_on()
        topology = host.config.topology
        try:
            if topology.entities:
                await ask(self._store, RequireMailboxes())
                self._scheduled.pop(topology.name, None)
                await self._senders.declare(topology, replacing=True)
                self._scheduled |= {topology.name: topology} if topology.schedules else {}
        except (Refused, StoreError) as error:  # Nobody may be waiting for the answer.
            logger.error("the entities of %r cannot be hosted: %s", topology.name, error)
            if isinstance(error, StoreError) and topology.schedules:
                self._scheduled[topology.name] = topology
                self._undeclared.add(topology.name)
            raise

    async def _scan(self) -> None:
        has_more = True
        try:
            if self.kernel.loop.time() >= self._swept_at + SWEEP_SECONDS:
                self._sweep()
            with suppress(StoreError):
                has_more = self._has_mailboxes and await self._scanner.scan()
                if self._polls and self._senders.asks:
                    await self._senders.collect()
        finally:
            if has_more or (self._polls and self._has_mailboxes):
                self._scanner.scan_in(INTERVAL_SECONDS)
            elif self._hosts.has_explicit or self._scheduled:
                self._scanner.scan_in(SWEEP_SECONDS)

    def _sweep(self) -> None:
        self._swept_at = self.kernel.loop.time()
        if self._hosts.topologies:
            self._searches.start(self, self._recovery.sweep(), Future())
        if self._scheduled:
            self._searches.start(self, self._declare_again(), Future())

    async def _declare_again(self) -> None:
        """A schedule goes when its entity is deleted, or when a replica with older code takes its tick."""
        for name, topology in list(self._scheduled.items()):
            await self._senders.declare(topology, replacing=name in self._undeclared)
            self._undeclared.discard(name)

    async def _settle(self) -> bool:
        await self._edits.join(None)
        self._sweep()
        has_more = self._has_mailboxes and await self._scanner.scan()
        await self._searches.join(None)
        await self._scans.join(None)
        self._go_on()
        # The clock may have moved on during the scan, to a time at which more is due.
        return has_more or self._scanner.is_due or bool(self._scans or self._queue or self._failed)


async def _configured(host: Host, tenant: str | None, session: str, stop: Future[object] | None) -> RunConfig:
    if host.admit and stop is not None:
        await host.admit(session, stop)
    try:
        return await host.configure(tenant, session) if host.configure else host.config
    except Exception as error:
        logger.exception("the deps of the session %r could not be made", session)
        raise TellaskError(f"its deps could not be made: {Failure.of(error).cause}") from None
