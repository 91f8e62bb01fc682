"""Callers' commands to a session, served in order by one coroutine that the session actor owns.

Only this coroutine waits, for the lock or the history. Agents' messages never stand in its line, and reads
leave it while it waits for another process.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ...topology.errors import TellaskError
from ..errors import Refused, SessionBusy, StoreError, SystemClosed, UnknownSession
from ..kernel.actor import LoopActor, Ref, ask, logger, tell
from ..kernel.future import Future
from ..kernel.tasks import TaskSet
from ..log.events import ApprovalDecided, Emitted, Event, MessageSent, decode_event
from ..log.history import History, run_mark
from ..log.result import Ack, Result
from ..log.run import wait_id
from ..ports.store import Lease
from ..services.store import Acquire, DeleteSession, GetInfo, ReadMark
from .journal import Journal
from .messages import (
    Attach,
    AwaitStop,
    Cancel,
    Close,
    Command,
    Control,
    CopyFrom,
    Decide,
    Delete,
    GetStatus,
    Opened,
    Pause,
    Publish,
    Resume,
    Send,
    Start,
)
from .reading import POLL_SECONDS, pages, read_events, read_history, read_status, read_stop
from .relay import Relay, Relayed
from .runs import UNFINISHED, Runs

OUTAGE_SECONDS = 30.0
"""How long the wait for a run that is live elsewhere outlasts a store that fails."""


class _Call(NamedTuple):
    command: Command
    reply: Future[Any]
    since: float
    run: str | None = None
    """Set when a cancel is tried again, so that it cannot hit a later run."""


class _Turn:
    """A run that is not open yet, and the commands that have come for it meanwhile."""

    def __init__(self, command: Start | Resume, reply: Future[Result]) -> None:
        self.command = command
        self.reply = reply
        self.followers: list[_Call] = []


class Desk:
    def __init__(
        self,
        owner: LoopActor,
        store: Ref,
        journal: Journal,
        runs: Runs,
        relay: Relay | None,
        changed: Callable[[], None],
    ) -> None:
        self._owner = owner
        self._store = store
        self._journal = journal
        self._runs = runs
        self._relay = relay
        self._closing: Future[None] = Future()
        """Answered as soon as `Close` is in the line, so that it does not stand behind a slow relay."""
        self._id = journal.session
        self._line: deque[_Call] = deque()
        self._relaying = False
        self._turns: dict[Future[Opened | None], _Turn] = {}
        self._changed = changed
        self._clerk: asyncio.Task[None] | None = None
        self._readers = TaskSet(SystemClosed, changed)
        self._closed: Future[None] = Future()

    @property
    def needs_lock(self) -> bool:
        return bool(self._runs.live or self._clerk or self._line or self._turns)

    @property
    def busy(self) -> bool:
        return self.needs_lock or bool(self._readers)

    def submit(self, command: Command, reply: Future[Any]) -> None:
        self._enqueue(_Call(command, reply, self._owner.kernel.loop.time()))
        if isinstance(command, Close):
            self._closing.resolve()

    def serve(self) -> None:
        if not self._clerk and (self._line or (self._turns and not self._runs.live)):
            self._clerk = self._owner.start_task(self._serve())

    def _enqueue(self, call: _Call) -> None:
        if self._relaying and isinstance(call.command, GetStatus | Attach):
            self._read(call.command, call.reply)
        else:
            self._line.append(call)

    async def _serve(self) -> None:
        while True:
            if self._line or self._turns:  # Waiting with nothing to do would keep the lock past the run's end.
                await self._steady()
            command: Command
            if self._turns and not self._runs.live:
                turn = self._turns.pop(next(iter(self._turns)))
                self._line.extendleft(reversed(turn.followers))
                command, reply, work = turn.command, turn.reply, self._open(turn.command, turn.reply)
            elif self._line:
                call = self._line.popleft()
                command, reply, work = call.command, call.reply, self._execute(call)
            else:
                # At once, not when the task is done: the flush that is on its way must see that the lock may go.
                self._clerk = None
                self._changed()
                return
            try:
                await work
            except Exception as error:
                if not isinstance(error, TellaskError):
                    logger.exception("the session %r failed on %s", self._id, type(command).__name__)
                if isinstance(command, Start | Resume):
                    self._journal.answer(command.ticket.opened, error)
                self._journal.answer(reply, error)

    async def _execute(self, call: _Call) -> None:
        command, reply = call.command, call.reply
        journal, live = self._journal, self._runs.live
        match command:
            case Publish():
                await self._acquire()
                journal.append(Emitted(run=None, branch="", data_json=command.data), ack=reply)
            case Start() if live and command.run == live.run.id:
                self._runs.attach(command.ticket, reply)
            case Resume() if live and not live.halt:
                self._runs.attach(command.ticket, reply)
            case Start() | Resume():
                if not (live and await self._is_repeat(command, reply)):
                    self._turns[command.ticket.opened] = _Turn(command, reply)
            case Control():
                await self._control(command, call)
            case Relayed(order=order) if live:
                control = order.command(self._id)
                self._runs.acknowledge(control, reply, await self._steer(control, run=order.run))
            case GetStatus() if live and journal.history and command.run in (None, live.run.id):
                journal.answer(reply, journal.history.result(self._id))
            case Attach() if live and command.run in (None, live.run.id):
                journal.answer(command.ticket.opened, Opened(live.run.id, live.run.started.seq - 1))
            case GetStatus() | Attach():
                self._read(command, reply)
            case Delete():
                journal.answer(reply, await self._delete(command.before))
            case CopyFrom():
                await self._copy(command)
                journal.answer(reply, self._id)
            case Close():
                self._closed.resolve()
                if live:
                    live.drain("interrupted", grace=command.grace)

    def _read(self, command: GetStatus | Attach, reply: Future[Any]) -> None:
        if isinstance(command, GetStatus):
            self._readers.start(self._owner, self._status(command.run), reply)
        else:
            self._readers.start(self._owner, self._find(command.run), command.ticket.opened)

    async def _open(self, command: Start | Resume, reply: Future[Result]) -> None:
        if self._closed.done:
            raise SystemClosed
        if isinstance(command, Resume):
            await self._load(whole_run=True)
            self._runs.resume(command, reply)
        elif not await self._is_repeat(command, reply):
            await self._load(whole_run=False)
            # Another process may have made the run between the first look and the lock.
            if not await self._is_repeat(command, reply):
                self._runs.start(command, reply)

    async def _is_repeat(self, command: Start | Resume, reply: Future[Result]) -> bool:
        """If the log holds a run with this request id, give the caller that run."""
        if isinstance(command, Resume) or command.request_id is None:
            return False
        await self._journal.settled()
        first_seq = await ask(self._store, ReadMark(self._id, run_mark(command.run)))
        if first_seq is not None:
            command.ticket.opened.resolve(Opened(command.run, int(first_seq) - 1))
            self._readers.start(self._owner, self._stop(command.run), reply)
        return first_seq is not None

    async def _control(self, command: Control, call: _Call) -> None:
        reply, run = call.reply, call.run
        if command.ticket:
            if turn := self._turns.get(command.ticket.opened):
                await self._before_turn(turn, call)
                return
            opened = await command.ticket.opened
            await self._steady()
            if opened is None:
                self._answer_withdrawn(command, reply)
                return
            run = opened.run
        live = self._runs.live
        if isinstance(command, AwaitStop):
            if live and live.run.id == run:
                live.callers.append(reply)
            else:
                self._readers.start(self._owner, self._stop(run), reply)
            return
        try:
            ack = await self._steer(command, run=run)
        except SessionBusy:
            if self._relay is None:
                raise
            ack = await self._send_away(self._relay, command, run, call.since)
        else:
            if isinstance(command, Cancel) and call.run is None and (history := self._journal.history):
                reply = self._again_if_replaced(call._replace(command=command, run=run or history.last_run))
        self._runs.acknowledge(command, reply, ack)

    def _again_if_replaced(self, call: _Call) -> Future[None]:
        """An owner learns that it was replaced only when its commit is refused."""
        attempt: Future[None] = Future()

        def settle() -> None:
            if isinstance(attempt.error, SessionBusy):
                self._line.appendleft(call)
                self.serve()
            else:
                attempt.pipe(call.reply)

        attempt.on_done(settle)
        return attempt

    async def _send_away(self, relay: Relay, command: Control, run: str | None, since: float) -> Ack | None:
        self._relaying = True
        try:
            for _ in range(len(self._line)):
                self._enqueue(self._line.popleft())
            # An order may arrive twice, and must not then hit the session's next run.
            run = run or (await self._status(None)).run
            return await relay.send(command, run, since, partial(self._steer, run=run), self._closing)
        finally:
            self._relaying = False

    async def _steer(self, command: Control, *, run: str | None) -> Ack | None:
        await self._load(whole_run=True)
        try:
            return self._runs.control(command, run)
        except Refused:
            history = self._journal.history
            if history and run not in (None, history.last_run) and (ack := await self._first_ack(command, run)):
                return ack
            raise

    async def _first_ack(self, command: Control, run: str | None) -> Ack | None:
        """What a repeated command got the first time, from an earlier run, whose record is no longer in memory."""
        if isinstance(command, Send) and command.request_id is None:
            return None
        await self._journal.settled()
        async for page in pages(self._store, self._id, 0):
            for event in map(decode_event, page):
                if event.run == run and _came_of(event, command):
                    return Ack(event.seq)
        return None

    async def _before_turn(self, turn: _Turn, call: _Call) -> None:
        """Commands wait with their run, except for a cancel. A new run that is cancelled never reaches the log."""
        if not isinstance(call.command, Cancel):
            turn.followers.append(call)
        elif isinstance(turn.command, Resume):
            await self._control(Cancel(self._id, None), call)
        else:
            run = turn.command.run
            for twin in [each for each in self._turns.values() if getattr(each.command, "run", None) == run]:
                del self._turns[twin.command.ticket.opened]
                twin.command.ticket.opened.resolve(None)
                self._answer_withdrawn(twin.command, twin.reply)
                for follower in twin.followers:
                    self._answer_withdrawn(follower.command, follower.reply)
            call.reply.resolve(None)

    def _answer_withdrawn(self, command: Command, reply: Future[Any]) -> None:
        if isinstance(command, Start | Resume | AwaitStop):
            reply.resolve(Result(session=self._id, run=None, status="cancelled"))
        elif isinstance(command, Pause | Cancel):
            reply.resolve(None)
        else:
            reply.fail(Refused("the run was cancelled before it began"))

    async def _delete(self, before: float | None) -> bool:
        if self._runs.live:
            if before is None:
                raise Refused(f"the session {self._id!r} has a live run; cancel it first")
            return False
        lease = await self._acquire()
        await self._journal.settled()
        info = await ask(self._store, GetInfo(self._id))
        if info is None or (before is not None and (info.updated >= before or info.status in UNFINISHED)):
            return False
        try:
            await ask(self._store, DeleteSession(self._id, lease.epoch))
        finally:
            self._journal.surrender()
            await self._journal.settled()
        return True

    async def _copy(self, command: CopyFrom) -> None:
        events = await read_events(self._store, command.source, 0, command.at)
        if not events:
            raise UnknownSession(f"there is no session {command.source!r}")
        if command.at is not None and len(events) < command.at:
            raise Refused(f"the session {command.source!r} has {len(events)} events, so no event {command.at}")
        await self._acquire()
        if self._journal.seq:
            raise Refused(f"the session {self._id!r} exists already")
        self._journal.history = History()
        for event in events:
            self._journal.append(event, event.time)

    async def _status(self, run: str | None) -> Result:
        await self._journal.settled()
        return await read_status(self._store, self._id, run)

    async def _stop(self, run: str | None) -> Result:
        result = await self._status(run)
        while result.status == "running":
            try:
                result = await read_stop(self._store, self._id, run, self._closed)
            except StoreError:
                if not await self._store_is_back():
                    raise
        return result

    async def _store_is_back(self) -> bool:
        loop = self._owner.kernel.loop
        deadline = loop.time() + OUTAGE_SECONDS
        while loop.time() < deadline and not self._closed.done:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(StoreError):
                await read_status(self._store, self._id)
                return True
        return False

    async def _find(self, run: str | None) -> Opened | None:
        found = await self._status(run)
        if found.run is None:
            raise Refused(f"the session {self._id!r} has had no run")
        return Opened(found.run, found.first_seq - 1)

    async def _steady(self) -> None:
        """A command is judged against the status that a run stops in, not against one that it is leaving."""
        while (live := self._runs.live) and live.stopping:
            await live.over

    async def _acquire(self) -> Lease:
        if self._journal.lease is not None:
            return self._journal.lease
        await self._journal.settled()
        reply: Future[Lease] = Future()
        tell(self._store, Acquire(self._id, reply))
        lease = await reply
        self._journal.own(lease)
        return lease

    async def _load(self, *, whole_run: bool) -> None:
        journal = self._journal
        while (history := journal.history) is None or (whole_run and history.summary and not history.record):
            await journal.settled()
            await self._acquire()
            journal.history = (
                await read_history(self._store, self._id, whole_run=whole_run) if journal.seq else History()
            )


def _came_of(event: Event, command: Control) -> bool:
    match event, command:
        case MessageSent(request_id=id), Send(request_id=wanted):
            return id == wanted
        case ApprovalDecided() as decided, Decide(id=wanted, approved=approved):
            return (wait_id(decided), decided.approved) == (wanted, approved)
    return False
